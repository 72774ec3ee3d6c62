"""The on-disk format that `framer prepare` writes. docs/training.md describes it."""

import csv
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from framer.utils.errors import FramerError
from framer.utils.files import read_json, write_atomically, write_json
from framer.utils.outputs import OutputType

FORMAT_VERSION = 1
MANAGED_NAMES = ("settings.json", "index.json", "skipped.csv", "captions.json", "clips")
FORMULA_PREFIXES = tuple("=+-@\t\r")  # a spreadsheet evaluates a cell that starts with one of these


@dataclass(frozen=True)
class PreprocessConfig:
    """How clips are extracted, with the paper's values as defaults (appendix A). The fields are stored keys."""

    width: int = 512
    height: int = 320
    frames: int = 14  # per clip
    interval: int = 2  # the stride between a clip's frames in the video
    tracker: str = "cotracker"
    cached_with: str | None = None  # the fingerprint of the VAE and the image encoder, if latents are cached

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    def get_frame_indices(self, start: int) -> range:
        """Return the indices in the video of the clip whose first frame is `start`."""
        return range(start, start + (self.frames - 1) * self.interval + 1, self.interval)


@dataclass(frozen=True)
class VideoRecord:
    """The result of preprocessing one video. The fields are stored keys; release 0.1 did not write the last three."""

    name: str
    starts: list[int]  # the index of each clip's first frame
    problem: str | None = None  # the reason that the video, or a part of it, was skipped
    content: str | None = None  # the video's digest
    changed: int | None = None  # its modification time in nanoseconds; while that is equal, the digest is reused
    max_clips: int | None = None


class PreparedDirectory:
    """The paths and the metadata files of a preprocessed dataset."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings_file = path / "settings.json"
        self.index_file = path / "index.json"
        self.skipped_file = path / "skipped.csv"
        self.captions_file = path / "captions.json"

    def get_record_file(self, video_name: str) -> Path:
        return self._get_clip_directory(video_name) / "video.json"

    def get_clip_file(self, video_name: str, start: int) -> Path:
        return self._get_clip_directory(video_name) / f"{start}.safetensors"

    def _get_clip_directory(self, video_name: str) -> Path:
        """Hashing makes any name a valid path, and sharding by prefix limits the number of entries per directory."""
        digest = hashlib.sha256(video_name.encode(errors="surrogateescape")).hexdigest()
        return self.path / "clips" / digest[:2] / digest[2:20]

    def read_record(self, video_name: str) -> VideoRecord | None:
        """Return the video's record, or None if it is missing or corrupt."""
        try:
            return VideoRecord(**read_json(self.get_record_file(video_name)))
        except (FramerError, TypeError):
            return None

    def write_settings(self, config: PreprocessConfig, video_directory: Path, conditions: Sequence[str] = ()) -> None:
        """`conditions` are outside the recipe, so that runs on the dataset still resume after one has been added."""
        settings = {"version": FORMAT_VERSION, "recipe": asdict(config), "videos": str(video_directory)}
        write_json(self.settings_file, settings | {"conditions": list(conditions)})

    def read_conditions(self) -> list[str]:
        """Return the conditions other than trajectories that all indexed clips have."""
        return list(read_json(self.settings_file).get("conditions", [])) if self.settings_file.exists() else []

    def read_settings(self) -> tuple[PreprocessConfig, Path]:
        """Return the config and the video directory that the dataset was prepared with."""
        settings = read_json(self.settings_file)
        version = settings.get("version") if isinstance(settings, dict) else None
        if version != FORMAT_VERSION:
            raise FramerError(f"{self.settings_file} must have version {FORMAT_VERSION}, not {version!r}")
        return PreprocessConfig(**settings["recipe"]), Path(settings["videos"])

    def write_index(self, records: list[VideoRecord]) -> None:
        """Write the list of skipped videos and then the index, whose existence marks the dataset as complete."""
        skipped_rows = [(record.name, record.problem) for record in records if record.problem]
        with write_atomically(self.skipped_file) as temp_file:
            append_csv_rows(temp_file, [("video", "problem"), *skipped_rows])
        write_json(self.index_file, {record.name: record.starts for record in records if record.starts})


def _is_prepared_directory(directory: Path) -> bool:
    try:
        PreparedDirectory(directory).read_settings()
    except (FramerError, KeyError, TypeError):
        return False
    return True


PREPARED_OUTPUT = OutputType("prepared clips", MANAGED_NAMES, _is_prepared_directory)


def append_csv_rows(file: Path, rows: Iterable[tuple[str, str]]) -> None:
    """Append `rows` to a CSV `file`. A cell that looks like a formula is escaped with a leading apostrophe."""
    with file.open("a", encoding="utf-8", errors="backslashreplace", newline="") as stream:
        writer = csv.writer(stream)
        for row in rows:
            writer.writerow(["'" + cell if cell.startswith(FORMULA_PREFIXES) else cell for cell in row])
