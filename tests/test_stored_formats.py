"""Files that earlier commits wrote still open, and their training runs resume. See fixtures/README.md."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

import framer
from framer.cli.main import main
from framer.control.drags import read_drags
from framer.diffusion.settings import BUILT_IN_MODELS
from framer.migrations.flow_weights import migrate_state_dict
from framer.studio.projects import ProjectStore
from framer.studio.render_jobs import RenderJob
from framer.training.checkpoints import read_checkpoint_metadata
from tests.training.runs import PREPARE_OPTIONS, find_changed_keys, load_model_weights, train_stage

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
RELEASE_0_1 = "9b7696f"
RELEASE_0_2 = "386f523"
COMMIT_C88AFFD = "c88affd"
KEYFRAME_FILES = ("start.png", "end.png")


@pytest.fixture
def extract_archive(tmp_path, monkeypatch):
    """A function that extracts a commit's archive into the working directory, which its paths are relative to."""
    monkeypatch.chdir(tmp_path)

    def extract_archive(commit):
        with tarfile.open(FIXTURE_DIRECTORY / f"{commit}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")

    return extract_archive


def resume_run(run_name, *overrides):
    """Run `framer train` with the run's own config, and return the exit code."""
    return main(["train", f"{run_name}/config.yaml", *overrides])


def get_checkpoint_path(run_name, step):
    return Path(run_name, f"checkpoints/step-{step:08d}.safetensors")


def test_drags_file_opens(extract_archive):
    extract_archive(RELEASE_0_1)
    (motion_control,) = read_drags(Path("drags.json"), (96, 64), 1, 3).segments
    drag, pin = motion_control.trajectories
    assert drag.tolist() == [[40, 30], [36, 24], [32, 30]]
    assert pin[0].tolist() == [80, 50]
    assert len(motion_control.regions) == 1

    options = ["--frames", "3", "--drags", "drags.json", "--save-tracks", "saved.json"]
    assert main(["interpolate", *KEYFRAME_FILES, "-o", "frames", *options]) == 0
    stored = json.loads(Path("drags.json").read_text())
    saved = json.loads(Path("saved.json").read_text())
    assert saved["ease"] == stored["ease"]
    assert saved["regions"][0]["curve"] == stored["regions"][0]["curve"]


def test_prepared_data_accepts_new_videos(extract_archive):
    extract_archive(RELEASE_0_1)
    stored_index = json.loads(Path("prepared/index.json").read_text())
    shutil.copyfile("videos/1.mp4", "videos/3.mp4")
    Path("videos").rename("moved")
    assert main(["prepare", "moved", "-o", "prepared", *PREPARE_OPTIONS]) == 0
    assert json.loads(Path("prepared/index.json").read_text()) == stored_index | {"3.mp4": stored_index["1.mp4"]}


def test_prepared_cache_trains_with_tiny_0_1(extract_archive):
    extract_archive(RELEASE_0_1)
    weights = train_stage(1, Path("run"), "data.path=prepared", "init=tiny", "steps=1")
    expected = train_stage(1, Path("explicit"), "data.path=prepared", "init=tiny-0.1", "steps=1")
    torch.testing.assert_close(weights, expected)


@pytest.mark.parametrize("model_name", ["crossfade", "flow"])
def test_benchmark_directory_resumes(extract_archive, model_name):
    extract_archive(RELEASE_0_1)
    directory = Path(f"benchmark-{model_name}")
    command = ["benchmark", "scenes", "-o", str(directory), "--model", model_name, "--metrics", "psnr,ssim"]
    assert main([*command, "--clips", "1", "--gap", "4"]) == 1  # its stored settings differ
    assert main([*command, "--clips", "2"]) == 0
    assert len(list(directory.glob("frames/*"))) == 2


def test_diffusion_model_metadata_opens(extract_archive):
    extract_archive(RELEASE_0_1)
    shutil.copytree(BUILT_IN_MODELS["tiny-0.1"], "model")
    shutil.copyfile("run-controlnet/model/framer.json", "model/framer.json")
    config = framer.FramerPipeline.from_checkpoint("model").config
    assert list(config.trained_size) == [32, 32]
    assert config.trained_frames == 3


@pytest.mark.parametrize(
    ("commit", "run_name"),
    [
        (RELEASE_0_1, "run-flow"),
        (COMMIT_C88AFFD, "run-backbone"),
        (COMMIT_C88AFFD, "run-amt-s"),
        (COMMIT_C88AFFD, "run-ema-vfi"),
    ],
)
def test_flow_weights_load_and_interpolate(extract_archive, commit, run_name):
    extract_archive(commit)
    frames = framer.load(f"{run_name}/model", device="cpu").interpolate(*KEYFRAME_FILES, 3)
    assert frames.shape == (3, 64, 96, 3)
    if run_name in ("run-flow", "run-backbone"):  # the others' weights are zero
        start, middle, _ = frames.astype(int)
        assert np.abs(middle[:, 8:-12] - start[:, 12:-8]).mean() < 5  # the keyframes are 8 pixels of a pan apart


@pytest.mark.parametrize(
    ("commit", "run_name"),
    [(RELEASE_0_1, "run-controlnet"), (RELEASE_0_1, "run-flow"), (COMMIT_C88AFFD, "run-finetune")],
)
def test_step_checkpoint_loads_as_model(extract_archive, commit, run_name):
    extract_archive(commit)
    model = framer.load(get_checkpoint_path(run_name, 1), device="cpu", steps=1, work_size=(32, 32), detail=False)
    assert model.interpolate(*KEYFRAME_FILES, 3).shape == (3, 64, 96, 3)


def test_adapter_loads_and_changes_output(extract_archive):
    extract_archive(COMMIT_C88AFFD)
    model = framer.load("tiny", lora="run-lora/model", steps=2, work_size=(32, 32), detail=False)
    assert not np.array_equal(model.interpolate(*KEYFRAME_FILES, 3), model.interpolate(*KEYFRAME_FILES, 3, lora=None))


@pytest.mark.parametrize(
    ("commit", "run_name"),
    [
        (RELEASE_0_1, "run-controlnet"),
        (RELEASE_0_1, "run-flow"),
        (RELEASE_0_2, "run-controlnet"),
        (RELEASE_0_2, "run-finetune"),
        (COMMIT_C88AFFD, "run-backbone"),
        (COMMIT_C88AFFD, "run-finetune"),
        (COMMIT_C88AFFD, "run-amt-s"),
        (COMMIT_C88AFFD, "run-ema-vfi"),
        (COMMIT_C88AFFD, "run-lora"),
    ],
)
def test_training_run_resumes_with_weights_and_optimizer_state(extract_archive, commit, run_name):
    extract_archive(commit)
    stored = migrate_state_dict(load_file(get_checkpoint_path(run_name, 1)))
    assert resume_run(run_name, "steps=2", "seed=99") == 1
    for steps in (2, 3):  # from the stored checkpoint, and then from the one that the current code saved
        assert resume_run(run_name, f"steps={steps}") == 0

    resumed = load_file(get_checkpoint_path(run_name, 2))
    assert resumed.keys() == stored.keys()
    assert read_checkpoint_metadata(get_checkpoint_path(run_name, 3))["progress"] == {"step": 3, "samples": 3}
    for key in stored:
        if key.startswith("step/"):  # AdamW's step count
            assert resumed[key] == 2, key
        elif key.startswith("weight/"):
            assert (resumed[key] - stored[key]).abs().max() < 0.02, key  # one small update


@pytest.mark.parametrize("commit", [RELEASE_0_1, RELEASE_0_2])
def test_run_started_from_earlier_tiny_exports_its_frozen_unet(extract_archive, commit):
    extract_archive(commit)
    assert resume_run("run-controlnet") == 0
    expected = load_model_weights(BUILT_IN_MODELS["tiny-0.1"])
    changed_keys = find_changed_keys(expected, load_model_weights(Path("run-controlnet/model")))
    assert all(key.startswith("controlnet.") for key in changed_keys)


def test_flow_stage_of_release_0_1_resumes_as_draft_and_keeps_config(extract_archive):
    extract_archive(RELEASE_0_1)
    stored_config = Path("run-flow/config.yaml").read_text()
    assert resume_run("run-flow") == 0
    assert yaml.safe_load(Path("run-flow/config.yaml").read_text())["stage"] == "draft"
    assert Path("run-flow/config-0.1.yaml").read_text() == stored_config


def test_run_resumes_with_path_of_removed_flow_0_2_file(extract_archive):
    extract_archive(RELEASE_0_2)
    assert resume_run("run-finetune", "init=framer/flow/weights/flow-0.2.safetensors") == 0


def test_best_checkpoint_exports_same_weights(extract_archive):
    extract_archive(COMMIT_C88AFFD)
    weights_path = Path("run-backbone/model/flow.safetensors")
    expected = migrate_state_dict(load_file(weights_path.rename("stored.safetensors")))
    assert resume_run("run-backbone") == 0
    torch.testing.assert_close(load_file(weights_path), expected, rtol=0, atol=0)


def test_studio_project_opens(extract_archive):
    extract_archive(COMMIT_C88AFFD)
    store = ProjectStore(Path("studio"))
    (summary,) = store.list_summaries()
    project = store.get_project(summary["id"])
    content = project.read()
    assert content["name"] == "Pan"
    assert len(content["steps"]) == 2
    assert content["missing"] == []
    state = content["steps"][content["current"]].state
    assert [image.name for image in state.images] == list(KEYFRAME_FILES)
    assert state.segments == [{"tracks": [[[40, 30], [32, 30]]]}]

    (job_directory,) = project.list_job_directories()
    record = RenderJob(job_directory).read_record()
    assert record.status == "done"
    assert record.state.settings.frames == 3


def test_marker_file_allows_overwriting_only_unmodified_frames(extract_archive):
    command = ["interpolate", *KEYFRAME_FILES, "-o", "frames", "--frames", "4"]
    extract_archive(COMMIT_C88AFFD)
    shutil.copyfile("start.png", "frames/frame_00001.png")
    assert main(command) == 1

    extract_archive(COMMIT_C88AFFD)
    assert main(command) == 0
    assert len(list(Path("frames").glob("frame_*"))) == 4
