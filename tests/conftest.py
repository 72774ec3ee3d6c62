import gc
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load_file

import framer
from tests.checkpoints import PARITY_DIRECTORY, write_small_checkpoint

torch.set_num_threads(1)  # on a busy machine, thread contention makes small models very slow


def pytest_collection_finish():
    """Exclude the imported libraries from garbage collection. Scanning them takes a second each time."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.accelerator.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def reset_accelerate_state():
    """Reset accelerate's process-wide state, which includes the precision."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def mock_gpus(monkeypatch):
    """Return a function that mocks torch's GPU queries. No computation can run on the mocked GPUs."""

    def set_gpus(
        count,
        memory=24e9,
        capability=(8, 6),
        architectures=("sm_75", "sm_80", "sm_90"),
        driver_works=True,
        name="NVIDIA GeForce RTX 3090",
        device_type="cuda",
    ):
        backend = torch.get_device_module(device_type)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(device_type))
        monkeypatch.setattr(backend, "device_count", lambda: count)
        monkeypatch.setattr(backend, "is_available", lambda: count > 0 and driver_works)
        monkeypatch.setattr(backend, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(backend, "get_device_properties", lambda _: SimpleNamespace(name=name, has_fp16=True))
        monkeypatch.setattr(backend, "get_arch_list", lambda: architectures)
        monkeypatch.setattr(backend, "mem_get_info", lambda _: (memory, memory))
        monkeypatch.setattr(backend, "memory_reserved", lambda _: 0)
        monkeypatch.setattr(backend, "memory_allocated", lambda _: 0)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    return set_gpus


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    executable = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)
    if executable is None and not os.environ.get("FRAMER_REQUIRE_BROWSER"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A directory with `framer/` and `svd/`: the small model that the parity tensors were recorded with."""
    root = tmp_path_factory.mktemp("checkpoint")
    write_small_checkpoint(root)
    return root


@pytest.fixture(scope="session")
def pipeline(checkpoint):
    pipeline = framer.FramerPipeline.from_checkpoint(checkpoint / "framer", base=checkpoint / "svd")
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.fixture(scope="session")
def expected():
    return load_file(PARITY_DIRECTORY / "expected.safetensors")
