"""The options of the flow models. This module does not import torch, so invalid options fail fast."""

from dataclasses import dataclass
from pathlib import Path

from framer.perception.matching import MATCHERS
from framer.utils.errors import check_number
from framer.utils.options import Flag, ModelOptions, declare_option

WEIGHTS_NAME = "flow.safetensors"  # the file in the directory of a trained model
MOTION_WEIGHTS_NAME = "motion.safetensors"  # that of a motion estimator, which is optional
WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"  # of the built-in models


@dataclass(frozen=True)
class MotionOptions(ModelOptions):
    """Options of classical motion estimation."""

    title = "motion"
    matcher: str | None = declare_option(
        None,
        Flag(
            "the feature matcher: dino downloads DINOv2, and auto uses it for still images if it is available "
            "(default: auto for a released backbone and where --model auto selects flow, else sift)",
            choices=(*MATCHERS, "auto"),
        ),
    )


@dataclass(frozen=True)
class BackboneOptions(MotionOptions):
    """Options of the models that run a `Backbone`."""

    title = "backbones"
    align: bool = declare_option(
        True, Flag("run the backbone as published, on unwarped keyframes at their original size")
    )
    iterations: int | None = declare_option(
        None, Flag("the iteration count per frame of a [D,R] backbone (default: 2)", int, "N")
    )
    flow_source: str = declare_option(
        "network",
        Flag("what estimates the motion; classical is slower, and runs on the CPU", choices=("network", "classical")),
    )
    flow_scale: float | None = declare_option(
        None,
        Flag("the processing resolution, as a fraction of the frame's (default: at most 1024x540 pixels)", float, "S"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.flow_scale is not None:
            check_number("flow_scale", self.flow_scale, 0.05, 1)
        if self.iterations is not None:
            check_number("iterations", self.iterations, 1, 16, integer=True)
