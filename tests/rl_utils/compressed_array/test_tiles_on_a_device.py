"""Tiles that are decoded on a device: on the fake one, and on a real GPU where there is one."""

import pickle

import fake_device
import numpy as np
import pytest
import torch

from rl_utils.compressed_array import CompressedArray, read_together
from rl_utils.compressed_array._kernels import table as table_module

pytestmark = pytest.mark.filterwarnings("ignore:.*has images of only")


def is_exact(tensor, expected, device):
    same_kind = (
        tensor.device.type == device and tensor.is_contiguous() and tensor.numpy(force=True).dtype == expected.dtype
    )
    return same_kind and np.array_equal(tensor.numpy(force=True), expected)


def check_laps(device, shape, dtype, codec="tiles"):
    rng, array, plain = np.random.default_rng(0), CompressedArray(shape, dtype, codec=codec), np.zeros(shape, dtype)
    for step in range(60):  # Noise frees every entry each lap, so ids are reused all the time.
        array[step % 6] = plain[step % 6] = rng.integers(256, size=shape[1:])
        if step == 30:
            state, saved = array.state_dict(), plain.copy()
        if step == 40:
            array.load_state_dict(state)
            plain = saved
        if step == 50:
            array = pickle.loads(pickle.dumps(array))
        if step % 20 < 12:  # In between, the device falls more than a lap behind.
            index = rng.integers(6, size=5), rng.integers(2, size=5)
            with torch.inference_mode(step == 0):
                assert is_exact(array.tensor(index, device), plain[index], device)
    for index in (2, (..., 1), slice(0), (slice(None), None, 1)):
        assert is_exact(array.tensor(index, device), plain[index], device)


@pytest.mark.parametrize("device", ["cpu", "fake", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((6, 2, 4, 20, 27), np.uint8), ((6, 2, 17, 9, 3), np.float32), ((6, 2, 3, 3), np.int16)]
)
def test_frames_are_exact_after_many_laps_and_a_load(device, shape, dtype):
    fake_device.run_on(device, check_laps, shape, dtype)


@pytest.mark.parametrize("device", ["fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_residuals_reach_a_device_too(device):
    fake_device.run_on(device, check_laps, (6, 2, 30, 27, 3), np.uint8, "auto")


def test_a_device_that_has_fallen_behind_the_log_gets_the_whole_table(monkeypatch):
    monkeypatch.setattr(table_module, "_LOG_LENGTH", 128)
    fake_device.run_on("fake", check_laps, (6, 2, 4, 20, 27), np.uint8)


def sprites(shape, steps):
    """Stacks of a noisy background, on which five specks move each step."""
    rng, frames = np.random.default_rng(0), []
    background = rng.integers(256, size=(84, 84), dtype=np.uint8)
    for _ in range(steps + 3):
        frames.append(background.copy())
        frames[-1].flat[rng.integers(84 * 84, size=5)] = rng.integers(256, size=5)
    return [np.stack(frames[step : step + 4], axis=shape.index(4)) for step in range(steps)]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(4, 84, 84), (84, 84, 4)])
@fake_device.isolated
def test_an_update_sends_one_small_message_and_never_waits(shape):
    array = CompressedArray((240, *shape), np.uint8, codec="tiles")
    stacks, rng = sprites(shape, 240), np.random.default_rng(0)
    for step in range(240):
        array[step] = stacks[step]
        if step >= 100 and step % 4 == 0:
            picked = rng.integers(step + 1, size=(2, 32))
            with fake_device.counting() as traffic:
                batch = read_together((array, picked[0]), (array, picked[1]), device=torch.device("fake"))
            assert is_exact(torch.stack(batch), np.array(stacks)[picked], "fake") and traffic.waits == 0
            assert step == 100 or (traffic.copies == 1 and traffic.bytes_sent < 6000)
    array.clear()
    array[0] = stacks[0][::-1]
    assert is_exact(array.tensor(0, "fake"), stacks[0][::-1], "fake")


@pytest.mark.slow
@fake_device.isolated
def test_each_distinct_frame_is_sent_once_and_without_a_wait():
    frames = np.random.default_rng(0).integers(256, size=(23, 3, 32, 32), dtype=np.uint8)
    stacks = frames[np.arange(21)[:, None] + np.arange(3)]
    for codec in ("residuals", "zstd-3", "none"):
        array = CompressedArray(stacks.shape, codec=codec)
        for row, stack in enumerate(stacks):
            array[row] = stack
        with fake_device.counting() as traffic:
            batch = read_together((array, [3, 9, 9]), (array, [4, 10, 10]), device="fake")
            corner = array.tensor(np.s_[3, 0, 0, :2, :2], "fake")
        assert (traffic.waits, traffic.copies) == (0, 2) and 8 < traffic.bytes_sent / frames[0].nbytes < 8.3
        assert is_exact(torch.stack(batch), stacks[[[3, 9, 9], [4, 10, 10]]], "fake")
        assert is_exact(corner, stacks[3, 0, 0, :2, :2], "fake")
