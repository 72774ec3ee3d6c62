"""Writers and readers of test images, and reference color conversions, that use none of Framer's code."""

import struct
import zlib
from fractions import Fraction

import av
import cv2
import numpy as np

SRGB_TAGS, P3_TAGS, PQ_TAGS, HLG_TAGS = (1, 13), (12, 13), (9, 16), (9, 18)  # H.273 primaries and transfer
TO_BT709 = {  # linear RGB, from ITU-R BT.2407 and CSS Color 4
    1: np.eye(3),
    9: np.array([[1.660491, -0.587641, -0.07285], [-0.12455, 1.1329, -0.008349], [-0.018151, -0.100579, 1.11873]]),
    12: np.array([[1.22494, -0.22494, 0], [-0.042057, 1.042057, 0], [-0.019638, -0.078636, 1.098274]]),
}


def linearize_rgb(rgb, tags):
    """Convert signal values [..., 3] in [0, 1] to linear BT.709, where 1 is SDR white or 203 nits."""
    primaries, transfer = tags
    if transfer == 16:
        power = rgb ** (1 / 78.84375)
        linear = (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125) / 0.0203
    elif transfer == 18:
        linear = (
            np.where(rgb <= 0.5, rgb**2 / 3, (np.exp((rgb - 0.55991073) / 0.17883277) + 0.28466892) / 12) / 0.264963
        )
    else:
        linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    return linear @ TO_BT709[primaries].T


def encode_with_ffmpeg(codec, frame):
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, frame.format.name
    encoder.time_base = Fraction(1)
    return b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)]))


def write_exr(path, linear):
    """Write premultiplied linear RGB or RGBA."""
    pixel_format = "gbrapf32le" if linear.shape[2] == 4 else "gbrpf32le"
    path.write_bytes(encode_with_ffmpeg("exr", av.VideoFrame.from_ndarray(np.float32(linear), pixel_format)))
    return path


def read_exr(path):
    with av.open(path) as container:
        frame = next(container.decode(video=0))
    planes = [np.frombuffer(plane, np.float16).reshape(frame.height, -1)[:, : frame.width] for plane in frame.planes]
    return np.dstack([planes[index] for index in (2, 0, 1, 3)[: len(planes)]]).astype(float)


def read_png(path):
    """Return RGB or RGBA in [0, 1], and the tags of the cICP chunk."""
    bgr = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
    tags = tuple(path.read_bytes().partition(b"IDAT")[0].partition(b"cICP")[2][:2]) or SRGB_TAGS
    return bgr[..., [2, 1, 0, 3][: bgr.shape[2]]] / np.iinfo(bgr.dtype).max, tags


def write_integer_image(path, codes, bit_depth, tags=SRGB_TAGS):
    """Losslessly write integers [H, W, 3 or 4] below 2**bit_depth. Only PNG, AVIF and HEIC can have other `tags`."""
    codes = codes.astype(np.uint8 if bit_depth == 8 else np.uint16)
    height, width, channel_count = codes.shape
    if path.suffix == ".heic":
        import pillow_heif

        mode = "RGBA"[:channel_count] + ("" if bit_depth == 8 else f";{bit_depth}")
        options = {"color_primaries": tags[0], "transfer_characteristics": tags[1], "matrix_coefficients": 0}
        image = pillow_heif.from_bytes(mode, (width, height), codes.tobytes())
        image.save(path, quality=-1, chroma=444, enc_params={"preset": "ultrafast"}, **options)
        return path
    if path.suffix == ".ppm":
        samples = codes.astype(codes.dtype.newbyteorder(">")).tobytes()
        path.write_bytes(b"P6 %d %d %d\n" % (width, height, 2**bit_depth - 1) + samples)
        return path
    options = {
        ".avif": [cv2.IMWRITE_AVIF_DEPTH, bit_depth, cv2.IMWRITE_AVIF_QUALITY, 100],
        ".jp2": [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000],
    }.get(path.suffix, [])
    content = cv2.imencode(path.suffix, codes[..., [2, 1, 0, 3][:channel_count]], options)[1].tobytes()
    if path.suffix == ".avif":
        offset = content.index(b"nclx") + 4
        content = content[:offset] + struct.pack(">2H", *tags) + content[offset + 4 :]
    elif tags != SRGB_TAGS:
        chunk = b"cICP" + bytes([*tags, 0, 1])
        content = content[:33] + struct.pack(">I", 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + content[33:]
    path.write_bytes(content)
    return path
