"""Shared by all routes: the server context, FastAPI dependencies, size-limited bodies and streamed responses."""

import asyncio
import hashlib
import json
import re
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from framer.control.drags import MAX_BYTES as MAX_DRAGS_BYTES
from framer.studio.auth import generate_token, set_persistent_cookie
from framer.studio.model_catalog import ModelCatalog
from framer.studio.progress import POLL_INTERVAL, Progress, format_task_error
from framer.studio.projects import Project, ProjectStore
from framer.studio.render_jobs import RenderQueue
from framer.utils.errors import FramerError

BROWSER_COOKIE = "framer-browser"
BROWSER_QUOTA_BYTES = 20 * 2**30
MAX_JSON_BYTES = 2 * MAX_DRAGS_BYTES  # A request may contain a state and a base64-encoded drags file.
MAX_CONCURRENT_TASKS = 4


@dataclass
class ServerContext:
    """The state of a running server.

    Attributes:
        root: The projects directory.
        shared: Whether each browser has its own store, in a subdirectory of `root / "browsers"`.
        catalog: The available models.
        render_queue: The render jobs of all users.
        task_semaphore: Limits the concurrent interactive tasks, such as previews and segmentation.
    """

    root: Path
    shared: bool
    catalog: ModelCatalog
    render_queue: RenderQueue = field(default_factory=RenderQueue)
    task_semaphore: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_CONCURRENT_TASKS))

    def list_stores(self) -> list[ProjectStore]:
        directories = self.root.glob("browsers/*") if self.shared else [self.root]
        return [ProjectStore(directory) for directory in directories]

    def redact_paths(self, message: str) -> str:
        """Reduce each path under `root` to its file name, so that clients do not learn the server's directories."""
        return re.sub(rf"{re.escape(str(self.root))}\S*[/\\]", "", message)


async def _get_context(request: Request) -> ServerContext:
    return request.app.state.context


ContextDependency = Annotated[ServerContext, Depends(_get_context)]


async def _get_store(request: Request, response: Response, context: ContextDependency) -> ProjectStore:
    """In shared mode a browser is identified by a random cookie, which is created or renewed here."""
    if not context.shared:
        return ProjectStore(context.root)
    browser_key = request.cookies.get(BROWSER_COOKIE) or generate_token()
    set_persistent_cookie(response, BROWSER_COOKIE, browser_key)
    directory_name = hashlib.sha256(browser_key.encode()).hexdigest()[:32]
    return ProjectStore(context.root / "browsers" / directory_name, BROWSER_QUOTA_BYTES)


StoreDependency = Annotated[ProjectStore, Depends(_get_store)]


async def _get_project(store: StoreDependency, project_id: str) -> Project:
    return store.get_project(project_id)


ProjectDependency = Annotated[Project, Depends(_get_project)]


async def iter_body_chunks(request: Request, max_bytes: int) -> AsyncIterator[bytes]:
    """Yield the request body, and raise as soon as its declared or received size exceeds `max_bytes`."""
    declared_bytes = int(request.headers.get("content-length", 0))
    received_bytes = 0
    async for chunk in request.stream():
        received_bytes += len(chunk)
        if max(declared_bytes, received_bytes) > max_bytes:
            raise FramerError(f"the upload size exceeds the limit of {max_bytes // 2**20} MB")
        yield chunk


def parse_body(schema: type[BaseModel]) -> Any:
    """Return a dependency that parses the JSON body as `schema`. FastAPI's own body parameters have no size limit."""

    async def read_body(request: Request) -> BaseModel:
        chunks = [chunk async for chunk in iter_body_chunks(request, MAX_JSON_BYTES)]
        return schema.model_validate_json(b"".join(chunks))

    return Depends(read_body)


def stream_task(context: ServerContext, task: Callable[[Progress], Any]) -> Response:
    """Run `task` in a thread and stream its progress as NDJSON. The task is cancelled if the client disconnects.

    Each progress line has `message` and `fraction`, and `partial_result` if that has changed. The last line has
    `result` or `error`, and is the only one without a newline.
    """
    progress = Progress()

    async def generate_lines() -> AsyncIterator[str]:
        sent_partial_result = None
        try:
            async with context.task_semaphore:
                future = asyncio.wrap_future(progress.start_thread(lambda: task(progress)))
                # Retrieve the exception even after a disconnect, or asyncio would log it.
                future.add_done_callback(asyncio.Future.exception)
                while True:
                    finished, _ = await asyncio.wait([future], timeout=POLL_INTERVAL)
                    if finished:
                        break
                    update = progress.to_dict()
                    partial_result = progress.partial_result
                    if partial_result is not sent_partial_result:
                        update["partial_result"] = partial_result
                        sent_partial_result = partial_result
                    yield json.dumps(update) + "\n"
            error = future.exception()
            if error:
                yield json.dumps({"error": context.redact_paths(format_task_error(error))})
            else:
                yield json.dumps({"result": future.result()})
        finally:
            progress.cancelled.set()

    return StreamingResponse(generate_lines(), media_type="application/x-ndjson")
