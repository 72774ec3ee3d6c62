"""Color and pixel format metadata, and conversion between FFmpeg frames and RGB arrays according to it."""

import struct
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple, Self

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation

from framer.media.yuv import get_planar_format, has_pixel_format, rgb_to_yuv, yuv_to_rgb
from framer.utils.errors import FramerError

# With its default flags, swscale is one or two levels too dark.
ACCURATE_FLAGS = Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
UNSPECIFIED = 2  # the H.273 code for an unspecified matrix, primaries or transfer function
EXTENDED_SRGB = -1  # Framer's own transfer function for EXR values outside [0, 1]: see `linear_light`
HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
WIDE_GAMUT_PRIMARIES = (ColorPrimaries.BT2020, ColorPrimaries.SMPTE431, ColorPrimaries.SMPTE432)
MAX_SD_HEIGHT = 576
MATRIX_NAMES = {8: "YCgCo", 10: "BT.2020 constant luminance", 14: "ICtCp", 15: "IPT-C2", 16: "YCgCo-Re"}
SUPPORTED_MATRICES = (1, 4, 5, 6, 7, 9)  # the H.273 codes that swscale converts
UNTAGGED_MATRICES = (0, UNSPECIFIED, 3)  # 0 is RGB, which a YUV frame is not, and 3 is reserved

ColorSpace = tuple[int, int, bytes | None]  # the primaries, the transfer function and the ICC profile


@dataclass(frozen=True)
class ColorMetadata:
    """How a source stores its pixels, so that the output can store them the same way. The defaults describe sRGB."""

    matrix: int = Colorspace.ITU709  # of YUV; this, `primaries` and `transfer` are H.273 codes
    full_range: bool = False
    primaries: int = ColorPrimaries.BT709
    transfer: int = ColorTrc.IEC61966_2_1
    icc_profile: bytes | None = None  # with a profile, `primaries` is UNSPECIFIED unless a code is equivalent to it
    bit_depth: int = 8  # above 8, frames are uint16
    chroma_subsampling: str | None = None  # "420", "422" or "444"; None for RGB
    chroma_location: int = 0
    has_alpha: bool = False
    pixel_aspect_ratio: Fraction = Fraction(1)  # width / height
    hdr_params: str = ""  # the mastering display and content light levels, in the syntax of x265-params
    codec: str = ""
    codec_tag: str = ""
    reversible_yuv: bool = False  # whether frames are converted by `framer.media.yuv` instead of swscale

    @classmethod
    def from_frame(cls, frame: av.VideoFrame) -> Self:
        """Read the metadata of a decoded frame."""
        pixel_format = frame.format
        bit_depth = pixel_format.components[0].bits
        has_alpha = pixel_format.has_palette or any(component.is_alpha for component in pixel_format.components)
        if pixel_format.is_rgb or pixel_format.has_palette:
            untagged = cls(bit_depth=max(bit_depth, 8), has_alpha=has_alpha)
            tagged = replace(untagged, primaries=frame.color_primaries, transfer=frame.color_trc)
            return tagged if tagged.color_space else untagged
        return cls(
            matrix=get_yuv_matrix(frame),
            full_range=frame.color_range == ColorRange.JPEG,
            primaries=frame.color_primaries,
            transfer=frame.color_trc,
            bit_depth=bit_depth,
            chroma_subsampling=_get_chroma_subsampling(pixel_format),
            chroma_location=frame.chroma_location,
            has_alpha=has_alpha,
            hdr_params=_format_hdr_params(frame),
        )

    @property
    def high_bit_depth(self) -> bool:
        return self.bit_depth > 8

    @property
    def color_range(self) -> ColorRange:
        return ColorRange.JPEG if self.full_range else ColorRange.MPEG

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (*HDR_TRANSFERS, EXTENDED_SRGB)

    @property
    def is_premultiplied(self) -> bool:
        """Whether RGB is premultiplied by alpha, which is so only for EXR."""
        return self.transfer == EXTENDED_SRGB

    @property
    def color_space(self) -> ColorSpace | None:
        """None for content that is treated as sRGB, such as SDR video."""
        is_wide_gamut = self.primaries in WIDE_GAMUT_PRIMARIES
        if self.icc_profile or is_wide_gamut or self.is_hdr or self.transfer == ColorTrc.LINEAR:
            return self.primaries, self.transfer, self.icc_profile
        return None

    def tag_frame(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Set the matrix, range, primaries and transfer function of a YUV `frame` in place, and return it."""
        frame.colorspace = self.matrix
        frame.color_range = self.color_range
        frame.color_primaries = self.primaries
        frame.color_trc = self.transfer
        return frame


SRGB = ColorMetadata()


class Orientation(NamedTuple):
    """A display matrix, as a transposition followed by flips. The default is the identity."""

    is_transposed: bool = False
    row_step: int = 1  # -1 flips vertically
    column_step: int = 1  # -1 flips horizontally

    def transform_image(self, image: np.ndarray) -> np.ndarray:
        if self.is_transposed:
            image = image.swapaxes(0, 1)
        return np.ascontiguousarray(image[:: self.row_step, :: self.column_step])


def get_orientation(frame: av.VideoFrame) -> Orientation:
    display_matrix = get_frame_side_data(frame, "DISPLAYMATRIX")
    if not display_matrix:
        return Orientation()
    a, b, _, c, d = struct.unpack_from("5i", display_matrix)  # its top left 2x2 block is [[a, b], [c, d]]
    is_transposed = abs(b) > abs(a)
    vertical, horizontal = (b, c) if is_transposed else (d, a)
    return Orientation(is_transposed, -1 if vertical < 0 else 1, -1 if horizontal < 0 else 1)


def get_yuv_matrix(frame: av.VideoFrame) -> int:
    """Return the H.273 matrix code. For an untagged frame it is inferred from the resolution, as players do."""
    if frame.colorspace in SUPPORTED_MATRICES:
        return frame.colorspace
    is_yuv = len(frame.format.components) > 2 and not frame.format.is_rgb
    if is_yuv and frame.colorspace not in UNTAGGED_MATRICES:
        name = MATRIX_NAMES.get(frame.colorspace, f"H.273 code {frame.colorspace}")
        raise FramerError(f"the color matrix {name} is not supported: convert the video to BT.709 or BT.2020")
    return Colorspace.ITU709 if min(frame.width, frame.height) > MAX_SD_HEIGHT else Colorspace.ITU601


def frame_to_rgb(frame: av.VideoFrame, color_metadata: ColorMetadata = SRGB) -> np.ndarray:
    """Convert a decoded frame to [H, W, 3 or 4] in display orientation, with the depth and alpha of the metadata."""
    if color_metadata.reversible_yuv and color_metadata.chroma_subsampling:
        planar_format = get_planar_format(color_metadata.chroma_subsampling, color_metadata.bit_depth)
        planar_frame = frame if has_pixel_format(frame, planar_format) else frame.reformat(format=planar_format)
        rgb = yuv_to_rgb(planar_frame, color_metadata.matrix)
    else:
        rgb_format = "gbrap" if color_metadata.has_alpha else "gbrp"  # swscale is much faster with planar RGB
        rgb = frame.reformat(
            format=rgb_format + ("16le" if color_metadata.high_bit_depth else ""),
            src_colorspace=get_yuv_matrix(frame),
            src_color_range=frame.color_range,
            interpolation=ACCURATE_FLAGS | Interpolation.BICUBIC,
            threads=1,
        ).to_ndarray()
    return get_orientation(frame).transform_image(rgb)


def rgb_to_frame(image: np.ndarray, color_metadata: ColorMetadata, pixel_format: str) -> av.VideoFrame:
    """Convert an RGB or RGBA `image` to a frame in `pixel_format`, tagged with `color_metadata`."""
    if color_metadata.reversible_yuv:
        return color_metadata.tag_frame(rgb_to_yuv(image, color_metadata.matrix, pixel_format))
    frame = to_video_frame(image)
    if not pixel_format.startswith("yuv"):
        frame = frame.reformat(format=pixel_format, interpolation=ACCURATE_FLAGS | Interpolation.POINT, threads=1)
        frame.color_primaries = color_metadata.primaries
        frame.color_trc = color_metadata.transfer
        return frame
    frame = frame.reformat(
        format=pixel_format,
        dst_colorspace=color_metadata.matrix,
        dst_color_range=color_metadata.color_range,
        interpolation=ACCURATE_FLAGS | Interpolation.BICUBIC,
        threads=1,
    )
    return color_metadata.tag_frame(frame)


def to_video_frame(image: np.ndarray) -> av.VideoFrame:
    """Wrap a uint8 or uint16 image [H, W, 3 or 4] in a packed RGB frame, without conversion."""
    rgb_format, rgba_format = ("rgb24", "rgba") if image.dtype == np.uint8 else ("rgb48le", "rgba64le")
    pixel_format = rgba_format if image.shape[2] == 4 else rgb_format
    return av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(image), pixel_format)


def _get_chroma_subsampling(pixel_format: av.VideoFormat) -> str:
    is_grayscale = len(pixel_format.components) < 3  # 4:2:0 stores grayscale losslessly
    if is_grayscale or pixel_format.chroma_height(4) < 4:
        return "420"
    return "444" if pixel_format.chroma_width(4) == 4 else "422"


def _format_hdr_params(frame: av.VideoFrame) -> str:
    """Return the frame's HDR10 static metadata as x265 parameters, each with a leading colon."""
    params = ""
    if mastering_display := get_frame_side_data(frame, "MASTERING_DISPLAY_METADATA"):
        coordinates, (max_luminance, min_luminance) = parse_mastering_display(mastering_display)
        green, blue, red, white = (f"({x},{y})" for x, y in zip(coordinates[::2], coordinates[1::2], strict=True))
        params += f":master-display=G{green}B{blue}R{red}WP{white}L({max_luminance},{min_luminance})"
    if light_levels := get_frame_side_data(frame, "CONTENT_LIGHT_LEVEL"):
        params += ":max-cll={},{}".format(*struct.unpack_from("2I", light_levels))
    return params


def parse_mastering_display(side_data: bytes) -> tuple[list[int], list[int]]:
    """Convert an AVMasteringDisplayMetadata to the order and units of SMPTE ST 2086.

    Returns:
        x and y of green, blue, red and white in units of 0.00002, and the maximum and minimum luminance in 0.0001 nits.
    """
    # Ten rationals: (x, y) of red, green, blue and white, and then the minimum and maximum luminance.
    values = [numerator / (denominator or 1) for numerator, denominator in struct.iter_unpack("2i", side_data[:80])]
    coordinates = [round(value * 50_000) for value in values[2:6] + values[:2] + values[6:8]]
    return coordinates, [round(values[9] * 1e4), round(values[8] * 1e4)]


def get_frame_side_data(frame: av.VideoFrame, name: str) -> bytes | None:
    # `frame.side_data` creates a reference cycle, which would keep the pixels alive until garbage collection.
    side_data = SideDataContainer(frame).get(name)  # type: ignore[call-arg]
    return None if side_data is None else bytes(side_data)
