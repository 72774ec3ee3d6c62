import cv2
import numpy as np
import pytest

from framer.perception.scene_cuts import is_scene_cut
from tests.scenes import load_photograph, make_texture


@pytest.mark.parametrize("blob_size", [8, 12, 30])
@pytest.mark.parametrize("seed", range(4))
def test_is_scene_cut_distinguishes_unrelated_image_from_fast_pan(seed, blob_size):
    scene = make_texture(480, 240, seed, blob_size)
    assert is_scene_cut(scene[:, :320], make_texture(320, 240, seed + 50, blob_size))
    assert not any(is_scene_cut(scene[:, :320], scene[:, shift : shift + 320]) for shift in (30, 80, 120))


def test_is_scene_cut_distinguishes_black_frame_from_brightness_change():
    image = load_photograph(320, 240)
    assert not is_scene_cut(image, image // 2)
    assert is_scene_cut(image, np.zeros_like(image))


@pytest.mark.parametrize(
    "content", [np.s_[30:-30], np.s_[:, 40:-40], np.s_[:, 110:-110]], ids=["letterbox", "4:3", "portrait"]
)
@pytest.mark.parametrize("black_level", [0, 16])
def test_is_scene_cut_ignores_black_bars(content, black_level):
    def add_bars(image):
        frame = np.full_like(image, black_level)
        frame[content] = image[content]
        return frame

    scene = load_photograph(340, 240)
    first = add_bars(scene[:, :320])
    assert is_scene_cut(first, add_bars(make_texture(320, 240, blob_size=14)))
    assert not is_scene_cut(first, add_bars(scene[:, 12:332]))


@pytest.mark.parametrize(("degrees", "zoom"), [(25, 1), (70, 1.1), (0, 1.7)])
def test_is_scene_cut_is_false_for_large_rotation_or_zoom(degrees, zoom):
    image = make_texture(480, 360, blob_size=9)
    transform = cv2.getRotationMatrix2D((240, 180), degrees, zoom)
    transformed = cv2.warpAffine(image, transform, (480, 360), borderMode=cv2.BORDER_REFLECT)
    assert not is_scene_cut(image, transformed)


@pytest.mark.parametrize("seed", range(3))
def test_is_scene_cut_is_false_for_pose_change_over_defocused_background(seed):
    def render_subject(background_seed, angle):
        background = cv2.GaussianBlur(make_texture(320, 180, background_seed, blob_size=20), (0, 0), 8)
        mask = cv2.ellipse(np.zeros((180, 320), np.uint8), (160, 95), (40, 70), angle, 0, 360, 1, -1)
        pattern = np.uint8(255) * (make_texture(320, 180, abs(angle), blob_size=6)[..., :1] > 128)
        return np.where(mask[..., None], pattern, background)

    assert not is_scene_cut(render_subject(seed, -35), render_subject(seed, 30))
    assert is_scene_cut(render_subject(seed, -35), render_subject(seed + 10, 30))
