"""The schema of a project's editable state. Each history step and each render job stores one `State`.

The field names are stored keys, and `static/store.js` uses the same structure.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from framer.control.drags import VERSION as DRAGS_VERSION
from framer.interpolators.stills import MIN_FRAMES
from framer.media.resizing import Size
from framer.utils.errors import FramerError

MAX_KEYFRAMES = 64
MAX_FRAMES_PER_PAIR = 1000
MAX_FPS = 50
MIN_SPEED = 1 / 64
MAX_SPEED = 16
MAX_SPEED_KNOTS = 256
PLAYBACK_KEYS = {"frames", "fps", "loop"}  # the settings that a drags file includes

# The server names a media file by a digest of its content. The pattern rules out path traversal.
StoredFileName = Annotated[str, Field(pattern=r"^[0-9a-f]{16}(\.[0-9a-z]{1,5})?$")]
DisplayName = Annotated[str, Field(min_length=1, max_length=255)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Speed = Annotated[float, Field(ge=MIN_SPEED, le=MAX_SPEED)]
# The "tracks" and "regions" of one pair, as in a drags file. The page adds "track_ids", and REGION_ID_KEYS to a region.
Segment = dict[str, Any]
REGION_ID_KEYS = ("id", "number")


class MediaFile(BaseModel):
    """An upload. `file` is its name in the project's media directory, and `name` is its original file name."""

    file: StoredFileName
    name: DisplayName
    width: int = Field(gt=0)
    height: int = Field(gt=0)


class Keyframe(MediaFile):
    """An image in the clip. `key` distinguishes two keyframes that use the same file."""

    key: DisplayName


class VideoState(MediaFile):
    """A video and its edits.

    Attributes:
        start: The in point, in source time.
        end: The out point, or None for the end of the video.
        speed: The (source time, speed) knots of the speed curve.
        gaps: The segment of each edited interval, by the index of the interval's first frame.
        extras: Further keys of a drags file.
    """

    start: Seconds = 0
    end: Seconds | None = None
    speed: list[tuple[Seconds, Speed]] = Field(min_length=1, max_length=MAX_SPEED_KNOTS)
    gaps: dict[int, Segment] = {}
    extras: dict[Literal["fps", "shutter", "skip_repeats", "protect"], Any] = {}


class Settings(BaseModel):
    """The render settings. `frames` is per pair and includes both keyframes; `options` are unparsed flag values."""

    frames: int = Field(default=24, ge=MIN_FRAMES, le=MAX_FRAMES_PER_PAIR)
    fps: float = Field(default=16, ge=1, le=MAX_FPS)
    loop: bool = False
    model: DisplayName = "flow"
    options: dict[str, str | bool] = {}


class State(BaseModel):
    """Everything that the user can edit in a project, which has either `images` or a `video`.

    Attributes:
        images: The keyframes in playback order.
        segments: The motion controls from each keyframe to the next. The last segment is used only by a loop.
        detached: The paths and objects whose pair is not in the clip at present. See `static/controls.js`.
        ease: The timing curve of the whole clip, as in a drags file.
        video: The video and its edits.
        settings: The render settings.
        sample: The example project's own trajectory, which the user's first trajectory replaces.
    """

    images: list[Keyframe] = Field(default=[], max_length=MAX_KEYFRAMES)
    segments: list[Segment] = Field(default=[], max_length=MAX_KEYFRAMES)
    detached: list[dict[str, Any]] = []
    ease: Any = "linear"
    video: VideoState | None = None
    settings: Settings = Settings()
    sample: Any = None

    @property
    def media(self) -> list[MediaFile]:
        return [self.video] if self.video else list(self.images)

    @property
    def size(self) -> Size:
        """The (width, height) that trajectory coordinates refer to."""
        return self.media[0].width, self.media[0].height

    @property
    def pair_count(self) -> int:
        return len(self.images) if self.settings.loop else len(self.images) - 1

    def check_has_media(self) -> None:
        if not self.video and len(self.images) < 2:
            raise FramerError(f"the project needs a video or at least 2 images, and has {len(self.images)}")

    def get_segment(self, pair_index: int) -> Segment:
        """Return a pair's segment as in a drags file, which has no ids."""
        segments = self.video.gaps if self.video else dict(enumerate(self.segments))
        segment = _omit_keys(segments.get(pair_index) or {"tracks": []}, ("track_ids",))
        if isinstance(segment.get("regions"), list):
            segment["regions"] = [_omit_keys(region, REGION_ID_KEYS) for region in segment["regions"]]
        return segment

    def to_drags_document(self) -> dict[str, Any]:
        """Return the contents of a drags file from which the command line renders the same frames."""
        if self.video:
            gaps = [{"frame": frame_index, **self.get_segment(frame_index)} for frame_index in sorted(self.video.gaps)]
            extras: dict[str, Any] = {key: value for key, value in self.video.extras.items() if value is not None}
            trim_range = self.video.model_dump(include={"start", "end"}, exclude_defaults=True)
            return {"version": DRAGS_VERSION, **trim_range, **extras, "speed": self.video.speed, "gaps": gaps}
        segments = [self.get_segment(pair_index) for pair_index in range(self.pair_count)]
        playback_settings = self.settings.model_dump(include=PLAYBACK_KEYS)
        motion_controls = segments[0] if len(segments) == 1 else {"segments": segments}
        return {"version": DRAGS_VERSION, **playback_settings, "ease": self.ease, **motion_controls}


def _omit_keys(value: Any, keys: tuple[str, ...]) -> Any:
    """Return a dictionary without `keys`. Any other `value` is left for the drags parser to reject."""
    return {key: item for key, item in value.items() if key not in keys} if isinstance(value, dict) else value
