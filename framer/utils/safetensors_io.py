"""Reading safetensors headers, without importing torch."""

from pathlib import Path

from safetensors import safe_open


def read_metadata(path: str | Path) -> dict[str, str]:
    """Read the metadata in the header of a safetensors file. No tensor is loaded.

    Returns:
        The metadata, or an empty dictionary if the file has none.

    Raises:
        OSError: The file cannot be opened.
        safetensors.SafetensorError: The header is invalid, or the file is truncated.
    """
    # "pread" does not memory-map the file, which may be larger than the host's memory.
    with safe_open(path, framework="np", backend="pread") as file:
        return file.metadata() or {}
