"""Routes that list, create and save projects, and that upload and serve their media."""

import hashlib
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from anyio import to_thread
from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel

from framer.control.drags import MAX_BYTES as MAX_DRAGS_BYTES
from framer.media.images import read_image
from framer.media.resizing import Size, get_size
from framer.media.source import VideoSource
from framer.studio import trash
from framer.studio.images import EDITOR_SIZE, THUMBNAIL_SIZE, ImageReference, encode_jpeg
from framer.studio.projects import MAX_HISTORY_STEPS, HistorySnapshot, NotFoundError, SaveRequest, generate_id
from framer.studio.routes.common import (
    ContextDependency,
    ProjectDependency,
    StoreDependency,
    iter_body_chunks,
    parse_body,
)
from framer.studio.state import MAX_KEYFRAMES, MAX_SPEED, MIN_SPEED, DisplayName, StoredFileName
from framer.studio.video_index import get_proxy_path
from framer.utils.errors import FramerError
from framer.utils.files import write_atomically

MAX_UPLOAD_BYTES = {"image": 256 * 2**20, "video": 4 * 2**30, "drags": MAX_DRAGS_BYTES}
CACHE_HEADERS = {"Cache-Control": "private, max-age=86400"}  # for content-addressed URLs

router = APIRouter()


class CreateProjectRequest(BaseModel):
    """A project that is created as `deleted` can receive uploads, and is restored only if one of them succeeds."""

    name: DisplayName
    initial_step: HistorySnapshot
    deleted: bool = False


class UpdateProjectRequest(BaseModel):
    """With `unique`, `name` gets a numeric suffix if another project already has it."""

    name: DisplayName | None = None
    deleted: bool | None = None
    unique: bool = False


@router.get("/session")
def get_session(context: ContextDependency, _: StoreDependency) -> dict[str, Any]:
    """The page's first request. In shared mode, the store dependency sets the browser's cookie."""
    limits = {"images": MAX_KEYFRAMES, "steps": MAX_HISTORY_STEPS, "min_speed": MIN_SPEED, "max_speed": MAX_SPEED}
    return {"models": context.catalog.describe_models(), "limits": limits | MAX_UPLOAD_BYTES}


@router.get("/projects")
def list_projects(store: StoreDependency) -> list[dict[str, Any]]:
    return store.list_summaries()


@router.post("/projects")
def create_project(
    store: StoreDependency, body: Annotated[CreateProjectRequest, parse_body(CreateProjectRequest)]
) -> dict[str, Any]:
    project = store.create(body.name, body.initial_step)
    trash.set_deleted(project.directory, body.deleted)
    return project.read()


@router.get("/projects/{project_id}")
def read_project(project: ProjectDependency) -> dict[str, Any]:
    return project.read()


@router.put("/projects/{project_id}")
def save_project(project: ProjectDependency, body: Annotated[SaveRequest, parse_body(SaveRequest)]) -> None:
    project.save(body)


@router.patch("/projects/{project_id}")
def update_project(
    context: ContextDependency,
    store: StoreDependency,
    project_id: str,
    body: Annotated[UpdateProjectRequest, parse_body(UpdateProjectRequest)],
) -> dict[str, Any]:
    project = store.get_project(project_id, include_deleted=True)
    if body.name:
        project.set_name(store.make_unique_name(body.name) if body.unique else body.name)
    if body.deleted is not None:
        trash.set_deleted(project.directory, body.deleted)
    if body.deleted:
        context.render_queue.cancel_jobs(project.directory)
        store.empty_trash()
    return project.get_summary()


@router.post("/projects/{project_id}/copies")
def duplicate_project(store: StoreDependency, project: ProjectDependency) -> dict[str, Any]:
    return store.duplicate_project(project).get_summary()


@router.post("/projects/{project_id}/media/{kind}")
async def upload_media(
    request: Request,
    store: StoreDependency,
    project_id: str,
    kind: Literal["image", "video"],
    name: DisplayName,
) -> dict[str, Any]:
    """Store the request body under a digest of its content, and return the fields of a `MediaFile`."""
    await to_thread.run_sync(store.check_quota)
    project = store.get_project(project_id, include_deleted=True)
    suffix = Path(name).suffix.lower()
    if not re.fullmatch(r"\.[0-9a-z]{1,5}", suffix):
        suffix = ""
    upload_path = project.media_directory / (generate_id() + suffix)
    digest = hashlib.sha256()
    with write_atomically(upload_path) as temp_path:
        with temp_path.open("wb") as file:
            async for chunk in iter_body_chunks(request, MAX_UPLOAD_BYTES[kind]):
                file.write(chunk)
                digest.update(chunk)
        width, height = await to_thread.run_sync(_read_media_size, temp_path, kind)
    stored_path = upload_path.with_stem(digest.hexdigest()[:16])
    upload_path.replace(stored_path)
    return {"file": stored_path.name, "name": name, "width": width, "height": height}


def _read_media_size(path: Path, kind: str) -> Size:
    try:
        return get_size(read_image(path)) if kind == "image" else VideoSource(path).size
    except FramerError as error:
        # The temporary path means nothing to the user. The page prefixes the message with the original file name.
        message = str(error).replace(f"cannot read {path}: ", "").replace(str(path), "the file")
        raise FramerError(message) from error


@router.get("/projects/{project_id}/images/{first_file}/{file}")
def get_keyframe(
    project: ProjectDependency, first_file: StoredFileName, file: StoredFileName, small: bool = False
) -> Response:
    """Serve the image `file`, cropped to the aspect ratio of `first_file`. `small` selects the thumbnail size."""
    image = ImageReference(project.media_directory / first_file, project.media_directory / file)
    return _make_jpeg_response(image, THUMBNAIL_SIZE if small else EDITOR_SIZE)


@router.get("/projects/{project_id}/frames/{video_file}/{frame_index}")
def get_video_frame(
    project: ProjectDependency, video_file: StoredFileName, frame_index: int, exact: bool = False
) -> Response:
    """Serve a frame's proxy. With `exact`, decode the frame from the video at the editor's resolution instead."""
    if exact:
        image = ImageReference.from_video(project.media_directory / video_file, frame_index)
        return _make_jpeg_response(image, EDITOR_SIZE)
    proxy_path = get_proxy_path(project, video_file, frame_index)
    if not proxy_path.is_file():
        raise NotFoundError(f"video {video_file} has no proxy for frame {frame_index}")
    return FileResponse(proxy_path, headers=CACHE_HEADERS)


def _make_jpeg_response(image: ImageReference, max_size: Size) -> Response:
    return Response(encode_jpeg(image.load_pixels(max_size)), media_type="image/jpeg", headers=CACHE_HEADERS)
