"""Routes that submit, poll, cancel and download render jobs."""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel

from framer.studio import trash
from framer.studio.projects import JOB_FILE, NotFoundError
from framer.studio.render_jobs import RenderJob
from framer.studio.rendering import export_output, render_job
from framer.studio.routes.common import ContextDependency, ProjectDependency, StoreDependency, parse_body
from framer.studio.state import DisplayName, State
from framer.studio.time_map import TimeMap
from framer.utils.errors import FramerError

MAX_ACTIVE_JOBS = 8  # per user

router = APIRouter(prefix="/projects/{project_id}")


class UpdateJobRequest(BaseModel):
    name: DisplayName | None = None
    deleted: bool | None = None


async def _get_job(project: ProjectDependency, job_id: int) -> RenderJob:
    directory = project.jobs_directory / str(job_id)
    if not (directory / JOB_FILE).is_file():
        raise NotFoundError(f"take {job_id} does not exist in project {project.id}")
    return RenderJob(directory)


JobDependency = Annotated[RenderJob, Depends(_get_job)]


@router.get("/status")
def get_status(context: ContextDependency, project: ProjectDependency) -> dict[str, Any]:
    """The page polls this for the progress of its jobs, and for the name and revision that other tabs save."""
    jobs = [RenderJob(directory) for directory in project.list_job_directories() if not trash.is_deleted(directory)]
    summaries = [context.render_queue.get_job_summary(job) for job in jobs]
    record = project.read_record()
    return {"name": record.name, "revision": record.revision, "jobs": summaries}


@router.post("/takes")
def submit_job(
    context: ContextDependency,
    store: StoreDependency,
    project: ProjectDependency,
    state: Annotated[State, parse_body(State)],
) -> dict[str, Any]:
    state.check_has_media()
    settings = state.settings
    # Validate the options now, and drop those that were set for another model.
    parsed_options = context.catalog.get_model_info(settings.model).parse_options(settings.options)
    settings.options = {name: settings.options[name] for name in parsed_options}
    if len(context.render_queue.list_active_progress(store.directory)) >= MAX_ACTIVE_JOBS:
        raise FramerError(f"the render queue is limited to {MAX_ACTIVE_JOBS} takes per user: wait, or cancel one")
    store.check_quota()
    unused_gaps = TimeMap(project, state).list_unused_gaps() if state.video else []
    job = context.render_queue.submit_job(project, state, unused_gaps, partial(render_job, context.catalog, project))
    return context.render_queue.get_job_summary(job)


@router.get("/takes/{job_id}")
def get_job_state(job: JobDependency) -> State:
    return job.read_record().state


@router.get("/takes/{job_id}/gap")
def find_gap(project: ProjectDependency, job: JobDependency, time: Annotated[float, Query(ge=0, le=1e9)]) -> int:
    """Return the index of the source interval that the take of a video shows at `time` seconds."""
    return TimeMap(project, job.read_record().state).find_gap(time)


@router.post("/takes/{job_id}/cancel")
def cancel_job(context: ContextDependency, job: JobDependency) -> None:
    """This has no effect on a job that has already finished."""
    context.render_queue.cancel_jobs(job.directory)


@router.patch("/takes/{job_id}")
def update_job(
    context: ContextDependency,
    store: StoreDependency,
    job: JobDependency,
    body: Annotated[UpdateJobRequest, parse_body(UpdateJobRequest)],
) -> None:
    if body.name:
        job.update_record(name=body.name)
    if body.deleted is not None:
        trash.set_deleted(job.directory, body.deleted)
    if body.deleted:
        context.render_queue.cancel_jobs(job.directory)
        store.empty_trash()


@router.get("/takes/{job_id}/{output_format}")
def download_output(job: JobDependency, output_format: Literal["play", "mp4", "gif", "zip"]) -> Response:
    return FileResponse(export_output(job, output_format))
