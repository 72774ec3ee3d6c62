"""The stage "wan-lora": Framer's end-frame and trajectory conditioning on Wan VACE, with the flow-matching loss.

VACE's context branch has the role of the ControlNet. With `init`, a LoRA adapter on that branch is trained. With
`init=null`, the whole transformer is trained from random weights.
"""

import shutil
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator, DistributedType
from diffusers import WanVACETransformer3DModel
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor, nn

from framer.data.clip_dataset import Batch, ClipDataset
from framer.data.encoding import sample_normal, sample_uniform
from framer.data.wan_dataset import WanClipDataset
from framer.diffusion.base_model import ClipRequest
from framer.diffusion.lora import LORA_WEIGHTS_FILE
from framer.diffusion.repository import METADATA_FILE, METADATA_VERSION, PIPELINE_INDEX_FILE
from framer.diffusion.video_checkpoint import TRAJECTORY_LORA_METADATA
from framer.diffusion.video_settings import MAX_PROMPT_LENGTH, VideoOptions
from framer.training.config import TrainConfig
from framer.training.networks import cast_frozen_weights
from framer.training.objectives.base import Objective, Preview, make_sample_generators
from framer.utils.files import write_json

LORA_TARGET_PATTERN = r"vace_blocks\.\d+\.(attn[12]\.to_(q|k|v|out\.0)|ffn\.net\.(0\.proj|2)|proj_(in|out))"
TIMESTEP_SCALE = 1000


class WanObjective(Objective):
    network: WanVACETransformer3DModel

    def __init__(self, config: TrainConfig, dataset: ClipDataset, accelerator: Accelerator) -> None:
        assert isinstance(dataset, WanClipDataset)
        self.config = config
        self.dataset = dataset
        self.accelerator = accelerator
        self.model = dataset.model
        self.network = self.model.pipeline.transformer
        if config.init is None:
            _zero_output_layers(self.network)
        else:
            rank = config.adapter.rank
            self.network.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=LORA_TARGET_PATTERN))
        if accelerator.distributed_type != DistributedType.FSDP:  # FSDP shards the weights, and requires one dtype
            cast_frozen_weights(self.network.blocks, self.model.dtype)
        if config.gradient_checkpointing:
            self.network.enable_gradient_checkpointing()

    def compute_loss(self, network: nn.Module, batch: Batch) -> Tensor:
        """Compute E || v_theta(z_sigma; sigma, context, caption) - (noise - z) ||^2 on a batch of `WanClipDataset`."""
        generators = make_sample_generators(batch)
        latents = batch["latents"].float()
        device = latents.device
        noise_config = self.config.noise
        # The noise-to-signal ratio is log-normal, as in SVD's stages, so sigma is logit-normal (Esser et al., 2024).
        standard_normal = sample_normal([1, 1, 1, 1], generators, device)
        sigma = (noise_config.log_sigma_mean + noise_config.log_sigma_std * standard_normal).sigmoid()
        noise = sample_normal(latents.shape[1:], generators, device)
        noisy_latents = self.model.noise_process.add_noise(latents, noise, sigma)

        drop_caption = (sample_uniform(generators, device) < noise_config.dropout).view(-1, 1, 1)
        empty_embedding = torch.from_numpy(self.dataset.empty_prompt_embedding).to(device)
        (velocity,) = network(
            hidden_states=noisy_latents,
            timestep=TIMESTEP_SCALE * sigma.flatten(),
            encoder_hidden_states=torch.where(drop_caption, empty_embedding, batch["prompt_embeds"]),
            control_hidden_states=batch["context"].float(),
            return_dict=False,
        )
        return self.model.noise_process.compute_loss(noisy_latents - sigma * velocity.float(), latents, sigma)

    def render_previews(self, batches: list[Batch]) -> list[Preview]:
        return [self._render_preview(batch) for batch in batches]

    def export_model(self, weights: dict[str, Tensor], output_directory: Path) -> None:
        """Write an adapter in diffusers' format, or after training from random weights a whole pipeline."""
        output_directory.mkdir(parents=True, exist_ok=True)
        if self.config.init is not None:
            tensors = {
                f"transformer.{name.replace('.default.', '.')}": tensor.half() for name, tensor in weights.items()
            }
            save_file(tensors, output_directory / LORA_WEIGHTS_FILE, {"format": "pt", **TRAJECTORY_LORA_METADATA})
            return
        repository = self.dataset.repository
        base_directory = repository.require_file(PIPELINE_INDEX_FILE).parent
        for name in ("vae", "text_encoder", "tokenizer", "scheduler"):
            shutil.copytree(base_directory / name, output_directory / name)
        transformer = WanVACETransformer3DModel.from_config(self.network.config)
        transformer.load_state_dict(weights)
        transformer.save_pretrained(output_directory / "transformer")
        index = repository.read_config(PIPELINE_INDEX_FILE) | {"transformer": ["diffusers", type(transformer).__name__]}
        write_json(output_directory / PIPELINE_INDEX_FILE, index)
        metadata = {
            "version": METADATA_VERSION,
            "trained_size": self.dataset.size,
            "trained_frames": self.dataset.frame_count,
            "prompt_tokens": self.model.prompt_tokens,
            "follows_heatmaps": True,
        }
        write_json(output_directory / METADATA_FILE, metadata)

    def _render_preview(self, batch: Batch) -> Preview:
        frames, tracks, caption_bytes = (batch[key][0].cpu().numpy() for key in ("frames", "tracks", "caption_bytes"))
        request = ClipRequest({0: frames[0], len(frames) - 1: frames[-1]}, tracks)
        options = VideoOptions(
            prompt=caption_bytes.tobytes().decode()[:MAX_PROMPT_LENGTH],
            steps=self.config.validation.steps,
            seed=self.config.seed,
            progress=False,
        )
        with self.dataset.vae_lock, self.accelerator.autocast():
            prediction = (255 * self.model.sample_clip(request, options).frames).round().astype(np.uint8)
        return Preview(frames, prediction, tracks)


def _zero_output_layers(transformer: WanVACETransformer3DModel) -> None:
    """Zero-initialize the last layer of the network and of each residual branch, which makes it converge faster."""
    for name, parameter in transformer.named_parameters():
        if name.startswith("proj_out.") or any(part in name for part in (".to_out.", ".ffn.net.2.")):
            nn.init.zeros_(parameter)
