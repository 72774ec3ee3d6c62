"""A CPU uses OpenCV and a GPU uses torch, so both kernels of each operation must agree."""

import numpy as np
import pytest
import torch

from framer.ops import filters, tensors
from tests.scenes import make_texture

OPERATIONS = {
    "blur": lambda image: filters.blur_tensor(image.float(), 5),
    "separable": lambda image: filters.filter_separable(image.float(), (-1.0, 0.0, 1.0), (0.1, 0.2, 0.3, 0.3, 0.1)),
    "gradient": lambda image: filters.compute_morphological_gradient(image.float()),
    "erode bytes": lambda image: filters.erode_tensor((image.float() % 256).byte(), 2),
    "dilate mask": lambda image: 100 * filters.dilate_tensor(image.float() % 256 > 250, 3),
    "push-pull": lambda image: filters.fill_push_pull_tensor(image.float(), (image[:, :1].float() % 4 == 0).float()),
    "warp": lambda image: tensors.warp_tensor(image, torch.full((1, 2, 9, 48), 2.25), bicubic=True, first_row=20),
    "quantize": lambda image: tensors.quantize_image(1.3 * image.float() - 20.2, image.dtype),
    "copy": lambda image: tensors.copy_masked(torch.zeros_like(image), image[:, :1].float() % 2 == 0, image),
    "halve": lambda image: tensors.resize_image_area(image, (20, 24)),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_opencv_kernel_matches_torch(name, dtype, monkeypatch):
    level = np.iinfo(dtype).max // 255
    image = tensors.upload_image(level * make_texture(48, 40, blob_size=3).astype(dtype), torch.device("cpu"))
    result = OPERATIONS[name](image)
    for module in (filters, tensors):
        monkeypatch.setattr(module, "can_use_opencv", lambda *_: False)
    expected = OPERATIONS[name](image)
    assert result.dtype == expected.dtype
    torch.testing.assert_close(result.float(), expected.float(), atol=level, rtol=0)


def test_splatting_distributes_each_value_bilinearly():
    values, flow = torch.zeros(1, 1, 4, 5), torch.zeros(1, 2, 4, 5)
    values[0, 0, 0, :2] = torch.tensor([8.0, 100])
    flow[0, :, 0, :2] = torch.tensor([[2.25, -50], [1.5, 0]])  # the second value leaves the frame
    expected = torch.zeros(4, 5)
    expected[1:3, 2:4] = torch.tensor([3.0, 1])
    torch.testing.assert_close(tensors.splat_tensor(values, flow)[0, 0], expected)
