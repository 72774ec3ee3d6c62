"""The ComfyUI services that the nodes use: model directories, memory management, progress and interruption."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import folder_paths
from comfy import model_management
from comfy.utils import ProgressBar

from framer.api import Interpolator, load
from framer.flow.checkpoint_paths import CHECKPOINT_SUFFIXES
from framer.interpolators.model_spec import ModelSpec
from framer.interpolators.registry import DIFFUSION_MODEL_TYPE, MODELS, VIDEO_MODEL_TYPE
from framer.utils.devices import MIN_RESIDENT_VRAM
from framer.utils.download import report_download_progress
from framer.utils.errors import FramerError

MODEL_DIRECTORIES = ("framer", "frame_interpolation")  # under ComfyUI's models/; the second has RIFE and FILM
BACKBONE_VRAM = 2e9  # in bytes
FILM_VRAM = 4e9


def register_model_directories() -> None:
    for name in MODEL_DIRECTORIES:
        folder_paths.add_model_folder_path(name, str(Path(folder_paths.models_dir, name)))


def list_models() -> dict[str, str]:
    """Map each entry of the model menu to its argument for `framer.load`. A checkpoint directory is one entry."""
    checkpoints: dict[str, str] = {}
    for name in MODEL_DIRECTORIES:
        for directory in folder_paths.get_folder_paths(name):
            for path in Path(directory).glob("[!.]*"):
                if path.is_dir() or path.suffix.lower() in CHECKPOINT_SUFFIXES:
                    checkpoints[f"{name}/{path.name}"] = str(path)
    return {name: name for name in MODELS} | dict(sorted(checkpoints.items()))


def list_lora_names() -> list[str]:
    return folder_paths.get_filename_list("loras")


def get_lora_path(name: str) -> str:
    return folder_paths.get_full_path_or_raise("loras", name)


@dataclass(frozen=True)
class ManagedModel:
    """A model that is on the GPU only while a node runs it, so that ComfyUI's other models can use the memory."""

    interpolator: Interpolator
    required_vram: float  # in bytes
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, name: str, dtype: str | None) -> Self:
        """Load the entry `name` of `list_models`, and offload it."""
        source = list_models().get(name)
        if source is None:
            directories = " or ".join(f"models/{directory}" for directory in MODEL_DIRECTORIES)
            raise FramerError(f"model {name} was not found in {directories}")
        required_vram = _estimate_required_vram(source)
        with report_download_progress(_make_progress_callback()):
            interpolator = load(source, device=_reserve_device(required_vram), dtype=dtype)
        _offload_model(interpolator)
        return cls(interpolator, required_vram)

    @contextmanager
    def use_on_device(self) -> Iterator[tuple[Interpolator, dict[str, Any]]]:
        """Yield the model on ComfyUI's device, and the keywords for calling it: its options and the callbacks."""
        report_progress = _make_progress_callback()

        def check_interrupted(*_: Any) -> None:
            model_management.throw_exception_if_processing_interrupted()

        try:
            self.interpolator.to(_reserve_device(self.required_vram))
            with report_download_progress(report_progress):
                yield self.interpolator, self.options | {"on_frame": report_progress, "on_step": check_interrupted}
        finally:
            _offload_model(self.interpolator)


def _estimate_required_vram(source: str) -> float:
    """Return the bytes that ComfyUI should free for the model `source`, before it is loaded."""
    if ModelSpec(source).entry.model_type in (DIFFUSION_MODEL_TYPE, VIDEO_MODEL_TYPE):
        return MIN_RESIDENT_VRAM
    return FILM_VRAM if Path(source).name.lower().startswith("film") else BACKBONE_VRAM


def _make_progress_callback() -> Callable[[int, int], None]:
    progress_bar = ProgressBar(1)

    def report_progress(done: int, total: int) -> None:
        model_management.throw_exception_if_processing_interrupted()
        progress_bar.update_absolute(done, max(total, done, 1))

    return report_progress


def _reserve_device(required_vram: float) -> Any:
    """Return ComfyUI's device, after making it unload other models until `required_vram` bytes are free."""
    device = model_management.get_torch_device()
    if device.type != "cpu":
        model_management.free_memory(required_vram, device)
    return device


def _offload_model(interpolator: Interpolator) -> None:
    interpolator.to(model_management.unet_offload_device())  # with --highvram, the offload device is the GPU
    model_management.soft_empty_cache()
