"""Usage: python scripts/gpu_report.py REPORT.md

Runs every check that needs a GPU, and writes one report. Nothing is downloaded. Each check runs in its own process,
because a CUDA error leaves the context of its process unusable.
"""

import argparse
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from framer import __version__
from framer.cli.main import run_command
from framer.data.encoding import Encoders
from framer.diffusion.lora import add_trainable_lora
from framer.diffusion.settings import TRAINED_FRAME_COUNT, TRAINED_SIZE
from framer.diffusion.svd.conditioning import Conditioning, make_added_time_ids
from framer.diffusion.svd.pipeline import FramerPipeline
from framer.evaluation.memory_usage import track_peak_memory
from framer.evaluation.speed.diffusion import PAPER_STEP_COUNT, measure_diffusion_speed
from framer.evaluation.speed.flow import measure_rife_ratio
from framer.evaluation.speed.random_pipeline import make_random_pipeline
from framer.evaluation.speed.scene import generate_moving_scene
from framer.training.config import load_config
from framer.training.networks import DenoisingNetwork, enable_gradient_checkpointing
from framer.training.objectives.diffusion import DiffusionBatch
from framer.training.optimizers import make_optimizer
from framer.utils.devices import can_fit_diffusion, resolve_device, resolve_dtype
from framer.utils.errors import FramerError
from framer.utils.files import write_text

REPOSITORY_ROOT = Path(__file__).parents[1]
LOW_VRAM_BYTES = 5e9  # what a 6 GB GPU has left after the desktop and the CUDA context
HD_SIZE = (1280, 768)  # 720p, rounded up to a multiple of 64
WARMUP_SIZE = (64, 64)
LIBRARIES = ("torch", "diffusers", "transformers", "accelerate", "peft")
MAX_STDERR_LENGTH = 6000


def check_speed(device: torch.device) -> Iterator[str]:
    dtype = resolve_dtype(None, device)
    yield from measure_diffusion_speed(
        TRAINED_SIZE, TRAINED_FRAME_COUNT, PAPER_STEP_COUNT, device, dtype, compile=False
    )


def check_flow_speed(device: torch.device) -> Iterator[str]:
    yield from measure_rife_ratio((1920, 1080), 24, device)


def check_low_vram(device: torch.device) -> Iterator[str]:
    """Sample with sequential CPU offload under a memory limit."""
    if device.type != "cuda":
        yield f"Skipped: a memory limit requires a CUDA device, not {device.type}."
        return
    pipeline = make_random_pipeline(torch.device("cpu"), torch.float16)
    _, total_bytes = torch.cuda.mem_get_info(device)
    torch.cuda.set_per_process_memory_fraction(min(1.0, LOW_VRAM_BYTES / total_bytes), device.index)
    pipeline.sequential_offload = True
    pipeline.optimize_for_inference()
    pipeline.move_to_device(device, offload=True)
    yield f"With a limit of {LOW_VRAM_BYTES / 1e9:.0f} GB: {_profile_sampling(pipeline, TRAINED_SIZE, device)}"


def check_large_frames(device: torch.device) -> Iterator[str]:
    pipeline = make_random_pipeline(device, resolve_dtype(None, device))
    pipeline.optimize_for_inference()
    yield _profile_sampling(pipeline, HD_SIZE, device)


def _profile_sampling(pipeline: FramerPipeline, size: tuple[int, int], device: torch.device) -> str:
    width, height = size
    start, end = generate_moving_scene(size, 2, speed=4)
    start_time = time.perf_counter()
    with track_peak_memory(device) as get_peak_memory:
        pipeline(start, end, width=width, height=height, num_frames=TRAINED_FRAME_COUNT, num_inference_steps=2)
        usage = _format_usage(start_time, get_peak_memory())
    return f"2 steps at {width}x{height}x{TRAINED_FRAME_COUNT} and decoding: {usage}"


def _format_usage(start_time: float, peak_gigabytes: float) -> str:
    return f"{time.perf_counter() - start_time:.1f} s, peak memory {peak_gigabytes:.1f} GB"


def check_lora_step(device: torch.device) -> Iterator[str]:
    """Run one step of configs/lora.yaml without a latent cache, so with the VAE and the image encoder in memory."""
    config = load_config(REPOSITORY_ROOT / "configs/lora.yaml", ["data.path=scenes"])
    pipeline = make_random_pipeline(device, torch.bfloat16)
    add_trainable_lora(pipeline.unet, config.adapter.rank, config.adapter.convolutions)
    network = DenoisingNetwork(pipeline.unet, pipeline.controlnet)
    encoders = Encoders(pipeline.vae, pipeline.image_encoder)
    trainable_parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for parameter in trainable_parameters:
        parameter.data = parameter.data.float()
    enable_gradient_checkpointing(network)
    optimizer = make_optimizer(network.train(), config.optimizer)
    ones = torch.ones(1, device=device)

    def run_training_step(size: tuple[int, int]) -> float:
        images = np.stack(list(generate_moving_scene(size, TRAINED_FRAME_COUNT, speed=2)))
        frames = torch.from_numpy(images).to(device)[None]
        encoded = encoders.encode_clips(frames, [torch.Generator()])
        conditioning = Conditioning(encoded["ends"], encoded["context"], make_added_time_ids(encoded["noise_level"]))
        heatmap = frames[:, :, None, ..., 0].float()  # Only its shape affects time and memory.
        batch = DiffusionBatch(encoded["latents"], conditioning, {"trajectories": heatmap}, ones, [])
        sigma = ones.view(1, 1, 1, 1, 1)
        with torch.autocast(device.type, torch.bfloat16):
            noisy_latents = batch.latents + torch.randn_like(batch.latents)
            loss = (batch.denoise(network, noisy_latents, sigma) - batch.latents).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    run_training_step(WARMUP_SIZE)  # Allocates the optimizer state.
    start_time = time.perf_counter()
    with track_peak_memory(device) as get_peak_memory:
        loss = run_training_step(TRAINED_SIZE)
        usage = _format_usage(start_time, get_peak_memory())
    parameter_count = sum(parameter.numel() for parameter in trainable_parameters)
    yield f"{parameter_count / 1e6:.1f}M parameters, loss {loss:.2f}: {usage}"


CHECKS: dict[str, Callable[[torch.device], Iterator[str]]] = {
    "flow": check_flow_speed,
    "speed": check_speed,
    "lora_step": check_lora_step,
    "small_card": check_low_vram,
    "large_frames": check_large_frames,
}


def run_section(title: str, *python_arguments: str) -> str:
    """Run Python with `python_arguments`, and return its output as a section of the report."""
    print(f"running {title}", flush=True)
    command = [sys.executable, *python_arguments]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=False)
    text = f"\n## {title}\n\n{process.stdout}"
    if process.returncode:
        stderr_tail = process.stderr[-MAX_STDERR_LENGTH:]
        text += f"\n**Failed**, with exit status {process.returncode}:\n\n```\n{stderr_tail}\n```\n"
    return text.replace(str(Path.home()), "~")  # The report is meant to be shared, so it omits the user name.


def write_report(report_path: Path, device: torch.device) -> None:
    """Run the GPU tests and every check. The report is saved after each, so it survives an interruption."""
    if device.type == "cpu":
        raise FramerError("the report requires a CUDA or MPS device, but torch found no GPU")
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "Apple's GPU"
    library_versions = ", ".join(f"{library} {version(library)}" for library in LIBRARIES)
    auto_model = "diffusion" if can_fit_diffusion(device) else "flow"
    report = (
        f"# Framer {__version__} on {device_name}\n\n"
        f"{platform.platform()}, Python {platform.python_version()}, {library_versions}.\n"
        f"`--model auto` selects {auto_model}. The checks below use random weights, except for `flow`.\n"
    )
    commands = {"tests": ["-m", "pytest", "-q", "--tb=short", "-m", "gpu"]}
    commands |= {name: [__file__, "--check", name] for name in CHECKS}
    for title, python_arguments in commands.items():
        report += run_section(title, *python_arguments)
        write_text(report_path, report)
    print(f"wrote {report_path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, nargs="?", default=Path("reports/gpu.md"))
    parser.add_argument("--check", choices=CHECKS, help="run only this check and print its result; also works on a CPU")
    args = parser.parse_args()
    device = resolve_device(None)
    if args.check is None:
        write_report(args.report, device)
        return
    for line in CHECKS[args.check](device):
        print(line, flush=True)


if __name__ == "__main__":
    raise SystemExit(run_command(main))
