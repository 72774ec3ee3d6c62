"""Conversion between callers' arrays or tensors and frames, which are uint8 or uint16 arrays [H, W, 3 or 4]."""

import sys
from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np
from PIL import Image

from framer.media.alpha import get_max_value
from framer.media.color import convert_bit_depth
from framer.utils.errors import FramerError

OUTPUT_TYPES = ("np", "pt", "pil")
MAX_OVERSHOOT = 0.25  # resampling can leave floats slightly outside [0, 1]; a larger excess indicates another range
BLOCK_SIZE = 2**16  # values quantized at a time, so that they stay in the CPU cache


def is_tensor(value: Any) -> bool:
    """Return whether `value` is a torch tensor, without importing torch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def to_frame(image: Any) -> np.ndarray:
    """Convert an array or a tensor to a frame.

    Args:
        image: A tensor [C, H, W] or an array [H, W, C] with 1, 3 or 4 channels, or either as [H, W]. Its dtype is
            uint8, uint16, bool, or floating point in [0, 1].

    Returns:
        uint8 or uint16 [H, W, 3 or 4].
    """
    description = f"{image.dtype} {list(image.shape)}"
    if is_tensor(image):
        image = _tensor_to_array(image)
    has_valid_dtype = image.dtype in (np.uint8, np.uint16, bool) or image.dtype.kind == "f"
    has_valid_shape = image.ndim in (2, 3) and np.atleast_3d(image).shape[2] in (1, 3, 4) and image.size > 0
    if not (has_valid_dtype and has_valid_shape):
        expected = "an array [H, W, C] or a tensor [C, H, W] with 1, 3 or 4 channels, of uint8, uint16 or floats"
        raise FramerError(f"an image must be {expected}, not {description}")
    image = np.atleast_3d(image)
    if image.dtype.kind != "u":
        is_planar = image.strides[2] > image.strides[1]
        if is_planar:  # a tensor's memory layout: interleaving is faster after quantization
            planes = _quantize_floats(np.moveaxis(image, -1, 0))
            image = np.atleast_3d(cv2.merge(list(planes)))
        else:
            image = _quantize_floats(image)
    return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB) if image.shape[2] == 1 else image


def _tensor_to_array(tensor: Any) -> np.ndarray:
    """Convert a tensor [C, H, W] on any device to an array [H, W, C]."""
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point():
        tensor = tensor.float()
    array = tensor.numpy()
    return np.moveaxis(array, 0, -1) if array.ndim == 3 else array


def _quantize_floats(floats: np.ndarray) -> np.ndarray:
    """Quantize `floats` to uint8, which is faster to process, if that is lossless, and otherwise to uint16."""
    values = np.ascontiguousarray(floats, np.float32).reshape(-1)
    quantized = np.empty(values.shape, np.uint8)
    blocks = (np.s_[offset : offset + BLOCK_SIZE] for offset in range(0, len(values), BLOCK_SIZE))
    if all(_try_quantize_to_uint8(values[block], quantized[block]) for block in blocks):
        return quantized.reshape(floats.shape)
    if not -MAX_OVERSHOOT <= values.min() <= values.max() <= 1 + MAX_OVERSHOOT:
        raise FramerError(f"a float image must have values from 0 to 1, not from {values.min():g} to {values.max():g}")
    return cv2.addWeighted(values, 65_535, values, 0, 0, dtype=cv2.CV_16U).reshape(floats.shape)


def _try_quantize_to_uint8(floats: np.ndarray, output: np.ndarray) -> bool:
    """Quantize `floats` into `output`, and return whether the error is below that of 16-bit quantization."""
    cv2.convertScaleAbs(floats, output, 255)
    error = floats - np.multiply(output, np.float32(1 / 255), dtype=np.float32)
    return bool(np.abs(error, out=error).max() < 0.5 / 65_535)


class FrameExporter:
    """Converts frames to the type that the caller requested.

    Args:
        output_type: "np" for arrays [H, W, C], "pt" for float32 tensors [C, H, W] in [0, 1], or "pil".
        reference: The caller's input image. Arrays get its dtype (uint8, uint16 or float32), and tensors its device.
    """

    def __init__(self, output_type: str, reference: Any) -> None:
        if output_type not in OUTPUT_TYPES:
            raise FramerError(f"output_type must be one of {', '.join(OUTPUT_TYPES)}, not {output_type!r}")
        self.output_type = output_type
        self.device = reference.device if is_tensor(reference) else "cpu"
        self.dtype = _choose_output_dtype(reference)

    def export_frame(self, frame: np.ndarray) -> Any:
        """Return a frame that shares no memory with `frame`, which the renderer may still read or yield again."""
        if self.output_type == "pil":
            return Image.fromarray(convert_bit_depth(frame, high_bit_depth=False)).copy()
        if self.output_type == "pt":
            return self._stack_tensors([frame], (1, *frame.shape))[0]
        if self.dtype == np.float32:
            return _to_floats(frame)
        return frame.copy() if frame.dtype == self.dtype else convert_bit_depth(frame, self.dtype == np.uint16)

    def export_frames(self, frames: Iterable[np.ndarray], shape: tuple[int, ...]) -> Any:
        """Return a list of PIL images, an array [T, H, W, C] or a tensor [T, C, H, W]. `shape` is (T, H, W, C)."""
        if self.output_type == "pil":
            return list(map(self.export_frame, frames))
        if self.output_type == "pt":
            return self._stack_tensors(frames, shape)
        stack = np.empty(shape, self.dtype)
        for index, frame in enumerate(frames):
            if stack.dtype == np.float32:
                _to_floats(frame, out=stack[index])
            else:
                stack[index] = convert_bit_depth(frame, self.dtype == np.uint16)
        return stack

    def _stack_tensors(self, frames: Iterable[Any], shape: tuple[int, ...]) -> Any:
        """Convert on the target device, so that a frame that a model has left there never passes through the host."""
        import torch

        stack = torch.empty(shape, dtype=torch.float32, device=self.device)
        for index, frame in enumerate(frames):
            pixels = frame if is_tensor(frame) else torch.from_numpy(np.require(frame, requirements=["C", "W"]))
            stack[index].copy_(pixels.to(self.device)).div_(torch.iinfo(pixels.dtype).max)
        return stack.movedim(-1, -3)


def _choose_output_dtype(reference: Any) -> np.dtype:
    dtype_name = str(getattr(reference, "dtype", "uint8"))
    if "float" in dtype_name:
        return np.dtype(np.float32)
    return np.dtype(np.uint16 if "uint16" in dtype_name else np.uint8)


def _to_floats(frame: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    return np.divide(frame, np.float32(get_max_value(frame)), out=out, dtype=np.float32)
