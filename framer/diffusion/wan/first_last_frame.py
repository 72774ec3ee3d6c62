"""Wan's image-to-video pipeline, with a checkpoint that takes a last frame too."""

from typing import Any

from diffusers import WanImageToVideoPipeline
from PIL import Image

from framer.diffusion.base_model import ClipRequest
from framer.diffusion.repository import PIPELINE_INDEX_FILE, ModelRepository
from framer.diffusion.video_settings import VideoOptions
from framer.diffusion.wan.common import WanModel
from framer.utils.errors import FramerError


class WanFirstLastFrame(WanModel):
    pipeline_class = WanImageToVideoPipeline
    trained_size = (1280, 720)

    @classmethod
    def check_checkpoint(cls, repository: ModelRepository) -> None:
        config = repository.read_config("transformer/config.json")
        if repository.read_config(PIPELINE_INDEX_FILE).get("expand_timesteps"):  # Wan 2.2 TI2V
            reason = "it sets expand_timesteps, with which the pipeline drops last_image"
        elif config.get("image_dim") and not config.get("pos_embed_seq_len"):  # Wan 2.1 I2V
            reason = "its transformer has no pos_embed_seq_len, so it embeds only one image"
        else:
            return
        raise FramerError(f"{repository.name} would ignore the end frame ({reason}): use a VACE or FLF2V checkpoint")

    def make_conditioning(self, request: ClipRequest, options: VideoOptions) -> dict[str, Any]:
        start, end = map(Image.fromarray, request.keyframes.values())
        return {"image": start, "last_image": end}
