"""AdamW, and Muon (Jordan et al., 2024), with which small convolutional networks converge in fewer steps."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from framer.training.config import OptimizerConfig
from framer.utils.devices import resolve_training_dtype

# The linear, cubic and quintic coefficients of the iteration, which maps every singular value to about 1.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 5
MUON_MOMENTUM = 0.95
ADAMW_UPDATE_RMS = 0.2  # Muon's updates are scaled to this typical value, so that both can share a learning rate


def make_optimizer(network: nn.Module, config: OptimizerConfig) -> torch.optim.Optimizer:
    """Return an optimizer for the parameters of `network` that require grad. The trainer sets its learning rate."""
    optimizer_class = Muon if config.kind == "muon" else torch.optim.AdamW
    return optimizer_class(
        [parameter for parameter in network.parameters() if parameter.requires_grad],
        betas=(config.betas[0], config.betas[1]),
        weight_decay=config.weight_decay,
        fused=True,  # the other implementations allocate a copy of the parameters in each step
    )


class Muon(torch.optim.AdamW):
    """Updates matrices and convolution kernels with orthogonalized Nesterov momentum, and vectors with AdamW.

    `torch.optim.Muon` supports neither kernels nor vectors.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update all parameters that have a gradient. `closure` is ignored."""
        (group,) = self.param_groups
        parameters_by_shape = defaultdict(list)
        for parameter in group["params"]:
            if parameter.ndim > 1 and parameter.grad is not None:
                parameters_by_shape[parameter.shape].append(parameter)

        for parameters in parameters_by_shape.values():
            for parameter in parameters:
                if not self.state[parameter]:
                    self.state[parameter]["momentum"] = torch.zeros_like(parameter)
            momenta = [self.state[parameter]["momentum"] for parameter in parameters]
            gradients = [parameter.grad for parameter in parameters]
            torch._foreach_lerp_(momenta, gradients, 1 - MUON_MOMENTUM)
            nesterov_updates = torch._foreach_lerp(gradients, momenta, MUON_MOMENTUM)
            updates = _orthogonalize_updates(nesterov_updates)
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(parameters, updates.unbind(), alpha=-group["lr"])
            for parameter in parameters:
                parameter.grad = None  # so that AdamW skips it
        super().step()


def _orthogonalize_updates(updates: Iterable[Tensor]) -> Tensor:
    """Orthogonalize N tensors [out, in, ...] of equal shape by Newton-Schulz iteration. Returns [N, out, in, ...]."""
    stacked = torch.stack(list(updates))
    matrices = stacked.flatten(2)
    if resolve_training_dtype(stacked.device) == torch.bfloat16:  # in float16, small gradients would underflow
        matrices = matrices.bfloat16()
    norms = matrices.norm(dim=(1, 2), keepdim=True)
    is_tall = matrices.shape[1] > matrices.shape[2]
    if is_tall:  # the transpose has the smaller Gram matrix
        matrices = matrices.mT
    matrices = matrices / (norms + 1e-12)

    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = matrices @ matrices.mT
        polynomial = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
        matrices = matrices.baddbmm(polynomial, matrices, beta=linear)

    if is_tall:
        matrices = matrices.mT
    scale = ADAMW_UPDATE_RMS * max(matrices.shape[1:]) ** 0.5
    return scale * matrices.float().reshape(stacked.shape)
