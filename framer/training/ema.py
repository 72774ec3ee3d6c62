"""An exponential moving average (EMA) of the trained parameters."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.optim.swa_utils import get_ema_multi_avg_fn


class ExponentialMovingAverage:
    """Averages the parameters of `network` that require grad. Under FSDP, `weights` is sharded as they are."""

    def __init__(self, network: nn.Module, decay: float) -> None:
        self.network = network
        self.decay = decay
        self.parameters = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
        self.weights = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}

    def update(self, step: int) -> None:
        """Add the parameters after the one-based `step`. The decay warms up, so the initial weights fade quickly."""
        update_average = get_ema_multi_avg_fn(min(self.decay, step / (step + 9)))
        update_average(list(self.weights.values()), list(self.parameters.values()), None)

    @contextmanager
    def apply_to_network(self) -> Iterator[None]:
        """Exchange the parameters with their averages for the duration of the context."""
        self._swap_weights()
        try:
            yield
        finally:
            self._swap_weights()

    @torch.no_grad()
    def _swap_weights(self) -> None:
        for module in self.network.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # an unsharded copy from a forward pass would keep the previous values
        for name, parameter in self.parameters.items():
            previous = parameter.clone()
            parameter.copy_(self.weights[name])
            self.weights[name].copy_(previous)
