"""Subpixel refinement of a network's flow, by Lucas-Kanade steps with a smoothness prior.

A curved trajectory is the difference of two flows, so it needs more precision than the network has.
"""

import torch
from torch import Tensor

from framer.flow.motion.field import warp_other_keyframe
from framer.ops.filters import IDENTITY_KERNEL, blur_tensor, filter_separable
from framer.ops.tensors import compute_magnitude_tensor, compute_valid_mask_tensor, downsample_tensor, resize_flows

WARP_COUNT = 2  # the number of times that the photometric error is linearized
SMOOTHING_STEPS = 2  # for each warp
DERIVATIVE_KERNEL = (-1.0, 0.0, 1.0)  # per pixel of the flow, which is two pixels of the images
HIGH_PASS_WINDOW = 9
DATA_WINDOW = 3  # in pixels of the flow, as are the next two
SMOOTHING_WINDOW = 7
BOUNDARY_DEVIATION = 0.5  # a flow that deviates by this much from the local mean is at a motion boundary
SMOOTHNESS_WEIGHT = 1e-4  # the squared image gradient at which the data and the prior are equally strong
RESIDUAL_SCALE = 0.04  # the photometric error of an outlier
MAX_UPDATE = 0.5


def refine_subpixel(flow: Tensor, gray: Tensor) -> Tensor:
    """Refine the stacked `flow` [2, 2, h, w] between the stacked images `gray` [2, 1, 2h, 2w]."""
    detail = gray - blur_tensor(gray, HIGH_PASS_WINDOW)  # nearly invariant to a change of lighting
    gradient_x = filter_separable(detail, DERIVATIVE_KERNEL, IDENTITY_KERNEL)
    gradient_y = filter_separable(detail, IDENTITY_KERNEL, DERIVATIVE_KERNEL)
    for _ in range(WARP_COUNT):
        residual = detail - warp_other_keyframe(detail, resize_flows(flow, gray.shape[2:]))
        weight = (residual / RESIDUAL_SCALE).square_().add_(1).reciprocal_()
        weighted_x, weighted_y = weight * gradient_x, weight * gradient_y
        products = [weighted_x * gradient_x, weighted_x * gradient_y, weighted_y * gradient_y]
        products += [weighted_x * residual, weighted_y * residual]
        sums = downsample_tensor(torch.cat(products, dim=1), 2) * compute_valid_mask_tensor(flow)
        xx, xy, yy, data_x, data_y = blur_tensor(sums, DATA_WINDOW).split(1, dim=1)

        # Each step solves a 2x2 system per pixel: the structure tensor, and a pull toward the smoothed flow.
        xx, yy = xx + SMOOTHNESS_WEIGHT, yy + SMOOTHNESS_WEIGHT
        determinant = xx * yy - xy * xy
        warped_flow = flow
        for _ in range(SMOOTHING_STEPS):
            prior_x, prior_y = (SMOOTHNESS_WEIGHT * (_smooth_flow(flow) - warped_flow)).split(1, dim=1)
            target_x, target_y = data_x + prior_x, data_y + prior_y
            update = torch.cat([yy * target_x - xy * target_y, xx * target_y - xy * target_x], dim=1) / determinant
            flow = warped_flow + update.clamp(-MAX_UPDATE, MAX_UPDATE)
    return flow


def _smooth_flow(flow: Tensor) -> Tensor:
    """Blur `flow`, except across motion boundaries."""
    blurred = blur_tensor(flow, SMOOTHING_WINDOW)
    deviation = compute_magnitude_tensor(flow - blurred) / BOUNDARY_DEVIATION
    return torch.lerp(blurred, flow, deviation.square().clamp(max=1))
