"""The diffusion model's settings and their validation. torch is not imported, so invalid values fail immediately."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from framer.flow.settings import MotionOptions
from framer.utils.errors import FramerError, check_number
from framer.utils.fingerprints import compute_file_digest
from framer.utils.options import Flag, declare_option, parse_size, parse_step_range

RELEASED_MODEL_ID = "wwen1997/framer_512x320"
BASE_MODEL_ID = "stabilityai/stable-video-diffusion-img2vid-xt"
FIRST_TINY = "tiny-0.1"  # still shipped, for the runs, caches and adapters that were made with it
BUILT_IN_MODELS = {name: Path(__file__).parent / name for name in ("tiny", FIRST_TINY)}
TRAINED_SIZE = (512, 320)
TRAINED_FRAME_COUNT = 14

MAX_SAMPLED_FRAMES = 128
MAX_STEPS = 1000
DRAG_CONTROL_SCALE = 1.0
AUTOPILOT_CONTROL_SCALE = 0.5

# The 10-step schedule that Align Your Steps (Sabour et al., 2024) optimized for SVD.
ALIGN_YOUR_STEPS_SIGMAS = (700, 54.5, 15.886, 7.977, 4.248, 1.789, 0.981, 0.403, 0.173, 0.034)
MIN_SIGMA = ALIGN_YOUR_STEPS_SIGMAS[-1]
TURBO_SIGMAS = (700, 15.886, 4.248, 0.981)  # four of those; lower noise levels affect only fine detail


class SigmaRange(NamedTuple):
    """A closed interval of noise levels."""

    low: float
    high: float

    def contains(self, sigma: float) -> bool:
        return self.low <= sigma <= self.high


FULL_SIGMA_RANGE = SigmaRange(0, math.inf)
EMPTY_SIGMA_RANGE = SigmaRange(math.inf, 0)


@dataclass(frozen=True)
class Preset:
    """A sampler configuration, with the paper's as the default. The field names are part of stored run signatures."""

    steps: int = 30
    order: int = 1  # 1 is Euler's method, 2 is DPM-Solver++(2M)
    schedule: tuple[float, ...] | None = None  # noise levels, resampled to `steps`; None uses the model's scheduler
    guided: tuple[float, float] = FULL_SIGMA_RANGE  # the interval of noise levels with classifier-free guidance
    controlled_above: float = 0  # the ControlNet runs above this noise level
    distilled: bool = False  # whether it requires a LoRA adapter that was distilled for `schedule`

    def __post_init__(self) -> None:
        check_number("Preset.order", self.order, 1, 2, integer=True)
        if self.schedule is None:
            return
        is_decreasing = all(high > low for high, low in pairwise((math.inf, *self.schedule, 0)))
        if not is_decreasing or len(self.schedule) < 2:
            raise FramerError(
                f"Preset.schedule must be two or more positive, strictly decreasing noise levels, not {self.schedule}"
            )

    def resolve_step_count(self, requested: int | None) -> int:
        """Return `requested`, or the preset's step count if it is None."""
        if self.distilled and requested not in (None, self.steps):
            raise FramerError(f"the preset is distilled for {self.steps} steps, but steps={requested}")
        return self.steps if requested is None else requested


PRESETS = {
    "paper": Preset(),
    # Guidance helps only at intermediate noise levels (Kynkäänniemi et al., 2024). Below 1.5, the motion is determined.
    "fast": Preset(steps=10, order=2, schedule=ALIGN_YOUR_STEPS_SIGMAS, guided=(3, 100), controlled_above=1.5),
    "turbo": Preset(steps=4, schedule=TURBO_SIGMAS, guided=EMPTY_SIGMA_RANGE, distilled=True),
}
MISSING_TURBO_LORA_MESSAGE = (
    "the turbo preset needs a distilled adapter: train one with configs/distill.yaml, and pass it as --lora"
)
MISSING_CONDITION_MESSAGE = (
    "control requires a ControlNet that is trained on edges or another video condition: "
    "train one as docs/conditions.md describes, or use --model wan"
)


def get_preset(preset: str | Preset) -> Preset:
    """Look up a preset by its name. A `Preset` is returned unchanged."""
    if isinstance(preset, Preset):
        return preset
    if preset not in PRESETS:
        raise FramerError(f"preset must be one of {', '.join(PRESETS)}, not {preset!r}")
    return PRESETS[preset]


def resolve_control_steps(control_steps: tuple[int, int] | None, step_count: int) -> range:
    """Validate the half-open interval `control_steps`, and return its step indices. None selects all steps."""
    check_number("steps", step_count, 1, MAX_STEPS, integer=True)
    if control_steps is None:
        return range(step_count)
    start, stop = control_steps
    check_number("the start of the controlled steps (control_steps)", start, 0, step_count - 1, integer=True)
    check_number("the end of the controlled steps (control_steps)", stop, start + 1, integer=True)
    return range(start, min(stop, step_count))


def get_sdedit_start_step(strength: float, step_count: int) -> int:
    """Return the step at which SDEdit starts, so that the fraction `strength` of the steps runs, and at least one."""
    check_number("the SDEdit strength (from_draft)", strength, 0, 1)
    return step_count - max(1, round(strength * step_count))


@dataclass(frozen=True)
class AutopilotSettings:
    """The parameters of Algorithm 1, with the paper's values (section 4.1), and the switches for its ablations.

    Attributes:
        points: m, the number of matches that are tracked.
        search_radius: r1 of equations 3 and 4, in pixels of the sampled size.
        consistency_radius: r2, the threshold of the bidirectional consistency check, in the same pixels.
        feature_block: The index of the UNet up block whose output is tracked on. The default, the second to last,
            follows section 3.3; appendix A says "second".
        update: False keeps the tracks straight: the ablation "w/o traj. updating".
        bidirectional: False skips the consistency check: the ablation "w/o bi-directional".
    """

    points: int = 5
    search_radius: float = 5
    consistency_radius: float = 3
    feature_block: int = -2
    update: bool = True
    bidirectional: bool = True

    def __post_init__(self) -> None:
        check_number("the number of autopilot points", self.points, 1, 256, integer=True)
        check_number("search_radius", self.search_radius, 1, 32)
        check_number("consistency_radius", self.consistency_radius, 0)


# The values of --autopilot, as overrides of `AutopilotSettings`.
AUTOPILOT_MODES = {"full": {}, "no-check": {"bidirectional": False}, "no-update": {"update": False}, "off": {}}


@dataclass(frozen=True)
class DiffusionOptions(MotionOptions):
    """The diffusion model's options in Python, on the command line and in the studio. See docs/python.md."""

    title = "diffusion"
    preset: str | Preset = declare_option(
        "paper", Flag("the sampler: paper, fast, or for SVD also turbo (distilled)", choices=tuple(PRESETS))
    )
    steps: int | None = declare_option(
        None, Flag("denoising steps (default: for paper, 30 with SVD and 50 with Wan)", int, "N")
    )
    lora: str | os.PathLike[str] | None = declare_option(
        None, Flag("a LoRA adapter's directory or file", metavar="PATH")
    )
    from_draft: float | None = declare_option(
        None, Flag("SDEdit: start from the flow model's frames, and run this fraction of the steps", float, "STRENGTH")
    )
    seed: int = declare_option(0, Flag("seed of the noise", int, "N"))
    guidance: float = declare_option(
        3.0,
        Flag("classifier-free guidance scale, for SVD of the last frame; 1 disables it; Wan defaults to 5", float, "G"),
    )
    control: str | os.PathLike[str] | None = declare_option(
        None, Flag("a video of the whole clip, for an edge ControlNet or VACE to follow", metavar="VIDEO")
    )
    control_scale: float | None = declare_option(
        None, Flag("scale of the ControlNet residuals (default: 1 for drags, 0.5 for autopilot)", float, "S")
    )
    control_steps: tuple[int, int] | None = declare_option(
        None, Flag("run the ControlNet in steps A to B-1 only (default: the preset's)", parse_step_range, "A:B")
    )
    work_size: tuple[int, int] | None = declare_option(
        None,
        Flag("sample at about this area, in the images' aspect ratio (default: the trained size)", parse_size, "WxH"),
    )
    detail: bool = declare_option(True, Flag("do not transfer the keyframes' detail to the generated frames"))
    autopilot: str | bool | AutopilotSettings = declare_option(
        "full", Flag("without drags: the paper's method or an ablation", choices=tuple(AUTOPILOT_MODES))
    )
    autopilot_points: int = declare_option(
        AutopilotSettings.points, Flag("number of matches that autopilot tracks, m", int, "N")
    )
    search_radius: float = declare_option(
        AutopilotSettings.search_radius, Flag("autopilot's search radius r1, in pixels", float, "N")
    )
    consistency_radius: float = declare_option(
        AutopilotSettings.consistency_radius, Flag("autopilot's consistency threshold r2, in pixels", float, "N")
    )
    feature_block: int = declare_option(
        AutopilotSettings.feature_block, Flag("index of the UNet up block that autopilot tracks on", int, "N")
    )
    drag_release: float | None = declare_option(
        None, Flag("dual-clock drags: hold the dragged objects until this fraction of the steps", float, "FRACTION")
    )
    # Called with the index and the latents of each step. An exception raised from it cancels sampling.
    on_step: Callable[[int, Any], None] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.get_autopilot_settings()  # validates the autopilot options
        resolve_control_steps(self.control_steps, self.step_count)
        if self.from_draft is not None:
            get_sdedit_start_step(self.from_draft, self.step_count)
        if self.lora is not None and not Path(self.lora).expanduser().exists():
            raise FramerError(f"lora must be an adapter's file or directory, but {self.lora} does not exist")
        is_path = isinstance(self.control, str | os.PathLike)
        if self.control is not None and not (is_path and Path(self.control).expanduser().exists()):
            raise FramerError(f"control must be a video or a directory of frames, but {self.control} does not exist")
        if self.drag_release is not None:
            check_number("drag_release", self.drag_release, 0, 1)
        check_number("seed", self.seed, 0, 2**63 - 1, integer=True)
        check_number("guidance", self.guidance, 1)
        if self.control_scale is not None:
            check_number("control_scale", self.control_scale, 0)
        for side_length in self.work_size or ():
            check_number("each side of work_size", side_length, 8, 2048, integer=True)

    @property
    def step_count(self) -> int:
        return get_preset(self.preset).resolve_step_count(self.steps)

    def get_autopilot_settings(self) -> AutopilotSettings | bool:
        """Return the `autopilot` argument of `FramerPipeline`: its settings, or False if it is disabled."""
        if isinstance(self.autopilot, AutopilotSettings):
            return self.autopilot
        settings = AutopilotSettings(
            self.autopilot_points,
            self.search_radius,
            self.consistency_radius,
            self.feature_block,
            **AUTOPILOT_MODES.get(str(self.autopilot), {}),
        )
        return False if self.autopilot in (False, "off") else settings

    def get_non_default_values(self) -> dict[str, Any]:
        """Identify the adapter and the control video by the digests of their content instead of by their paths."""
        values = super().get_non_default_values()
        for name in ("lora", "control"):
            if name in values:
                values[name] = compute_file_digest(Path(values[name]).expanduser())
        return values
