import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import framer
from framer.flow.settings import WEIGHTS_DIRECTORY
from framer.interpolators.registry import MODELS
from framer.utils.errors import FramerError
from tests.retiming.videos import make_panning_frames

ROOT = Path(__file__).parents[2]
TRAJECTORY = [[20, 30], [30, 20], [28, 30]]


def to_batch(frames):
    return torch.from_numpy(np.stack(frames)) / 255


@pytest.fixture(scope="module")
def frames():
    return list(make_panning_frames([0, 4, 8], (96, 64)))


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([TRAJECTORY]),
        json.dumps({"tracks": [TRAJECTORY]}),
        json.dumps([{"x": x, "y": y} for x, y in TRAJECTORY]),
    ],
    ids=["trajectories", "a drags file", "coord_str"],
)
def test_interpolate_node_matches_python_api(comfy, frames, text):
    mask = torch.zeros(1, 64, 96)
    mask[0, 40:60, 60:90] = 1
    model, keyframes = (
        comfy.run_node("LoadModel", model="flow"),
        {"start": to_batch(frames[:1]), "end": to_batch(frames[2:])},
    )
    output = comfy.run_node(
        "Interpolate", model=model, **keyframes, frames=4, tracks=text, ease="in", masks=mask, mask_curves="out"
    )
    regions = [{"mask": mask[0].numpy(), "curve": "out"}]
    expected = framer.load("flow").interpolate(frames[0], frames[2], 4, [TRAJECTORY], ease="in", regions=regions)
    assert torch.equal(output, to_batch(expected))
    assert comfy.progress == [(1, 4), (2, 4), (3, 4), (4, 4)]


def test_interpolate_node_treats_batch_as_keyframes(comfy, frames):
    output = comfy.run_node(
        "Interpolate", model=comfy.run_node("LoadModel", model="draft"), start=to_batch(frames), frames=3
    )
    assert torch.equal(output[::2], to_batch(frames))


def test_retime_node_matches_stream_and_returns_frame_rate(comfy, frames):
    model = comfy.run_node("LoadModel", model="draft")
    output, rate = comfy.run_node("Retime", model=model, images=to_batch(frames), factor=1, input_fps=10, fps=30)
    assert (len(output), rate, comfy.progress[-1]) == (9, 30, (3, 3))
    assert torch.equal(output, to_batch(list(framer.load("draft").stream(frames, 3))))


def test_draw_tracks_node_marks_eased_positions(comfy):
    drawn = comfy.run_node("DrawTracks", images=torch.zeros(3, 64, 96, 3), tracks="[[[10, 30], [90, 30]]]", ease="in")
    dot_positions = [frame[26].sum(-1).nonzero().float().mean().item() for frame in drawn]  # above the line
    assert dot_positions == pytest.approx([10, 30, 90], abs=0.6)


def test_options_node_passes_options_to_model(comfy):
    keyframes = list(make_panning_frames([0, 4], (64, 64)))
    loaded = comfy.run_node("LoadModel", model="tiny")
    assert comfy.run_node("DiffusionOptions", model=loaded).options == {}
    model = comfy.run_node("DiffusionOptions", model=loaded, steps=" 2", seed=7, detail=False, work_size="64x64")
    output = comfy.run_node("Interpolate", model=model, start=to_batch(keyframes), frames=3)
    expected = framer.load("tiny").interpolate(*keyframes, 3, steps=2, seed=7, detail=False)
    assert torch.equal(output, to_batch(expected))


def test_wan_options_node_takes_a_prompt_but_no_path(comfy):
    widgets = comfy.nodes["FramerWanOptions"].INPUT_TYPES()["optional"]
    assert widgets["prompt"][1]["multiline"]
    assert "control" not in widgets
    loaded = comfy.run_node("LoadModel", model="draft")
    model = comfy.run_node("WanOptions", model=loaded, prompt="a cat\njumps", control="secret.mp4")
    assert model.options == {"prompt": "a cat\njumps"}


@pytest.mark.parametrize(("name", "node"), [("tiny", "Interpolate"), ("draft", "Interpolate"), ("draft", "Retime")])
def test_interruption_stops_node_early(comfy, frames, name, node):
    model, comfy.interrupt_at = comfy.run_node("LoadModel", model=name), 2
    inputs = {"start": to_batch(frames[:2]), "frames": 50} if node == "Interpolate" else {"images": to_batch(frames)}
    with pytest.raises(comfy.InterruptError):
        comfy.run_node(node, model=model, **inputs)
    assert len(comfy.progress) <= 1


def test_model_frees_vram_and_is_offloaded_after_error(comfy, frames, monkeypatch):
    model, moves = comfy.run_node("LoadModel", model="flow"), []
    comfy.device = torch.device("cuda")
    monkeypatch.setattr(
        model.interpolator, "to", lambda device: moves.append((device.type, len(comfy.free_memory_calls)))
    )
    with pytest.raises(FramerError, match="a start and an end"):
        comfy.run_node("Interpolate", model=model, start=to_batch(frames[:1]))
    assert moves == [("cuda", 1), ("cpu", 1)]


def test_checkpoints_load_only_from_model_directories(comfy):
    (comfy.models / "framer").mkdir(parents=True)
    shutil.copy(WEIGHTS_DIRECTORY / "flow.safetensors", comfy.models / "framer" / "custom.safetensors")
    (comfy.models / "framer" / "notes.txt").touch()
    names = comfy.nodes["FramerLoadModel"].INPUT_TYPES()["required"]["model"][0]
    assert names == [*MODELS, "framer/custom.safetensors"]
    assert comfy.run_node("LoadModel", model=names[-1]).interpolator.spec.entry.summary == "a trained model"
    with pytest.raises(FramerError, match="was not found in models/framer"):
        comfy.run_node("LoadModel", model=str(WEIGHTS_DIRECTORY / "flow.safetensors"))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"tracks": "[[1, 2"}, "tracks is not valid JSON"),
        ({"tracks": '{"regions": [{"curve": "in", "mask": "secret.png"}]}'}, "expected only trajectories"),
        ({"masks": torch.ones(3, 64, 96), "mask_curves": "in\nout"}, "2 lines for 3 masks"),
        ({"ease": "slow"}, "a timing curve must be"),
    ],
)
def test_invalid_node_input_raises_descriptive_error(comfy, frames, inputs, message):
    with pytest.raises(FramerError, match=message):
        comfy.run_node(
            "Interpolate", model=comfy.run_node("LoadModel", model="draft"), start=to_batch(frames[:2]), **inputs
        )


@pytest.mark.parametrize("file", sorted(ROOT.glob("example_workflows/*.json")), ids=lambda file: file.stem)
def test_example_workflows_match_node_inputs(comfy, file):
    framer_nodes = [node for node in json.loads(file.read_bytes())["nodes"] if node["type"].startswith("Framer")]
    assert len(framer_nodes) >= 2
    for node in framer_nodes:
        inputs = {
            k: declaration
            for group in comfy.nodes[node["type"]].INPUT_TYPES().values()
            for k, declaration in group.items()
        }
        assert {node_input["name"] for node_input in node["inputs"]} <= inputs.keys()
        widgets = [
            declaration for declaration in inputs.values() if declaration[0] not in ("IMAGE", "MASK", "FRAMER_MODEL")
        ]
        values = [
            value for value in node["widgets_values"] if value != "fixed"
        ]  # the frontend adds this widget after a seed
        for (widget_type, *_), value in zip(widgets, values, strict=True):
            types = {"INT": int, "FLOAT": int | float, "STRING": str, "BOOLEAN": bool}
            assert value in widget_type if isinstance(widget_type, list) else isinstance(value, types[widget_type])


def test_clone_loads_as_custom_node_without_changing_sys_path(tmp_path):
    clone = tmp_path / "custom_nodes" / "Framer"
    shutil.copytree(ROOT / "framer", clone / "framer", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copy(ROOT / "__init__.py", clone)
    program = f"""
import runpy, sys
from unittest.mock import Mock
sys.modules.update({{"folder_paths": Mock(models_dir="models"), "comfy": Mock(), "comfy.utils": Mock()}})
before = list(sys.path)
assert "FramerInterpolate" in runpy.run_path({str(clone / "__init__.py")!r})["NODE_CLASS_MAPPINGS"]
assert sys.path == before and sys.modules["framer.api"].__file__.startswith({str(clone)!r})
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)
