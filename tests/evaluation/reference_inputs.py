"""The inputs on which the reference implementations of LPIPS and DISTS were run.

They use no random generator, because its stream could change between library versions.
"""

import numpy as np
import torch

# The output channels of each convolution of VGG16, by its index in `features`.
VGG_CHANNELS = {0: 64, 2: 64, 5: 128, 7: 128, 10: 256, 12: 256, 14: 256} | dict.fromkeys((17, 19, 21, 24, 26, 28), 512)


def make_pseudorandom_tensor(*shape):
    """Return values in [-1, 1]."""
    indices = np.arange(np.prod(shape), dtype=np.int64)
    hashes = indices * indices % 1_000_003 * 7919 % 2003
    return torch.from_numpy((hashes / 1001 - 1).reshape(shape)).float()


def make_synthetic_vgg_weights():
    return make_convolution_weights(VGG_CHANNELS, {})


def make_synthetic_alexnet_weights():
    return make_convolution_weights({0: 64, 3: 192, 6: 384, 8: 256, 10: 256}, {0: 11, 3: 5})


def make_convolution_weights(channel_counts, kernel_sizes):
    """Both arguments are keyed by the index in `features`. The default kernel size is 3."""
    tensors = {}
    in_channels = 3
    for index, out_channels in channel_counts.items():
        size = kernel_sizes.get(index, 3)
        scale = (6 / (size**2 * in_channels)) ** 0.5
        tensors[f"features.{index}.weight"] = make_pseudorandom_tensor(out_channels, in_channels, size, size) * scale
        tensors[f"features.{index}.bias"] = make_pseudorandom_tensor(out_channels) / 10
        in_channels = out_channels
    return tensors


def make_test_images():
    """Return uint8 [3, 3, 64, 64]: a sinusoidal pattern, a shifted copy, and a noisy copy."""
    y, x = torch.meshgrid(torch.arange(64.0), torch.arange(64.0), indexing="ij")
    pattern = 128 + 100 * torch.stack([(x / 3).sin(), (x * y / 200).cos(), (y / 5 + x / 9).sin()])
    noisy_pattern = pattern + 25 * make_pseudorandom_tensor(3, 64, 64)
    return torch.stack([pattern, pattern.roll(3, 2), noisy_pattern]).round().byte()
