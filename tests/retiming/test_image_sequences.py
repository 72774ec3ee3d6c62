"""Image sequences: precision over formats and color spaces, EXR's linear premultiplied light, and ambiguous input."""

import numpy as np
import pytest
from PIL import Image

import framer
from framer import FramerError
from framer.cli.main import main
from framer.media.source import VideoSource
from tests.media.image_files import (
    HLG_TAGS,
    P3_TAGS,
    PQ_TAGS,
    SRGB_TAGS,
    linearize_rgb,
    read_exr,
    read_png,
    write_exr,
    write_integer_image,
)
from tests.retiming.multistream_videos import make_indexed_frames, retime_with_crossfade
from tests.retiming.videos import write_video

BIT_DEPTHS = {
    ".png": (8, 16),
    ".tif": (8, 16),
    ".jp2": (8, 16),
    ".ppm": (8, 10, 16),
    ".avif": (8, 10, 12),
    ".heic": (8, 10),
    ".exr": (16,),
}
TAGGED_SUFFIXES = (".png", ".avif", ".heic")
SHAPE = (32, 40)


def write_random_frame(stem, generator, suffix, tags):
    """Write a frame of random depth and alpha. Return its linear BT.709 color, alpha, and their quantization steps."""
    channel_count = 3 if suffix == ".ppm" else generator.integers(3, 5)
    alpha = np.ones((*SHAPE, 1))
    if suffix == ".exr":
        linear = np.float16(2 ** generator.uniform(-6, 6, (*SHAPE, 3))).astype(float)
        if channel_count == 4:
            alpha = np.float16(generator.uniform(-0.2, 1.2, alpha.shape).clip(0, 1)).astype(float)
        write_exr(stem.with_suffix(suffix), np.dstack([linear, alpha])[..., :channel_count])
        return linear, alpha, linear / 1024, 1 / 2048
    bit_depth = int(generator.choice(BIT_DEPTHS[suffix]))
    max_code = 2**bit_depth - 1
    codes = generator.integers(0, max_code + 1, (*SHAPE, channel_count))
    tags = tags if suffix in TAGGED_SUFFIXES else SRGB_TAGS
    write_integer_image(stem.with_suffix(suffix), codes, bit_depth, tags)
    rgb = codes[..., :3] / max_code
    linear = linearize_rgb(rgb, tags)
    step = np.abs(linearize_rgb(rgb + 0.5 / max_code, tags) - linear).max(2, keepdims=True)
    alpha = codes[..., 3:] / max_code if channel_count == 4 else alpha
    return linear * alpha, alpha, step, 0.5 / max_code


@pytest.mark.parametrize("seed", range(24))
def test_slowmo_returns_each_source_frame_within_format_precision(tmp_path, seed):
    generator = np.random.default_rng(seed)
    (tmp_path / "in").mkdir()
    suffixes = generator.choice(list(BIT_DEPTHS), 3)
    all_tags = [(SRGB_TAGS, P3_TAGS, PQ_TAGS, HLG_TAGS)[index] for index in generator.integers(0, 4, 3)]
    if seed % 3 == 0:  # only the bit depth and alpha vary
        suffixes, all_tags = [list(BIT_DEPTHS)[seed // 3 % len(BIT_DEPTHS)]] * 3, [all_tags[0]] * 3
    expected_frames = [
        write_random_frame(tmp_path / f"in/{index}", generator, suffix, tags)
        for index, (suffix, tags) in enumerate(zip(suffixes, all_tags, strict=True))
    ]
    files = sorted(retime_with_crossfade(tmp_path / "in", tmp_path / "out", factor=2).glob("frame_*"))
    is_converted = (
        len({tags if suffix in TAGGED_SUFFIXES else SRGB_TAGS for suffix, tags in zip(suffixes, all_tags, strict=True)})
        > 1
    )
    for file, (linear, alpha, step, alpha_step) in zip(files[::2], expected_frames, strict=True):
        pixels, tags = (read_exr(file), None) if file.suffix == ".exr" else read_png(file)
        actual_alpha = pixels[..., 3:] if pixels.shape[2] == 4 else 1
        actual = pixels[..., :3] if tags is None else linearize_rgb(pixels[..., :3], tags) * actual_alpha
        # A converted frame also has the precision of the output: a half float, or 16 bits in another color space.
        output_step = 2e-3 * np.abs(linear).max(2, keepdims=True) + 3e-5 if tags is None or is_converted else 0
        assert (np.abs(actual - linear) <= step + output_step + 1e-4 * np.abs(linear) + 1e-9).all(), file
        assert np.abs(actual_alpha - alpha).max() <= alpha_step + (1 / 2048 if tags is None else 0)


def test_10_bit_pq_avif_becomes_hdr_video_without_loss_warning(tmp_path, capsys):
    image = str(write_integer_image(tmp_path / "in.avif", np.full((64, 64, 3), 600), 10, PQ_TAGS))
    assert (
        main(["interpolate", image, image, "--frames", "3", "--model", "draft", "-o", str(tmp_path / "out.mp4")]) == 0
    )
    metadata = VideoSource(tmp_path / "out.mp4").color_metadata
    assert (metadata.primaries, metadata.transfer, metadata.bit_depth) == (*PQ_TAGS, 10)
    assert "not kept" not in capsys.readouterr().err


def write_exr_sequence(directory, pixels):
    """Write one uniform frame for each RGBA value in `pixels`."""
    directory.mkdir()
    for index, pixel in enumerate(pixels):
        write_exr(directory / f"{index}.exr", np.full((32, 32, 4), pixel))
    return directory


def test_flow_moves_exr_emission_and_keeps_color_of_soft_edge(tmp_path):
    rows, columns = np.mgrid[:64, :96]

    def render_frame(offset):
        alpha = (14 - np.hypot(columns - 25 - offset, rows - 22)).clip(0, 6) / 6
        pixels = alpha[..., None] * (0.8, 0.4, 0.2, 1)
        pixels[46:58, 40 + offset : 70 + offset] = 4, 2, 0.5, 0
        return pixels

    keyframes = [str(write_exr(tmp_path / f"{offset}.exr", render_frame(offset))) for offset in (0, 3)]
    assert main(["interpolate", *keyframes, "--at", "0.5", "--model", "flow", "-o", str(tmp_path / "out.exr")]) == 0
    middle = read_exr(tmp_path / "out.exr")
    np.testing.assert_allclose(middle[52, 56], (4, 2, 0.5, 0), atol=0.05)
    edge = middle[(middle[..., 3] > 0.3) & (middle[..., 3] < 0.7)]
    np.testing.assert_allclose(np.median(edge[:, :3] / edge[:, 3:], axis=0), (0.8, 0.4, 0.2), atol=0.02)
    assert np.abs(middle[:40, 60:]).max() < 0.01


def test_shutter_averages_exr_in_linear_light(tmp_path):
    source = write_exr_sequence(tmp_path / "in", [(8, 0.5, 0, 0), (0, 0.5, 0.25, 1), (0, 0.5, 0.25, 1)])
    frames = [
        read_exr(file)[9, 9] for file in sorted(retime_with_crossfade(source, tmp_path / "sharp", fps=96).glob("f*"))
    ]
    blurred = read_exr(retime_with_crossfade(source, tmp_path / "blurred", fps=24, shutter=360) / "frame_00000.exr")
    # Half of the exposure is before the first frame, and the other half is one sample at the time 0.25.
    np.testing.assert_allclose(blurred[9, 9], (frames[0] + frames[1]) / 2, rtol=0.01)


def test_exr_is_flattened_and_resized_in_linear_light(tmp_path):
    source = write_exr_sequence(tmp_path / "in", [(0.1, 0.4, 0, 0.5)] * 2)
    expected = [203, 243, 188]  # sRGB of 0.6, 0.9 and 0.5
    flattened = retime_with_crossfade(source, tmp_path / "out.mp4", factor=2)
    np.testing.assert_allclose(VideoSource(flattened).get_frame(1).get_pixels()[9, 9] / 257, expected, atol=2)
    frames = framer.load("draft").interpolate(source / "0.exr", source / "1.exr", times=[0])
    np.testing.assert_allclose(frames[0, 9, 9], expected, atol=1)
    for file in source.iterdir():
        write_exr(file, np.tile([[[8, 0, 0, 0], [0, 1, 0, 1]]], (32, 16, 1)))
    resized = retime_with_crossfade(source, tmp_path / "small", factor=2, size=(16, 16))
    np.testing.assert_allclose(read_exr(resized / "frame_00000.exr")[5, 5], (4, 0.5, 0, 0.5), atol=0.002)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("0001.png 0001.jpg 0002.png 0002.jpg", "0001.jpg and 0001.png have the same frame number"),
        ("color_1.png color_2.png depth_1.png depth_2.png", "color_1.png and depth_1.png have the same frame number"),
        ("1.png 2.png thumbnail.png", "thumbnail.png has no frame number"),
        ("1.png 2.png 3.png clip.mp4", "both videos, such as clip.mp4, and 3 images"),
        ("1.tiff 2.tiff", "1.tiff has several frames"),
    ],
)
def test_slowmo_rejects_ambiguous_directory(tmp_path, capsys, names, message):
    (tmp_path / "in").mkdir()
    first, second = map(Image.fromarray, make_indexed_frames(2))
    for name in names.split():
        if name.endswith(".mp4"):
            write_video(tmp_path / "in" / name, make_indexed_frames(2))
        else:
            first.save(tmp_path / "in" / name, **({"append_images": [second]} if name.endswith(".tiff") else {}))
    assert main(["slowmo", str(tmp_path / "in"), "--factor", "2", "-o", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_slowmo_reads_directory_of_animations_as_batch(tmp_path):
    (tmp_path / "in").mkdir()
    first, *others = map(Image.fromarray, make_indexed_frames(3))
    for name in ("cat.gif", "dog.webp", "fox.png"):
        first.save(tmp_path / "in" / name, append_images=others, duration=100)
    assert main(["slowmo", str(tmp_path / "in"), "--factor", "2", "--model", "draft", "-o", str(tmp_path / "out")]) == 0
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["cat.gif", "dog.webp", "fox.mp4"]
    with pytest.raises(FramerError, match="directory of videos"):
        retime_with_crossfade(tmp_path / "in", tmp_path / "out.mp4", factor=2)


def test_image_sequence_includes_numbered_gif_and_excludes_previews(tmp_path):
    images = list(map(Image.fromarray, make_indexed_frames(3)))
    for image, name in zip(images, ("0.png", "1.gif", "2.png"), strict=True):
        image.save(tmp_path / name)
    for _ in range(2):  # the second run finds the output among the frames
        assert len(VideoSource(retime_with_crossfade(tmp_path, tmp_path / "out.mp4", factor=2)).times) == 6
