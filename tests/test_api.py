"""The Python API: tensors, streams and argument validation."""

import itertools

import numpy as np
import pytest
import torch

import framer
from framer import FramerError
from framer.api import Interpolator
from tests.retiming.multistream_videos import CrossfadeModel, make_indexed_frames
from tests.retiming.videos import find_pan_offsets, make_panning_frames, read_video, write_video


@pytest.fixture(scope="module")
def model():
    return framer.load("draft")


def to_chw_tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1) / 255


def test_interpolate_gives_same_frames_for_tensors_and_arrays(model):
    start, end = make_panning_frames([0, 8])
    track = [[[40, 30], [36, 34], [32, 30]]]
    arrays = model.interpolate(start, end, 3, track)
    tensors = model.interpolate(
        to_chw_tensor(start).contiguous(), to_chw_tensor(end), 3, torch.tensor(track), output_type="pt"
    )
    assert torch.equal(tensors, torch.stack([to_chw_tensor(frame) for frame in arrays]))
    assert np.array_equal(model.interpolate(start, end, 3, track, output_type="pil")[1], arrays[1])


@pytest.mark.parametrize(("dtype", "max_value"), [(np.uint16, 65535), (np.float32, 1), (np.float64, 1)])
def test_interpolate_preserves_bit_depth_of_grayscale_input(model, dtype, max_value):
    start, end = (np.full((64, 64), level / 65535 * max_value).astype(dtype) for level in (30000, 30100))
    frames = model.interpolate(start, end, 3)
    np.testing.assert_allclose(frames.mean((1, 2, 3), float) / max_value * 65535, [30000, 30050, 30100], atol=12)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["flow", "draft"])
def test_model_accepts_gpu_tensors_on_either_device(name):
    device, model = torch.accelerator.current_accelerator(), framer.load(name, device="cpu")
    frames = [to_chw_tensor(frame).to(device) for frame in make_panning_frames([0, 8, 16])]
    for target_device in (device, "cpu"):
        model.to(target_device)
        assert find_pan_offsets(list(model.stream(frames, factor=2)))[:5] == [0, 4, 8, 12, 16]


def test_interpolate_supports_times_keyframe_lists_and_loops(model):
    assert find_pan_offsets(model.interpolate(*make_panning_frames([0, 20]), times=[0.3, 0, 0.75])) == [6, 0, 15]
    assert find_pan_offsets(model.interpolate(make_panning_frames([0, 8, 16]), frames=3)) == [0, 4, 8, 12, 16]
    assert find_pan_offsets(model.interpolate(np.stack(make_panning_frames([0, 8])), frames=3, loop=True)) == [
        0,
        4,
        8,
        4,
    ]


def test_stream_is_lazy_and_allows_buffer_reuse(model):
    read_offsets, buffer = [], np.empty_like(make_panning_frames([0])[0])

    def read_camera_frames():
        for offset in itertools.count(0, 4):
            read_offsets.append(offset)
            buffer[:] = make_panning_frames([offset])[0]
            yield buffer

    assert find_pan_offsets(list(itertools.islice(model.stream(read_camera_frames(), factor=2), 5))) == [0, 2, 4, 6, 8]
    assert len(read_offsets) < 16


def test_stream_preserves_bit_depth_of_later_frames(model):
    levels = [100 / 255, 100.4 / 255]
    frames = list(model.stream((torch.full((3, 64, 64), level) for level in levels), output_type="pt"))
    assert [255 * float(frame.mean()) for frame in frames] == pytest.approx([100, 100.2, 100.4, 100.4], abs=0.05)


def test_motion_returns_flow_occlusion_and_matches(model):
    motion = model.motion(*make_panning_frames([0, 12], (192, 128)))
    np.testing.assert_allclose(np.median(motion.flow, (0, 1)), (-12, 0), atol=0.2)
    assert motion.occlusion[:, :8].mean() > 0.8 > 0.1 > motion.occlusion[:, 20:].mean()
    np.testing.assert_allclose(np.median(np.diff(motion.matches, axis=1), (0, 1)), (-12, 0), atol=0.5)


def test_slowmo_accepts_loaded_model(model, tmp_path):
    framer.slowmo(
        write_video(tmp_path / "in.mp4", make_panning_frames([0, 4])), tmp_path / "out.mp4", model.to("cpu"), factor=2
    )
    assert find_pan_offsets(read_video(tmp_path / "out.mp4")[0]) == [0, 2, 4, 4]


def test_on_frame_exception_cancels_interpolate(model):
    def cancel_call(done, total):
        raise InterruptedError((done, total))

    with pytest.raises(InterruptedError, match=r"\(1, 14\)"):
        model.interpolate(*make_panning_frames([0, 4]), on_frame=cancel_call)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, image: model.interpolate(image, image, frame=3), "did you mean 'frames'"),
        (lambda model, image: model.interpolate(image * 1.0, image), "from 0 to 1"),
        (lambda model, image: model.interpolate(torch.from_numpy(image), image), r"a tensor \[C, H, W\]"),
        (lambda model, image: model.interpolate(image, image, times=[2]), "each value of times"),
        (lambda model, image: model.stream([image], output_type="list"), "output_type"),
        (lambda model, image: model.interpolate(image), "a start and an end"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(model, call, message):
    with pytest.raises(FramerError, match=message):
        call(model, make_panning_frames([0])[0])


@pytest.mark.parametrize("alpha", [False, True])
def test_stream_frames_belong_to_caller(alpha):
    model = Interpolator(CrossfadeModel())
    levels = []
    for frame in model.stream(make_indexed_frames(3), 4, alpha=alpha):
        levels.append(frame[0, 0, 0])
        frame[:] = 0
    assert levels == [*range(40, 49), 48, 48, 48]


def test_retime_accepts_generator_that_reuses_its_buffer():
    def generate_frames():
        buffer = np.empty((64, 64, 3), np.uint8)
        for frame in make_indexed_frames(3):
            buffer[:] = frame
            yield buffer

    assert Interpolator(CrossfadeModel()).retime(generate_frames(), 2)[:, 0, 0, 0].tolist() == [40, 42, 44, 46, 48, 48]
