"""`framer studio`: its arguments, and starting the server of `framer.studio`."""

import argparse
import logging
import socket
import threading
import webbrowser
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framer.cli.arguments import add_command
from framer.cli.model_options import add_loading_options, build_model_spec
from framer.interpolators.registry import MODELS
from framer.utils.errors import FramerError, check_number, format_error

if TYPE_CHECKING:
    from framer.interpolators.model_spec import ModelSpec

logger = logging.getLogger(__name__)


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "studio", "edit trajectories, preview and render in the browser")
    add = parser.add_argument
    add("--port", type=int, default=7860, metavar="P", help="0 selects a free port (default: %(default)s)")
    add("--host", default="127.0.0.1", help="a non-loopback address shares the studio (default: %(default)s)")
    add("--projects", type=Path, metavar="DIR", help="the projects directory (default: in the user data directory)")
    add("--no-browser", action="store_true", help="do not open the browser")
    add_loading_options(parser, extra_help="; the studio lists it first")
    parser.set_defaults(run=run_studio)


def run_studio(args: argparse.Namespace) -> None:
    listener = _bind_socket(args.host, args.port)
    import uvicorn
    from platformdirs import user_data_path

    from framer.studio.app import create_app
    from framer.studio.auth import Credentials, is_loopback
    from framer.studio.model_catalog import ModelCatalog, ModelInfo

    address, port = listener.getsockname()[:2]
    projects_directory = (args.projects or user_data_path("framer", appauthor=False) / "projects").expanduser()
    credentials = Credentials.load_or_create(projects_directory, shared=not is_loopback(address))
    models = {name: ModelInfo.from_spec(spec) for name, spec in _build_model_specs(args).items()}
    app = create_app(projects_directory, ModelCatalog(models, args.device), credentials)

    url_prefix = f"http://{_format_url_host(address)}:{port}/?token="
    logger.info("projects are stored in %s", projects_directory)
    logger.info("the studio is at %s (Ctrl-C stops it)", url_prefix + credentials.token)
    if not args.no_browser and not credentials.shared:
        url = url_prefix + credentials.issue_one_time_token()
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1))
    # Shutdown cancels previews and downloads in progress, and uvicorn would log a traceback for each.
    logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)
    server.run([listener])


def _bind_socket(host: str, port: int) -> socket.socket:
    check_number("--port", port, 0, 65535)
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise FramerError(f"cannot listen on {host}:{port} ({format_error(error)}): choose another --port") from error


def _build_model_specs(args: argparse.Namespace) -> dict[str, "ModelSpec"]:
    """Return the spec of --model, followed by those of the other named models."""
    # "auto" is resolved to a name, so that the same name reproduces the result on the command line.
    default_spec = build_model_spec(args, model=build_model_spec(args).name)
    default_name = default_spec.name if default_spec.name in MODELS else "custom"  # paths are not sent to the browser
    other_specs = {name: build_model_spec(args, model=name, base=None) for name in MODELS if name != default_name}
    return {default_name: default_spec} | other_specs


def _format_url_host(address: str) -> str:
    if address in ("0.0.0.0", "::"):
        return socket.gethostname()
    return f"[{address}]" if ":" in address else address
