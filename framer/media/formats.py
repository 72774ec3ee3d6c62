"""The output codecs and containers, their capabilities, and the choice of an encoding for an output path."""

from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

from framer.media.color_metadata import EXTENDED_SRGB, SRGB, UNSPECIFIED, ColorMetadata
from framer.media.yuv import get_planar_format
from framer.utils.errors import FramerError, check_number

DEFAULT_QUALITY = 80  # from 1 to 100
MAX_FULL_LOOKAHEAD_PIXELS = 2560 * 1440  # above this, the default lookahead of HEVC and AV1 takes gigabytes
PRORES_TAGS = ("apco", "apcs", "apcn", "apch", "ap4h", "ap4x")  # by profile: 422 Proxy, LT, standard, HQ; 4444, XQ


@dataclass(frozen=True)
class Codec:
    encoder: str  # FFmpeg's encoder name, or the file suffix of an image format
    bit_depths: tuple[int, ...] = (8,)  # in increasing order
    chroma_subsampling: str | None = None  # None is RGB or, for FFV1, the subsampling of the source
    supports_alpha: bool = False
    requires_even_size: bool = False
    supports_color_tags: bool = True  # H.273 codes for HDR and wide gamuts
    supports_icc: bool = False
    chunk_suffix: str = ".mp4"  # the container for the chunks of a retiming job


CODECS = {
    "h264": Codec("libx264", (8,), "420", requires_even_size=True),  # few browsers and devices decode more
    "hevc": Codec("libx265", (8, 10), "420", requires_even_size=True),
    "av1": Codec("libsvtav1", (8, 10), "420", requires_even_size=True),
    "vp9": Codec("libvpx-vp9", (8,), "420", supports_alpha=True, chunk_suffix=".mkv"),
    "prores422": Codec("prores_aw", (10,), "422", requires_even_size=True, chunk_suffix=".mov"),
    "prores4444": Codec("prores_aw", (10,), "444", supports_alpha=True, requires_even_size=True, chunk_suffix=".mov"),
    "ffv1": Codec("ffv1", (8, 10, 12, 16), supports_alpha=True, chunk_suffix=".mkv"),
    "gif": Codec("gif", supports_alpha=True, supports_color_tags=False),
    "webp": Codec("libwebp_anim", supports_alpha=True, supports_color_tags=False, supports_icc=True),
    "png": Codec(".png", (8, 16), supports_alpha=True, supports_icc=True),
    "tiff": Codec(".tif", (8, 16), supports_alpha=True, supports_color_tags=False, supports_icc=True),
    "exr": Codec(".exr", (16,), supports_alpha=True, supports_color_tags=False),
    "jpeg": Codec(".jpg", supports_color_tags=False, supports_icc=True),
}


@dataclass(frozen=True)
class Container:
    codecs: tuple[str, ...]  # keys of CODECS, in order of preference
    # Audio and subtitles in the listed codecs are stream-copied. Others are transcoded to the first listed codec.
    audio_codecs: tuple[str, ...] = ()
    lossless_audio_codec: str | None = None
    subtitle_codecs: tuple[str, ...] = ()
    muxer_options: dict[str, str] = field(default_factory=dict)
    max_fps: int = 1000


APPLE_AUDIO_CODECS = ("aac", "mp3", "ac3", "eac3", "alac")
MATROSKA_AUDIO_CODECS = ("opus", "vorbis", "flac", "dts", "truehd", "mp2", "pcm_s16le", "pcm_s24le", "pcm_f32le")
PCM_CODECS = tuple(f"pcm_{sample}{endian}" for sample in ("s16", "s24", "s32", "f32") for endian in ("le", "be"))
FAST_START = {"movflags": "+faststart"}
MP4 = Container(
    codecs=("h264", "hevc", "av1", "vp9"),
    audio_codecs=APPLE_AUDIO_CODECS,
    subtitle_codecs=("mov_text", "dvd_subtitle"),
    muxer_options=FAST_START,
)
CONTAINERS = {
    ".mp4": MP4,
    ".m4v": MP4,
    ".mov": Container(
        codecs=("h264", "hevc", "prores4444", "prores422"),
        audio_codecs=(*APPLE_AUDIO_CODECS, *PCM_CODECS),
        lossless_audio_codec="pcm_s24le",
        subtitle_codecs=("mov_text",),
        muxer_options=FAST_START,
    ),
    ".mkv": Container(
        codecs=("h264", "hevc", "av1", "vp9", "ffv1", "prores4444", "prores422"),
        audio_codecs=(*APPLE_AUDIO_CODECS, *MATROSKA_AUDIO_CODECS),
        lossless_audio_codec="flac",
        subtitle_codecs=("ass", "subrip", "webvtt", "dvd_subtitle", "dvb_subtitle", "hdmv_pgs_subtitle"),
    ),
    ".webm": Container(codecs=("vp9", "av1"), audio_codecs=("opus", "vorbis"), subtitle_codecs=("webvtt",)),
    # Browsers replace a frame duration of 10 ms or less with a much longer one.
    ".webp": Container(codecs=("webp",), muxer_options={"loop": "0"}, max_fps=90),
    ".gif": Container(codecs=("gif",), max_fps=50),
}
IMAGE_SEQUENCE = Container(codecs=("png", "tiff", "exr"))
IMAGE_CODECS = {".png": "png", ".tif": "tiff", ".tiff": "tiff", ".exr": "exr", ".jpg": "jpeg", ".jpeg": "jpeg"}


@dataclass(frozen=True)
class Encoding:
    """A codec in a container. Its methods take the metadata of the frames to be encoded."""

    codec_name: str  # a key of CODECS
    container: Container
    quality: int | None = None  # from 1 to 100

    @property
    def codec(self) -> Codec:
        return CODECS[self.codec_name]

    @property
    def is_image_sequence(self) -> bool:
        return self.container is IMAGE_SEQUENCE

    @property
    def is_animation(self) -> bool:
        return self.codec_name in ("gif", "webp")

    @property
    def supports_alpha(self) -> bool:
        return self.codec.supports_alpha and self.container is not MP4  # VP9 alpha requires Matroska

    def get_bit_depth(self, color_metadata: ColorMetadata) -> int:
        """Return the codec's lowest sufficient bit depth, or its highest if none is sufficient."""
        bit_depths = self.codec.bit_depths
        return next((bit_depth for bit_depth in bit_depths if bit_depth >= color_metadata.bit_depth), bit_depths[-1])

    def get_chroma_subsampling(self, color_metadata: ColorMetadata) -> str | None:
        """Return "420", "422" or "444", or None for RGB."""
        return color_metadata.chroma_subsampling if self.codec_name == "ffv1" else self.codec.chroma_subsampling

    def supports_color_space(self, color_metadata: ColorMetadata) -> bool:
        if self.codec_name == "exr":  # values outside [0, 1] represent any color
            return True
        if color_metadata.transfer == EXTENDED_SRGB:
            return False
        can_embed_profile = self.codec.supports_icc and bool(color_metadata.icc_profile)
        can_tag = self.codec.supports_color_tags and color_metadata.primaries != UNSPECIFIED
        return color_metadata.color_space is None or can_embed_profile or can_tag

    def list_unsupported_properties(self, color_metadata: ColorMetadata) -> list[str]:
        """Return a description of each property of the frames that this encoding cannot store."""
        losses = []
        if color_metadata.has_alpha and not self.supports_alpha:
            losses.append("transparency (composited on white)")
        if color_metadata.has_alpha and self.codec_name == "gif" and color_metadata.codec != "gif":
            losses.append("partial transparency")
        # ProRes 4444 decodes to 12 bits, although its encoder takes 10.
        bit_depth = 12 if self.codec_name == "prores4444" else self.get_bit_depth(color_metadata)
        if color_metadata.bit_depth > bit_depth:
            losses.append(f"more than {bit_depth} bits")
        if color_metadata.color_space and not self.supports_color_space(color_metadata):
            losses.append("HDR or wide color gamut (converted to sRGB)")
        source_chroma = color_metadata.chroma_subsampling
        if source_chroma and source_chroma > (self.get_chroma_subsampling(color_metadata) or "444"):
            losses.append(f"{':'.join(source_chroma)} chroma")
        return losses

    def get_pixel_format(self, color_metadata: ColorMetadata) -> str:
        """Return the FFmpeg pixel format for the video encoder's input."""
        bit_depth = self.get_bit_depth(color_metadata)
        chroma_subsampling = self.get_chroma_subsampling(color_metadata)
        has_alpha = color_metadata.has_alpha and self.supports_alpha
        if chroma_subsampling is not None:
            return get_planar_format(chroma_subsampling, bit_depth, has_alpha)
        if bit_depth > 8:
            return f"{'gbrap' if has_alpha else 'gbrp'}{bit_depth}le"
        return "bgra" if has_alpha or self.is_animation else "bgr0"

    def get_encoder_options(self, color_metadata: ColorMetadata, pixel_count: int = 0) -> dict[str, str]:
        """Return FFmpeg's encoder options for frames of `pixel_count` pixels."""
        quality = self.quality or DEFAULT_QUALITY
        h26x_crf = str(round(5 + 0.45 * (100 - quality)))  # on a scale of 0 to 51
        av1_vp9_crf = str(round(9 + 0.55 * (100 - quality)))  # on a scale of 0 to 63
        limit_lookahead = pixel_count > MAX_FULL_LOOKAHEAD_PIXELS
        match self.codec_name:
            case "h264":
                return {"crf": h26x_crf, "preset": "veryfast", "x264-params": "cpu-independent=1"}
            case "hevc":
                x265_params = "log-level=none:open-gop=0" + color_metadata.hdr_params
                if limit_lookahead:
                    x265_params += ":rc-lookahead=1:bframes=0:frame-threads=1"
                return {"crf": h26x_crf, "preset": "superfast", "x265-params": x265_params}
            case "av1":
                options = {"crf": av1_vp9_crf, "preset": "10"}
                if limit_lookahead:
                    options["svtav1-params"] = "lp=1:hierarchical-levels=2:lookahead=0"
                return options
            case "vp9":
                return {"crf": av1_vp9_crf, "b": "0", "deadline": "realtime", "cpu-used": "7", "row-mt": "1"}
            case "prores422":
                return {"profile": str(self._choose_prores_profile(color_metadata, range(4), min(quality // 25, 3)))}
            case "prores4444":
                profile = self._choose_prores_profile(color_metadata, range(4, 6), 5 if quality > 90 else 4)
                return {"profile": str(profile)}
            case "ffv1":
                return {"level": "3", "g": "1"}
            case "webp":
                return {"quality": str(50 + quality / 2)}
        return {}

    def _choose_prores_profile(self, color_metadata: ColorMetadata, profiles: range, default: int) -> int:
        """Return the source's profile if it is in `profiles` and no quality was requested, and otherwise `default`."""
        if self.quality is not None:
            return default
        return next((profile for profile in profiles if PRORES_TAGS[profile] == color_metadata.codec_tag), default)

    def get_codec_tag(self, suffix: str) -> str | None:
        """Return the codec tag to force in a file with `suffix`. Apple's players open HEVC only as hvc1."""
        return "hvc1" if self.codec_name == "hevc" and suffix.lower() != ".mkv" else None


H264 = Encoding("h264", MP4)
PNG_SEQUENCE = Encoding("png", IMAGE_SEQUENCE)


def is_directory_output(path: Path, codec: str | None = None) -> bool:
    """Return whether the output `path` denotes an image sequence directory rather than a file."""
    suffix = path.suffix.lower()
    has_sequence_codec = codec in IMAGE_SEQUENCE.codecs and suffix not in IMAGE_CODECS
    return not suffix or (suffix not in CONTAINERS and (has_sequence_codec or path.is_dir()))


def choose_encoding(
    path: Path,
    fps: Fraction,
    color_metadata: ColorMetadata = SRGB,
    codec: str | None = None,
    quality: int | None = None,
) -> Encoding:
    """Choose and validate the encoding of a clip.

    Args:
        path: The output. Its suffix selects the container.
        fps: The output frame rate.
        color_metadata: The metadata of the frames.
        codec: A key of CODECS, or "prores". By default, the codec that best preserves alpha and bit depth.
        quality: From 1 to 100.
    """
    container = IMAGE_SEQUENCE if is_directory_output(path, codec) else CONTAINERS.get(path.suffix.lower())
    if container is None:
        raise FramerError(
            f"cannot write {path}: unsupported suffix {path.suffix}; "
            f"use one of {', '.join(CONTAINERS)}, or omit the suffix for a PNG sequence"
        )
    container_name = path.suffix or "an image sequence"
    if not Fraction(1, 100) <= fps <= container.max_fps:
        raise FramerError(
            f"--fps must be from 0.01 to {container.max_fps} frames a second for {container_name}, not {float(fps):g}"
        )
    needs_4444 = color_metadata.has_alpha or color_metadata.chroma_subsampling == "444"
    prores_codec = "prores4444" if needs_4444 else "prores422"
    if codec is None:
        # A source in an intermediate (editing) codec keeps that codec.
        codec = {"prores": prores_codec, "ffv1": "ffv1", "exr": "exr"}.get(color_metadata.codec)
        if codec not in container.codecs:
            codec = min(container.codecs, key=lambda name: _rank_encoding(Encoding(name, container), color_metadata))
    elif codec == "prores":
        codec = prores_codec
    if codec not in container.codecs:
        raise FramerError(f"codec must be one of {', '.join(container.codecs)} for {container_name}, not {codec}")
    _check_quality(quality)
    return Encoding(codec, container, quality)


def choose_image_encoding(path: Path, quality: int | None = None) -> Encoding:
    """Choose the encoding of a single image from the suffix of `path`."""
    codec = IMAGE_CODECS.get(path.suffix.lower())
    if codec is None:
        raise FramerError(f"cannot write one frame as {path}: the suffix must be one of {', '.join(IMAGE_CODECS)}")
    _check_quality(quality)
    return Encoding(codec, IMAGE_SEQUENCE, quality)


def _rank_encoding(encoding: Encoding, color_metadata: ColorMetadata) -> tuple[bool, bool]:
    """Return a sort key, lower being better. Losing alpha is worse than losing bit depth."""
    loses_alpha = color_metadata.has_alpha and not encoding.supports_alpha
    loses_bit_depth = color_metadata.high_bit_depth and encoding.get_bit_depth(color_metadata) == 8
    return loses_alpha, loses_bit_depth


def _check_quality(quality: int | None) -> None:
    if quality is not None:
        check_number("quality", quality, 1, 100, integer=True)
