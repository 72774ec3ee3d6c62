"""Evaluation protocols: how clips are extracted from a dataset, and the paper's results on them."""

from dataclasses import dataclass, field
from pathlib import Path

from framer.utils.errors import FramerError, check_number
from framer.utils.files import read_config

PROTOCOL_DIRECTORY = Path(__file__).parent / "protocols"
PROTOCOL_NAMES = sorted(path.stem for path in PROTOCOL_DIRECTORY.glob("*.yaml"))
FIELD_CHOICES = {
    "layout": ("folder", "davis", "ucf101", "vimeo", "scenes"),
    "fit": ("crop", "linear-crop", "squash"),
    "look": ("plain", "swapped", "varied", "hanging"),
    "lpips": ("vgg", "alex"),
}
MIN_SIDE, MAX_SIDE = 16, 8192


@dataclass
class Protocol:
    """The schema of a protocol's YAML file.

    Attributes:
        title: The dataset's name in reports.
        layout: The directory structure of the dataset, or "scenes" for synthetic scenes.
        gap: The index of the end keyframe, so a clip has `gap + 1` frames.
        step: The temporal stride in the source.
        size: The width and height of the clips. None keeps the source's size.
        fit: How frames are resized: a center crop, a center crop resized in linear light, or a non-uniform scaling.
        look: The variant of the synthetic scenes.
        lpips: The network on which the `lpips` metric is computed.
        clips: The number of clips in the paper's evaluation.
        caveat: The reason why no run is comparable with the paper's results, if there is one.
        paper: The paper's results on all intermediate frames, by method and then by metric.
        paper_middle: The paper's results on the middle frame.
    """

    title: str = "Your clips"
    layout: str = "folder"
    gap: int = 8
    step: int = 1
    size: list[int] | None = None
    fit: str = "crop"
    look: str = "varied"
    lpips: str = "vgg"
    clips: int | None = None
    caveat: str | None = None
    paper: dict[str, dict[str, float]] = field(default_factory=dict)
    paper_middle: dict[str, dict[str, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for key, choices in FIELD_CHOICES.items():
            if getattr(self, key) not in choices:
                raise FramerError(f"{key} must be one of {', '.join(choices)}, not {getattr(self, key)!r}")
        check_number("gap", self.gap, 2, 127)
        check_number("step", self.step, 1)
        if self.clips is not None:
            check_number("clips", self.clips, 1)
        if self.size is not None and (len(self.size) != 2 or min(self.size) < MIN_SIDE or max(self.size) > MAX_SIDE):
            raise FramerError(f"size must be a width and a height from {MIN_SIDE} to {MAX_SIDE}, not {self.size}")


def load_protocol(name_or_path: str) -> Protocol:
    """Load one of `PROTOCOL_NAMES`, or a YAML file with the same schema."""
    if name_or_path in PROTOCOL_NAMES:
        return read_config(PROTOCOL_DIRECTORY / f"{name_or_path}.yaml", Protocol)
    if not Path(name_or_path).is_file():
        raise FramerError(f"DATASET must be a YAML file or one of {', '.join(PROTOCOL_NAMES)}, not {name_or_path!r}")
    return read_config(Path(name_or_path), Protocol)
