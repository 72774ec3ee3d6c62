"""`framer speed backbones`: times each baseline network in Framer against its reference implementation."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from framer.evaluation.markdown import format_table_header, format_table_row
from framer.evaluation.speed.reference_backbones import make_reference_interpolator
from framer.evaluation.speed.scene import generate_moving_scene
from framer.flow.baselines import BASELINE_NETWORKS
from framer.flow.baselines.prewarped import PrewarpedBackbone
from framer.flow.loading import create_backbone, load_backbone
from framer.interpolators.flow import BackboneModel
from framer.interpolators.interface import KeyframeInterval
from framer.interpolators.model_spec import ModelSpec
from framer.interpolators.registry import BACKBONE_MODEL_TYPE
from framer.media.resizing import Size
from framer.utils.errors import FramerError

MidpointInterpolator = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (start, end) -> the frame at time 0.5

COLUMNS = ("backbone", "reference", "--no-align", "speed-up", "mean difference (8-bit levels)", "aligned")


def measure_backbone_speed(
    names: Sequence[str], size: Size, pair_count: int, device: torch.device, dtype: torch.dtype
) -> Iterator[str]:
    """Yield the lines of a Markdown table. Each of `names` is a checkpoint, or a network to run with random weights."""
    backbones = [_load_baseline(name) for name in names]
    images = list(generate_moving_scene(size, pair_count + 2))  # The first pair is a warm-up.
    dtype_name = str(dtype).removeprefix("torch.")
    yield f"Seconds for the middle frame of a {size[0]}x{size[1]} pair on {device}; Framer runs in {dtype_name}"
    yield "\n" + format_table_header(COLUMNS)
    for name, backbone in zip(names, backbones, strict=True):
        implementations = _make_implementations(backbone, device, dtype)
        durations, differences = [], []
        for start, end in pairwise(images):  # Interleaved, so that background load affects all implementations alike.
            frames = []
            for interpolate in implementations:
                start_time = time.perf_counter()
                frames.append(interpolate(start, end))
                durations.append(time.perf_counter() - start_time)
            reference_frame, unaligned_frame, _ = frames
            differences.append(np.abs(reference_frame.astype(int) - unaligned_frame).mean())
        durations_by_pair = np.reshape(durations, (-1, len(implementations)))
        reference, unaligned, aligned = np.median(durations_by_pair[1:], axis=0)
        label = f"{name}, random weights" if name in BASELINE_NETWORKS else name
        time_cells = f"{reference:.3f}", f"{unaligned:.3f}", f"{reference / unaligned:.1f}x"
        yield format_table_row([label, *time_cells, f"{np.mean(differences):.2f}", f"{aligned:.3f}"])


def _load_baseline(name: str) -> PrewarpedBackbone:
    backbone = None
    if name in BASELINE_NETWORKS:
        torch.manual_seed(0)
        backbone = create_backbone(name).eval()
    elif (model_spec := ModelSpec(name)).entry.model_type is BACKBONE_MODEL_TYPE:
        backbone = load_backbone(Path(model_spec.fetch_weights()))
    if not isinstance(backbone, PrewarpedBackbone):
        raise FramerError(f"NAME must be one of {', '.join(BASELINE_NETWORKS)} or a checkpoint of one, not {name!r}")
    return backbone


def _make_implementations(
    backbone: PrewarpedBackbone, device: torch.device, dtype: torch.dtype
) -> list[MidpointInterpolator]:
    """Return the reference implementation, Framer with `align=False`, and Framer with `align=True`."""
    model = BackboneModel(backbone, dtype)
    model.to(device)
    reference_interpolator = make_reference_interpolator(backbone)

    def run_reference(start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return reference_interpolator(start, end, 0.5)

    def run_model(configured_model: BackboneModel, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        interval = KeyframeInterval(lambda: start, lambda: end, in_video=True)
        return configured_model.prepare_interval(interval).render_frame(0.5)

    return [run_reference, *(partial(run_model, model.with_options(align=align)) for align in (False, True))]
