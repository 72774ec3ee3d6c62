"""Render jobs ("takes" on the page and on disk), and the queue that runs them one at a time."""

import math
import shutil
import textwrap
import threading
import time
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel

from framer.media.video import MAX_GIF_PIXELS
from framer.studio.progress import Progress, TaskCancelledError, format_task_error
from framer.studio.projects import FORMAT_VERSION, JOB_FILE, Project, read_stored_json
from framer.studio.state import DisplayName, State
from framer.utils.errors import FramerError
from framer.utils.files import write_json

LOCK_FILE = "take.lock"
SHUTDOWN_TIMEOUT = 3  # seconds to wait for the running job when the server stops
RECORD_LOCK_FILE = "record.lock"
MAX_OPTION_LENGTH = 80  # characters of an option's value in a caption
DOWNLOAD_HINT = ", or choose flow in the Model menu, which needs no download"


class JobRecord(BaseModel):
    """The contents of `take.json`.

    Attributes:
        started: The Unix time at which the job was submitted.
        note: The error message of a failed job, or a warning about a finished one.
        state: The state that the job renders. Once it is done, this includes the trajectories that autopilot found.
        unused_gaps: The edited intervals of a video in which the output has no frame.
    """

    version: int = FORMAT_VERSION
    name: DisplayName
    started: float
    status: Literal["unfinished", "done", "failed", "cancelled"] = "unfinished"
    note: str = ""
    state: State
    unused_gaps: list[int] = []


class RenderJob:
    """One render job's directory, which holds its record and its output."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.id = directory.name
        self.default_name = f"Take {self.id}"

    @classmethod
    def create_in(cls, project: Project) -> "RenderJob":
        """Create the directory of a new job. Jobs are numbered in the order of submission."""
        project.jobs_directory.mkdir(exist_ok=True)
        with project.get_lock():
            job_numbers = [int(path.name) for path in project.jobs_directory.iterdir() if path.name.isdecimal()]
            directory = project.jobs_directory / str(max(job_numbers, default=0) + 1)
            directory.mkdir()
        return cls(directory)

    def read_record(self) -> JobRecord:
        return read_stored_json(self.directory / JOB_FILE, JobRecord)

    def write_record(self, record: JobRecord) -> None:
        write_json(self.directory / JOB_FILE, record.model_dump())

    def update_record(self, **changes: Any) -> None:
        """Change only the fields in `changes`, since the worker and a rename request may write concurrently."""
        with FileLock(self.directory / RECORD_LOCK_FILE):
            self.write_record(self.read_record().model_copy(update=changes))

    def get_lock(self) -> FileLock:
        """Return the non-blocking lock that a server holds while this job is queued or running."""
        return FileLock(self.directory / LOCK_FILE, timeout=0, thread_local=False)

    def is_orphaned(self) -> bool:
        """Return whether the job is unfinished although no server holds its lock, as after a crash."""
        try:
            with self.get_lock():
                return self.read_record().status == "unfinished"
        except Timeout:
            return False

    def remove_partial_output(self) -> None:
        for path in self.directory.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.suffix == ".mp4":
                path.unlink()


# Writes the output to the job's directory, and may modify the record.
RenderFunction = Callable[[RenderJob, JobRecord, Progress], None]


class RenderQueue:
    """A first-in, first-out queue of render jobs with one worker thread, shared by all projects."""

    def __init__(self) -> None:
        self._progress_by_directory: dict[Path, Progress] = {}  # of the queued and running jobs
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None stops the worker
        self._worker = threading.Thread(target=self._run_worker, daemon=True)
        self._worker.start()

    def submit_job(self, project: Project, state: State, unused_gaps: list[int], render: RenderFunction) -> RenderJob:
        job = RenderJob.create_in(project)
        progress = Progress("waiting for its turn")
        record = JobRecord(name=job.default_name, started=time.time(), state=state, unused_gaps=unused_gaps)
        lock = job.get_lock()
        lock.acquire()
        self._progress_by_directory[job.directory] = progress
        job.write_record(record)

        def run_task() -> None:
            try:
                _run_job(job, record, progress, render)
            finally:
                lock.release()
                del self._progress_by_directory[job.directory]

        self._tasks.put(run_task)
        return job

    def list_active_progress(self, directory: Path) -> list[Progress]:
        """Return the progress of each unfinished, uncancelled job under `directory`: a job, project or store."""
        entries = list(self._progress_by_directory.items())  # a copy, since the worker removes entries
        return [
            progress
            for job_directory, progress in entries
            if job_directory.is_relative_to(directory) and not progress.cancelled.is_set()
        ]

    def cancel_jobs(self, directory: Path) -> None:
        for progress in self.list_active_progress(directory):
            progress.cancelled.set()

    def get_job_summary(self, job: RenderJob) -> dict[str, Any]:
        """Return the JSON for a job's card on the page. This also removes an orphaned job's partial output."""
        # Read the progress first: the worker writes the final record before it removes the progress.
        progress = self._progress_by_directory.get(job.directory)
        try:
            record = job.read_record()
        except FramerError as error:
            message = str(error).replace(f"{job.directory}/", "")
            return {"id": job.id, "name": job.default_name, "status": "failed", "note": message}
        summary = {
            "id": job.id,
            **record.model_dump(exclude={"state"}),
            "description": _describe_state(record.state, record.unused_gaps),
            "video": record.state.video
            and {"file": record.state.video.file, "fps": record.state.video.extras.get("fps")},
            "downloads": list_download_formats(record.state),
        }
        if record.status != "unfinished":
            return summary
        if progress:
            return summary | ({"status": "cancelled"} if progress.cancelled.is_set() else progress.to_dict())
        if job.is_orphaned():
            job.remove_partial_output()
            return summary | {"status": "failed", "note": "the studio stopped before this take was finished"}
        return summary | Progress("rendering in another studio").to_dict()

    def close(self) -> None:
        for progress in list(self._progress_by_directory.values()):
            progress.cancelled.set()
        self._tasks.put(None)
        self._worker.join(SHUTDOWN_TIMEOUT)

    def _run_worker(self) -> None:
        while (task := self._tasks.get()) is not None:
            try:
                task()
            except (FramerError, OSError) as error:
                # The job's record could not be written. The remaining jobs must still run.
                format_task_error(error)  # logs an OSError


def _run_job(job: RenderJob, record: JobRecord, progress: Progress, render: RenderFunction) -> None:
    try:
        progress.report_progress("starting")
        render(job, record, progress)
        record.status = "done"
    except TaskCancelledError:
        record.status = "cancelled"
    except Exception as error:
        project_directory = job.directory.parents[1]
        record.status = "failed"
        record.note = format_task_error(error, DOWNLOAD_HINT).replace(f"{project_directory}/", "")
    if record.status != "done":
        job.remove_partial_output()
    job.update_record(status=record.status, note=record.note, state=record.state)


def list_download_formats(state: State) -> list[str]:
    if state.video:
        return ["mp4"]
    pixel_count = math.prod(state.size) * state.pair_count * state.settings.frames
    return ["mp4", "gif", "zip"] if pixel_count <= MAX_GIF_PIXELS else ["mp4", "zip"]


def _describe_state(state: State, unused_gaps: list[int]) -> str:
    """Return a caption that distinguishes a job from others, such as `flow · 24 frames at 16 fps · 2 paths`."""
    settings = state.settings
    details = [settings.model]
    for name, value in settings.options.items():
        text = (
            str(value).lower()
            if isinstance(value, bool)
            else textwrap.shorten(value, MAX_OPTION_LENGTH, placeholder="…")
        )
        details.append(f"{name.replace('_', ' ')} {text}")
    if state.video:
        speeds = [speed for _, speed in state.video.speed]
        min_speed = f"{min(speeds):.3g}"
        max_speed = f"{max(speeds):.3g}"
        details.append(f"speed {min_speed}" if min_speed == max_speed else f"speed {min_speed} to {max_speed}")
        segments = [segment for index, segment in state.video.gaps.items() if index not in unused_gaps]
    else:
        details.append(f"{settings.frames} frames at {settings.fps:g} fps{', looped' if settings.loop else ''}")
        segments = state.segments[: state.pair_count]
    for key, label in (("tracks", "path"), ("regions", "object")):
        count = sum(len(segment.get(key, ())) for segment in segments)
        if count:
            details.append(f"{count} {label}{'' if count == 1 else 's'}")
    if state.ease != "linear":
        details.append("eased")
    return " · ".join(details)
