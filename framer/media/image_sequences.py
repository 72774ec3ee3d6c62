"""Encoding of images and image sequences, with embedded color metadata."""

import struct
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from framer.media.alpha import has_alpha
from framer.media.color_metadata import ColorMetadata
from framer.media.formats import DEFAULT_QUALITY, Encoding
from framer.media.linear_light import decode_linear
from framer.utils.files import write_atomically
from framer.utils.outputs import FRAME_NAME_PATTERN

TIFF_EXTRA_SAMPLES_TAG = 338
TIFF_ICC_PROFILE_TAG = 34_675
TIFF_IFD_ENTRY = struct.Struct("<HHII")  # tag, type, count, and value or offset


def format_frame_name(index: int, suffix: str) -> str:
    return f"frame_{index:05d}{suffix}"


def write_sequence(
    directory: Path, frames: Iterable[np.ndarray], color_metadata: ColorMetadata, encoding: Encoding
) -> None:
    with write_atomically(directory, FRAME_NAME_PATTERN) as temp_directory:
        temp_directory.mkdir()
        for index, frame in enumerate(frames):
            path = temp_directory / format_frame_name(index, encoding.codec.encoder)
            path.write_bytes(encode_image(frame, color_metadata, encoding))


def concatenate_sequences(chunks: Iterable[Path], directory: Path) -> None:
    """Renumber the frames of the `chunks` directories into `directory`. Hard links leave the chunks intact."""
    with write_atomically(directory, FRAME_NAME_PATTERN) as temp_directory:
        temp_directory.mkdir()
        files = (file for chunk in chunks for file in sorted(chunk.glob("frame_*")))
        for index, file in enumerate(files):
            destination = temp_directory / format_frame_name(index, file.suffix)
            try:
                destination.hardlink_to(file)
            except OSError:  # file systems such as exFAT have no hard links
                destination.write_bytes(file.read_bytes())


def encode_image(image: np.ndarray, color_metadata: ColorMetadata, encoding: Encoding) -> bytes:
    """Return the content of an image file. `encoding` must support the bit depth and color space of `image`."""
    if encoding.codec_name == "exr":
        return _encode_exr(decode_linear(image, color_metadata))
    bgr = cv2.cvtColor(image, cv2.COLOR_RGBA2BGRA if has_alpha(image) else cv2.COLOR_RGB2BGR)
    if encoding.codec_name == "tiff":
        tiff = cv2.imencode(".tif", bgr)[1].tobytes()
        return _add_tiff_tags(tiff, has_alpha(image), color_metadata.icc_profile)
    tags = {}
    if color_metadata.icc_profile:
        tags[cv2.IMAGE_METADATA_ICCP] = np.frombuffer(color_metadata.icc_profile, np.uint8)
    elif color_metadata.color_space:
        cicp = [color_metadata.primaries, color_metadata.transfer, 0, 1]  # matrix 0 is RGB, and 1 is full range
        tags[cv2.IMAGE_METADATA_CICP] = np.array(cicp, np.uint8)
    options = []
    if encoding.codec_name == "jpeg":
        options = [cv2.IMWRITE_JPEG_QUALITY, 80 + (encoding.quality or DEFAULT_QUALITY) // 5]
    _, content = cv2.imencodeWithMetadata(encoding.codec.encoder, bgr, list(tags), list(tags.values()), options)
    return content.tobytes()


def _encode_exr(linear: np.ndarray) -> bytes:
    linear = linear.astype(np.float16).astype(np.float32)  # FFmpeg would truncate instead of rounding
    frame = av.VideoFrame.from_ndarray(linear, "gbrapf32le" if has_alpha(linear) else "gbrpf32le")
    encoder = av.CodecContext.create("exr", "w")
    assert isinstance(encoder, av.VideoCodecContext)
    encoder.width, encoder.height = frame.width, frame.height
    encoder.pix_fmt = frame.format.name
    encoder.time_base = Fraction(1)
    encoder.options = {"format": "half", "compression": "zip16"}
    packets = [*encoder.encode(frame), *encoder.encode(None)]
    return b"".join(map(bytes, packets))


def _add_tiff_tags(tiff: bytes, has_alpha_channel: bool, icc_profile: bytes | None) -> bytes:
    """Add the ExtraSamples and ICC profile tags, which OpenCV does not write.

    An extended copy of the image file directory (IFD) is appended, and the header is pointed at it.
    """
    (ifd_offset,) = struct.unpack_from("<I", tiff, 4)
    (entry_count,) = struct.unpack_from("<H", tiff, ifd_offset)
    entry_bytes = tiff[ifd_offset + 2 : ifd_offset + 2 + TIFF_IFD_ENTRY.size * entry_count]
    entries = {entry[0]: entry for entry in TIFF_IFD_ENTRY.iter_unpack(entry_bytes)}
    if has_alpha_channel:
        entries[TIFF_EXTRA_SAMPLES_TAG] = (TIFF_EXTRA_SAMPLES_TAG, 3, 1, 2)  # one SHORT; 2 is straight alpha
    if icc_profile:
        entries[TIFF_ICC_PROFILE_TAG] = (TIFF_ICC_PROFILE_TAG, 7, len(icc_profile), len(tiff))  # bytes at an offset
        tiff += icc_profile
    tiff += bytes(len(tiff) % 2)  # an IFD starts on a word boundary
    header = tiff[:4] + struct.pack("<I", len(tiff))
    packed_entries = b"".join(TIFF_IFD_ENTRY.pack(*entry) for entry in sorted(entries.values()))
    ifd = struct.pack("<H", len(entries)) + packed_entries + bytes(4)  # a zero offset ends the list of IFDs
    return header + tiff[8:] + ifd
