"""Synthetic scenes with velocity ambiguity, for the distance indexing paper's comparison with time indexing.

The keyframes determine neither an object's speed between them, nor the side to which its trajectory curves.
"""

from pathlib import Path

import numpy as np

from framer.data.clip_dataset import Sample
from framer.data.config import DatasetConfig
from framer.data.shots.random_motion import sample_affine_motion
from framer.data.shots.scene_objects import ObjectPart, SceneObject, render_ground_truth_motion, render_scene
from framer.data.shots.textures import sample_blob_mask, sample_photo_texture
from framer.data.shots.video_pool import SCENE_TIMES, read_photo, split_held_out
from framer.data.triplet_dataset import TripletDataset, jitter_distance_map, pack_triplet
from framer.media.discovery import IMAGE_SUFFIXES, find_files
from framer.utils.errors import FramerError

# The standard deviations of the displacements, as fractions of the image's side.
BACKGROUND_DISPLACEMENT_STD = 0.06
OBJECT_DISPLACEMENT_STD = 0.11
# The deviations from uniform, straight motion at time 0.5, as fractions of the displacement.
MAX_DISTANCE_OFFSET = 0.25
TRAJECTORY_OFFSET_STD = 0.2
# The fraction of scenes in which all objects have one speed profile, so that training includes uniform distance maps.
SHARED_SPEED_FRACTION = 0.5


class NonuniformTripletDataset(TripletDataset):
    """The initial flow of each sample is zero, since an accurate one would leak the true trajectories."""

    def __init__(self, config: DatasetConfig, photo_directory: Path) -> None:
        self.config = config
        self.size = (config.flow.crop, config.flow.crop)
        files = find_files(photo_directory, IMAGE_SUFFIXES)
        if len(files) < 2:
            raise FramerError(f"{photo_directory} must be a directory with at least 2 photographs, not {len(files)}")
        self.photos = [[read_photo(file) for file in split] for split in split_held_out(files)]  # indexed by held_out

    def generate_scene(self, rng: np.random.Generator, held_out: bool) -> list[SceneObject]:
        """Return a background, followed by one or two foreground objects."""
        side_length = self.config.flow.crop
        distance_offsets = rng.uniform(-MAX_DISTANCE_OFFSET, MAX_DISTANCE_OFFSET, rng.integers(2, 4))
        if rng.random() < SHARED_SPEED_FRACTION:
            distance_offsets[:] = distance_offsets[0]
        objects = []
        for index, distance_offset in enumerate(distance_offsets):
            is_background = index == 0
            center = rng.uniform(0.25, 0.75, 2) * side_length
            radius = rng.uniform(0.12, 0.25) * side_length
            displacement_std = BACKGROUND_DISPLACEMENT_STD if is_background else OBJECT_DISPLACEMENT_STD
            motion = sample_affine_motion(rng, center, displacement_std * side_length, 0.05)
            mask = None if is_background else sample_blob_mask(rng, side_length, center, radius)
            texture = sample_photo_texture(rng, self.photos[held_out], side_length)
            dx, dy, _ = (motion(0) - motion(1)) @ [*center, 1]
            trajectory_offset = rng.normal(0, TRAJECTORY_OFFSET_STD) * np.array([-dy, dx])  # perpendicular
            parts = [ObjectPart(motion, mask)]
            objects.append(
                SceneObject(texture, parts, distance_offset=distance_offset, trajectory_offset=trajectory_offset)
            )
        return objects

    def get_sample(self, index: int, held_out: bool = False) -> Sample:
        rng = np.random.default_rng([self.config.seed, held_out, index])
        objects = self.generate_scene(rng, held_out)
        time, reference_time = rng.choice(SCENE_TIMES, 2).tolist()
        if time == reference_time or rng.random() < 0.5:  # the first iteration's reference is the start frame
            reference_time = 0
        times = (time, reference_time)
        motions = np.stack([render_ground_truth_motion(objects, t) for t in times])
        distances = np.stack([jitter_distance_map(rng, motion[..., 4]) for motion in motions])
        if self.config.flow.index == "time":
            distances[0], distances[1] = times
        frames = [render_scene(objects, t) for t in (0, 1, *times)]
        flows = motions[0, ..., :4]
        return pack_triplet(frames, distances, initial_flow=0 * flows, flows=flows)
