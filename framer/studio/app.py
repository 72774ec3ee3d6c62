"""The studio's FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path

from anyio import to_thread
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from framer.studio.auth import AuthMiddleware, Credentials
from framer.studio.model_catalog import ModelCatalog
from framer.studio.projects import NotFoundError, RevisionConflictError
from framer.studio.routes import editing, projects, render_jobs
from framer.studio.routes.common import ServerContext
from framer.utils.errors import FramerError, format_error

PACKAGE_DIRECTORY = Path(__file__).parent
STATIC_DIRECTORY = PACKAGE_DIRECTORY / "static"
HANDLED_ERRORS = (FramerError, OSError, ValidationError, RequestValidationError, ClientDisconnect)
STATUS_BY_ERROR: dict[type, HTTPStatus] = {
    NotFoundError: HTTPStatus.NOT_FOUND,
    RevisionConflictError: HTTPStatus.CONFLICT,
}


def create_app(root: Path, catalog: ModelCatalog, credentials: Credentials) -> FastAPI:
    """Create the ASGI application, which serves the API, the page and the example files.

    Args:
        root: The directory in which projects are stored.
        catalog: The models that the page may request.
        credentials: The tokens that requests must present.

    Returns:
        The application. Its render queue runs from startup to shutdown.
    """

    @asynccontextmanager
    async def manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
        context = ServerContext(root.resolve(), credentials.shared, catalog)
        app.state.context = context
        for store in context.list_stores():
            store.empty_trash()
        yield
        await to_thread.run_sync(context.render_queue.close)

    app = FastAPI(lifespan=manage_lifespan, openapi_url=None)
    app.add_middleware(AuthMiddleware, credentials=credentials)
    for error_type in HANDLED_ERRORS:
        app.add_exception_handler(error_type, _handle_error)
    for routes in (projects, editing, render_jobs):
        app.include_router(routes.router, prefix="/api")
    app.mount("/examples", StaticFiles(directory=_find_examples_directory()))
    app.mount("/", StaticFiles(directory=STATIC_DIRECTORY, html=True))
    return app


def _find_examples_directory() -> Path:
    """A wheel bundles the examples in this package; a source checkout has them at its root."""
    bundled_directory = PACKAGE_DIRECTORY / "examples"
    return bundled_directory if bundled_directory.exists() else PACKAGE_DIRECTORY.parents[1] / "examples"


def _handle_error(request: Request, error: Exception) -> Response:
    """Convert an expected exception to `{"error": <one line without server paths>}`."""
    if isinstance(error, ValidationError | RequestValidationError):
        first_error = error.errors()[0]
        field_name = ".".join(map(str, first_error["loc"])) or "request body"
        message = f"{field_name}: {first_error['msg']}"
    else:
        message = format_error(error) if isinstance(error, OSError) else str(error)
        message = request.app.state.context.redact_paths(message)
    return JSONResponse({"error": message}, STATUS_BY_ERROR.get(type(error), HTTPStatus.BAD_REQUEST))
