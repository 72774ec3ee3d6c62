import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from framer import FramerError
from framer.media import image_files
from framer.media.alpha import composite_on_white
from framer.media.images import read_image
from tests.scenes import compute_pixel_error, make_texture

IMAGE = make_texture(37, 23, blob_size=30)
# The stored pixels that display as IMAGE under each EXIF orientation.
STORED_BY_ORIENTATION = {
    1: IMAGE,
    2: IMAGE[:, ::-1],
    3: IMAGE[::-1, ::-1],
    4: IMAGE[::-1],
    5: IMAGE.swapaxes(0, 1),
    6: np.rot90(IMAGE),
    7: IMAGE[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(IMAGE, -1),
}


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tiff"])
@pytest.mark.parametrize("orientation", STORED_BY_ORIENTATION)
def test_read_image_applies_exif_orientation(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"größe 写真{suffix}"
    options = {".jpg": {"quality": 100, "subsampling": 0}, ".webp": {"lossless": True}}.get(suffix, {})
    Image.fromarray(STORED_BY_ORIENTATION[orientation]).save(path, exif=exif, **options)
    assert compute_pixel_error(read_image(path), IMAGE).max() <= 4
    with Image.open(path) as opened:
        assert compute_pixel_error(read_image(opened), IMAGE).max() <= 4


@pytest.mark.parametrize(
    ("mode", "stored", "suffix", "expected"),
    [
        ("1", 1, ".png", (255, 255, 255)),
        ("L", 77, ".jpg", (77, 77, 77)),
        ("LA", (77, 128), ".png", (77, 77, 77, 128)),
        ("P", (10, 200, 30), ".gif", (10, 200, 30)),
        ("CMYK", (0, 255, 255, 0), ".jpg", (255, 0, 0)),
        ("CMYK", (255, 0, 0, 0), ".tiff", (0, 255, 255)),
        ("I;16", 100 * 257, ".png", (100, 100, 100)),
        ("I;16B", 100 * 257, ".tiff", (100, 100, 100)),
        ("F", 0.4, ".tiff", (102, 102, 102)),
        ("RGBA", (10, 200, 30, 255), ".png", (10, 200, 30)),
        ("RGBA", (10, 200, 30, 60), ".png", (10, 200, 30, 60)),
        ("RGB", (10, 200, 30), ".bmp", (10, 200, 30)),
    ],
)
def test_read_image_converts_pillow_modes(tmp_path, mode, stored, suffix, expected):
    Image.new(mode, (5, 3), stored).save(tmp_path / f"image{suffix}")
    np.testing.assert_array_equal(read_image(tmp_path / f"image{suffix}"), np.full((3, 5, len(expected)), expected))


def test_read_image_scales_16_bit_color(tmp_path):
    cv2.imwrite(str(tmp_path / "16bit.png"), IMAGE[..., ::-1].astype(np.uint16) * 257)
    np.testing.assert_array_equal(read_image(tmp_path / "16bit.png"), IMAGE)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_read_image_converts_color_key_to_alpha(tmp_path, dtype):
    Image.fromarray(np.array([[0, 9]], dtype)).save(tmp_path / "key.png", transparency=9)
    assert read_image(tmp_path / "key.png")[0, :, 3].tolist() == [255, 0]


def test_composite_on_white_blends_by_alpha():
    pixels = np.array([[[0, 0, 0, 0], [200, 0, 100, 255], [0, 100, 255, 51]]], np.uint8)
    assert composite_on_white(pixels).tolist() == [[[255, 255, 255], [200, 0, 100], [204, 224, 255]]]


def make_linear_gray_profile():
    """Return a minimal ICC profile for grayscale with a linear transfer function."""
    white = struct.pack(">3i", 63190, 65536, 54061)
    header = struct.pack(">I4xI4s4s4s12x4s28x", 192, 0x02100000, b"mntr", b"GRAY", b"XYZ ", b"acsp") + white
    tags = struct.pack(">I4sII4sII", 2, b"wtpt", 156, 20, b"kTRC", 176, 14)
    return header.ljust(128, b"\0") + tags + b"XYZ \0\0\0\0" + white + b"curv" + struct.pack(">4xIH2x", 1, 256)


def test_read_image_applies_gray_icc_profile(tmp_path):
    Image.new("LA", (2, 2), (55, 99)).save(tmp_path / "linear.png", icc_profile=make_linear_gray_profile())
    assert read_image(tmp_path / "linear.png")[0, 0].tolist() == [128, 128, 128, 99]  # 21.6% of white, in sRGB


def test_read_image_warns_about_invalid_icc_profile(tmp_path, caplog):
    Image.fromarray(IMAGE).save(tmp_path / "invalid.png", icc_profile=b"not a profile")
    np.testing.assert_array_equal(read_image(tmp_path / "invalid.png"), IMAGE)
    assert "invalid ICC profile" in caplog.text


def test_read_image_decodes_heic_only_with_plugin(tmp_path, monkeypatch):
    import pillow_heif

    pillow_heif.from_pillow(Image.fromarray(IMAGE)).save(tmp_path / "phone.HEIC", quality=-1, chroma=444)
    assert compute_pixel_error(read_image(tmp_path / "phone.HEIC"), IMAGE).max() <= 3
    monkeypatch.setattr(image_files, "_get_pillow_formats", lambda: ["PNG"])
    with pytest.raises(FramerError, match="`heic` extra"):
        read_image(tmp_path / "phone.HEIC")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tiff", ".gif", ".bmp", ".avif"])
@pytest.mark.parametrize("kept_fraction", [0, 0.02, 0.6])
def test_read_image_rejects_truncated_file(tmp_path, suffix, kept_fraction):
    path = tmp_path / f"truncated{suffix}"
    Image.fromarray(make_texture(64, 64)).save(path)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(FramerError, match=r"cannot read .*truncated"):
        read_image(path)


@pytest.mark.parametrize("size", [(12_000, 11_000), (20_000, 10), (60_000, 60_000)])
def test_read_image_rejects_oversized_header(tmp_path, size):
    Image.new("L", (1, 1)).save(tmp_path / "huge.png")
    data = (tmp_path / "huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    (tmp_path / "huge.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(FramerError, match=r"huge.png is too large.*120 megapixels"):
        read_image(tmp_path / "huge.png")


@pytest.mark.parametrize("source", [np.full((4, 4, 3), 255.0), np.zeros((3, 8, 8), np.uint8), None, "missing.png"])
def test_read_image_rejects_invalid_source(source):
    with pytest.raises(FramerError):
        read_image(source)
