"""Warping and resizing of tensors [B, C, H, W]. A flow is [B, 2, H, W] of (dx, dy) in pixels.

OpenCV is about ten times as fast as torch at both on a CPU, so it handles CPU tensors that require no gradient.

An *integer image* is a uint8 or uint16 tensor [1, C, H, W] with interleaved channels, as `upload_image` returns it.
"""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

Shape = tuple[int, int] | torch.Size  # (height, width)

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def to_tensor(array: np.ndarray) -> Tensor:
    """Convert [H, W] or [H, W, C] to float32 [1, C, H, W], without rescaling the values."""
    planes = array.reshape(*array.shape[:2], -1).transpose(2, 0, 1)
    return torch.from_numpy(np.ascontiguousarray(planes, np.float32))[None]


def to_array(tensor: Tensor) -> np.ndarray:
    """Convert [1, C, H, W] to float32 [H, W, C], without rescaling the values."""
    planes = tensor[0].float().cpu().numpy()
    return cv2.merge(list(planes)).reshape(*tensor.shape[2:], -1)


def upload_image(image: np.ndarray, device: torch.device) -> Tensor:
    """Convert a uint8 or uint16 array [H, W, C] to an integer image on `device`. On a CPU, they share memory."""
    return torch.from_numpy(np.require(image, requirements=["C", "W"])).to(device).permute(2, 0, 1)[None]


def download_image(image: Tensor) -> np.ndarray:
    """The inverse of `upload_image`."""
    return image[0].permute(1, 2, 0).contiguous().cpu().numpy()


def quantize_image(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round float `values` [1, C, H, W] to an integer image, and clip them to the range of `dtype`."""
    if can_use_opencv(values) and dtype == torch.uint8:
        planes = [cv2.convertScaleAbs(plane) for plane in _to_planes(values.clamp(min=0))[0]]
        return upload_image(cv2.merge(planes).reshape(*values.shape[2:], -1), values.device)
    return values.round().clamp(0, torch.iinfo(dtype).max).to(dtype, memory_format=torch.channels_last)


def normalize_image(image: Tensor) -> Tensor:
    """Convert an integer image to contiguous float32 in [0, 1]."""
    return image.to(torch.float32, memory_format=torch.contiguous_format).div_(torch.iinfo(image.dtype).max)


def resize_image_area(image: Tensor, shape: Shape) -> Tensor:
    """Shrink an integer image to `shape` by area averaging."""
    if image.shape[2:] == tuple(shape):
        return image
    if can_use_opencv(image):
        resized = download_image(image)
        while all(side % 2 == 0 and side >= 2 * target for side, target in zip(resized.shape, shape, strict=False)):
            resized = cv2.resize(resized, None, fx=0.5, fy=0.5)  # exact halving is several times as fast
        resized = cv2.resize(resized, (shape[1], shape[0]), interpolation=cv2.INTER_AREA)
        return upload_image(resized.reshape(*shape, -1), image.device)
    return quantize_image(functional.interpolate(image.float(), shape, mode="area"), image.dtype)


def copy_masked(source: Tensor, mask: Tensor, image: Tensor) -> Tensor:
    """Return the integer image `image`, with the pixels of `source` where the bool `mask` [1, 1, H, W] is true."""
    if can_use_opencv(image):
        merged = cv2.copyTo(download_image(source), mask[0, 0].byte().numpy(), download_image(image).copy())
        return upload_image(merged.reshape(*image.shape[2:], -1), image.device)
    return quantize_image(torch.where(mask, source.float(), image.float()), image.dtype)


def normalize_imagenet(images: Tensor) -> Tensor:
    """Normalize RGB `images` [B, 3, H, W] in [0, 1] by ImageNet's mean and standard deviation."""
    mean, std = images.new_tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
    return (images - mean) / std


def compute_sampling_coordinates(flow: Tensor, first_row: int = 0) -> tuple[Tensor, Tensor]:
    """Return the x and y coordinates, each [B, H, W], at which `flow` ends if it starts at image row `first_row`."""
    height, width = flow.shape[2:]
    columns = torch.arange(width, device=flow.device, dtype=torch.float32)
    rows = torch.arange(first_row, first_row + height, device=flow.device, dtype=torch.float32)
    return flow[:, 0] + columns, flow[:, 1] + rows[:, None]


def make_pixel_grid(tensor: Tensor) -> Tensor:
    """Return the (x, y) coordinates [1, 2, H, W] of the pixels of `tensor`, on its device."""
    return torch.stack(compute_sampling_coordinates(tensor.new_zeros(1, 2, *tensor.shape[2:])), dim=1)


def compute_valid_mask_tensor(flow: Tensor) -> Tensor:
    """Return bool [B, 1, H, W], true where `flow` ends inside the frame."""
    x, y = compute_sampling_coordinates(flow)
    height, width = flow.shape[2:]
    return ((x >= -0.5) & (x <= width - 0.5) & (y >= -0.5) & (y <= height - 0.5))[:, None]


def compute_magnitude_tensor(flows: Tensor) -> Tensor:
    """Return the lengths [B, N, H, W] of the vectors of N concatenated `flows` [B, 2N, H, W]."""
    return torch.hypot(flows[:, 0::2], flows[:, 1::2])


def warp_tensor(image: Tensor, flow: Tensor, bicubic: bool = False, first_row: int = 0) -> Tensor:
    """Backward-warp `image`: `result[p] = image[p + flow[p]]`, with border replication.

    Args:
        image: A float tensor [B, C, H, W], or an integer image.
        flow: [B, 2, h, W] in pixels. It may cover only h of the image's rows.
        bicubic: Use bicubic instead of bilinear sampling.
        first_row: The image row at which `flow` starts.

    Returns:
        float32 [B, C, h, W], in the value range of `image`.
    """
    x, y = compute_sampling_coordinates(flow, first_row)
    interpolation = cv2.INTER_CUBIC if bicubic else cv2.INTER_LINEAR
    if can_use_opencv(image, flow):
        if not image.is_floating_point():
            return _remap_image(download_image(image), x[0].numpy(), y[0].numpy(), interpolation)
        warped = torch.empty(*image.shape[:2], *flow.shape[2:], dtype=torch.float32)
        for planes, map_x, map_y, output in zip(_to_planes(image), x.numpy(), y.numpy(), warped.numpy(), strict=True):
            _remap_planes(planes, map_x, map_y, interpolation, output)
        return warped

    height, width = image.shape[2:]
    normalized_x = x * (2 / max(width - 1, 1)) - 1
    normalized_y = y * (2 / max(height - 1, 1)) - 1
    grid = torch.stack([normalized_x, normalized_y], dim=-1)
    if image.is_mps:  # MPS supports neither border padding nor bicubic sampling.
        return functional.grid_sample(image.float(), grid.clamp(-1, 1), align_corners=True)
    mode = "bicubic" if bicubic else "bilinear"
    return functional.grid_sample(image.float(), grid, mode, "border", align_corners=True)


def warp_pair(images: Sequence[Tensor], flows: Tensor, bicubic: bool = False, first_row: int = 0) -> list[Tensor]:
    """Apply `warp_tensor` to two images: the first by channels 0-1 of `flows` [B, 4, h, W], the second by 2-3."""
    return [
        warp_tensor(image, flow, bicubic, first_row) for image, flow in zip(images, flows.split(2, dim=1), strict=True)
    ]


def splat_tensor(values: Tensor, flow: Tensor) -> Tensor:
    """Forward-warp by summation splatting: add each of `values` [B, C, H, W] to the 4 pixels around its flow's end."""
    batch_size, channel_count, height, width = values.shape
    x, y = compute_sampling_coordinates(flow)
    # The accumulator has a border that collects everything that leaves the frame.
    x = x.nan_to_num(-1).clamp(-1, width)
    y = y.nan_to_num(-1).clamp(-1, height)
    left, top = x.floor(), y.floor()
    right_weight, bottom_weight = x - left, y - top
    row_length = width + 3
    top_left_index = ((top.long() + 1) * row_length + left.long() + 1).flatten(1)[:, None]
    total = values.new_zeros(batch_size, channel_count, (height + 3) * row_length)
    for row, row_weight in enumerate((1 - bottom_weight, bottom_weight)):
        for column, column_weight in enumerate((1 - right_weight, right_weight)):
            index = (top_left_index + (row * row_length + column)).expand(-1, channel_count, -1)
            total.scatter_add_(2, index, (values * (row_weight * column_weight)[:, None]).flatten(2))
    return total.unflatten(2, (-1, row_length))[:, :, 1 : height + 1, 1 : width + 1]


def resize_tensor(tensor: Tensor, shape: Shape) -> Tensor:
    """Resize `tensor` to `shape` bilinearly, without antialiasing."""
    if tensor.shape[2:] == tuple(shape):
        return tensor
    if not can_use_opencv(tensor):
        return functional.interpolate(tensor.float(), shape, mode="bilinear")
    return _resize_with_opencv(tensor, shape, cv2.INTER_LINEAR)


def resize_row_range(tensor: Tensor, height: int, start_row: int, stop_row: int) -> Tensor:
    """Compute only the rows `start_row:stop_row` of `tensor` resized bilinearly to `height` rows."""
    source_height = tensor.shape[2]
    if source_height == height:
        return tensor[:, :, start_row:stop_row]
    factor, remainder = divmod(height, source_height)
    if not remainder:  # resizing a slab of whole source rows is several times as fast as gathering them
        first_row = max(start_row // factor - 1, 0)
        slab = tensor[:, :, first_row : stop_row // factor + 2]
        resized = resize_tensor(slab, (factor * slab.shape[2], slab.shape[3]))
        return resized[:, :, start_row - factor * first_row : stop_row - factor * first_row]
    source_y = (torch.arange(start_row, stop_row, device=tensor.device) + 0.5) * (source_height / height) - 0.5
    source_y = source_y.clamp(0, source_height - 1)
    upper_rows = source_y.long()
    lower_rows = (upper_rows + 1).clamp(max=source_height - 1)
    lower_weight = (source_y - upper_rows)[:, None]
    return tensor.index_select(2, upper_rows).lerp_(tensor.index_select(2, lower_rows), lower_weight)


def resize_flows(flows: Tensor, shape: Shape) -> Tensor:
    """Resize N concatenated `flows` [B, 2N, H, W] to `shape`, and rescale their vectors to the new pixel size."""
    scale_x = shape[1] / flows.shape[3]
    scale_y = shape[0] / flows.shape[2]
    if scale_x == scale_y:
        return resize_tensor(flows if scale_x == 1 else flows * scale_x, shape)
    return resize_tensor(scale_flows(flows, scale_x, scale_y), shape)


def scale_flows(flows: Tensor, scale_x: float, scale_y: float) -> Tensor:
    """Multiply the components of N concatenated `flows` [B, 2N, H, W]."""
    return torch.stack([flows[:, 0::2] * scale_x, flows[:, 1::2] * scale_y], dim=2).flatten(1, 2)


def resize_nearest(tensor: Tensor, shape: Shape) -> Tensor:
    """Resize `tensor` without mixing values. At a motion boundary, the mean of two flows fits neither object."""
    return tensor if tensor.shape[2:] == tuple(shape) else functional.interpolate(tensor, shape, mode="nearest-exact")


def downsample_tensor(tensor: Tensor, factor: int) -> Tensor:
    """Average-pool blocks of `factor` x `factor` pixels. The blocks at the right and bottom edges may be partial."""
    if factor == 1:
        return tensor
    height, width = tensor.shape[2:]
    if not can_use_opencv(tensor) or height % factor or width % factor:
        return functional.avg_pool2d(tensor, factor, ceil_mode=True)
    return _resize_with_opencv(tensor, (height // factor, width // factor), cv2.INTER_AREA)


def can_use_opencv(*tensors: Tensor) -> bool:
    return all(tensor.is_cpu and not tensor.requires_grad for tensor in tensors)


def map_planes(tensor: Tensor, shape: Shape, kernel: Callable[[np.ndarray, np.ndarray], object]) -> Tensor:
    """Call `kernel(source, output)` on each [H, W] plane of a CPU tensor, and return the outputs [B, C, *shape]."""
    planes = tensor if tensor.dtype == torch.uint8 else tensor.float()
    outputs = torch.empty(*tensor.shape[:2], *shape, dtype=planes.dtype)
    for plane, output in zip(planes.contiguous().flatten(0, 1).numpy(), outputs.flatten(0, 1).numpy(), strict=True):
        kernel(plane, output)
    return outputs


def _remap_image(image: np.ndarray, map_x: np.ndarray, map_y: np.ndarray, interpolation: int) -> Tensor:
    if interpolation == cv2.INTER_CUBIC:  # it is twice as fast on floats, so the rows that it reads are converted
        min_y, max_y, _, _ = cv2.minMaxLoc(map_y)
        first_row, last_row = np.nan_to_num([min_y - 2, max_y + 3]).clip(0, len(image) - 1).astype(int).tolist()
        image = image[first_row : last_row + 1].astype(np.float32)
        map_y = map_y - first_row
    return to_tensor(cv2.remap(image, map_x, map_y, interpolation, borderMode=cv2.BORDER_REPLICATE))


def _remap_planes(
    planes: np.ndarray, map_x: np.ndarray, map_y: np.ndarray, interpolation: int, output_planes: np.ndarray
) -> None:
    if len(planes) == 3:  # OpenCV samples four interleaved channels in about the time of one.
        interleaved = cv2.merge([*planes, planes[0]])
        remapped = cv2.remap(interleaved, map_x, map_y, interpolation, borderMode=cv2.BORDER_REPLICATE)
        cv2.split(remapped, [*output_planes, np.empty_like(output_planes[0])])
        return
    for plane, output in zip(planes, output_planes, strict=True):
        cv2.remap(plane, map_x, map_y, interpolation, output, cv2.BORDER_REPLICATE)


def _resize_with_opencv(tensor: Tensor, shape: Shape, interpolation: int) -> Tensor:
    size = (shape[1], shape[0])
    return map_planes(tensor, shape, lambda plane, output: cv2.resize(plane, size, output, interpolation=interpolation))


def _to_planes(tensor: Tensor) -> np.ndarray:
    return tensor.float().contiguous().numpy()
