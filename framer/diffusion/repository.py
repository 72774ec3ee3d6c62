"""The files of a checkpoint, in a directory or on the Hugging Face Hub. This module does not import torch."""

import os
import re
from pathlib import Path
from typing import Any

from framer.diffusion.settings import BUILT_IN_MODELS
from framer.utils.download import DownloadError, fetch_file_if_exists, is_cached
from framer.utils.errors import FramerError
from framer.utils.files import read_json

PIPELINE_INDEX_FILE = "model_index.json"
METADATA_FILE = "framer.json"  # written by `framer train` and `save_pretrained`; released checkpoints have none
METADATA_VERSION = 1
HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/[\w.-]+")


class ModelRepository:
    """A local directory, or a Hub repository whose files are downloaded on demand."""

    def __init__(self, location: str | os.PathLike[str], option: str) -> None:
        """Resolve `location`: a built-in model's name, a path or a Hub id. Errors name it as the value of `option`."""
        self.name = os.fspath(location)
        self.option = option
        path = BUILT_IN_MODELS.get(str(location)) or Path(location).expanduser()
        is_single_file = path.match("Framer_*_fp16.safetensors") and path.is_file()
        self.directory = path.parent if is_single_file else path
        self.is_local = self.directory.is_dir()
        if not self.is_local and (path.exists() or not HUB_ID_PATTERN.fullmatch(self.name)):
            raise FramerError(f"{option} {self.name} is not a model's name, a checkpoint directory or a Hub id")

    def require_file(self, *names: str) -> Path:
        """Return the result of `find_file`, or raise a `FramerError` if there is none."""
        file = self.find_file(*names)
        if file is None:
            raise FramerError(f"{self.option} {self.name} has no {names[0]}")
        return file

    def find_file(self, *names: str) -> Path | None:
        """Return the local path of the first of the files `names` that exists, or None."""
        if self.is_local:
            return next((self.directory / name for name in names if (self.directory / name).is_file()), None)
        cached_names = [name for name in names if is_cached(self.name, name)]  # preferred, to avoid a download
        try:
            for name in cached_names or names:
                if file := fetch_file_if_exists(self.name, name):
                    return file
        except DownloadError as error:
            raise FramerError(
                f"{self.name} is not a directory, and its download failed ({error}). Check the name, the network and "
                f"`hf auth login`; or pass a directory as {self.option}; or use --model flow, which needs no download"
            ) from error
        return None

    def read_config(self, name: str) -> dict[str, Any]:
        """Return the JSON object in the file `name`."""
        file = self.require_file(name)
        config = read_json(file)
        if not isinstance(config, dict):
            raise FramerError(f"{file} must contain a JSON object, not {type(config).__name__}")
        return config

    def fetch_weights(self, component: str) -> list[Path]:
        """Return the safetensors files of the network in the subdirectory `component`, which may be sharded."""
        stems = (f"{component}/diffusion_pytorch_model", f"{component}/model")
        file = self.require_file(*(f"{stem}.safetensors{suffix}" for stem in stems for suffix in ("", ".index.json")))
        if file.suffix != ".json":
            return [file]
        shard_names = set(self.read_config(f"{component}/{file.name}").get("weight_map", {}).values())
        return [self.require_file(f"{component}/{Path(name).name}") for name in sorted(shard_names)]


def read_pipeline_index(location: str) -> dict[str, Any]:
    """Return the model_index.json of a directory or a Hub repository, or an empty dict if none is accessible."""
    try:
        repository = ModelRepository(location, "--model")
        if repository.find_file(PIPELINE_INDEX_FILE) is None:
            return {}
    except FramerError:  # the loader reports it
        return {}
    return repository.read_config(PIPELINE_INDEX_FILE)
