"""Text encoding in little memory, with a cache on disk. Wan's text encoder has 11 GB, and runs once per prompt."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from accelerate.hooks import attach_align_device_hook
from filelock import FileLock
from platformdirs import user_cache_path
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from framer.diffusion.repository import PIPELINE_INDEX_FILE, ModelRepository
from framer.utils.errors import FramerError, format_error
from framer.utils.files import write_atomically
from framer.utils.fingerprints import compute_file_digest, compute_fingerprint
from framer.utils.networks import NETWORK_CREATION_LOCK

logger = logging.getLogger(__name__)

TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "spiece.model",
    "special_tokens_map.json",
    "added_tokens.json",
)
TEXT_ENCODER_CLASSES = ("UMT5EncoderModel", "T5EncoderModel")
PROMPT_BATCH_SIZE = 16

TextEmbedding = dict[str, Tensor]
# (tokenizer, text encoder, prompts) -> the tensors of each prompt
EncodeFunction = Callable[[Any, Any, list[str]], list[TextEmbedding]]


class StoredWeights(Mapping[str, Tensor]):
    """The tensors of safetensors files, each of which is read when it is requested and is not retained."""

    def __init__(self, files: Sequence[Path], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.files: dict[str, Path] = {}
        for path in files:
            with safe_open(path, framework="pt") as file:
                self.files |= dict.fromkeys(file.keys(), path)

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self.files[name], framework="pt", backend="pread") as file:
            return file.get_tensor(name).to(self.dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


class StoredEmbedding(nn.Module):
    """A token embedding that reads only the requested rows. UMT5's whole table has 2 GB."""

    def __init__(self, weights: StoredWeights, device: torch.device) -> None:
        super().__init__()
        self.weights = weights
        self.device = device
        self.name = "shared.weight" if "shared.weight" in weights.files else "encoder.embed_tokens.weight"

    def forward(self, token_ids: Tensor) -> Tensor:
        """Map `token_ids` [B, L] to [B, L, D]."""
        unique_ids, indices = token_ids.cpu().unique(return_inverse=True)
        with safe_open(self.weights.files[self.name], framework="pt") as file:
            table = file.get_slice(self.name)
            rows = torch.cat([table[token_id : token_id + 1] for token_id in unique_ids.tolist()])
        return rows[indices].to(self.device, self.weights.dtype)


class PromptEncoder:
    """Encodes prompts with a checkpoint's T5 encoder, holding one layer in memory at a time, and caches the results.

    Args:
        repository: The checkpoint.
        encode: The base model's use of the encoder.
        variant: JSON values that identify `encode` in the cache.
        dtype: The precision of the denoiser.
    """

    def __init__(self, repository: ModelRepository, encode: EncodeFunction, variant: Any, dtype: torch.dtype) -> None:
        self.repository = repository
        self.encode = encode
        self.variant = variant
        self.dtype = torch.bfloat16 if dtype == torch.float16 else dtype  # T5's activations overflow in float16
        self.cache_directory = user_cache_path("framer") / "prompts"
        self.weight_files = repository.fetch_weights("text_encoder")
        self.config_files = [repository.require_file("text_encoder/config.json")]
        self.config_files += filter(None, (repository.find_file(f"tokenizer/{name}") for name in TOKENIZER_FILES))

    def encode_prompts(self, prompts: Sequence[str], device: torch.device) -> list[TextEmbedding]:
        """Return the tensors of each prompt, on the CPU. The encoder runs on `device`, and only for new prompts."""
        embeddings = {prompt: self._read_cache(prompt) for prompt in prompts}
        new_prompts = [prompt for prompt, embedding in embeddings.items() if not embedding]
        if new_prompts:
            embeddings |= self._run_encoder(new_prompts, device)
        return [embeddings[prompt] for prompt in prompts]

    def fill_cache(self, prompts: Sequence[str], device: torch.device) -> None:
        """Encode the `prompts` that are not cached. Concurrent processes wait instead of repeating the work."""
        self.cache_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.cache_directory / "fill.lock"):
            new_prompts = sorted({prompt for prompt in prompts if not self._get_cache_file(prompt).exists()}, key=len)
            for batch in batched(new_prompts, PROMPT_BATCH_SIZE):
                self._run_encoder(list(batch), device)

    @torch.no_grad()
    def _run_encoder(self, prompts: list[str], device: torch.device) -> dict[str, TextEmbedding]:
        try:
            tokenizer_directory = self.config_files[0].parents[1] / "tokenizer"
            tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_directory, trust_remote_code=False)
            results = self.encode(tokenizer, self._load_encoder(device), prompts)
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise FramerError(
                f"cannot run the text encoder of {self.repository.name}: {format_error(error)}"
            ) from error
        embeddings = {}
        for prompt, result in zip(prompts, results, strict=True):
            embeddings[prompt] = {name: tensor.cpu().clone() for name, tensor in result.items()}
            try:
                with write_atomically(self._get_cache_file(prompt)) as temp_file:
                    save_file(embeddings[prompt], temp_file)
            except (OSError, FramerError, SafetensorError) as error:
                logger.warning("cannot cache the prompt's embedding: %s", format_error(error))
        return embeddings

    def _load_encoder(self, device: torch.device) -> Any:
        class_name = self.repository.read_config(PIPELINE_INDEX_FILE)["text_encoder"][1]
        if class_name not in TEXT_ENCODER_CLASSES:
            raise ValueError(f"its class must be {' or '.join(TEXT_ENCODER_CLASSES)}, not {class_name}")
        encoder_class = getattr(transformers, class_name)
        with NETWORK_CREATION_LOCK, init_empty_weights():
            encoder = encoder_class(encoder_class.config_class.from_json_file(self.config_files[0]))
        weights = StoredWeights(self.weight_files, self.dtype)
        encoder.to(self.dtype).eval().set_input_embeddings(StoredEmbedding(weights, device))
        attach_align_device_hook(encoder, execution_device=device, offload=True, weights_map=weights)
        return encoder

    @cached_property
    def _fingerprint(self) -> str:
        digests = [compute_file_digest(file) for file in (*self.weight_files, *self.config_files)]
        return compute_fingerprint([digests, self.variant, str(self.dtype)])

    def _get_cache_file(self, prompt: str) -> Path:
        return self.cache_directory / f"{compute_fingerprint([self._fingerprint, prompt])}.safetensors"

    def _read_cache(self, prompt: str) -> TextEmbedding:
        try:
            return load_file(self._get_cache_file(prompt))
        except (OSError, SafetensorError):
            return {}
