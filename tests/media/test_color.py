"""Color conversion, and images with more than 8 bits."""

import struct
from concurrent.futures import ThreadPoolExecutor

import av
import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms

from framer import FramerError
from framer.media.color import convert_color_space, flatten_alpha
from framer.media.color_metadata import SRGB, ColorMetadata, to_video_frame
from framer.media.icc import classify_icc_profile, convert_with_icc
from framer.media.images import read_image_with_metadata, read_srgb_keyframes
from tests.media.image_files import P3_TAGS, SRGB_TAGS, encode_with_ffmpeg, linearize_rgb, write_integer_image
from tests.media.test_images import make_linear_gray_profile

CODES = np.random.default_rng(0).integers(0, 2**16, (32, 40, 4), np.uint16)


def make_display_p3_profile():
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    colorants = {
        b"rXYZ": (0.51512, 0.2412, -0.00105),
        b"gXYZ": (0.29198, 0.69225, 0.04189),
        b"bXYZ": (0.1571, 0.06657, 0.78407),
    }
    for tag, xyz in colorants.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


def test_convert_color_space_converts_hlg_from_8_threads():
    hlg = ColorMetadata(primaries=9, transfer=18, bit_depth=10)
    frames = [np.tile(CODES[..., :3] >> shift, (4, 4, 1)) for shift in range(8)]
    expected = [convert_color_space(frame, hlg, SRGB) for frame in frames]
    with ThreadPoolExecutor(8) as executor:
        actual = list(executor.map(lambda frame: convert_color_space(frame, hlg, SRGB), frames * 8))
    np.testing.assert_array_equal(actual, expected * 8)
    assert not np.array_equal(expected[0], frames[0])


def test_icc_conversion_keeps_16_bits_and_matches_little_cms():
    profile = make_display_p3_profile()
    p3 = classify_icc_profile(profile)
    converted = convert_color_space(CODES[..., :3], p3, SRGB)
    expected = linearize_rgb(CODES[..., :3] / 65_535, P3_TAGS).clip(0, 1)
    np.testing.assert_allclose(linearize_rgb(converted / 65_535, SRGB_TAGS), expected, atol=3e-4)
    rgb8 = np.uint8(CODES[..., :3] >> 8)
    assert cv2.absdiff(convert_color_space(rgb8, p3, SRGB), convert_with_icc(rgb8, profile, None)).mean() < 0.2


def test_flatten_alpha_uses_reference_white_in_pq():
    white = flatten_alpha(np.zeros((1, 1, 4), np.uint16), ColorMetadata(primaries=9, transfer=16))
    np.testing.assert_allclose(white / 65_535, 0.5807, atol=1e-3)  # 203 nits, in ITU-R BT.2408


def test_srgb_keyframe_is_unchanged_beside_wide_gamut_keyframe(tmp_path):
    rgb8 = np.uint8(CODES[..., :3] >> 8)
    p3_path = write_integer_image(tmp_path / "p3.png", rgb8, 8, P3_TAGS)
    np.testing.assert_array_equal(read_srgb_keyframes([rgb8, p3_path], False, False)[0], rgb8)


@pytest.mark.parametrize(("codec", "pixel_format"), [("png", "ya16be"), ("tiff", "ya16le"), ("png", "gray16be")])
def test_gray_image_keeps_16_bits(tmp_path, codec, pixel_format):
    channels = CODES[..., :2] if pixel_format.startswith("ya") else CODES[..., :1]
    frame = av.VideoFrame(40, 32, pixel_format)
    rows = np.frombuffer(frame.planes[0], ">u2" if "be" in pixel_format else "<u2").reshape(32, -1)
    rows[:, : channels[0].size] = channels.reshape(32, -1)
    (tmp_path / "gray").write_bytes(encode_with_ffmpeg(codec, frame))
    np.testing.assert_array_equal(read_image_with_metadata(tmp_path / "gray")[0][..., 2:], channels)


def test_planar_16_bit_tiff_is_interleaved(tmp_path):
    planes = CODES[..., :3].transpose(2, 0, 1).astype("<u2").tobytes()
    plane_size, arrays_offset = len(planes) // 3, 8 + len(planes)
    arrays = struct.pack("<9I", *[16] * 3, *range(8, arrays_offset, plane_size), *[plane_size] * 3)
    scalar_tags = {256: 40, 257: 32, 259: 1, 262: 2, 277: 3, 278: 32, 284: 2}  # 284 is PlanarConfiguration
    entries = [(tag, 4, 1, value) for tag, value in scalar_tags.items()]
    entries += [(tag, 4, 3, arrays_offset + 12 * index) for index, tag in enumerate((258, 273, 279))]
    ifd = struct.pack("<H", len(entries)) + b"".join(struct.pack("<HHII", *entry) for entry in sorted(entries))
    header = b"II*\0" + struct.pack("<I", arrays_offset + len(arrays))
    (tmp_path / "planar.tif").write_bytes(header + planes + arrays + ifd + bytes(4))
    np.testing.assert_array_equal(read_image_with_metadata(tmp_path / "planar.tif")[0], CODES[..., :3])


def test_16_bit_gray_profile_is_applied(tmp_path):
    Image.fromarray(CODES[..., 0]).save(tmp_path / "linear.png", icc_profile=make_linear_gray_profile())
    pixels, _ = read_image_with_metadata(tmp_path / "linear.png")
    np.testing.assert_allclose(linearize_rgb(pixels / 65_535, SRGB_TAGS)[..., 0], CODES[..., 0] / 65_535, atol=5e-5)


def test_float_tiff_is_read_only_within_unit_range(tmp_path):
    cv2.imwrite(str(tmp_path / "float.tif"), np.float32(CODES[..., 2::-1] / 65_535))
    np.testing.assert_array_equal(read_image_with_metadata(tmp_path / "float.tif")[0], CODES[..., :3])
    cv2.imwrite(str(tmp_path / "float.tif"), np.float32(CODES[..., :3] / 9000))
    with pytest.raises(FramerError, match="use EXR outside 0 to 1"):
        read_image_with_metadata(tmp_path / "float.tif")


def test_16_bit_png_applies_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    metadata = [np.frombuffer(exif.tobytes().removeprefix(b"Exif\0\0"), np.uint8)]
    _, content = cv2.imencodeWithMetadata(".png", CODES[..., 2::-1], [cv2.IMAGE_METADATA_EXIF], metadata)
    content.tofile(tmp_path / "rotated.png")
    np.testing.assert_array_equal(read_image_with_metadata(tmp_path / "rotated.png")[0], np.rot90(CODES[..., :3], -1))


@pytest.mark.parametrize(("codec", "pixel_format"), [("png", "rgb48be"), ("tiff", "rgb48le"), ("ppm", "rgb48be")])
def test_truncated_16_bit_image_is_rejected(tmp_path, codec, pixel_format):
    content = encode_with_ffmpeg(codec, to_video_frame(CODES[..., :3]).reformat(format=pixel_format))
    (tmp_path / "truncated").write_bytes(content[: len(content) // 2])
    with pytest.raises(FramerError, match=r"cannot read .*truncated"):
        read_image_with_metadata(tmp_path / "truncated")
