"""Print the CPU time and the peak memory of `framer prepare` at several clip counts, for docs/conditions.md."""

import argparse
import os
import shutil
import sys
import tempfile
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np

from framer.data.prepared_format import PreparedDirectory, PreprocessConfig
from framer.media.video import write_frames
from framer.utils.files import read_json

CONFIG = PreprocessConfig()
FRAMES_PER_CLIP = CONFIG.get_frame_indices(0).stop
PAN_DISTANCE = 64  # in pixels


def write_panning_video(path: Path, clip_count: int) -> None:
    """Write one shot of a texture that pans back and forth by one pixel per frame."""
    noise = np.random.default_rng(0).integers(0, 256, (20, 36, 3), np.uint8)
    texture = cv2.resize(noise, (CONFIG.width + PAN_DISTANCE, CONFIG.height), interpolation=cv2.INTER_CUBIC)
    offsets = islice(cycle([*range(PAN_DISTANCE), *range(PAN_DISTANCE, 0, -1)]), clip_count * FRAMES_PER_CLIP)
    write_frames(path, (texture[:, offset : offset + CONFIG.width].copy() for offset in offsets), Fraction(25))


def measure_prepare(video_directory: Path, options: list[str]) -> tuple[int, float, float]:
    """Return the clip count, the CPU seconds of all processes, and the peak memory of the largest in MB (on Linux)."""
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, "-m", "framer", "prepare", str(video_directory), "-o", output_directory, *options]
        _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
        if status:
            sys.exit(f"{' '.join(command)} failed")
        index = read_json(PreparedDirectory(Path(output_directory)).index_file)
    return sum(map(len, index.values())), usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other options are passed to `framer prepare`.")
    parser.add_argument("--clips", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--one-video", action="store_true", help="use one long video instead of one video per clip")
    args, options = parser.parse_known_args()
    print("| clips | CPU time (s) | peak memory (MB) |\n| --- | --- | --- |")
    for clip_count in args.clips:
        with tempfile.TemporaryDirectory() as directory:
            first_video = Path(directory, "0.mp4")
            write_panning_video(first_video, clip_count if args.one_video else 1)
            for index in range(1, 1 if args.one_video else clip_count):
                shutil.copyfile(first_video, first_video.with_stem(str(index)))
            print("| {} | {:.1f} | {:.0f} |".format(*measure_prepare(Path(directory), options)), flush=True)


if __name__ == "__main__":
    main()
