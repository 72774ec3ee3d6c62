"""Digests of Python source that ignore comments, docstrings and formatting."""

import ast
from functools import cache
from pathlib import Path

from framer.utils.fingerprints import NON_RENDERING_PACKAGES, compute_fingerprint

PACKAGE_DIRECTORY = Path(__file__).parents[1]


def compute_source_digest(source: bytes) -> str:
    """Return a digest of the syntax tree of `source`, without its docstrings."""
    try:
        module = ast.parse(source)
    except SyntaxError:  # a module that is being edited, and that this process does not import
        return compute_fingerprint(repr(source))
    _remove_docstrings(module)
    return compute_fingerprint(ast.dump(module, annotate_fields=False))


@cache
def compute_modules_digest(*relative_paths: str) -> str:
    """Return a digest of the modules at `relative_paths` in the `framer` package."""
    sources = ((PACKAGE_DIRECTORY / path).read_bytes() for path in relative_paths)
    return compute_fingerprint(list(map(compute_source_digest, sources)))


def list_rendering_modules() -> list[str]:
    """Return the relative paths of the modules that can affect a rendered frame."""
    paths = (path.relative_to(PACKAGE_DIRECTORY) for path in PACKAGE_DIRECTORY.rglob("[!.]*.py"))
    return sorted(path.as_posix() for path in paths if path.parts[0] not in NON_RENDERING_PACKAGES)


def _remove_docstrings(node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) -> None:
    if ast.get_docstring(node, clean=False) is not None:
        del node.body[0]
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            _remove_docstrings(child)
