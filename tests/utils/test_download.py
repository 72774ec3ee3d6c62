"""The real Hugging Face Hub client, against a local mock server with one file."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

from framer.utils.download import (
    DownloadError,
    fetch_file,
    fetch_file_if_exists,
    lock_torch_hub,
    report_download_progress,
)

CONTENT = bytes(range(256)) * 2000


@pytest.fixture
def request_methods(tmp_path, monkeypatch):
    """Start the mock server, and yield the HTTP methods that it receives."""
    methods = []

    class MockHubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            methods.append(self.command)
            exists = self.path.endswith("/weights")
            self.send_response(200 if exists else 404)
            headers = {"ETag": '"abc"', "Content-Length": len(CONTENT)} if exists else {"X-Error-Code": "EntryNotFound"}
            for name, value in (headers | {"X-Repo-Commit": "1" * 40}).items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(CONTENT)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": False,
            "DOWNLOAD_CHUNK_SIZE": 2**16,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield methods
        server.shutdown()


def test_fetch_makes_no_request_with_warm_cache(request_methods):
    for _ in range(2):
        request_methods.clear()
        assert fetch_file("some/model", "weights").read_bytes() == CONTENT
        assert fetch_file_if_exists("some/model", "README.md") is None
    assert request_methods == []
    with pytest.raises(DownloadError, match=r"has no file README\.md"):
        fetch_file("some/model", "README.md")


def test_concurrent_fetches_download_once(request_methods):
    with ThreadPoolExecutor(3) as pool:
        files = list(pool.map(lambda _: fetch_file("some/model", "weights").read_bytes(), range(3)))
    assert files == [CONTENT] * 3
    assert request_methods.count("GET") == 1


def test_progress_callback_error_cancels_without_partial_file(request_methods):
    calls = []

    def cancel_download(done, total):
        calls.append((done < total, constants.HF_HUB_DISABLE_XET))
        raise InterruptedError

    with pytest.raises(InterruptedError), report_download_progress(cancel_download):
        fetch_file("some/model", "weights")
    assert calls == [(True, True)]
    assert fetch_file("some/model", "weights").read_bytes() == CONTENT


def test_lock_torch_hub_is_exclusive(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path / "hub")
    entered = threading.Event()

    def acquire_lock():
        with lock_torch_hub():
            entered.set()

    with lock_torch_hub():
        threading.Thread(target=acquire_lock).start()
        assert not entered.wait(0.1)
    assert entered.wait(30)
