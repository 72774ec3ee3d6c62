"""Helpers that write small datasets and run `framer benchmark` on them."""

import json

import numpy as np
from PIL import Image

from framer.cli.main import main
from tests.scenes import make_texture

CROSSFADE_OPTIONS = "--model crossfade --gap 2 --metrics psnr"


def make_sliding_frames(frame_count, seed=0, size=(48, 32)):
    """Return a texture that moves left by one pixel per frame."""
    width, height = size
    panorama = make_texture(width + frame_count, height, seed)
    return np.stack([panorama[:, index : index + width] for index in range(frame_count)])


def make_constant_frames(*levels, size=(16, 16)):
    """Return one uniform gray frame per level."""
    width, height = size
    return np.stack([np.full((height, width, 3), level, np.uint8) for level in levels])


def save_frames(directory, frames, name_template="{}.png"):
    directory.mkdir(parents=True)
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(directory / name_template.format(index))


def make_benchmark_arguments(dataset, root, output_directory, options):
    positional_arguments = [dataset, str(root)] if root else [dataset]
    return ["benchmark", *positional_arguments, "-o", str(output_directory), *options.split()]


def write_runs_file(directory, runs):
    """Return the option that selects a new --runs file. `runs` maps labels to options."""
    (directory / "runs.yaml").write_text(json.dumps({"runs": runs}, ensure_ascii=False), encoding="utf-8")
    return f"--runs {directory / 'runs.yaml'}"


def read_frames(directory):
    return np.stack([Image.open(path) for path in sorted(directory.glob("*.png"))])


def run_benchmark(dataset, root, output_directory, options):
    """Return the content of report.json."""
    assert main(make_benchmark_arguments(dataset, root, output_directory, options)) == 0
    return json.loads((output_directory / "report.json").read_text())
