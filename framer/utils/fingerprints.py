"""Digests of settings, files and code. Training, `prepare`, `benchmark` and `slowmo` compare them before resuming.

The digests are stored in users' outputs, so a change to what is hashed prevents those from resuming.
"""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

DIGEST_LENGTH = 16  # hexadecimal digits
SAMPLED_BLOCK_COUNT, BLOCK_BYTES = 1024, 2**16
NON_RENDERING_PACKAGES = ("cli", "studio", "training", "evaluation", "data")  # they do not affect rendered frames


def compute_fingerprint(content: Any) -> str:
    """Return a digest of JSON values, arrays, dataclasses, and any other object whose `repr` identifies its value."""
    serialized = json.dumps(content, sort_keys=True, default=_to_json_value)
    return hashlib.sha256(serialized.encode()).hexdigest()[:DIGEST_LENGTH]


def _to_json_value(value: Any) -> Any:
    if hasattr(value, "tobytes"):  # an array, whose `repr` is abbreviated
        return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    return vars(value) if hasattr(value, "__dataclass_fields__") else repr(value)


def compute_file_digest(path: Path) -> str | None:
    """Return a digest of a file's content or of a directory's non-hidden files, or None if `path` does not exist.

    Of a file larger than 64 MB, only 64 MB of evenly spaced blocks are hashed, so the time is bounded.
    """
    if path.is_dir():
        relative_paths = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
        visible_paths = [file for file in relative_paths if not any(part.startswith(".") for part in file.parts)]
        return compute_fingerprint([(file.as_posix(), compute_file_digest(path / file)) for file in visible_paths])
    if not path.is_file():
        return None
    size = path.stat().st_size
    stride = max(BLOCK_BYTES, size // SAMPLED_BLOCK_COUNT)
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as stream:
        for offset in range(0, size, stride):
            stream.seek(offset)
            digest.update(stream.read(BLOCK_BYTES))
    return digest.hexdigest()[:DIGEST_LENGTH]


@cache
def compute_code_digest() -> str:
    """Return a digest of the source code that renders frames. A version number would miss changes between releases."""
    root = Path(__file__).parents[1]
    files = (file for file in root.rglob("*.py") if file.relative_to(root).parts[0] not in NON_RENDERING_PACKAGES)
    return compute_fingerprint([compute_file_digest(file) for file in sorted(files)])


def find_first_difference(
    stored: Mapping[str, Any], current: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> str | None:
    """Return the first setting that differs, as "key=stored value", or None.

    A missing key takes its value from `defaults`, so adding a setting does not invalidate stored results.
    """
    defaults = defaults or {}
    for key in {**current, **stored}:
        stored_value = stored.get(key, defaults.get(key))
        current_value = current.get(key, defaults.get(key))
        if compute_fingerprint(stored_value) != compute_fingerprint(current_value):
            return f"{key}={stored_value}"
    return None
