"""Tests of the HTTP API, authentication and project storage, without a browser."""

import base64
import io
import json
import os
import stat
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from PIL import Image

from framer.studio import trash
from framer.studio.auth import Credentials
from framer.studio.projects import HistorySnapshot, ProjectStore, RevisionConflictError, SaveRequest, generate_id
from framer.studio.routes.projects import MAX_UPLOAD_BYTES
from framer.studio.state import State
from framer.utils.errors import FramerError
from tests.studio.servers import create_project, run_server


@pytest.fixture
def client(server):
    with server.open_client() as client:
        yield client


def create_gray_project(client, *gray_levels):
    """Return the route of a new project, and a state with one uniform keyframe for each level."""
    request = {"name": "Gray", "initial_step": {"label": "starting", "state": {}}}
    route = f"projects/{client.post('projects', json=request).json()['id']}"
    keyframes = []
    for level in gray_levels:
        buffer = io.BytesIO()
        Image.new("RGB", (96, 64), (level,) * 3).save(buffer, "PNG")
        media = client.post(f"{route}/media/image?name=a.png", content=buffer.getvalue()).json()
        keyframes.append(media | {"key": "k"})
    return route, {"images": keyframes, "settings": {"frames": 3}}


def post_for_last_line(client, route, body):
    """Return the last line of a streamed response, or the whole body of an error response."""
    return json.loads(client.post(route, json=body).text.splitlines()[-1])


def submit_job(client, route, state):
    return client.post(f"{route}/takes", json=state).json()


def list_jobs(client, route):
    return client.get(f"{route}/status").json()["jobs"]


def get_job(client, route, job_id):
    (job,) = (job for job in list_jobs(client, route) if job["id"] == job_id)
    return job


def wait_for_job(client, route, job_id, condition=lambda job: job["status"] != "unfinished"):
    for _ in range(2000):
        job = get_job(client, route, job_id)
        if condition(job):
            return job
        time.sleep(0.03)
    pytest.fail(f"timed out waiting for job {job}")


def compute_mean_level(encoded_image):
    return np.mean(Image.open(io.BytesIO(encoded_image)))


def save_new_step(project, revision, base, label):
    step_id = generate_id()
    order = [project.read_record().current, step_id]
    steps = {step_id: HistorySnapshot(label=label, state=State())}
    project.save(SaveRequest(revision=revision, base=base, order=order, current=step_id, steps=steps))


def test_shared_server_isolates_concurrent_browsers(tmp_path):
    def run_browser_session(level):
        with server.open_client() as client:
            route, state = create_gray_project(client, level, level + 10)
            response = client.post(f"{route}/media/image?name=a.png", content=bytes([level]) * 999)
            assert response.json() == {"error": "it is not an image, or it is damaged"}
            assert client.post(f"{route}/media/video?name=a.m3u8", content=b"#EXTM3U\nfile.ts\n").status_code == 400
            preview = post_for_last_line(client, f"{route}/preview/quick", {"state": state})["result"]
            wait_for_job(client, route, submit_job(client, route, state)["id"])
            archive = zipfile.ZipFile(io.BytesIO(client.get(f"{route}/takes/1/zip").content))
            assert len(client.get("projects").json()) == 1
            with server.open_client() as other_client:
                assert other_client.get(route).status_code == 404
                assert other_client.get(f"{route}/takes/1/mp4").status_code == 404
            return compute_mean_level(base64.b64decode(preview[1])), compute_mean_level(archive.read("frame_00001.png"))

    create_project(tmp_path)  # The owner's project must not be listed for any browser.
    levels = range(20, 180, 20)
    with run_server(tmp_path, shared=True) as server, ThreadPoolExecutor(len(levels)) as executor:
        middle_frame_levels = list(executor.map(run_browser_session, levels))
    np.testing.assert_allclose(middle_frame_levels, [(level + 5, level + 5) for level in levels], atol=1)


def test_shared_server_keeps_browser_projects_after_restart(tmp_path):
    with run_server(tmp_path, shared=True) as server, server.open_client() as client:
        create_gray_project(client)
        cookies = {cookie.name: cookie.value for cookie in client.cookies.jar if cookie.expires}
    with run_server(tmp_path, shared=True) as server, httpx.Client(cookies=cookies, trust_env=False) as client:
        client.get(server.login_url)
        assert [summary["name"] for summary in client.get(f"{server.url}/api/projects").json()] == ["Gray"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.test"},
        {"Host": "[bad"},
        {"Origin": "http://example.test"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Cookie": ""},
    ],
)
def test_auth_rejects_invalid_host_origin_or_cookie(client, headers):
    assert client.get("session").status_code == 200
    assert client.get("session", headers=headers).status_code in (400, 403)


def test_token_is_persistent_private_and_separate_for_shared_mode(tmp_path):
    root = tmp_path / "projects"
    token = Credentials.load_or_create(root, shared=False).token
    assert Credentials.load_or_create(root, shared=False).token == token
    assert Credentials.load_or_create(root, shared=True).token != token
    assert stat.S_IMODE(root.stat().st_mode) == 0o700
    assert stat.S_IMODE((root / ".token").stat().st_mode) == 0o600


def test_one_time_token_is_valid_once(tmp_path):
    credentials = Credentials.load_or_create(tmp_path, shared=False)
    one_time_token = credentials.issue_one_time_token()
    tokens = ["", "wröng", one_time_token, one_time_token, credentials.token]
    assert [credentials.verify_token(token) for token in tokens] == [False, False, True, False, True]


def test_credentials_reject_unwritable_projects_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FramerError, match="--projects"):
        Credentials.load_or_create(tmp_path / "file" / "projects", shared=False)


def test_requests_cannot_reference_server_paths(client, tmp_path):
    mask_path = tmp_path / "mask.png"
    Image.new("L", (96, 64), 255).save(mask_path)
    route, state = create_gray_project(client, 1, 2)
    segment = {"regions": [{"mask": str(mask_path), "curve": "in"}]}
    state_with_mask = state | {"segments": [segment]}
    assert "embedded" in post_for_last_line(client, f"{route}/preview/quick", {"state": state_with_mask})["error"]
    import_request = {"state": state, "content": base64.b64encode(json.dumps(segment).encode()).decode()}
    assert "embedded" in post_for_last_line(client, f"{route}/drags/open", import_request)["error"]
    job = submit_job(client, route, state_with_mask)
    assert "embedded" in wait_for_job(client, route, job["id"])["note"]

    assert "one of flow" in submit_job(client, route, state | {"settings": {"model": "/m"}})["error"]
    state_with_path = {"images": [state["images"][0] | {"file": str(mask_path)}] * 2}
    assert client.post(f"{route}/preview/quick", json={"state": state_with_path}).status_code == 400
    option_names = {option["name"] for model in client.get("session").json()["models"] for option in model["options"]}
    assert "seed" in option_names
    assert "lora" not in option_names


def test_upload_limit_applies_with_and_without_content_length(client, server, monkeypatch):
    monkeypatch.setitem(MAX_UPLOAD_BYTES, "image", 2**20)
    route, _ = create_gray_project(client)
    for content in (bytes(2**20 + 1), iter([bytes(2**20), b"0"])):
        response = client.post(f"{route}/media/image?name=a.png", content=content)
        assert response.json() == {"error": "the upload size exceeds the limit of 1 MB"}
    project_directory = server.root / route.removeprefix("projects/")
    assert not list(project_directory.glob("media/*"))


@pytest.mark.parametrize(
    "invalid_fields",
    [{"settings": {"frames": 2}}, {"images": []}, {"ease": 3}, {"segments": [{"tracks": [[[999, 0]]]}]}],
)
def test_invalid_state_returns_single_line_error(client, invalid_fields):
    route, state = create_gray_project(client, 1, 2)
    message = post_for_last_line(client, f"{route}/preview/fine", {"state": state | invalid_fields})["error"]
    assert len(message.splitlines()) == 1


def test_render_queue_cancels_running_and_queued_jobs(client):
    route, state = create_gray_project(client, 1, 2)
    first_id, second_id, third_id = (
        submit_job(client, route, state | {"settings": {"frames": 3, "model": model}})["id"]
        for model in ("nonterminating", "flow", "tiny")
    )
    wait_for_job(client, route, first_id, lambda job: job["message"].startswith("step"))
    assert get_job(client, route, third_id)["message"] == "waiting for its turn"
    for job_id in (second_id, first_id):
        client.post(f"{route}/takes/{job_id}/cancel")
    wait_for_job(client, route, third_id)
    assert [job["status"] for job in list_jobs(client, route)] == ["cancelled", "cancelled", "done"]


def test_repeated_save_is_ignored_and_outdated_base_conflicts(tmp_path):
    project = create_project(tmp_path)
    initial_revision = project.read_record().revision
    save_new_step(project, "a-1", initial_revision, "one")
    save_new_step(project, "b-1", "a-1", "two")
    save_new_step(project, "a-1", initial_revision, "one")  # as if the first response had been lost
    with pytest.raises(RevisionConflictError):
        save_new_step(project, "a-2", "a-1", "three")
    assert [project.read_snapshot(step_id).label for step_id in project.read_record().order] == ["one", "two"]
    assert len(list(project.directory.glob("steps/*"))) == 2


def test_project_list_includes_errors_of_unreadable_projects(tmp_path):
    newer_project, corrupt_project, _ = (create_project(tmp_path) for _ in range(3))
    (newer_project.directory / "project.json").write_text('{"version": 3}')
    (corrupt_project.directory / "project.json").write_text('{"version": 1}')
    assert {summary.get("error") for summary in ProjectStore(tmp_path).list_summaries()} == {
        None,
        "project.json is corrupt: it does not match the project format",
        "project.json has format version 3, and this release reads versions up to 2",
    }


def test_project_read_skips_corrupt_history_step(tmp_path):
    project = create_project(tmp_path)
    initial_record = project.read_record()
    save_new_step(project, "a-1", initial_record.revision, "one")
    (project.directory / "steps" / f"{initial_record.current}.json").write_text("")
    assert project.read()["order"] == [project.read_record().current]


def test_empty_trash_removes_only_expired_projects(tmp_path):
    active, recently_deleted, expired = (create_project(tmp_path).directory for _ in range(3))
    unrelated = tmp_path / "holiday"
    unrelated.mkdir()
    for directory, age_hours in ((recently_deleted, 23), (expired, 25), (unrelated, 25)):
        trash.set_deleted(directory, True)
        deletion_time = time.time() - 3600 * age_hours
        os.utime(directory / trash.MARKER_FILE, (deletion_time, deletion_time))
    ProjectStore(tmp_path).empty_trash()
    assert {active, recently_deleted, expired, unrelated} - set(tmp_path.iterdir()) == {expired}


def test_empty_trash_removes_stale_temporary_files_and_directories(tmp_path):
    project = create_project(tmp_path)
    stale_file, stale_directory, recent_file = (project.media_directory / f".framer-{name}" for name in "abc")
    stale_file.touch()
    stale_directory.mkdir()
    recent_file.touch()
    for path in (stale_file, stale_directory):
        os.utime(path, (0, 0))
    ProjectStore(tmp_path).empty_trash()
    assert list(project.media_directory.iterdir()) == [recent_file]


def test_renaming_job_during_render_is_kept(client):
    route, state = create_gray_project(client, 1, 2)
    job_id = submit_job(client, route, state | {"settings": {"model": "nonterminating"}})["id"]
    client.patch(f"{route}/takes/{job_id}", json={"name": "Renamed"})
    client.post(f"{route}/takes/{job_id}/cancel")
    wait_for_job(client, route, submit_job(client, route, state)["id"])  # The queue has finished the first job by then.
    assert get_job(client, route, job_id)["name"] == "Renamed"
