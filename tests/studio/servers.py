"""In-process studio servers, and fake models for testing progress, cancellation and failure."""

import hashlib
import shutil
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import uvicorn
from PIL import Image

from framer.diffusion.settings import DiffusionOptions
from framer.interpolators.interface import InterpolationModel
from framer.interpolators.model_spec import ModelSpec
from framer.studio.app import create_app
from framer.studio.auth import Credentials
from framer.studio.model_catalog import ModelCatalog, ModelInfo
from framer.studio.projects import HistorySnapshot, ProjectStore
from framer.studio.state import Keyframe, Settings, State
from framer.utils import download
from framer.utils.errors import FramerError
from framer.utils.options import ModelOptions
from tests.scenes import compute_radial_distance

DISC_RADIUS = 31
ARC = np.array([(60, 280), (80, 192), (120, 160), (160, 192), (180, 280)])  # a trajectory for the disc


class FakeSegmenter:
    """Replaces SAM 2. The best candidate is a disc, aligned with the scene's if that is hit; the second is a spot."""

    def __init__(self, image, device):
        self.shape = image.shape

    def predict_candidates(self, point):
        center = ARC[0] if np.hypot(*(point - ARC[0])) < DISC_RADIUS else point
        disc = compute_radial_distance(center, self.shape) < DISC_RADIUS
        spot = compute_radial_distance(point, self.shape) < 8
        return [disc, spot]


class NonTerminatingModel(InterpolationModel):
    """Reports sampling step 3 until it is cancelled."""

    options = DiffusionOptions()

    def to(self, device):
        pass

    def prepare_interval(self, interval):
        while True:
            time.sleep(0.02)
            self.options.on_step(2, None)


def simulate_stalled_download():
    """Report 3 MB of 10 MB, then block forever."""
    report_progress = download._progress_callback.get()
    report_progress(3 * 10**6, 10**7)
    threading.Event().wait()


def simulate_failed_download():
    message = "cannot download the weights. Pass a directory as --base, or use --model flow"
    raise FramerError(message) from download.DownloadError("no network")


def make_catalog():
    real_models = {name: ModelInfo.from_spec(ModelSpec(name)) for name in ("flow", "draft", "tiny", "wan")}
    fake_models = {
        "nonterminating": ModelInfo("", DiffusionOptions, NonTerminatingModel),
        "stalled": ModelInfo("", ModelOptions, simulate_stalled_download),
        "offline": ModelInfo("", ModelOptions, simulate_failed_download),
    }
    return ModelCatalog(real_models | fake_models)


def create_project(root, keyframe_paths=()):
    """Store a project with the images at `keyframe_paths`. The low frame count keeps previews and renders fast."""
    keyframes = []
    for path in keyframe_paths:
        width, height = Image.open(path).size
        stored_name = hashlib.sha256(path.read_bytes()).hexdigest()[:16] + path.suffix
        keyframes.append(Keyframe(file=stored_name, name=path.name, width=width, height=height, key=path.name))
    state = State(images=keyframes, settings=Settings(frames=5))
    project = ProjectStore(root).create("Untitled", HistorySnapshot(label="starting", state=state))
    project.media_directory.mkdir()
    for keyframe, path in zip(keyframes, keyframe_paths, strict=True):
        shutil.copyfile(path, project.media_directory / keyframe.file)
    return project


@dataclass
class RunningServer:
    root: Path
    url: str
    token: str

    @property
    def login_url(self):
        return f"{self.url}/?token={self.token}"

    @contextmanager
    def open_client(self):
        """An authenticated HTTP client, with its own cookies like a separate browser."""
        with httpx.Client(base_url=f"{self.url}/api", timeout=120, trust_env=False) as client:
            client.get(self.login_url)
            client.get("session")
            yield client


@contextmanager
def run_server(root, shared=False):
    credentials = Credentials.load_or_create(root, shared)
    app = create_app(root, make_catalog(), credentials)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield RunningServer(root, f"http://127.0.0.1:{listener.getsockname()[1]}", credentials.token)
        finally:
            server.should_exit = True
            thread.join()
