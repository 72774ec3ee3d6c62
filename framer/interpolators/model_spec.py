"""The specification of a model, which can be validated, resolved and compared without loading the model."""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from framer.flow.checkpoint_paths import find_checkpoint, find_motion_weights, has_framer_metadata
from framer.interpolators.interface import InterpolationModel
from framer.interpolators.registry import (
    BACKBONE_MODEL_TYPE,
    DIFFUSION_MODEL_TYPE,
    DRAFT_MODEL_TYPE,
    MODELS,
    VIDEO_MODEL_TYPE,
    RegistryEntry,
    check_options,
    is_video_pipeline,
)
from framer.interpolators.training_runs import resolve_training_output
from framer.utils.devices import can_fit_diffusion, resolve_device, resolve_dtype
from framer.utils.errors import FramerError
from framer.utils.fingerprints import compute_file_digest, compute_fingerprint

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

SINGLE_FILE_DIFFUSION_PATTERN = "Framer_*.safetensors"


@dataclass(frozen=True)
class ModelSpec:
    """The arguments of `framer.load`, which documents them."""

    model: str = "auto"
    base: str | None = None
    device: "str | torch.device | None" = None
    dtype: "str | torch.dtype | None" = None
    compile: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    for_video: bool = False  # then "auto" is always `flow`, because diffusion takes seconds per pair of frames

    def __post_init__(self) -> None:
        check_options(self.options)

    def with_options(self, **options: Any) -> Self:
        return replace(self, options=self.options | options)

    @cached_property
    def name(self) -> str:
        """`model`, with "auto" resolved."""
        if self.model != "auto":
            return self.model
        uses_diffusion = not self.for_video and can_fit_diffusion(resolve_device(self.device), self.dtype)
        return "diffusion" if uses_diffusion else "flow"

    @cached_property
    def entry(self) -> RegistryEntry:
        """The registry's entry for a named model, or a new entry for a checkpoint's path or Hub ID."""
        if self.name in MODELS:
            return MODELS[self.name]
        if self._exported_spec is not None:
            return self._exported_spec.entry
        if is_video_pipeline(self.name):
            return RegistryEntry("a diffusers checkpoint", VIDEO_MODEL_TYPE, self.name)
        path = Path(self.name).expanduser()
        checkpoint_file = None if _is_diffusion_checkpoint(path) else find_checkpoint(path)
        if checkpoint_file is None:
            return RegistryEntry("a diffusion checkpoint", DIFFUSION_MODEL_TYPE, self.name)
        if not has_framer_metadata(checkpoint_file):
            return RegistryEntry("a released backbone", BACKBONE_MODEL_TYPE, str(checkpoint_file))
        from framer.flow.storage import REFINER_FORMAT_VERSION, handle_load_errors, read_network_metadata

        with handle_load_errors(checkpoint_file):
            is_refiner = read_network_metadata(checkpoint_file)["version"] == REFINER_FORMAT_VERSION
        model_type = DRAFT_MODEL_TYPE if is_refiner else BACKBONE_MODEL_TYPE
        return RegistryEntry("a trained model", model_type, str(checkpoint_file))

    def fetch_weights(self) -> str:
        """Return `entry.weights`, after downloading it if it is a single file on the Hugging Face Hub."""
        if self.entry.repository is None:
            return self.entry.weights
        from framer.utils.download import DownloadError, fetch_file

        try:
            return str(fetch_file(self.entry.repository, self.entry.weights))
        except DownloadError as error:
            raise FramerError(
                f"cannot download {self.name} from {self.entry.repository} ({error}). Pass its file with --model, or "
                "use --model flow, which needs no download"
            ) from error

    def load(self) -> InterpolationModel:
        if self._exported_spec is not None:
            return self._exported_spec.load()
        if self.model == "auto":
            logger.info("using the %s model on %s", self.name, resolve_device(self.device))
        module = import_module(self.entry.model_type.module)
        model = module.load_model(self.fetch_weights(), self)
        return model.with_options(**self._resolve_options())

    def get_signature(self) -> dict[str, Any]:
        """Return everything that determines the model's output. A job resumes only if its signature is unchanged."""
        if self._exported_spec is not None:
            return self._exported_spec.get_signature() | {"model": self.name}
        model_type = self.entry.model_type
        weights_path = Path(self.entry.weights).expanduser()
        weights_digest = compute_file_digest(weights_path)
        if model_type is BACKBONE_MODEL_TYPE:
            weights_digest = compute_fingerprint(
                [weights_digest, compute_file_digest(find_motion_weights(weights_path))]
            )
        return {
            "model": self.name,
            "weights": weights_digest,
            "base": self.base if model_type is DIFFUSION_MODEL_TYPE else None,
            "dtype": str(resolve_dtype(self.dtype, resolve_device(self.device))),
            **model_type.options_class.from_dict(self._resolve_options()).get_non_default_values(),
        }

    @cached_property
    def _exported_spec(self) -> Self | None:
        """If `model` is a training run or one of its checkpoints, the specification of the exported model."""
        exported = resolve_training_output(self.name)
        if exported is None:
            return None
        spec = replace(self, model=exported.model, base=self.base or exported.base)
        if exported.lora is None:
            return spec
        if self.options.get("lora") is not None:
            raise FramerError(f"{self.name} is a LoRA adapter, so it cannot be combined with the option lora")
        return spec.with_options(lora=exported.lora)

    def _resolve_options(self) -> dict[str, Any]:
        """Return `options`, with a backbone's default matcher.

        The default is "auto", which may download DINOv2. The exception is a network that Framer trained and that was
        requested explicitly: it keeps SIFT, so that it needs no download.
        """
        if self.entry.model_type is not BACKBONE_MODEL_TYPE or self.options.get("matcher") is not None:
            return self.options
        if self.model == "auto" or not has_framer_metadata(Path(self.entry.weights)):
            return self.options | {"matcher": "auto"}
        return self.options


def _is_diffusion_checkpoint(path: Path) -> bool:
    """Return whether `path` is a directory with diffusion networks in a known layout, or a single-file network."""
    directory = path.parent if path.match(SINGLE_FILE_DIFFUSION_PATTERN) else path
    patterns = ("unet", "controlnet", "vae", SINGLE_FILE_DIFFUSION_PATTERN)
    return any(any(directory.glob(pattern)) for pattern in patterns)
