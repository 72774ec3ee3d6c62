"""Loading third-party torch checkpoints with `weights_only=True`, so that they cannot execute code.

That mode accepts only torch's zip format. A file in the legacy format, such as LPIPS's weights, is first converted to
the zip format at the opcode level, without being unpickled.
"""

import io
import pickletools
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

HEADER_PICKLE_COUNT = 3
# Bytes per element, by storage type. All other types have 1.
ELEMENT_SIZES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}


def load_pickle(file: Path) -> Any:
    """Load a torch checkpoint in either format onto the CPU."""
    with file.open("rb") as stream:
        is_zip = stream.read(2) == b"PK"
        stream.seek(0)
        return torch.load(stream if is_zip else _convert_to_zip(stream), map_location="cpu", weights_only=True)


def _convert_to_zip(stream: BinaryIO) -> io.BytesIO:
    """Convert the legacy format: three header pickles, the data pickle, a pickle of storage keys, and the storages."""
    for _ in range(HEADER_PICKLE_COUNT):
        _read_pickle_strings(stream)
    data_pickle, element_sizes = _convert_data_pickle(stream)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/version", "3")
        archive.writestr("archive/data.pkl", data_pickle)
        for key in _read_pickle_strings(stream):
            element_count = int.from_bytes(stream.read(8), "little")
            archive.writestr(f"archive/data/{key}", stream.read(element_count * element_sizes[key]))
    buffer.seek(0)
    return buffer


def _read_pickle_strings(stream: BinaryIO) -> list[str]:
    """Advance `stream` past one pickle, and return the strings in it."""
    return [argument for _, argument, _ in pickletools.genops(stream) if isinstance(argument, str)]


def _convert_data_pickle(stream: BinaryIO) -> tuple[bytes, dict[str, int]]:
    """Return the data pickle as the zip format stores it, and the element size of each storage by key.

    The legacy persistent ID of a storage is ("storage", type, key, device, count, None). The zip format omits the None.
    """
    start_offset = stream.tell()
    operands: list[tuple[Any, Any]] = []  # the argument and offset of each opcode, except those that write the memo
    memo = {}
    element_sizes = {}
    none_offsets = []
    for opcode, argument, offset in pickletools.genops(stream):
        if opcode.name.endswith("BINPUT"):
            memo[argument] = operands[-1][0]
            continue
        if opcode.name == "BINPERSID":
            (storage_type, _), (key, _), _device, _count, (_, none_offset), _tuple = operands[-6:]
            element_type = storage_type.split()[-1].removesuffix("Storage")
            element_sizes[key] = ELEMENT_SIZES.get(element_type, 1)
            none_offsets.append(none_offset - start_offset)
        value = memo[argument] if opcode.name.endswith("BINGET") else argument
        operands.append((value, offset))
    length = stream.tell() - start_offset
    stream.seek(start_offset)
    data_pickle = bytearray(stream.read(length))
    for offset in reversed(none_offsets):
        del data_pickle[offset]
    return bytes(data_pickle), element_sizes
