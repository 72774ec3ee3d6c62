"""The nodes. ComfyUI's images are float tensors [B, H, W, C] in [0, 1], and its masks are [B, H, W].

Saved workflows refer to the class names and the input names, so those must not change.
"""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from framer.comfyui.host import ManagedModel, list_models, register_model_directories
from framer.comfyui.widgets import DEFAULT_CHOICE, Widget, build_widgets, parse_widget_values
from framer.control.controls import MotionControl
from framer.control.drags import parse_trajectory_text
from framer.control.timing import parse_curve
from framer.control.video_edits import MAX_RATIO, MIN_RATIO
from framer.control.visualization import draw_tracks
from framer.interpolators.registry import BACKBONE_MODEL_TYPE, DIFFUSION_MODEL_TYPE, VIDEO_MODEL_TYPE
from framer.interpolators.stills import MAX_FRAMES, MIN_FRAMES
from framer.media.arrays import FrameExporter, to_frame
from framer.utils.devices import DTYPES
from framer.utils.errors import FramerError
from framer.utils.options import ModelOptions

InputTypes = dict[str, dict[str, Any]]

MODEL_SOCKET = ("FRAMER_MODEL",)
CURVE_HELP = "linear, in, out, in-out, or time:distance points such as 0.5:0.1,0.8:0.9"
EASE_WIDGET = ("STRING", {"default": "linear", "tooltip": f"the whole clip's timing curve: {CURVE_HELP}"})
TRACKS_WIDGET = (
    "STRING",
    {
        "default": "",
        "multiline": True,
        "tooltip": "trajectories in the start image's pixels: [[[x, y], [x, y]], ...], or a spline editor's coord_str",
    },
)


def _build_ratio_widget(default: float, tooltip: str, minimum: float = MIN_RATIO) -> Widget:
    return "FLOAT", {"default": default, "min": minimum, "max": MAX_RATIO, "step": 0.001, "tooltip": tooltip}


def _unbatch_images(*batches: Tensor | None) -> list[Tensor]:
    """Return a view [C, H, W] of each image in `batches` [B, H, W, C]."""
    return [image.movedim(-1, 0) for batch in batches if batch is not None for image in batch]


def _to_mask_batch(masks: Tensor) -> Tensor:
    """Reshape `masks` to [B, H, W]. Some nodes output a single mask as [H, W]."""
    return masks.reshape(-1, *masks.shape[-2:])


class BaseNode:
    CATEGORY = "Framer"
    FUNCTION = "run"  # the method that ComfyUI calls
    RETURN_TYPES: ClassVar[tuple[str, ...]] = ("IMAGE",)
    TITLE: ClassVar[str]


class LoadModel(BaseNode):
    TITLE = "Load Framer Model"
    DESCRIPTION = "Load a model by name, or a checkpoint from models/framer or models/frame_interpolation."
    RETURN_TYPES = MODEL_SOCKET

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        return {"required": {"model": (list(list_models()),), "dtype": ([DEFAULT_CHOICE, *DTYPES],)}}

    def run(self, model: str, dtype: str = DEFAULT_CHOICE) -> tuple[ManagedModel]:
        return (ManagedModel.load(model, None if dtype == DEFAULT_CHOICE else dtype),)


class BaseOptionsNode(BaseNode):
    """Options are separate from `LoadModel`, so that changing the seed does not reload the weights."""

    DESCRIPTION = "Set a model's options without reloading it. A model ignores the options of other models."
    RETURN_TYPES = MODEL_SOCKET
    OPTIONS_CLASS: ClassVar[type[ModelOptions]]

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        return {"required": {"model": MODEL_SOCKET}, "optional": build_widgets(cls.OPTIONS_CLASS)}

    def run(self, model: ManagedModel, **widget_values: Any) -> tuple[ManagedModel]:
        options = parse_widget_values(self.OPTIONS_CLASS, widget_values)
        return (replace(model, options=model.options | options),)


class BackboneOptions(BaseOptionsNode):
    TITLE = "Framer Backbone Options"
    OPTIONS_CLASS = BACKBONE_MODEL_TYPE.options_class


class DiffusionOptions(BaseOptionsNode):
    TITLE = "Framer Diffusion Options"
    OPTIONS_CLASS = DIFFUSION_MODEL_TYPE.options_class


class WanOptions(BaseOptionsNode):
    TITLE = "Framer Wan Options"
    OPTIONS_CLASS = VIDEO_MODEL_TYPE.options_class


class Interpolate(BaseNode):
    TITLE = "Framer Interpolate"
    DESCRIPTION = "Render the frames from start to end, including both. Each image of a batch is a keyframe."

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        frames_tooltip = "frames from one keyframe to the next, including both"
        curves_tooltip = f"one line per mask, or one for all: {CURVE_HELP}"
        return {
            "required": {
                "model": MODEL_SOCKET,
                "start": ("IMAGE",),
                "frames": ("INT", {"default": 14, "min": MIN_FRAMES, "max": MAX_FRAMES, "tooltip": frames_tooltip}),
            },
            "optional": {
                "end": ("IMAGE",),
                "ease": EASE_WIDGET,
                "loop": ("BOOLEAN", {"default": False, "tooltip": "also interpolate from the last image to the first"}),
                "tracks": TRACKS_WIDGET,
                "masks": ("MASK", {"tooltip": "objects in the start image that have their own timing curves"}),
                "mask_curves": ("STRING", {"default": "in-out", "multiline": True, "tooltip": curves_tooltip}),
            },
        }

    def run(
        self,
        model: ManagedModel,
        start: Tensor,
        frames: int,
        end: Tensor | None = None,
        ease: str = "linear",
        loop: bool = False,
        tracks: str = "",
        masks: Tensor | None = None,
        mask_curves: str = "in-out",
    ) -> tuple[Tensor]:
        regions = [] if masks is None else _build_regions(masks, mask_curves)
        trajectories = parse_trajectory_text(tracks)
        with model.use_on_device() as (interpolator, keywords):
            output = interpolator.interpolate(
                _unbatch_images(start, end),
                frames=frames,
                tracks=trajectories,
                ease=ease.strip(),
                regions=regions,
                loop=loop,
                alpha=start.shape[-1] == 4,
                output_type="pt",
                **keywords,
            )
        return (output.movedim(1, -1),)


def _build_regions(masks: Tensor, mask_curves: str) -> list[dict[str, Any]]:
    masks = _to_mask_batch(masks)
    curves = [line.strip() for line in mask_curves.strip().splitlines()]
    if len(curves) not in (1, len(masks)):
        raise FramerError(f"mask_curves has {len(curves)} lines for {len(masks)} masks: expected 1, or 1 per mask")
    return [{"mask": mask, "curve": curves[index % len(curves)]} for index, mask in enumerate(masks)]


class Retime(BaseNode):
    TITLE = "Framer Retime"
    DESCRIPTION = "Slow down a video's frames, or change their frame rate. Scene cuts are preserved."
    RETURN_TYPES = ("IMAGE", "FLOAT")
    RETURN_NAMES = ("images", "fps")

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        return {
            "required": {
                "model": MODEL_SOCKET,
                "images": ("IMAGE",),
                "factor": _build_ratio_widget(2, "multiplies the duration; use 1 to change only the frame rate"),
            },
            "optional": {
                "input_fps": _build_ratio_widget(24, "the frame rate of the images"),
                "fps": _build_ratio_widget(0, "the output frame rate; 0 keeps input_fps", minimum=0),
                "speed": ("STRING", {"default": "", "tooltip": "a ramp of second:speed points, such as 0:1,2:0.25"}),
                "shutter": ("FLOAT", {"default": 0, "min": 0, "max": 360, "tooltip": "motion blur, in degrees"}),
                "skip_repeats": ("BOOLEAN", {"default": False, "tooltip": "interpolate across duplicate frames"}),
                "protect": ("MASK", {"tooltip": "pixels that are not interpolated"}),
            },
        }

    def run(
        self,
        model: ManagedModel,
        images: Tensor,
        factor: float,
        input_fps: float = 24,
        fps: float = 0,
        speed: str = "",
        protect: Tensor | None = None,
        **retime_options: Any,
    ) -> tuple[Tensor, float]:
        with model.use_on_device() as (interpolator, keywords):
            output = interpolator.retime(
                _unbatch_images(images),
                factor,
                input_fps=input_fps,
                fps=fps or None,
                speed=speed.strip() or None,
                protect=None if protect is None else _to_mask_batch(protect).amax(0),
                alpha=images.shape[-1] == 4,
                output_type="pt",
                **retime_options,
                **keywords,
            )
        return output.movedim(1, -1), fps or input_fps


class DrawTracks(BaseNode):
    TITLE = "Framer Draw Tracks"
    DESCRIPTION = "Draw the trajectories over each frame, with a dot at their position in that frame."

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        return {"required": {"images": ("IMAGE",), "tracks": TRACKS_WIDGET}, "optional": {"ease": EASE_WIDGET}}

    def run(self, images: Tensor, tracks: str, ease: str = "linear") -> tuple[Tensor]:
        motion_control = MotionControl(parse_trajectory_text(tracks))
        eased_times = parse_curve(ease.strip())(np.linspace(0, 1, len(images)))
        positions = motion_control.sample_tracks(eased_times)
        frames = (draw_tracks(to_frame(image), positions, index) for index, image in enumerate(_unbatch_images(images)))
        return (FrameExporter("pt", images).export_frames(frames, images.shape).movedim(1, -1),)


register_model_directories()
NODE_CLASS_MAPPINGS = {
    f"Framer{node.__name__}": node
    for node in (LoadModel, BackboneOptions, DiffusionOptions, WanOptions, Interpolate, Retime, DrawTracks)
}
NODE_DISPLAY_NAME_MAPPINGS = {name: node.TITLE for name, node in NODE_CLASS_MAPPINGS.items()}
