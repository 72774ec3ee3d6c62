"""Listing the videos and images in a directory."""

import os
import re
import warnings
from collections.abc import Collection
from pathlib import Path

from PIL import Image

from framer.utils.errors import FramerError

VIDEO_SUFFIXES = {
    ".mp4",
    ".m4v",
    ".mov",
    ".mkv",
    ".webm",
    ".avi",
    ".mpg",
    ".mpeg",
    ".ts",
    ".mts",
    ".flv",
    ".wmv",
    ".ogv",
    ".m2ts",
    ".mxf",
    ".vob",
    ".3gp",
    ".y4m",
    ".dv",
}
IMAGE_SUFFIXES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".webp",
    ".bmp",
    ".tif",
    ".tiff",
    ".tga",
    ".exr",
    ".avif",
    ".heic",
    ".heif",
    ".jp2",
    ".ppm",
    ".pgm",
    ".jfif",
}
ANIMATION_FORMATS = {".gif": "GIF", ".webp": "WEBP", ".png": "PNG", ".apng": "PNG"}  # Pillow's names, by suffix


def get_natural_sort_key(path: Path) -> list[list[str | int]]:
    """Return a key that compares digit runs as numbers, so that frame2 sorts before frame10."""
    return [
        [int(token) if index % 2 else token for index, token in enumerate(re.split(r"([0-9]+)", part))]
        for part in path.parts
    ]


def find_files(directory: Path, suffixes: Collection[str], pattern: str = "**/*") -> list[Path]:
    """Return the files that match the glob `pattern` and have one of `suffixes`, in natural sort order.

    Hidden files, such as the `._` files of macOS, and the contents of hidden directories are excluded.
    """
    files = (path for path in directory.glob(pattern) if path.suffix.lower() in suffixes and not path.is_dir())
    visible = (path for path in files if not any(part.startswith(".") for part in path.relative_to(directory).parts))
    return sorted(visible, key=get_natural_sort_key)


def is_animation(file: Path) -> bool:
    """Return whether `file` is a GIF, WebP or PNG with more than one frame."""
    image_format = ANIMATION_FORMATS.get(file.suffix.lower())
    if image_format is None:
        return False
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=[image_format]) as image:
            return bool(getattr(image, "is_animated", False))
    except (OSError, ValueError, EOFError, SyntaxError, Image.DecompressionBombError):
        return False  # reading it as an image reports the cause


def list_images(directory: Path) -> list[Path]:
    """Return the images directly in `directory`, except for a preview: a single GIF that is not a numbered still."""
    files = find_files(directory, IMAGE_SUFFIXES | {".gif"}, "*")
    gifs = [file for file in files if file.suffix.lower() == ".gif"]
    if len(gifs) == 1 and len(files) > 1 and (not _parse_numbers(gifs[0]) or is_animation(gifs[0])):
        files.remove(gifs[0])
    return files


def list_frames(directory: Path) -> list[Path]:
    """Return the images of `directory` in frame order. Raises a FramerError unless they form one sequence."""
    files = list_images(directory)
    if not files:
        raise FramerError(f"directory {directory} has no images")
    hint = "keep one image sequence in the directory"
    numbered = [file for file in files if _parse_numbers(file)]
    unnumbered = [file for file in files if not _parse_numbers(file)]
    if len(numbered) > 1 and unnumbered:
        raise FramerError(f"{unnumbered[0]} has no frame number, unlike {numbered[0].name}: {hint}")
    files_by_key: dict[tuple[int, ...] | str, Path] = {}
    for file in files:
        first_file = files_by_key.setdefault(_parse_numbers(file) or file.stem, file)
        if first_file != file:
            raise FramerError(f"{first_file} and {file.name} have the same frame number: {hint}")
    return files


def list_clips(directory: Path, output: Path) -> list[Path]:
    """Return the videos and animations in `directory`, or [] if it is an image sequence or not a directory.

    `output` is excluded, because it can be an earlier result. A FramerError is raised if the directory has both
    clips and an image sequence, which is more images than clips, not counting thumbnails with a clip's name.
    """
    if not directory.is_dir():
        return []
    output_path = os.path.realpath(output)
    files = find_files(directory, VIDEO_SUFFIXES | IMAGE_SUFFIXES | ANIMATION_FORMATS.keys(), "*")
    clips = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES or is_animation(file)]
    clip_stems = {clip.stem for clip in clips}
    images = [file for file in files if file.stem not in clip_stems]
    if len(images) <= len(clips):
        return clips
    clips = [clip for clip in clips if os.path.realpath(clip) != output_path]
    gifs = [clip for clip in clips if clip.suffix.lower() == ".gif"]
    if len(gifs) == 1:  # a preview, as in `list_images`
        clips.remove(gifs[0])
    if clips:
        raise FramerError(
            f"{directory} has both videos, such as {clips[0].name}, and {len(images)} images: "
            "pass the videos by name, or move them out of the image sequence"
        )
    return []


def _parse_numbers(file: Path) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", file.stem)))


def list_videos(directory: Path) -> list[Path]:
    """Return the videos directly in `directory`, or [] if it has more images than videos (an image sequence)."""
    videos = find_files(directory, VIDEO_SUFFIXES, "*")
    images = find_files(directory, IMAGE_SUFFIXES, "*")
    return videos if len(videos) >= len(images) else []
