"""Released checkpoints on the command line."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from framer.cli.main import main
from framer.evaluation.speed.reference_backbones import make_reference_interpolator
from tests.flow.baselines.released import make_backbone, make_checkpoint_tensors
from tests.scenes import compute_pixel_error, make_texture
from tests.training.runs import ROOT


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    """A directory with a RIFE checkpoint and one Vimeo90K septuplet."""
    root = tmp_path_factory.mktemp("released")
    torch.save(make_checkpoint_tensors("RIFE-4.26"), root / "flownet.pkl")
    sequence_directory = root / "vimeo/sequences/00001/0001"
    sequence_directory.mkdir(parents=True)
    (root / "vimeo/sep_testlist.txt").write_text("00001/0001\n")
    panorama = make_texture(90, 64, blob_size=16)
    for number, left in enumerate((0, 4, 5, 6, 7, 7, 8), start=1):
        Image.fromarray(panorama[:, left : left + 80]).save(sequence_directory / f"im{number}.png")
    return root


def read_image(path):
    return np.array(Image.open(path))


def test_no_align_matches_reference_implementation(data_root, tmp_path):
    start, end = (data_root / f"vimeo/sequences/00001/0001/im{number}.png" for number in (1, 7))
    command = f"interpolate {start} {end} -o {tmp_path}/out --frames 3 --model {data_root} --no-align --dtype float32"
    assert main([*command.split(), "--device", "cpu"]) == 0
    middle = read_image(sorted((tmp_path / "out").glob("*.png"))[1])
    expected = make_reference_interpolator(make_backbone("RIFE-4.26"))(read_image(start), read_image(end), 0.5)
    assert compute_pixel_error(middle, expected).max() <= 1


def test_vimeo90k_protocol_scores_ground_truth_and_uniform_distance_maps(data_root, tmp_path):
    runs = tmp_path / "runs.yaml"
    runs.write_text((ROOT / "configs/backbones/vimeo90k.yaml").read_text().replace(",lpips,niqe", ""))
    command = f"benchmark vimeo90k {data_root}/vimeo -o {tmp_path}/report --model {data_root} --runs {runs}"
    assert main(command.split()) == 0
    reports = [json.loads(file.read_text()) for file in tmp_path.glob("report/*/report.json")]
    assert len({report["metrics"]["psnr"] for report in reports}) == 2


def test_speed_command_reports_no_difference_from_reference(data_root, capsys):
    assert main(f"speed backbones {data_root} ifrnet --size 64x64 --pairs 1 --dtype float32 --device cpu".split()) == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[4] for row in rows] == ["0.00", "0.00"]
    assert main(["speed", "backbones", "draft"]) == 1
