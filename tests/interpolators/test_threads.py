"""Models give the same frames when several threads use them at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from accelerate import init_empty_weights

import framer
from framer.diffusion import text_encoding
from framer.flow.baselines import BASELINE_NETWORKS
from framer.flow.loading import create_backbone
from framer.interpolators.flow import BackboneModel
from framer.interpolators.interface import KeyframeInterval
from framer.perception.matching import dino, registry
from framer.utils import devices
from framer.utils.networks import NETWORK_CREATION_LOCK
from tests.scenes import make_texture
from tests.video_checkpoints import make_vace_pipeline

THREAD_COUNT = 3
TIMEOUT = 120  # seconds


def make_pair(index):
    """Return a pair of 64x64 images whose content and motion differ by `index`."""
    panorama = make_texture(80, 64, seed=index)
    return panorama[:, :64].copy(), panorama[:, 2 + index : 66 + index].copy()


def run_concurrently(function):
    """Return `function(index)` for each of `THREAD_COUNT` threads, which start together."""
    barrier = threading.Barrier(THREAD_COUNT, timeout=TIMEOUT)

    def run_after_barrier(index):
        barrier.wait()
        return function(index)

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        return list(pool.map(run_after_barrier, range(THREAD_COUNT)))


def assert_thread_safe(function):
    concurrent_results = run_concurrently(function)  # first, so that the threads race to fill the caches
    for index, frames in enumerate(concurrent_results):
        np.testing.assert_array_equal(frames, function(index))


@pytest.mark.parametrize(("name", "options"), [("draft", {}), ("flow", {}), ("flow", {"align": False})])
def test_bundled_flow_model_is_thread_safe(name, options):
    model = framer.load(name, device="cpu", dtype="float32", **options)
    assert_thread_safe(lambda index: model.interpolate(*make_pair(index), 4))


def test_diffusion_model_is_thread_safe():
    model = framer.load("tiny", device="cpu", dtype="float32", matcher="sift", steps=4, detail=False)
    presets = ("turbo", "fast", "turbo")  # turbo merges its LoRA into the shared weights for the duration of a call
    assert_thread_safe(lambda index: model.interpolate(*make_pair(index), 3, preset=presets[index]))


def test_video_diffusion_model_is_thread_safe(tmp_path, monkeypatch):
    monkeypatch.setattr(text_encoding, "user_cache_path", lambda _: tmp_path / "cache")
    make_vace_pipeline().save_pretrained(tmp_path / "wan")
    model = framer.load(tmp_path / "wan", device="cpu", dtype="float32", work_size=(32, 32), steps=2, detail=False)
    assert_thread_safe(lambda index: model.interpolate(*make_pair(index), 5, matcher="sift"))


@pytest.mark.parametrize("name", BASELINE_NETWORKS)
def test_baseline_is_thread_safe(name):
    model = BackboneModel(create_backbone(name, width=0.125).eval(), torch.float32).with_options(align=False)
    start, end = make_pair(0)
    renderer = model.prepare_interval(KeyframeInterval(lambda: start, lambda: end))
    assert_thread_safe(lambda index: renderer.render_frame((index + 1) / 4))


class RecordingLock:
    """A reentrant lock that tells whether the calling thread holds it."""

    def __init__(self):
        self.lock = threading.RLock()
        self.local = threading.local()

    def __enter__(self):
        self.lock.acquire()
        self.local.depth = self.get_depth() + 1

    def __exit__(self, *_):
        self.local.depth -= 1
        self.lock.release()

    def get_depth(self):
        return getattr(self.local, "depth", 0)


@pytest.mark.parametrize("align", [False, True])
def test_flow_network_runs_only_under_device_lock(monkeypatch, align):
    lock = RecordingLock()
    monkeypatch.setattr(devices, "get_device_lock", lambda _: lock)
    model = framer.load("flow", device="cpu", dtype="float32", align=align)
    lock_depths = []
    for module in model.model.backbone.modules():
        module.register_forward_hook(lambda *_: lock_depths.append(lock.get_depth()))
    model.interpolate(*make_pair(0), 4)
    assert lock_depths
    assert all(lock_depths)


@pytest.mark.parametrize("align", [False, True])
def test_flow_network_reports_out_of_memory(align):
    model = framer.load("flow", device="cpu", dtype="float32", align=align)
    for module in model.model.backbone.modules():
        module.register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(framer.FramerError, match=r"^out of memory: the flow network does not fit on cpu"):
        model.interpolate(*make_pair(0), 3)


def test_matcher_acquires_device_lock_before_its_own(monkeypatch):
    """A diffusion model calls the matcher while it holds the device lock, so the other order can deadlock."""
    device_lock = RecordingLock()
    lock_depths = []

    class CheckedLock(RecordingLock):
        def __enter__(self):
            lock_depths.append(device_lock.get_depth())
            super().__enter__()

    matcher = dino.DinoMatcher.__new__(dino.DinoMatcher)
    vars(matcher).update(device=None, cache={}, lock=CheckedLock(), _compute_matches=lambda *_: None)
    for module in (dino, registry):
        monkeypatch.setattr(module, "get_device_lock", lambda _: device_lock)
    monkeypatch.setattr(registry, "_load_lock", CheckedLock())
    monkeypatch.setattr(registry, "_load_dino_matcher", lambda *_, **__: matcher)
    registry.make_learned_matcher("dino", torch.device("cpu"))(*make_pair(0))
    assert lock_depths == [1, 1]


def test_loading_waits_while_another_thread_creates_empty_weights():
    with ThreadPoolExecutor(1) as pool:
        with NETWORK_CREATION_LOCK, init_empty_weights():
            future = pool.submit(framer.load, "flow", device="cpu")
            with pytest.raises(TimeoutError):
                future.result(0.3)
        assert not any(weight.is_meta for weight in future.result(TIMEOUT).model.backbone.parameters())
