import numpy as np
import pytest

from framer import FramerError
from framer.media.images import read_keyframes
from framer.media.resizing import ResizeTransform, choose_canvas_size, get_size, resize_image
from tests.scenes import compute_pixel_error, compute_radial_distance, make_texture


@pytest.mark.parametrize(
    ("size", "canvas"),
    [((512, 320), (512, 320)), ((1920, 1080), (576, 320)), ((1080, 1920), (320, 576)), ((99, 99), (384, 384))],
)
def test_choose_canvas_size_for_common_aspect_ratios(size, canvas):
    assert choose_canvas_size(size, 512 * 320, 64) == canvas


@pytest.mark.parametrize("seed", range(30))
def test_resize_transform_maps_pixels_and_points_without_distortion(seed):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(150, 900, 2).tolist())
    canvas = choose_canvas_size(size, 512 * 320, 64) if seed % 2 else (256, 192)
    transform = (ResizeTransform.from_padding if seed % 2 else ResizeTransform.from_cropping)(size, canvas)
    center = np.divide(size, 2) + rng.uniform(-15, 15, 2)
    blob = (
        np.dstack([255 * np.exp(-(compute_radial_distance(center, size[::-1]) ** 2) / 72)] * 3).round().astype(np.uint8)
    )

    transformed = transform.transform_image(blob)
    coordinates, weights = np.indices(canvas[::-1])[::-1].reshape(2, -1), transformed[..., 0].ravel()
    np.testing.assert_allclose(np.average(coordinates, 1, weights), transform.transform_points(center), atol=0.1)
    assert np.divide(*np.diag(np.cov(coordinates, aweights=weights))) == pytest.approx(1, abs=0.02)  # isotropic
    np.testing.assert_allclose(transform.restore_points(transform.transform_points(center)), center)
    if seed % 2:
        assert 0.6 < np.prod(canvas) / (512 * 320) < 1.4
        assert compute_pixel_error(resize_image(transform.remove_padding(transformed), get_size(blob)), blob).max() < 12


def test_resize_image_does_not_leak_transparent_color():
    image = np.array([[[255, 0, 0, 255], [0, 255, 0, 0]]], np.uint8)
    assert resize_image(image, (1, 1)).tolist() == [[[255, 0, 0, 128]]]


@pytest.mark.parametrize("size", [(854, 480), (853, 480), (2560, 1440), (1366, 768)])
def test_read_keyframes_resizes_same_aspect_ratio_to_first(size):
    assert read_keyframes([make_texture(640, 360), make_texture(*size)])[1].shape == (360, 640, 3)


def test_read_keyframes_rejects_or_crops_other_aspect_ratio():
    first, tall = make_texture(60, 40), make_texture(60, 80)
    with pytest.raises(FramerError, match=r"60x40.*60x80.*--crop"):
        read_keyframes([first, tall])
    np.testing.assert_array_equal(read_keyframes([first, tall], crop=True)[1], tall[20:60])
