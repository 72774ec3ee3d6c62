"""Random layered scenes that contain the difficult cases of frame interpolation.

These are articulated limbs, thin and small fast objects, motion blur, flat color, line art, repetitive patterns, static
overlays, and changes of lighting and shape. Numeric literals are the parameters of the sampling distributions, and
lengths are fractions of the frame `size`.
"""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from framer.data.shots import textures
from framer.data.shots.random_motion import (
    AffineMotion,
    compose_motions,
    sample_affine_motion,
    sample_log_uniform,
    sample_smooth_noise,
)
from framer.data.shots.scene_objects import ObjectPart, SceneObject

TextureSampler = Callable[[], np.ndarray]  # returns a new texture in the scene's style

STYLE_PROBABILITIES = {"photo": 0.84, "cartoon": 0.1, "sketch": 0.06}
SMALL_MOTION_PROBABILITY = 0.35  # motion as between consecutive video frames, rather than between distant keyframes
BLURRED_BACKGROUND_PROBABILITY = 0.15
OVERLAY_PROBABILITY = 0.12
# The probabilities of the occluders that are static in the world.
BLOB_OCCLUDER_PROBABILITY = 0.25
FENCE_PROBABILITY = 0.12
FOLIAGE_PROBABILITY = 0.08
# The cumulative probabilities of an articulated object's mutually exclusive changes of appearance.
MORPH_THRESHOLD = 0.1
SHADING_THRESHOLD = 0.35
SOFT_BLOB_THRESHOLD = 0.42


def generate_scene(rng: np.random.Generator, photos: Sequence[np.ndarray], size: int) -> list[SceneObject]:
    """Return the objects of a scene of `size` x `size` pixels, from back to front, textured from uint8 RGB `photos`."""
    style = rng.choice(list(STYLE_PROBABILITIES), p=list(STYLE_PROBABILITIES.values()))
    outline_color = textures.sample_color(rng) // 4
    paper_color = 255 - textures.sample_color(rng) // 8 if style == "sketch" else None
    has_small_motion = rng.random() < SMALL_MOTION_PROBABILITY
    motion_scale = sample_log_uniform(rng, 0.08, 0.6) if has_small_motion else rng.uniform(0.4, 1.1)
    shutter = rng.choice([0, 0, rng.uniform(0.03, 0.3)]) if style == "photo" else 0

    def sample_texture() -> np.ndarray:
        if style == "photo":
            return textures.sample_photo_texture(rng, photos, size)
        return textures.sample_cartoon_texture(rng, size, outline_color, paper_color)

    translation_std = motion_scale * size * rng.choice([0, 0.04, 0.08, 0.16])
    rotation_std = motion_scale * rng.choice([0, 0.03, 0.15]) if translation_std else 0
    camera_motion = sample_affine_motion(rng, np.full(2, size / 2), translation_std, rotation_std)

    background = sample_texture()
    if rng.random() < BLURRED_BACKGROUND_PROBABILITY:  # The blur ranges from defocus to a textureless background.
        blur_size = int(sample_log_uniform(rng, 3, size))
        background = cv2.blur(background, (blur_size, blur_size))
    deformation = sample_smooth_noise(rng, size, 3, translation_std * rng.choice([0, 0.15]))
    objects = [SceneObject(background, [ObjectPart(camera_motion)], deformation)]

    for _ in range(rng.choice([1, 2, 2, 3, 4])):
        parent_motion = camera_motion if rng.random() < 0.5 else None
        articulated = _sample_articulated_object(rng, sample_texture, size, motion_scale, parent_motion)
        articulated.outline_color = None if style == "photo" else outline_color
        objects.append(articulated)
    for _ in range(rng.choice([0, 0, 1, 3])):
        objects.append(_sample_small_object(rng, sample_texture, size, motion_scale))

    occluder_samplers = [
        (BLOB_OCCLUDER_PROBABILITY, lambda: textures.sample_blob_mask(rng, size, rng.uniform(0, size, 2), 0.4 * size)),
        (FENCE_PROBABILITY, lambda: textures.sample_fence_mask(rng, size)),
        (FOLIAGE_PROBABILITY, lambda: textures.sample_foliage_mask(rng, size)),
    ]
    for probability, sample_mask in occluder_samplers:
        if rng.random() < probability:
            depth_index = rng.choice([1, 1, len(objects)])  # Just in front of the background, or in front of all.
            objects.insert(depth_index, _sample_occluder(rng, sample_texture, sample_mask(), camera_motion))

    for scene_object in objects:
        scene_object.shutter = shutter
    if rng.random() < OVERLAY_PROBABILITY:
        objects.append(_sample_static_overlay(rng, size))
    return objects


def _sample_articulated_object(
    rng: np.random.Generator,
    sample_texture: TextureSampler,
    size: int,
    motion_scale: float,
    parent_motion: AffineMotion | None,
) -> SceneObject:
    """Sample a rotating, deforming body with limbs, each of which is a kinematic chain of one or two segments."""
    center = rng.uniform(0.2, 0.8, 2) * size
    radius = sample_log_uniform(rng, 0.055, 0.32) * size
    translation_std = motion_scale * size * rng.uniform(0.02, 0.2)
    rotation_std = motion_scale * rng.uniform(0, 0.6)
    body_motion = sample_affine_motion(rng, center, translation_std, rotation_std)
    if parent_motion:
        body_motion = compose_motions(parent_motion, body_motion)

    def sample_body_mask() -> np.ndarray:
        return textures.sample_blob_mask(rng, size, center, radius)

    parts = [ObjectPart(body_motion, sample_body_mask())]
    for _ in range(rng.choice([0, 2, 3, 4, 5])):
        angle = rng.uniform(0, 2 * np.pi)
        thickness = radius * sample_log_uniform(rng, 0.06, 0.6)
        is_behind_body = rng.random() < 0.4
        joint = center + 0.6 * radius * np.array([np.cos(angle), np.sin(angle)])
        limb_motion = body_motion
        for _ in range(rng.integers(1, 3)):
            angle += rng.normal(0, 0.6)
            tip = joint + radius * rng.uniform(0.6, 1.4) * np.array([np.cos(angle), np.sin(angle)])
            limb_motion = compose_motions(limb_motion, sample_affine_motion(rng, joint, 0, 0.75 * motion_scale**0.7))
            segment = ObjectPart(limb_motion, textures.draw_line_mask(size, joint, tip, thickness))
            parts.insert(0 if is_behind_body else len(parts), segment)
            joint = tip
            thickness *= 0.75

    cell_count = int(rng.integers(3, 9))
    texture = sample_texture()
    deformation_std = motion_scale * rng.uniform(0, 0.3) * size / cell_count
    scene_object = SceneObject(texture, parts, sample_smooth_noise(rng, size, cell_count, deformation_std))

    variant = rng.random()
    if variant < MORPH_THRESHOLD:
        scene_object.end_texture = cv2.addWeighted(texture, 0.3, sample_texture(), 0.7, 0)
        scene_object.parts = [ObjectPart(body_motion, mask=sample_body_mask(), end_mask=sample_body_mask())]
    elif variant < SHADING_THRESHOLD:  # A change of lighting or of the surface, as on fur and cloth.
        shading_cell_count = int(sample_log_uniform(rng, 3, 50))
        shading = sample_smooth_noise(rng, size, shading_cell_count, 35 * motion_scale, channels=1)
        scene_object.end_texture = cv2.add(texture, cv2.merge([shading] * 3), dtype=cv2.CV_8U)
    elif variant < SOFT_BLOB_THRESHOLD:  # A glow or a shadow.
        soft_mask = cv2.GaussianBlur(sample_body_mask(), (0, 0), rng.uniform(0.1, 0.4) * radius)
        scene_object.texture = textures.make_solid_texture(textures.sample_color(rng), size)
        scene_object.parts = [ObjectPart(body_motion, soft_mask)]
    return scene_object


def _sample_small_object(
    rng: np.random.Generator, sample_texture: TextureSampler, size: int, motion_scale: float
) -> SceneObject:
    """Sample a disc or a thin line whose displacement exceeds its own size."""
    center = rng.uniform(0.15, 0.85, 2) * size
    radius = sample_log_uniform(rng, 0.008, 0.04) * size
    tip = center + rng.choice([0, 1]) * rng.normal(0, 0.2 * size, 2)
    is_disc = np.all(tip == center)
    mask = textures.draw_line_mask(size, center, tip, thickness=radius * (2 if is_disc else 0.5))
    texture = sample_texture() if rng.random() < 0.4 else textures.make_solid_texture(textures.sample_color(rng), size)
    motion = sample_affine_motion(rng, center, 0.16 * size * motion_scale**0.5, 0.5 * motion_scale)
    return SceneObject(texture, [ObjectPart(motion, mask)])


def _sample_occluder(
    rng: np.random.Generator, sample_texture: TextureSampler, mask: np.ndarray, camera_motion: AffineMotion
) -> SceneObject:
    """Sample an object that is static in the world and nearer than the background, so that it shows parallax."""
    parallax = rng.uniform(1, 2)
    part = ObjectPart(lambda time: camera_motion(0.5 + parallax * (time - 0.5)), mask)
    return SceneObject(sample_texture(), [part])


def _sample_static_overlay(rng: np.random.Generator, size: int) -> SceneObject:
    """Sample captions and bars in black, white or a random color."""
    colors = np.array([[0, 0, 0], [255, 255, 255], textures.sample_color(rng)], np.uint8)
    texture = textures.make_solid_texture(rng.choice(colors), size)
    return SceneObject(texture, [ObjectPart(lambda time: np.eye(3), textures.sample_overlay_mask(rng, size))])
