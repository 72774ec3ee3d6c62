"""The options of Wan and the other text-conditioned base models. torch is not imported, so invalid values fail fast."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from framer.diffusion.settings import DiffusionOptions, Preset
from framer.flow.settings import MotionOptions
from framer.utils.errors import FramerError
from framer.utils.fingerprints import compute_file_digest
from framer.utils.options import Flag, declare_option

WAN_MODEL_ID = "Wan-AI/Wan2.1-VACE-1.3B-diffusers"
MAX_PROMPT_LENGTH = 4000  # in characters; the text encoder reads only the first 512 tokens
FILE_OPTIONS = ("lora", "control")


@dataclass(frozen=True)
class VideoPreset:
    """A sampler configuration. The defaults are those of diffusers' pipelines."""

    steps: int = 50
    from_draft: float | None = None
    guided_fraction: float = 1  # of the steps that run; the later ones have no classifier-free guidance
    cache_interval: int = 1  # the transformer runs once in this many steps, and its output is extrapolated in between


VIDEO_PRESETS = {
    "paper": VideoPreset(),
    "fast": VideoPreset(steps=20, from_draft=0.9, guided_fraction=1 / 3, cache_interval=2),
}


def _declare_shared_option(name: str, **replacement: Any) -> Any:
    """Return a field with the flag of `DiffusionOptions.name`, and with its default unless `default` is passed."""
    default, flag = DiffusionOptions.get_flags()[name]
    return declare_option(replacement.get("default", default), flag)


@dataclass(frozen=True)
class VideoOptions(MotionOptions):
    """The options of a diffusers video pipeline in Python, on the command line and in the studio. See docs/wan.md."""

    title = "wan"
    prompt: str | None = declare_option(None, Flag("a description of the clip", metavar="TEXT"))
    negative_prompt: str | None = declare_option(None, Flag("what the clip should not show", metavar="TEXT"))
    control: str | os.PathLike[str] | None = _declare_shared_option("control")
    preset: str | Preset = declare_option(
        "paper", Flag("the sampler: paper (the pipeline's 50 steps) or fast", choices=tuple(VIDEO_PRESETS))
    )
    steps: int | None = declare_option(None, Flag("denoising steps (default: 50, or 20 for fast)", int, "N"))
    lora: str | os.PathLike[str] | None = _declare_shared_option("lora")
    from_draft: float | None = _declare_shared_option("from_draft")
    seed: int = _declare_shared_option("seed")
    guidance: float | None = declare_option(
        None, Flag("classifier-free guidance scale; 1 disables it (default: 5 for Wan, 3 for LTX)", float, "G")
    )
    control_scale: float | None = declare_option(
        None, Flag("scale of VACE's context branch; 0 only disables trajectory heatmaps (default: 1)", float, "S")
    )
    work_size: tuple[int, int] | None = _declare_shared_option("work_size")
    detail: bool = _declare_shared_option("detail")
    drag_release: float | None = _declare_shared_option("drag_release")
    # Called with the index and the latents of each step. An exception raised from it cancels sampling.
    on_step: Callable[[int, Any], None] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        # The shared options have the same ranges. The preset may be SVD's, so `get_video_preset` checks it on use.
        shared_values = DiffusionOptions.select_fields(vars(self))
        DiffusionOptions(**{name: value for name, value in shared_values.items() if value is not None})
        for name in ("prompt", "negative_prompt"):
            text = getattr(self, name)
            if text is not None and not (isinstance(text, str) and len(text) <= MAX_PROMPT_LENGTH):
                raise FramerError(f"{name} must be a string of at most {MAX_PROMPT_LENGTH} characters")

    def get_video_preset(self) -> VideoPreset:
        if not isinstance(self.preset, str) or self.preset not in VIDEO_PRESETS:
            raise FramerError(f"preset must be {' or '.join(VIDEO_PRESETS)} for this model, not {self.preset!r}")
        return VIDEO_PRESETS[self.preset]

    @property
    def step_count(self) -> int:
        return self.steps or self.get_video_preset().steps

    def get_non_default_values(self) -> dict[str, Any]:
        """Identify the adapter and the control video by the digests of their content instead of by their paths."""
        values = super().get_non_default_values()
        return values | {
            name: compute_file_digest(Path(values[name]).expanduser()) for name in FILE_OPTIONS if name in values
        }
