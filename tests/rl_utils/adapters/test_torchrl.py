"""TorchRL's buffers on our storage, beside the same on LazyTensorStorage."""

import copy
import io
import os
import pickle

import pytest
import torch
from array_helpers import shaded
from helpers import DATA
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer, SliceSampler, TensorDictReplayBuffer

from rl_utils.adapters.torchrl import CompressedStorage
from rl_utils.compressed_array._pool import Pool
from rl_utils.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore")
FRAMES = torch.from_numpy(shaded(99))


def steps(start, count, envs=None):
    """A rollout of shape (count,) or (envs, count)."""
    times = torch.arange(start, start + count) + (40 * torch.arange(envs)[:, None] if envs else 0)
    following = {"pixels": FRAMES[times + 1], "done": (times % 6 == 5)[..., None], "reward": times[..., None] * 1.0}
    wrist = {"depth": FRAMES[times, :1].repeat_interleave(2, -1) / 255, "joints": torch.ones(*times.shape, 7)}
    return TensorDict({"pixels": FRAMES[times], "wrist": wrist, "next": following}, times.shape)


def slices():
    return SliceSampler(slice_len=3, end_key=("next", "done"))


KINDS = {
    "uniform": (None, lambda storage: ReplayBuffer(storage=storage, batch_size=12)),
    "prefetch": (None, lambda storage: TensorDictReplayBuffer(storage=storage, batch_size=12, prefetch=1)),
    "slices": (None, lambda storage: TensorDictReplayBuffer(storage=storage, sampler=slices(), batch_size=12)),
    "two envs": (2, lambda storage: TensorDictReplayBuffer(storage=storage, batch_size=12)),
    "two envs, slices": (2, lambda storage: ReplayBuffer(storage=storage, sampler=slices(), batch_size=12)),
    "prioritised": (
        None,
        lambda storage: ReplayBuffer(storage=storage, sampler=PrioritizedSampler(30, 0.5, 0.4), batch_size=12),
    ),
}


def make(kind, storage_class):
    envs, build = KINDS[kind]
    try:
        return build(storage_class(30, ndim=2 if envs else 1))
    except (RuntimeError, ImportError, NameError) as error:
        if kind != "prioritised":
            raise
        pytest.skip(f"TorchRL's extension does not load: {error}")


def assert_same(ours, theirs):
    torch.testing.assert_close(*(dict(data.items(True, True)) for data in (ours, theirs)), rtol=0, atol=0)


def drawn(buffer):
    torch.manual_seed(0)
    batch = buffer.sample()
    for future in getattr(buffer, "_prefetch_queue", ()):
        future.result()
    return batch


def through_torch_save(buffer, fresh):
    torch.save(buffer.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))


def through_dumps(buffer, fresh):
    buffer.dumps(folder := f"dump-{type(buffer.storage).__name__}")
    fresh.loads(folder)


@pytest.mark.parametrize("move", [through_torch_save, through_dumps])
@pytest.mark.parametrize("kind", KINDS)
def test_batches_are_those_of_the_plain_storage_also_after_saving(kind, move):
    results = []
    for storage_class in (CompressedStorage, LazyTensorStorage):
        buffer, fresh, envs = make(kind, storage_class), make(kind, storage_class), KINDS[kind][0]
        buffer.extend(steps(0, 11, envs))
        early = drawn(buffer)
        move(buffer, fresh)
        for start in (11, 20, 29):
            fresh.extend(steps(start, 9, envs))
        storage = fresh.storage
        results.append([early, drawn(fresh), storage[1], fresh[:].clone(), storage.flatten()[torch.tensor([7, 2])]])
        if storage_class is CompressedStorage:
            arrays = fresh.storage._arrays
            assert arrays.keys() == {("pixels",), ("next", "pixels"), ("wrist", "depth")}
            assert arrays["pixels",]._pool is arrays["next", "pixels"]._pool
    for ours, theirs in zip(*results, strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize(
    "item",
    [
        lambda t: FRAMES[t],
        lambda t: {"a": (FRAMES[t], torch.tensor(t))},
        lambda t: steps(t, 1)[0],
        lambda t: steps(t, 3),
    ],
)
def test_items_of_any_form(item):
    buffers = [ReplayBuffer(storage=kind(5), batch_size=8) for kind in (CompressedStorage, LazyTensorStorage)]
    for buffer in buffers:
        for step in range(4):
            buffer.add(item(step))
        buffer.extend([item(7), item(8)])
        buffer[2] = item(20)
    ours, theirs = (batch.to_dict() if isinstance(batch := drawn(buffer), TensorDict) else batch for buffer in buffers)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert buffers[0].storage.picture_nbytes > 0


def test_a_slice_decodes_its_pictures_only_if_they_are_used(monkeypatch):
    buffer, decoded, read = make("slices", CompressedStorage), [], Pool.read
    buffer.extend(steps(0, 30))
    monkeypatch.setattr(
        Pool, "read", lambda pool, ids, **options: decoded.append(len(ids)) or read(pool, ids, **options)
    )
    buffer.sample()
    assert set(decoded) == {12}
    pixels = buffer[:]["pixels"]
    assert set(decoded) == {12} and pixels.shape == (30, 3, 32, 32)
    for plain in (pixels + 0, torch.tensor(pixels.numpy()), pickle.loads(pickle.dumps(pixels)), copy.deepcopy(pixels)):
        assert type(plain) is torch.Tensor and plain.equal(FRAMES[:30])
    for write in (pixels.zero_, lambda: pixels.__setitem__(0, 1)):
        with pytest.raises(UserError, match="would be lost"):
            write()
    with pytest.raises(ValueError) as refused:  # Tensordict wraps the error in one of its own.
        buffer.set_("pixels", FRAMES[:30])
    assert "would be lost" in str(refused.value.__cause__)


def test_a_state_needs_no_pickle_and_a_copy_takes_writes():
    storage, other = CompressedStorage(9, pictures="pixels", codec="residuals"), CompressedStorage(9)
    storage.set(range(4), steps(0, 4))
    torch.save(storage.state_dict(), "state.pt")
    other.load_state_dict(torch.load("state.pt", weights_only=True))
    assert_same(other[torch.arange(4)], steps(0, 4))
    twin = pickle.loads(pickle.dumps(storage))
    twin.set(4, steps(4, 1)[0])
    assert_same(twin[torch.arange(5)], steps(0, 5))
    assert {key: array.codec for key, array in twin._arrays.items()} == dict.fromkeys(
        [("pixels",), ("next", "pixels")], "residuals"
    )


def test_a_write_from_another_process_is_refused(monkeypatch):
    storage = CompressedStorage(9)
    monkeypatch.setattr(os, "getpid", lambda: 0)
    with pytest.raises(UserError, match="only in the process that owns it"):
        storage.set(0, FRAMES[0])


def test_the_stored_sample_of_its_format_opens():
    storage = CompressedStorage(3)
    storage.load_state_dict(torch.load(DATA / "formats" / "torchrl_storage_v1.pt", weights_only=True))
    assert storage[torch.arange(2)]["pixels"].equal(FRAMES[:2])
