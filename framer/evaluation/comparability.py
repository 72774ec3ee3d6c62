"""The reasons why a run's scores cannot be compared with the paper's."""

from pathlib import Path

from framer.diffusion.settings import AUTOPILOT_CONTROL_SCALE, DRAG_CONTROL_SCALE, PRESETS
from framer.evaluation.datasets import BenchmarkDataset
from framer.evaluation.methods import InterpolationMethod
from framer.evaluation.protocol import Protocol
from framer.flow.checkpoint_paths import has_framer_metadata
from framer.interpolators.registry import BACKBONE_MODEL_TYPE

# The paper has results for each autopilot mode, and names no seed. The other two have their own messages.
EXEMPT_OPTIONS = ("seed", "autopilot", "matcher", "detail")


def list_dataset_caveats(dataset: BenchmarkDataset, clip_count: int) -> list[str]:
    protocol = dataset.protocol
    caveats = []
    if protocol.clips not in (None, clip_count):
        caveats.append(f"it has {clip_count} clips, and {protocol.title} has {protocol.clips}")
    return caveats + list(filter(None, (dataset.order_caveat, protocol.caveat)))


def list_method_caveats(method: InterpolationMethod, protocol: Protocol) -> list[str]:
    """Return each setting of `method` that departs from the way the paper runs such a model."""
    if method.is_baseline:
        return []
    spec = method.model_spec
    caveats = []
    if method.tracker not in (None, "cotracker"):
        caveats.append(f"it uses --tracks {method.tracker}, and the paper uses CoTracker")
    if method.true_distances:
        caveats.append("it receives ground-truth distance maps (--true-distances)")
    if spec.options.get("matcher") not in (None, "sift"):
        caveats.append(f"it uses --matcher {spec.options['matcher']}, and the paper uses SIFT")
    if method.is_stochastic:
        caveats += _list_sampler_caveats(method, protocol)
    is_aligned = spec.options.get("align", True) and not method.true_distances
    if (
        spec.entry.model_type is BACKBONE_MODEL_TYPE
        and is_aligned
        and not has_framer_metadata(Path(spec.entry.weights))
    ):
        caveats.append("it aligns the keyframes before the published network runs (use --no-align)")
    return caveats


def _list_sampler_caveats(method: InterpolationMethod, protocol: Protocol) -> list[str]:
    """Every option that is not known to be the paper's is a caveat, so a new option needs no entry here."""
    spec = method.model_spec
    paper_values = {
        "steps": PRESETS["paper"].steps,
        "control_scale": DRAG_CONTROL_SCALE if method.tracker else AUTOPILOT_CONTROL_SCALE,
        "control_steps": (0, PRESETS["paper"].steps),
        "work_size": tuple(protocol.size or ()),
    }
    options = spec.entry.model_type.options_class.from_dict(spec.options)
    caveats = []
    for name in options.get_non_default_values():
        value = getattr(options, name)
        if name not in EXEMPT_OPTIONS and value != paper_values.get(name):
            separator = "x" if name == "work_size" else ":"
            text = separator.join(map(str, value)) if isinstance(value, tuple) else value
            caveats.append(f"--{name.replace('_', '-')} {text} is not the paper's setting")
    if getattr(options, "detail", False):
        caveats.append("it restores detail from the keyframes, and the paper does not (use --no-detail)")
    return caveats
