"""Conditions other than trajectories, from `framer prepare` through training to inference."""

import json

import cv2
import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors.numpy import load_file

import framer
from framer.cli.main import main
from framer.data import prepared_dataset, preprocessing
from framer.data.videos import read_frames
from framer.diffusion import conditions
from framer.diffusion.conditions import get_condition
from framer.diffusion.svd.pipeline import FramerPipeline
from framer.training.stages import make_dataset
from framer.utils.errors import FramerError
from tests.training.runs import (
    CPU,
    TINY_DIRECTORY,
    load_model_weights,
    make_batch,
    make_objective_and_batch,
    make_stage_config,
    save_video,
    train_stage,
)

CONDITIONS_KEY = "architecture.controlnet.conditions"
COLOR_CONDITION = """
from framer.diffusion.conditions.base import Condition

class Colors(Condition):
    channels = 3

    def load_extractor(self, device):
        return lambda frames: frames // 64 * 64

CONDITION = Colors()
"""


class InProcessWorker:
    """Replaces `SubprocessWorker`, whose startup would dominate these tests."""

    def __init__(self, timeout):
        pass

    def call(self, function, *arguments):
        return function(*arguments)

    def close(self):
        pass


@pytest.fixture(autouse=True)
def decode_in_process(monkeypatch):
    for module in (preprocessing, prepared_dataset):
        monkeypatch.setattr(module, "SubprocessWorker", InProcessWorker)


def make_square_clip(tops, height=32):
    """Return [T, height, 32, 3]: a yellow square of 8 pixels on gray, at columns 4 to 11 and at the rows `tops`."""
    frames = np.full((len(tops), height, 32, 3), 60, np.uint8)
    for frame, top in zip(frames, tops, strict=True):
        frame[top : top + 8, 4:12] = (255, 220, 40)
    return frames


def draw_edges(entry, height=32):
    return get_condition("edges").draw_map(torch.from_numpy(entry.copy()), height, 32)[:, 0].numpy()


def run_prepare(tmp_path, *options, source="videos"):
    if not (tmp_path / "videos").exists():
        save_video(tmp_path / "videos/square.mp4", list(make_square_clip([10, 11, 12])))
    arguments = f"{tmp_path / source} -o {tmp_path / 'data'} --tracker opencv --size 32x32 --frames 3 --interval 1"
    status = main(["prepare", *arguments.split(), *options])
    AcceleratorState._reset_state(reset_partial_state=True)
    return status


def sample_latents(pipeline, **arguments):
    start, end = make_square_clip([4, 20])
    generator = torch.Generator().manual_seed(0)
    settings = {"width": 32, "height": 32, "num_frames": 3, "num_inference_steps": 1, "output_type": "latent"}
    return pipeline(start, end, autopilot=False, generator=generator, **settings, **arguments).frames


@pytest.fixture(scope="module")
def edge_model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("edges")
    train_stage(2, directory, f"{CONDITIONS_KEY}=[edges]", "optimizer.lr=1e-2", "gradient_checkpointing=false")
    return directory / "model"


def test_edge_map_outlines_square_at_height_that_is_no_multiple_of_8():
    entry = get_condition("edges").load_extractor(CPU)(make_square_clip([18], height=30))
    (edges,) = draw_edges(entry, height=30)
    rows, columns = edges.nonzero()
    assert edges.shape == (30, 32)
    assert np.unique(edges).tolist() == [0, 255]
    assert [rows.min(), rows.max(), columns.min(), columns.max()] == pytest.approx([18, 25, 4, 11], abs=1)
    assert not edges[20:24, 6:10].any()


@pytest.mark.parametrize("background", [0, 255])
def test_line_drawing_is_taken_as_edge_map(background):
    strokes = cv2.circle(np.zeros((32, 32), np.uint8), (12, 16), 7, 255)
    frames = np.dstack([strokes ^ background] * 3)[None]
    assert np.array_equal(draw_edges(get_condition("edges").read_control_video(frames, CPU))[0], strokes)


def test_filled_shape_on_black_is_outlined():
    frames = cv2.circle(np.zeros((32, 32, 3), np.uint8), (16, 16), 8, (255, 255, 255), -1)[None]
    (edges,) = draw_edges(get_condition("edges").read_control_video(frames, CPU))
    assert edges.any()
    assert not edges[12:21, 12:21].any()


def test_prepare_adds_edges_to_existing_dataset_and_training_flips_them(tmp_path, monkeypatch):
    assert run_prepare(tmp_path, "--cache", "--base", "tiny") == 0
    (clip_file,) = (tmp_path / "data").rglob("*.safetensors")
    before = load_file(clip_file)
    config = make_stage_config(2, tmp_path / "run", f"data.path={tmp_path / 'data'}", f"{CONDITIONS_KEY}=[edges]")
    with pytest.raises(FramerError, match="--conditions edges"):
        make_objective_and_batch(config)

    monkeypatch.setattr(preprocessing.ClipExtractor, "_track_and_encode", None)  # the stored tensors must be reused
    assert run_prepare(tmp_path, "--cache", "--base", "tiny", "--conditions", "edges") == 0
    assert run_prepare(tmp_path, "--cache", "--base", "tiny") == 0  # the dataset keeps its conditions
    after = load_file(clip_file)
    assert after.keys() == {*before, "condition.edges"}
    assert all(before[key].tobytes() == after[key].tobytes() for key in before)

    frames = read_frames(tmp_path / "videos/square.mp4", range(3), (32, 32))
    expected = np.stack([cv2.Canny(frame, 100, 200) for frame in frames])
    dataset = make_dataset(config, CPU)
    dataset.add_conditions(["edges"], CPU)
    batch = make_batch(dataset, range(6))
    is_flipped = [not np.array_equal(latents, before["latents"][0]) for latents in batch["latents"].numpy()]
    assert set(is_flipped) == {False, True}
    for entry, flip in zip(batch["condition.edges"].numpy(), is_flipped, strict=True):
        assert np.array_equal(draw_edges(entry), expected[:, :, ::-1] if flip else expected)


def test_prepare_rejects_unknown_condition(tmp_path, capsys):
    assert run_prepare(tmp_path, "--conditions", "depth") != 0
    assert "edges, trajectories" in capsys.readouterr().err
    assert not (tmp_path / "data").exists()


def test_prepare_stores_captions_of_csv(tmp_path):
    (tmp_path / "list.csv").write_bytes(b'Caption,video\n"a square, caf\xe9",square.mp4\n,missing.mp4\n')
    assert run_prepare(tmp_path, "--videos", str(tmp_path / "videos"), source="list.csv") == 0
    assert json.loads((tmp_path / "data/captions.json").read_bytes()) == {"square.mp4": "a square, caf\ufffd"}


def test_encoded_scenes_reverse_edges_in_odd_epochs(tmp_path):
    dataset = make_dataset(make_stage_config(2, tmp_path, "data.scene_count=1"), CPU)
    dataset.add_conditions(["edges"], CPU)
    frames = dataset.generate_scene(0, held_out=False)[0].render_frames(3)
    expected = np.stack([cv2.Canny(frame, 100, 200) for frame in frames])
    assert np.array_equal(draw_edges(dataset.get_sample(0)["condition.edges"]), expected)
    assert np.array_equal(draw_edges(dataset.get_sample(1)["condition.edges"]), expected[::-1])


def test_each_subset_of_two_conditions_is_equally_likely(tmp_path):
    config = make_stage_config(2, tmp_path, f"{CONDITIONS_KEY}=[trajectories,edges]")
    objective, _ = make_objective_and_batch(config, sample_count=1)
    seeds = torch.arange(600)
    batch = {"seed": seeds, "tracks": torch.ones(600, 1, 1, 2), "condition.edges": torch.ones(600, 1, 4, 32).byte()}
    maps = objective._draw_control_maps(batch, [torch.Generator().manual_seed(seed) for seed in seeds.tolist()])
    subsets = maps["trajectories"].flatten(1).bool().any(1) + 2 * maps["edges"].flatten(1).bool().any(1)
    assert (subsets.bincount() / 600).tolist() == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3], abs=0.06)


def test_added_condition_leaves_trained_controlnet_unchanged():
    pipeline = FramerPipeline.from_checkpoint("tiny")
    tracks = [[(8, 8), (20, 16), (8, 24)]]
    expected = sample_latents(pipeline, tracks=tracks)
    with pytest.raises(FramerError, match="trained on edges"):
        sample_latents(pipeline, control_frames=make_square_clip([4, 4, 20]))
    pipeline.controlnet.set_conditions(["trajectories", "edges"])
    assert torch.equal(sample_latents(pipeline, tracks=tracks, control_frames=make_square_clip([4, 4, 20])), expected)


def test_edge_model_depends_on_control_frames_and_rejects_drags(edge_model_directory):
    pipeline = FramerPipeline.from_checkpoint(edge_model_directory)
    first, second = (sample_latents(pipeline, control_frames=make_square_clip([4, top, 20])) for top in (4, 20))
    assert not torch.equal(first, second)
    with pytest.raises(FramerError, match="trained on trajectories"):
        sample_latents(pipeline, tracks=[[(8, 8), (8, 24)]])


def test_control_option_reaches_edge_model(edge_model_directory, tmp_path):
    model = framer.load(edge_model_directory, device="cpu")
    results = []
    for top in (4, 20):
        save_video(tmp_path / f"{top}.mp4", list(make_square_clip([4, top, 20])))
        options = {"control": tmp_path / f"{top}.mp4", "steps": 1, "detail": False}
        results.append(model.interpolate(*make_square_clip([4, 20]), 3, **options))
    assert not np.array_equal(*results)


def test_new_condition_needs_only_one_file(tmp_path, monkeypatch):
    (tmp_path / "colors.py").write_text(COLOR_CONDITION)
    monkeypatch.setattr(conditions, "__path__", [*conditions.__path__, str(tmp_path)])
    assert run_prepare(tmp_path, "--conditions", "colors") == 0
    overrides = [f"data.path={tmp_path / 'data'}", f"{CONDITIONS_KEY}=[colors]", "gradient_checkpointing=false"]
    weights = train_stage(2, tmp_path / "run", *overrides)
    assert weights["controlnet.controlnet_cond_embedding_colors.conv_in.weight"].shape == (4, 3, 3, 3)
    pipeline = FramerPipeline.from_checkpoint(tmp_path / "run/model")
    first, second = (sample_latents(pipeline, control_frames=make_square_clip([4, top, 20])) for top in (4, 20))
    assert not torch.equal(first, second)


def test_edge_model_differs_from_trajectory_model_only_in_its_embedding(edge_model_directory):
    tiny_names = load_model_weights(TINY_DIRECTORY).keys()
    expected = {name.replace("cond_embedding.", "cond_embedding_edges.") for name in tiny_names}
    assert load_model_weights(edge_model_directory).keys() == expected


@pytest.mark.parametrize(
    ("stage", "overrides", "message"),
    [
        (2, "architecture.controlnet.conditioning_channels=4", "conditioning_channels"),
        (2, "architecture.controlnet.bogus=1", "bogus"),
        (2, "architecture.unet.layers_per_block=2", "layers_per_block"),
        (2, "architecture.vae.layers_per_block=1", "vae"),
        (2, "architecture.controlnet=3", "architecture.controlnet"),
        (2, f"{CONDITIONS_KEY}=[depth]", "edges, trajectories"),
        (2, f"{CONDITIONS_KEY}=edges", "must be a list"),
        (1, f"{CONDITIONS_KEY}=[edges]", "conditions"),  # stage 1 would not train the new embedding
        (1, "init=null base=tiny architecture.unet.bogus=1", "architecture.unet.bogus"),
        (1, "init=null base=tiny architecture.unet.block_out_channels=[32]", "architecture.unet is invalid"),
    ],
)
def test_architecture_key_that_cannot_take_effect_is_refused(tmp_path, stage, overrides, message):
    with pytest.raises(FramerError, match=message):
        train_stage(stage, tmp_path, *overrides.split())
    assert not (tmp_path / "model").exists()
