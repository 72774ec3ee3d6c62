import hashlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy import stats
from torch.jit._script import script
from torch.nn import functional

from framer.evaluation import neural_metrics
from framer.evaluation.methods import MethodOutput
from framer.evaluation.metrics import METRICS, compute_psnr, compute_ssim_3d, compute_track_error
from framer.evaluation.neural_metrics import load_dists
from framer.evaluation.summary import compute_confidence_interval
from framer.perception.vgg import VGG
from framer.utils.download import PretrainedWeights, is_cached
from framer.utils.errors import FramerError
from tests.evaluation.clips import make_sliding_frames, run_benchmark, save_frames
from tests.evaluation.reference_inputs import (
    make_synthetic_alexnet_weights,
    make_synthetic_vgg_weights,
    make_test_images,
)

CPU = torch.device("cpu")


def test_psnr_matches_formula_and_is_capped():
    image = np.full((8, 8, 3), 100, np.uint8)
    assert compute_psnr(image, image + 5) == pytest.approx(20 * np.log10(255 / 5))
    assert compute_psnr(image, image) == 60


def test_ssim_3d_equals_explicit_3d_convolution():
    first, second = make_sliding_frames(3)[::2]
    kernel_1d = torch.exp(-(torch.arange(-5.0, 6).double() ** 2) / (2 * 1.5**2))
    window = torch.einsum("i,j,k->ijk", kernel_1d, kernel_1d, kernel_1d) / kernel_1d.sum() ** 3

    def local_mean(image):
        return functional.conv3d(functional.pad(image[None, None], [5] * 6, mode="replicate"), window[None, None])

    x, y = (torch.from_numpy(image / 255) for image in (first, second))
    luminance = (2 * local_mean(x) * local_mean(y) + 0.01**2) / (local_mean(x) ** 2 + local_mean(y) ** 2 + 0.01**2)
    variances = local_mean(x * x) - local_mean(x) ** 2 + local_mean(y * y) - local_mean(y) ** 2
    structure = (2 * (local_mean(x * y) - local_mean(x) * local_mean(y)) + 0.03**2) / (variances + 0.03**2)
    assert compute_ssim_3d(first, second) == pytest.approx((luminance * structure).mean().item())


def test_track_error_measures_distance_to_tracked_points():
    frames = make_sliding_frames(5, size=(96, 64))
    matching_error, static_error = (
        compute_track_error(None, frames, MethodOutput(frames, [np.array([(50, 30), (x, 30)])])) for x in (46, 50)
    )
    np.testing.assert_allclose(matching_error, 0, atol=0.1)
    np.testing.assert_allclose(static_error, [1, 2, 3], atol=0.1)


def test_confidence_interval_clusters_clips_by_sequence():
    values = np.array([1.0, 4, 2, 8, 5])
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert compute_confidence_interval(values, list("abcde")) == pytest.approx((high - low) / 2)
    assert compute_confidence_interval(np.repeat(values, 3), np.repeat(list("abcde"), 3)) == pytest.approx(
        (high - low) / 2
    )


def make_clip_tensors(*seeds):
    return [torch.from_numpy(make_sliding_frames(9, seed)).permute(0, 3, 1, 2) for seed in seeds]


# The expected values are from lpips 0.1.4 and torchmetrics 1.9's DISTS, on torchvision's VGG16 with the same weights.
@pytest.mark.parametrize(
    ("load_network", "weights", "expected"),
    [
        (neural_metrics.load_lpips, "synthetic", [0.0626211, 0.0094990]),
        (neural_metrics.load_lpips, "pretrained", [0.2050391, 0.1908037]),
        (load_dists, "synthetic", [0.0302434, 0.0044739]),
        (load_dists, "pretrained", [0.1673876, 0.2864903]),
    ],
)
def test_perceptual_metrics_match_reference_implementations(load_network, weights, expected, tmp_path):
    if weights == "pretrained" and not is_cached(*VGG.source.rsplit("/", 1)):
        pytest.skip("VGG16 has not been downloaded")
    if weights == "synthetic":
        save_file(make_synthetic_vgg_weights(), tmp_path / VGG.filename)
    ground_truth, generated = make_test_images()[[0] * 5], make_test_images()[[1, 1, 0, 2, 1]]
    scores = load_network(VGG.resolve_path(tmp_path), CPU)(ground_truth, generated).tolist()
    assert scores == pytest.approx([expected[0], 0, expected[1]], abs=1e-5)


def test_vimeo90k_computes_lpips_on_alexnet(tmp_path, monkeypatch):
    unpinned_weights = replace(neural_metrics.ALEXNET_WEIGHTS, sha256=None)
    monkeypatch.setitem(METRICS, "lpips_alex", replace(METRICS["lpips_alex"], weights=unpinned_weights))
    torch.save(make_synthetic_alexnet_weights(), tmp_path / unpinned_weights.filename)
    images = make_test_images().permute(0, 2, 3, 1).numpy()
    save_frames(tmp_path / "vimeo/sequences/00001/0001", images[[1, 0, 0, 0, 0, 0, 1]])  # The crossfade is image 1.
    (tmp_path / "vimeo/sep_testlist.txt").write_text("00001/0001")
    options = f"--model crossfade --metrics lpips --weights {tmp_path}"
    report = run_benchmark("vimeo90k", tmp_path / "vimeo", tmp_path / "out", options)
    # The expected value is from lpips 0.1.4, on torchvision's AlexNet with the same weights.
    assert report["metrics"]["lpips"] == pytest.approx(0.0363798, abs=1e-5)
    assert "| method | LPIPS (AlexNet) |" in (tmp_path / "out/report.md").read_text()


class FakeI3d(torch.nn.Module):
    """Has the signature of the published TorchScript model, and returns the spatial means of its input."""

    def forward(self, x, rescale: bool = True, resize: bool = True, return_features: bool = False):
        assert list(x.shape[1:]) == [3, 9, 224, 224]
        assert [rescale, resize, return_features] == [False, False, True]
        return functional.pad(x.mean([3, 4]).flatten(1), (0, 400 - 27))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_i3d_receives_whole_clips_normalized_to_unit_range(tmp_path):
    script(FakeI3d()).save(tmp_path / "i3d.pt")
    ground_truth, generated = make_clip_tensors(0, 1)
    features = neural_metrics.load_i3d(tmp_path / "i3d.pt", CPU)(ground_truth, generated)
    assert features.shape == (2, 1, 400)
    expected = (generated / 127.5 - 1).mean([2, 3]).T.flatten()
    torch.testing.assert_close(features[1, 0, :27], expected, atol=0.01, rtol=0)


def test_pretrained_weights_reject_sha256_mismatch(tmp_path):
    weights = PretrainedWeights("net.pt", "owner/repository/net.pt", hashlib.sha256(b"genuine").hexdigest())
    (tmp_path / "net.pt").write_bytes(b"genuine")
    assert weights.resolve_path(tmp_path) == tmp_path / "net.pt"
    (tmp_path / "net.pt").write_bytes(b"another")
    with pytest.raises(FramerError, match="not the published file"):
        weights.resolve_path(tmp_path)
