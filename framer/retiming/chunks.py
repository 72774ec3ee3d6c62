"""On-disk chunks of a retiming job, which are its unit of resumption and of distribution across processes."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from framer.utils.errors import FramerError
from framer.utils.files import write_text
from framer.utils.fingerprints import compute_file_digest
from framer.utils.outputs import get_sidecar_path

logger = logging.getLogger(__name__)


class ChunkStore:
    """The chunks of the job with `signature`, in a hidden directory next to `output`.

    `suffix` is that of each chunk's video file, or "" if chunks are image sequence directories.
    """

    def __init__(self, output: Path, signature: str, suffix: str) -> None:
        self.directory = get_sidecar_path(output, "parts") / signature
        self.suffix = suffix

    def get_path(self, index: int) -> Path:
        return self.directory / f"{index}{self.suffix}"

    def mark_complete(self, index: int) -> None:
        write_text(self._get_digest_path(index), str(compute_file_digest(self.get_path(index))))

    def is_complete(self, index: int) -> bool:
        """Return whether the chunk matches the digest that `mark_complete` recorded."""
        try:
            return self._get_digest_path(index).read_text() == compute_file_digest(self.get_path(index))
        except (OSError, ValueError):
            return False

    def get_verified_path(self, index: int) -> Path:
        path = self.get_path(index)
        if not self.is_complete(index):
            raise FramerError(f"chunk {path} is missing or damaged: rerun the same command to render it again")
        return path

    def remove_chunks(self) -> None:
        """Remove this job's chunks. Those with other signatures are kept, so that their jobs can resume."""
        shutil.rmtree(self.directory, ignore_errors=True)
        self.remove_empty_directories()
        if self.directory.parent.exists():
            logger.info(
                "%s contains an interrupted job with other settings: resume it, or delete it", self.directory.parent
            )

    def remove_empty_directories(self) -> None:
        for directory in (self.directory, self.directory.parent):
            with suppress(OSError):
                directory.rmdir()

    def _get_digest_path(self, index: int) -> Path:
        return self.directory / f"{index}.stamp"
