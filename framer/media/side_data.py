"""Stream side data: the 360-degree projection, the stereo layout, and HDR mastering and viewing metadata.

PyAV cannot set side data on a stream, but it copies the side data of a template stream. The side data is therefore
serialized as MP4 boxes (Spherical Video V2 and ISO/IEC 14496-12) into a one-frame file, which becomes that template.
FFmpeg writes the boxes of LAYOUT_NAMES only to MP4, so they are added to a finished QuickTime file in the same way.
"""

import io
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO

import av

from framer.media.color_metadata import get_frame_side_data, parse_mastering_display
from framer.media.decoding import demux_packets

SideData = Mapping[str, bytes]  # FFmpeg's structs, by PyAV's names of packet side data

FRAME_SIDE_DATA_NAMES = {  # for side data that is in the bitstream instead of the container
    "spherical": "SPHERICAL",
    "stereo_3d": "STEREO3D",
    "mastering_display_metadata": "MASTERING_DISPLAY_METADATA",
    "content_light_level": "CONTENT_LIGHT_LEVEL",
    "ambient_viewing_environment": "AMBIENT_VIEWING_ENVIRONMENT",
}
LAYOUT_NAMES = ("stereo_3d", "spherical")
EQUIRECTANGULAR, CUBEMAP, EQUIRECTANGULAR_TILE, HALF_EQUIRECTANGULAR = range(4)  # AVSphericalProjection
APPLE_PROJECTIONS = {4: b"rect", 5: b"fish", 6: b"prim"}
MONOSCOPIC_TYPES = (0, 8)  # AVStereo3DType: 2D, and unspecified
ST3D_MODES = {1: 2, 2: 1}  # by AVStereo3DType: side by side, and top and bottom
SAMPLE_ENTRY_PATH = (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd")
FULL_BOX_HEADER = bytes(4)  # version and flags


def read_side_data(stream: av.VideoStream, first_frame: av.VideoFrame | None = None) -> dict[str, bytes]:
    """Return the side data of `stream` that is in FRAME_SIDE_DATA_NAMES, from its container or its first frame."""
    stream_side_data: Mapping[Any, bytes] = stream.codec_context.coded_side_data
    side_data = {}
    for name, frame_name in FRAME_SIDE_DATA_NAMES.items():
        if value := stream_side_data.get(name) or (first_frame and get_frame_side_data(first_frame, frame_name)):
            side_data[name] = value
    if "stereo_3d" in side_data and _parse_stereo_layout(side_data["stereo_3d"])[0] in MONOSCOPIC_TYPES:
        del side_data["stereo_3d"]
    return side_data


def list_side_data_losses(source: SideData, output: SideData) -> list[str]:
    """Describe the side data of `source` that `output` lacks."""
    missing_names = source.keys() - output.keys()
    losses = ["360-degree projection"] if "spherical" in missing_names else []
    if "stereo_3d" in missing_names:
        losses.append("stereo layout")
    if missing_names & {"mastering_display_metadata", "content_light_level"}:
        losses.append("HDR mastering metadata")
    return losses


def open_template(chunk: av.container.InputContainer, side_data: SideData) -> av.container.InputContainer:
    """Return a file whose only stream has the codec parameters of the video in `chunk`, and `side_data`."""
    stream = chunk.streams.video[0]
    buffer = io.BytesIO()
    is_prores = stream.codec_context.name == "prores"
    with av.open(buffer, "w", "mov" if is_prores else "mp4") as output:
        packet = next(demux_packets(chunk, stream))
        packet.stream = output_stream = output.add_stream_from_template(stream, opaque=True)
        if is_prores:  # the tag is its profile
            output_stream.codec_context.codec_tag = stream.codec_context.codec_tag
        packet.pts = packet.dts = 0
        output.mux(packet)
    add_side_data_boxes(buffer, side_data)
    buffer.seek(0)
    return av.open(buffer, "r", "mov")


def add_side_data_boxes(file: BinaryIO, side_data: SideData) -> None:
    """Add `side_data` to the first track of an MP4 or QuickTime file. Its moov box must be last, so no sample moves."""
    boxes = b"".join(serialize(side_data[name]) for name, serialize in SERIALIZERS.items() if name in side_data)
    moov_offset = file.seek(0)
    while (header := struct.unpack(">I4sQ", file.read(16)))[1] != b"moov":
        moov_offset = file.seek(moov_offset + (header[2] if header[0] == 1 else header[0]))  # 1 means a 64-bit size
    file.seek(moov_offset)
    moov = bytearray(file.read())

    def get_box_size(offset: int) -> int:
        return struct.unpack_from(">I", moov, offset)[0]

    def grow_box(offset: int) -> None:
        struct.pack_into(">I", moov, offset, get_box_size(offset) + len(boxes))

    offset = 0
    for box_type in SAMPLE_ENTRY_PATH:
        while moov[offset + 4 : offset + 8] != box_type:
            offset += get_box_size(offset)
        grow_box(offset)
        offset += 8
    offset += 8  # the version and entry count of stsd
    entry_end = offset + get_box_size(offset)
    grow_box(offset)
    offset += 86  # the fixed fields of a visual sample entry
    # QuickTime can have a 4-byte terminator after the boxes. FFmpeg rejects st3d after vexu, Apple's equivalent.
    while offset + 8 <= entry_end and moov[offset + 4 : offset + 8] != b"vexu":
        offset += max(8, get_box_size(offset))
    file.seek(moov_offset)
    file.write(moov[:offset] + boxes + moov[offset:])


def _make_box(box_type: bytes, *parts: bytes) -> bytes:
    payload = b"".join(parts)
    return struct.pack(">I4s", 8 + len(payload), box_type) + payload


def _parse_stereo_layout(stereo: bytes) -> tuple[int, bool]:
    """Return the type of an AVStereo3D, and whether the right view comes first."""
    stereo_type, flags = struct.unpack_from("2i", stereo)
    return stereo_type, bool(flags & 1)


def _serialize_stereo(stereo: bytes) -> bytes:
    """Return no box for a layout that only Matroska stores. Its stereo_mode tag is copied with the other tags."""
    stereo_type, is_inverted = _parse_stereo_layout(stereo)
    if is_inverted or stereo_type not in ST3D_MODES:
        return b""
    return _make_box(b"st3d", FULL_BOX_HEADER, bytes([ST3D_MODES[stereo_type]]))


def _serialize_spherical(mapping: bytes) -> bytes:
    projection, yaw, pitch, roll, left, top, right, bottom, padding = struct.unpack_from("4i5I", mapping)
    if projection in APPLE_PROJECTIONS:
        kind = _make_box(b"prji", FULL_BOX_HEADER, APPLE_PROJECTIONS[projection])
        return _make_box(b"vexu", _make_box(b"proj", kind))
    if projection == HALF_EQUIRECTANGULAR:
        left = right = 2**30  # a quarter of the width, as a 0.32 fixed-point number
    if projection == CUBEMAP:
        layout = _make_box(b"cbmp", FULL_BOX_HEADER, struct.pack(">2I", 0, padding))
    else:
        layout = _make_box(b"equi", FULL_BOX_HEADER, struct.pack(">4I", top, bottom, left, right))
    pose = _make_box(b"prhd", FULL_BOX_HEADER, struct.pack(">3i", yaw, pitch, roll))
    return _make_box(b"sv3d", _make_box(b"svhd", FULL_BOX_HEADER, b"Framer\0"), _make_box(b"proj", pose, layout))


def _serialize_mastering_display(mastering_display: bytes) -> bytes:
    coordinates, luminance_range = parse_mastering_display(mastering_display)
    coordinates = [min(max(value, 0), 2**16 - 1) for value in coordinates]
    luminance_range = [min(max(value, 0), 2**32 - 1) for value in luminance_range]
    return _make_box(b"mdcv", struct.pack(">8H2I", *coordinates, *luminance_range))


def _serialize_light_levels(light_levels: bytes) -> bytes:
    levels = (min(level, 2**16 - 1) for level in struct.unpack_from("2I", light_levels))
    return _make_box(b"clli", struct.pack(">2H", *levels))


def _serialize_viewing_environment(environment: bytes) -> bytes:
    rationals = struct.iter_unpack("2i", environment[:24])
    illuminance, x, y = (abs(numerator) / (denominator or 1) for numerator, denominator in rationals)
    return _make_box(b"amve", struct.pack(">I2H", round(illuminance * 10_000), round(x * 50_000), round(y * 50_000)))


SERIALIZERS = {
    "stereo_3d": _serialize_stereo,
    "spherical": _serialize_spherical,
    "mastering_display_metadata": _serialize_mastering_display,
    "content_light_level": _serialize_light_levels,
    "ambient_viewing_environment": _serialize_viewing_environment,
}
