"""Device and dtype selection, with mocked GPUs."""

import threading
from types import SimpleNamespace

import psutil
import pytest
import torch

from framer import FramerError
from framer.evaluation.memory_usage import track_peak_memory
from framer.interpolators.model_spec import ModelSpec
from framer.utils.devices import (
    can_fit_diffusion,
    get_device_lock,
    guard_backbone_inference,
    handle_out_of_memory,
    resolve_device,
    resolve_dtype,
    resolve_training_dtype,
)

CPU, CUDA, MPS, XPU = map(torch.device, ("cpu", "cuda", "mps", "xpu"))


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        ({"capability": (8, 9)}, None),
        ({"capability": (12, 0), "architectures": ["sm_90", "compute_90"]}, None),
        ({"capability": (10, 0), "architectures": ["sm_90a", "sm_100"]}, None),
        ({"capability": (11, 0), "architectures": ["gfx1100"]}, None),
        ({"capability": (6, 1)}, r"no kernels for its compute capability, 6\.1"),
        ({"capability": (12, 0)}, "no kernels"),
        ({"driver_works": False}, "driver is too old"),
    ],
)
def test_resolve_device_selects_only_a_usable_gpu(mock_gpus, gpu, message):
    mock_gpus(1, **gpu)
    assert resolve_device(None) == (CPU if message else CUDA)
    if message:
        with pytest.raises(FramerError, match=message):
            resolve_device("cuda")


def test_resolve_device_accepts_any_accelerator(mock_gpus):
    mock_gpus(2, memory=16e9, device_type="xpu")
    assert resolve_device(None) == XPU
    assert resolve_device(torch.device("xpu", 1)) == torch.device("xpu:1")
    assert resolve_dtype(None, XPU) == torch.float16
    assert can_fit_diffusion(XPU)
    for device, message in (("xpu:2", "no such device"), ("cuda", "does not support cuda"), ("meta", "not support")):
        with pytest.raises(FramerError, match=message):
            resolve_device(device)


@pytest.mark.parametrize(
    ("name", "capability", "dtype"),
    [
        ("NVIDIA GeForce GTX 1660 SUPER", (7, 5), torch.float32),
        ("NVIDIA GeForce GTX 1650 Ti with Max-Q Design", (7, 5), torch.float32),
        ("Quadro T2000", (7, 5), torch.float32),
        ("NVIDIA T600 Laptop GPU", (7, 5), torch.float32),
        ("NVIDIA GeForce MX450", (7, 5), torch.float32),
        ("NVIDIA GeForce GTX 980 Ti", (5, 2), torch.float32),
        ("Tesla T4", (7, 5), torch.float16),
        ("NVIDIA GeForce RTX 2060", (7, 5), torch.float16),
        ("NVIDIA RTX A2000", (8, 6), torch.float16),
    ],
)
def test_default_dtype_and_model_avoid_broken_float16(mock_gpus, monkeypatch, name, capability, dtype):
    mock_gpus(1, memory=6.2e9, capability=capability, architectures=["compute_50"], name=name)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=32e9))
    assert resolve_dtype(None, CUDA) == dtype
    assert resolve_training_dtype(CUDA) == (torch.bfloat16 if capability >= (8, 0) else dtype)
    assert resolve_dtype("fp16", CUDA) == torch.float16
    assert ModelSpec("auto").name == ("diffusion" if dtype == torch.float16 else "flow")


@pytest.mark.parametrize(
    ("vram_gb", "host_gb", "expected"), [(4.2, 32, False), (6.2, 16, True), (6.2, 8, False), (12, 8, True)]
)
def test_can_fit_diffusion_depends_on_vram_and_host_memory(mock_gpus, monkeypatch, vram_gb, host_gb, expected):
    mock_gpus(1, memory=vram_gb * 1e9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=host_gb * 1e9))
    assert can_fit_diffusion(CUDA) == expected


@pytest.mark.parametrize(("gibibytes", "expected"), [(8, False), (16, True)])
def test_can_fit_diffusion_on_mps_depends_on_memory(monkeypatch, gibibytes, expected):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: gibibytes * 2**30 * 2 // 3)
    assert can_fit_diffusion(MPS) == expected


@pytest.mark.parametrize(
    ("capabilities", "dtype"), [({"amx_bf16": True}, torch.bfloat16), ({"avx2": True}, torch.float32)]
)
def test_resolve_dtype_selects_bfloat16_only_with_cpu_support(mock_gpus, monkeypatch, capabilities, dtype):
    mock_gpus(1)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert resolve_dtype(None, CPU) == resolve_training_dtype(CPU) == dtype
    assert resolve_training_dtype(CPU, "bf16") == resolve_training_dtype(torch.device("cuda")) == torch.bfloat16


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GB, other allocations: 384 KB)"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)"),
        MemoryError("Unable to allocate 8.00 GiB for an array"),
    ],
)
def test_handle_out_of_memory_includes_hint(error):
    with pytest.raises(FramerError, match=r"^out of memory: try less$"), handle_out_of_memory("try less"):
        raise error


def test_handle_out_of_memory_propagates_other_errors():
    with pytest.raises(RuntimeError, match="must match"), handle_out_of_memory("try less"):
        torch.ones(2) + torch.ones(3)


@pytest.mark.parametrize(
    ("first_context", "second_context", "device", "blocks"),
    [
        (get_device_lock, get_device_lock, MPS, True),
        (get_device_lock, guard_backbone_inference, MPS, True),
        (get_device_lock, guard_backbone_inference, CUDA, False),  # a preview during diffusion sampling
        (guard_backbone_inference, guard_backbone_inference, CUDA, True),
        (guard_backbone_inference, guard_backbone_inference, CPU, False),
    ],
)
def test_second_thread_waits_for_device(first_context, second_context, device, blocks):
    entered = threading.Event()

    def acquire_lock():
        with second_context(device):
            entered.set()

    with first_context(device):
        threading.Thread(target=acquire_lock).start()
        assert entered.wait(0.1 if blocks else 30) != blocks
    assert entered.wait(30)


@pytest.mark.parametrize("allocated_bytes", [0, 3e9])
def test_peak_memory_is_vram_only_if_gpu_was_used(monkeypatch, allocated_bytes):
    statistics = {"peak": 9e9}  # of an earlier job
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 1e6)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: statistics.update({"peak": 1e6}))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: statistics["peak"])
    with track_peak_memory(CUDA) as get_peak:
        statistics["peak"] += allocated_bytes
    assert get_peak() == pytest.approx((allocated_bytes or psutil.Process().memory_info().rss) / 1e9, rel=0.1)
