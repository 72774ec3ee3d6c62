"""The camera motion: a quadratic polynomial of the pixel position, which approximates a homography.

It is fitted to a network's flow, and then to the images. So it is precise to about 0.01 pixels where a network errs by
0.1, and a pan or a static scene can be reproduced exactly.
"""

import torch
from torch import Tensor

from framer.flow.motion.field import swap_keyframes
from framer.ops.filters import blur_tensor, filter_separable
from framer.ops.tensors import (
    Shape,
    compute_magnitude_tensor,
    compute_valid_mask_tensor,
    make_pixel_grid,
    scale_flows,
    warp_tensor,
)

# Each step of the fit to the flow: the inlier scale in pixels, and the number of basis functions (1 for a translation,
# 3 for an affine motion). Both make the fit settle on one surface, instead of bending toward a second.
FITTING_STEPS = ((2.0, 1), (1.0, 1), (1.0, 3), (0.3, 3), (0.1, 3))
ALIGNMENT_STEPS = ((1.0, 3), (0.5, 3), (0.2, 6), (0.1, 6))  # the same for the fit to the images
MIN_ALIGNMENT_WEIGHT = 0.02  # where the flow disagrees, as it may on a repetitive pattern
HIGH_PASS_WINDOW = 11
SMOOTHING_KERNEL = (0.0625, 0.25, 0.375, 0.25, 0.0625)
NOISE_LEVEL = 0.002  # the photometric error of an inlier in a flat area
DAMPING = 1e-7  # keeps the motion unchanged in the directions that the image does not constrain


def fit_camera_flow(flow: Tensor, weight: Tensor, gray: Tensor) -> Tensor:
    """Return the stacked camera flow [2, 2, h, w].

    Args:
        flow: The stacked optical flow [2, 2, h, w].
        weight: Its reliability [2, 1, h, w] in [0, 1].
        gray: The stacked keyframes [2, 1, H, W], at any resolution.
    """
    basis = _make_quadratic_basis(flow.shape[2:], flow.device)
    # Iteratively reweighted least squares with the Geman-McClure loss, starting from the median translation.
    camera_flow = flow[:, :, ::4, ::4].flatten(2).median(2).values[..., None, None]
    for scale, basis_size in FITTING_STEPS:
        residual = flow - camera_flow
        inlier_weight = (weight + 0.01) * _compute_robust_weight(compute_magnitude_tensor(residual), scale)
        update = _solve_least_squares(basis[:basis_size], residual.flatten(2), inlier_weight)
        camera_flow = camera_flow + (update.mT @ basis[:basis_size]).view(flow.shape)
    inlier_weight = _compute_robust_weight(compute_magnitude_tensor(flow - camera_flow), 0.5)
    return _align_images(camera_flow, basis, inlier_weight + MIN_ALIGNMENT_WEIGHT, gray)


def _align_images(camera_flow: Tensor, basis: Tensor, weight: Tensor, gray: Tensor) -> Tensor:
    """Refine `camera_flow` by Gauss-Newton steps on the photometric error (Lucas-Kanade), at one point per pixel."""
    height, width = camera_flow.shape[2:]
    scale_x, scale_y = gray.shape[3] / width, gray.shape[2] / height
    grid = make_pixel_grid(camera_flow)
    # As a flow for `warp_tensor`, this leads from each pixel of `camera_flow` to the image pixel nearest to its center.
    to_image = (scale_flows(grid + 0.5, scale_x, scale_y).floor() - grid).expand_as(camera_flow)

    # The normalized high frequencies are invariant to a change of exposure.
    detail = filter_separable(gray, SMOOTHING_KERNEL, SMOOTHING_KERNEL) - blur_tensor(gray, HIGH_PASS_WINDOW)
    contrast = detail.abs().mean((1, 2, 3), keepdim=True) + 1e-4
    detail = detail * (contrast.mean() / contrast)
    source, target = warp_tensor(detail, to_image), swap_keyframes(detail)
    gradient_x, gradient_y = (
        (warp_tensor(detail, to_image + step) - warp_tensor(detail, to_image - step)) / 2
        for step in torch.eye(2, device=gray.device)[..., None, None]
    )
    gradients = torch.stack([gradient_x * scale_x, gradient_y * scale_y], dim=1).flatten(3)
    gradient_magnitude = torch.hypot(gradient_x, gradient_y)

    weight = weight * compute_valid_mask_tensor(camera_flow)
    for scale, basis_size in ALIGNMENT_STEPS:
        residual = source - warp_tensor(target, to_image + scale_flows(camera_flow, scale_x, scale_y))
        jacobian = (gradients * basis[:basis_size]).flatten(1, 2)
        inlier_weight = weight * _compute_robust_weight(residual, NOISE_LEVEL + scale * gradient_magnitude)
        update = _solve_least_squares(jacobian, residual.flatten(2), inlier_weight)
        camera_flow = camera_flow + (update.view(-1, 2, basis_size) @ basis[:basis_size]).view(camera_flow.shape)
    return camera_flow


def _make_quadratic_basis(shape: Shape, device: torch.device) -> Tensor:
    """Return 1, x, y, xx, xy and yy at each pixel [6, h * w], with x and y in [-1, 1]."""
    y, x = torch.meshgrid(*(torch.linspace(-1, 1, side, device=device) for side in shape), indexing="ij")
    return torch.stack([torch.ones_like(x), x, y, x * x, x * y, y * y]).flatten(1)


def _compute_robust_weight(residual: Tensor, scale: float | Tensor) -> Tensor:
    return (1 + (residual / scale).square()).square().reciprocal()


def _solve_least_squares(design: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
    """Return the coefficients [B, K, C] with which `design` [B or none, K, N] fits `targets` [B, C, N]."""
    weighted_design = design * (weight.flatten(2) / design.shape[-1])
    regularizer = DAMPING * torch.eye(design.shape[-2], device=design.device)
    # Unlike `solve`, `solve_ex` does not wait for the device to report errors.
    return torch.linalg.solve_ex(weighted_design @ design.mT + regularizer, weighted_design @ targets.mT).result
