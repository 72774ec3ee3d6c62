"""Project storage. docs/studio.md describes the directory layout. The pydantic field names are stored keys."""

import re
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json

from framer.studio import trash
from framer.studio.state import DisplayName, MediaFile, State
from framer.utils.errors import FramerError, format_error
from framer.utils.files import TEMP_PREFIX, write_atomically, write_json

FORMAT_VERSION = 2
READABLE_VERSIONS = (1, 2)  # Version 1 has no ids of paths and objects. The page adds them.
PROJECT_FILE = "project.json"
JOB_FILE = "take.json"
MAX_HISTORY_STEPS = 200
MAX_RECORDED_TABS = 100
MAX_NAME_PREFIX_LENGTH = 240  # leaves room in a DisplayName for a numeric suffix
ID_PATTERN = r"^[0-9a-f]{16}$"

StepId = Annotated[str, Field(pattern=ID_PATTERN)]


class NotFoundError(FramerError):
    """The requested project, render job or frame does not exist."""


class RevisionConflictError(FramerError):
    """A save request is based on a revision that is no longer the stored one."""


class HistorySnapshot(BaseModel):
    """A history snapshot: the project's state after the edit that `label` describes.

    `notice` names the edits that were lost when this state was merged, so that every tab can report them.
    """

    label: DisplayName
    state: State
    notice: str = ""


class History(BaseModel):
    """The undo history.

    Attributes:
        revision: `<tab id>-<save count>` of the browser tab that saved it.
        order: The step ids, oldest first.
        current: The current step. The steps after it have been undone.
    """

    revision: DisplayName
    order: list[StepId] = Field(min_length=1, max_length=MAX_HISTORY_STEPS)
    current: StepId


class SaveRequest(History):
    """A save request: the new history, the `base` revision that it extends, and the `steps` added since then."""

    base: str
    steps: dict[StepId, HistorySnapshot]


class ProjectRecord(History):
    """The contents of `project.json`.

    Attributes:
        edited: The Unix time of the last save.
        applied_revisions: The last revision that each recent tab saved. It makes a repeated request idempotent.
    """

    version: int = FORMAT_VERSION
    name: DisplayName
    edited: float = Field(ge=0, lt=1e12)
    applied_revisions: list[str] = []


class Project:
    """One project's directory. Files are replaced atomically under a file lock, so several servers can share it."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.id = directory.name
        self.media_directory = directory / "media"
        self.jobs_directory = directory / "takes"

    def get_lock(self) -> FileLock:
        return FileLock(self.directory / "project.lock")

    def read_record(self) -> ProjectRecord:
        return read_stored_json(self.directory / PROJECT_FILE, ProjectRecord)

    def read_snapshot(self, step_id: str) -> HistorySnapshot:
        return read_stored_json(self._get_snapshot_path(step_id), HistorySnapshot)

    def get_media_path(self, media: MediaFile) -> Path:
        path = self.media_directory / media.file
        if not path.is_file():
            raise FramerError(f"the media file {media.name} is missing from the project: add it again")
        return path

    def get_keyframe_paths(self, state: State) -> list[Path]:
        return [self.get_media_path(keyframe) for keyframe in state.images]

    def list_job_directories(self) -> list[Path]:
        """Return the directories of all render jobs, including deleted ones, oldest first."""
        directories = [path.parent for path in self.jobs_directory.glob(f"*/{JOB_FILE}")]
        numbered_directories = [directory for directory in directories if directory.name.isdecimal()]
        return sorted(numbered_directories, key=lambda directory: int(directory.name))

    def read(self) -> dict[str, Any]:
        """Return the project as the page loads it: its record, its `steps`, and its `missing` media files.

        An unreadable step is dropped from the history. `is_recovered` is true if the current step was one of them.
        """
        with self.get_lock():
            record = self.read_record()
            current_id, current_step = self._read_nearest_step(record)
            steps = {current_id: current_step}
            for step_id in set(record.order) - {current_id}:
                with suppress(FramerError):
                    steps[step_id] = self.read_snapshot(step_id)
        is_recovered = current_id != record.current
        record.current = current_id
        record.order = [step_id for step_id in record.order if step_id in steps]
        referenced_files = {media.file for step in steps.values() for media in step.state.media}
        missing_files = [name for name in referenced_files if not (self.media_directory / name).is_file()]
        content = {"id": self.id, "steps": steps, "missing": missing_files, "is_recovered": is_recovered}
        return record.model_dump() | content

    def _read_nearest_step(self, record: ProjectRecord) -> tuple[str, HistorySnapshot]:
        """Return the id and snapshot of the current step, or else of the nearest readable one, earlier ones first."""
        index = record.order.index(record.current) if record.current in record.order else len(record.order) - 1
        errors = []
        for step_id in [*record.order[index::-1], *record.order[index + 1 :]]:
            try:
                return step_id, self.read_snapshot(step_id)
            except FramerError as error:
                errors.append(error)
        raise errors[0]

    def get_summary(self) -> dict[str, Any]:
        """Return the project's entry in the project list. An unreadable project's entry has an `error`."""
        try:
            record = self.read_record()
            state = self._read_nearest_step(record)[1].state
        except FramerError as error:
            message = str(error).replace(f"{self.directory}/", "")
            return {"id": self.id, "name": self.id, "edited": 0, "error": message}
        return {
            "id": self.id,
            "name": record.name,
            "edited": record.edited,
            "images": state.images,
            "video": state.video and state.video.file,
            "job_count": sum(not trash.is_deleted(directory) for directory in self.list_job_directories()),
        }

    def save(self, request: SaveRequest) -> None:
        """Store a new history, with optimistic concurrency control.

        Raises:
            RevisionConflictError: Another tab has saved since revision `request.base`.
        """
        with self.get_lock():
            record = self.read_record()
            if request.revision in record.applied_revisions:  # The tab did not receive the first response.
                return
            if record.revision != request.base:
                raise RevisionConflictError(
                    f"base revision {request.base!r} is outdated: another tab saved revision {record.revision!r}"
                )
            self._write_history(record.name, request, record.applied_revisions)

    def set_name(self, name: str) -> None:
        with self.get_lock():
            write_json(self.directory / PROJECT_FILE, self.read_record().model_dump() | {"name": name})

    def copy_to(self, destination: Path) -> None:
        ignore_locks_and_temp_files = shutil.ignore_patterns("*.lock", ".*")
        with self.get_lock(), write_atomically(destination) as temp_directory:
            shutil.copytree(
                self.directory, temp_directory, ignore=ignore_locks_and_temp_files, copy_function=_link_or_copy
            )

    def initialize_directory(self, name: str, initial_step: HistorySnapshot) -> None:
        self.directory.mkdir(mode=0o700, parents=True)
        step_id = generate_id()
        request = SaveRequest(revision="new", base="", order=[step_id], current=step_id, steps={step_id: initial_step})
        self._write_history(name, request, [])

    def _write_history(self, name: str, request: SaveRequest, applied_revisions: list[str]) -> None:
        """Write new steps, then the record, then remove old steps: after a crash, every referenced step exists."""
        stored_ids = {path.stem for path in self.directory.glob("steps/*.json")}
        referenced_ids = set(request.order)
        if request.current not in referenced_ids:
            raise RevisionConflictError(f"current step {request.current} is not in order")
        unknown_ids = referenced_ids - stored_ids - request.steps.keys()
        if unknown_ids:
            raise RevisionConflictError(
                f"order refers to step {min(unknown_ids)}, which is neither stored nor in steps"
            )

        for step_id in request.steps.keys() & referenced_ids:
            write_json(self._get_snapshot_path(step_id), request.steps[step_id].model_dump())
        history = request.model_dump(include=set(History.model_fields))
        tab_id = _get_tab_id(request.revision)
        other_revisions = [revision for revision in applied_revisions if _get_tab_id(revision) != tab_id]
        applied_revisions = [*other_revisions, request.revision][-MAX_RECORDED_TABS:]
        record = ProjectRecord(name=name, edited=time.time(), applied_revisions=applied_revisions, **history)
        write_json(self.directory / PROJECT_FILE, record.model_dump())
        for step_id in stored_ids - referenced_ids:
            self._get_snapshot_path(step_id).unlink()

    def _get_snapshot_path(self, step_id: str) -> Path:
        return self.directory / "steps" / f"{step_id}.json"


class ProjectStore:
    """The store of one user's projects. Entries of its directory that are not projects are never modified.

    Args:
        directory: The parent of the project directories.
        quota_bytes: The total size above which no project, upload or render job is accepted, or None for no limit.
    """

    def __init__(self, directory: Path, quota_bytes: int | None = None) -> None:
        self.directory = directory
        self.quota_bytes = quota_bytes

    def get_project(self, project_id: str, include_deleted: bool = False) -> Project:
        directory = self.directory / project_id
        if not _is_project_directory(directory) or (trash.is_deleted(directory) and not include_deleted):
            raise NotFoundError(f"project {project_id!r} does not exist")
        return Project(directory)

    def list_summaries(self) -> list[dict[str, Any]]:
        """Return the summaries of the projects that are not deleted, most recently edited first."""
        summaries = [
            project.get_summary() for project in self._list_projects() if not trash.is_deleted(project.directory)
        ]
        return sorted(summaries, key=lambda summary: -summary["edited"])

    def create(self, name: str, initial_step: HistorySnapshot) -> Project:
        self.check_quota()
        project = Project(self.directory / generate_id())
        project.initialize_directory(self.make_unique_name(name), initial_step)
        return project

    def duplicate_project(self, original: Project) -> Project:
        self.check_quota()
        name = self.make_unique_name(original.read_record().name)
        duplicate = Project(self.directory / generate_id())
        original.copy_to(duplicate.directory)
        duplicate.set_name(name)
        return duplicate

    def make_unique_name(self, name: str) -> str:
        """Return `name`, with a numeric suffix if another project already has it."""
        existing_names = {summary["name"] for summary in self.list_summaries()}
        candidate = name
        suffix = 2
        while candidate in existing_names:
            candidate = f"{name[:MAX_NAME_PREFIX_LENGTH]} {suffix}"
            suffix += 1
        return candidate

    def empty_trash(self, min_age: float = trash.RETENTION_SECONDS) -> None:
        """Remove the projects and render jobs deleted at least `min_age` seconds ago, and stale temporary files."""
        for project in self._list_projects():
            trash.remove_expired([*project.list_job_directories(), project.directory], min_age)
            # A server that is killed during an upload or a video analysis leaves these behind.
            for pattern in ("", "*/", "takes/*/"):
                trash.remove_stale_paths(project.directory.glob(f"{pattern}{TEMP_PREFIX}*"))

    def check_quota(self) -> None:
        """Raise a FramerError if the quota is exceeded even after the trash has been emptied."""
        if self._exceeds_quota():
            self.empty_trash(min_age=0)
        if self.quota_bytes and self._exceeds_quota():
            raise FramerError(
                f"your projects exceed the storage quota of {self.quota_bytes // 2**30} GB: delete projects or takes"
            )

    def _exceeds_quota(self) -> bool:
        if self.quota_bytes is None:
            return False
        total_bytes = sum(path.stat().st_size for path in self.directory.rglob("*") if path.is_file())
        return total_bytes > self.quota_bytes

    def _list_projects(self) -> list[Project]:
        return [Project(directory) for directory in self.directory.glob("*") if _is_project_directory(directory)]


def generate_id() -> str:
    return secrets.token_hex(8)


def read_stored_json[Schema: BaseModel](path: Path, schema: type[Schema]) -> Schema:
    """Read a JSON file of a project, and check its format version and its schema."""
    try:
        # Unlike `json.loads`, this parser limits the nesting depth, so whatever it accepts can be serialized again.
        content = from_json(path.read_bytes(), allow_inf_nan=False)
    except (OSError, ValueError) as error:
        raise FramerError(f"cannot read {path}: {format_error(error)}") from error
    if isinstance(content, dict) and content.get("version", FORMAT_VERSION) not in READABLE_VERSIONS:
        raise FramerError(
            f"{path} has format version {content['version']}, and this release reads versions up to {FORMAT_VERSION}"
        )
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        raise FramerError(f"{path} is corrupt: it does not match the project format") from error


def _get_tab_id(revision: str) -> str:
    return revision.partition("-")[0]


def _is_project_directory(directory: Path) -> bool:
    return re.fullmatch(ID_PATTERN, directory.name) is not None and (directory / PROJECT_FILE).is_file()


def _link_or_copy(source: str, destination: str) -> None:
    """Project files are never modified in place, so two projects can share one through a hard link."""
    try:
        Path(destination).hardlink_to(source)
    except OSError:  # Some file systems, such as exFAT, have no hard links.
        shutil.copyfile(source, destination)
