"""TorchRL's buffers on our storage, beside the same on LazyTensorStorage."""

import copy
import io
import itertools
import multiprocessing
import os
import pickle
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import host_methods
import numpy as np
import pytest
import torch
from array_helpers import fails_at_line, full_disk_at, shaded
from helpers import DATA
from tensordict import TensorDict
from torchrl.data import (
    LazyTensorStorage,
    PrioritizedSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
    TensorStorageCheckpointer,
    tensordict_collate,
)
from torchrl.envs import ToTensorImage

from rl_utils.adapters import torchrl as adapter
from rl_utils.adapters.torchrl import CompressedStorage, _images_in
from rl_utils.compressed_array import CompressedArray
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


def arrays_of(storage):
    return {key: tensor.array for key, tensor in _images_in(storage._storage).items()}


def drawn(buffer):
    torch.manual_seed(0)
    np.random.seed(0)  # The prioritised sampler draws from NumPy's global generator.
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
            arrays = arrays_of(fresh.storage)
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


def test_sampling_slices_and_saving_decode_only_the_batch(monkeypatch):
    buffer, decoded, decode = make("slices", CompressedStorage), [], CompressedArray._decode
    buffer.extend(steps(0, 30))
    monkeypatch.setattr(CompressedArray, "_decode", lambda array, ids: decoded.append(len(ids)) or decode(array, ids))
    buffer.sample()
    repr(buffer), buffer[:].clone(), pickle.loads(pickle.dumps(buffer.storage)), copy.deepcopy(buffer.storage)
    for move in (through_torch_save, through_dumps):
        move(buffer, make("slices", CompressedStorage))
    assert set(decoded) == {12}


@pytest.mark.slow
@pytest.mark.parametrize("envs", [None, 2])
def test_every_public_method_does_what_it_does_on_the_plain_storage(envs):
    def make_buffer(storage_class):
        storage = storage_class(12, ndim=2 if envs else 1)
        buffer = TensorDictReplayBuffer(
            storage=storage, batch_size=4, writer=TensorDictRoundRobinWriter(track_generations=True)
        )
        buffer.extend(steps(0, 12 // (envs or 1), envs))
        return buffer

    def reloaded(save, load):
        def call(saver):
            other = make_buffer(type(getattr(saver, "storage", saver)))
            other = other if hasattr(saver, "storage") else other.storage
            getattr(saver, "storage", saver)[1] = stored(saver)[0].clone()
            if save == "state_dict":
                other.load_state_dict(saver.state_dict())
            else:
                getattr(saver, save)(Path("dump"))
                getattr(other, load)(Path("dump"))
            return stored(other)

        return call

    def stored(holder):
        return getattr(holder, "storage", holder)[:]

    def patch(buffer, method="update_if_present"):
        batch = buffer.sample()
        new = {"pixels": FRAMES[50].expand(4, 3, 32, 32)}
        result = getattr(buffer, method)(index=batch["index"], generation=batch["index_generation"], patch=new)
        return getattr(result, "result", lambda: result)().updated_count

    rows, shape = torch.tensor([1, 3]), (6, 2) if envs else (12,)
    new_pixels = FRAMES[50:62].view(*shape, 3, 32, 32)
    saving = {save: reloaded(save, load) for save, load in [("dumps", "loads"), ("dump", "load"), ("save", "load")]}
    saving |= {"loads": saving["dumps"], "load": saving["dump"]}
    saving |= dict.fromkeys(["state_dict", "load_state_dict"], reloaded("state_dict", None))
    saving["register_save_hook"] = lambda saver: (
        saver.register_save_hook(lambda data, path: data) or saving["dumps"](saver)
    )
    saving["register_load_hook"] = lambda saver: (
        saver.register_load_hook(lambda data, out: data) or saving["dumps"](saver)
    )
    of_the_storage = saving | {
        "as_dataset": lambda storage: storage.flatten().as_dataset()[3],
        "attach": lambda storage: storage.attach(None),
        "contains": lambda storage: storage.contains(rows),
        "flatten": lambda storage: storage.flatten()[rows],
        "get": lambda storage: [storage.get(index) for index in (1, rows, slice(1, 3), [2, 0], rows.numpy())],
        "set": lambda storage: storage.set(rows, storage[rows + 1]),
    }
    of_the_buffer = saving | {
        "add": lambda buffer: buffer.add(steps(30, 1, envs)[..., 0]),
        "extend": lambda buffer: buffer.extend(steps(30, 3, envs)),
        "append_transform": lambda buffer: buffer.append_transform(
            ToTensorImage(from_int=True, in_keys=["pixels"])
        ).sample(),
        "insert_transform": lambda buffer: buffer.insert_transform(0, ToTensorImage(True, in_keys=["pixels"]))[1:3],
        "as_dataset": lambda buffer: next(iter(buffer.as_dataset(num_batches=1))),
        "as_remote": lambda buffer: None,  # It starts Ray, whose actor then holds a buffer like this one.
        "empty": lambda buffer: buffer.empty() or buffer.extend(steps(30, 3, envs)),
        "export": lambda buffer: buffer.export(SimpleNamespace(to_external=lambda data, **_: data)),
        "mark_update": lambda buffer: buffer.mark_update(rows),
        "query": lambda buffer: [trajectory["pixels"] for trajectory in buffer.query()],
        "set_": lambda buffer: buffer.set_("pixels", new_pixels),
        "set_at_": lambda buffer: buffer.set_at_("pixels", new_pixels[1], 1),
        "set_rng": lambda buffer: buffer.set_rng(torch.Generator().manual_seed(3)) or buffer.sample(),
        "set_sampler": lambda buffer: [buffer.set_sampler(SamplerWithoutReplacement()), buffer.sample()],
        "set_storage": lambda buffer: stored(buffer.set_storage(make_buffer(type(buffer.storage)).storage)),
        "set_writer": lambda buffer: [
            buffer.set_writer(TensorDictRoundRobinWriter()),
            buffer.extend(steps(30, 3, envs)),
        ],
        "update_": lambda buffer: buffer.update_(TensorDict({"pixels": new_pixels}, shape)),
        "update_if_present": patch,
        "submit_update_if_present": partial(patch, method="submit_update_if_present"),
        "update_priority": lambda buffer: buffer.update_priority(rows, torch.ones(2)),
        "update_tensordict_priority": lambda buffer: buffer.update_tensordict_priority(buffer.sample()),
        "write_all": lambda buffer: buffer.write_all(buffer.read_all_in_order().apply(lambda part: part.flip(0))),
        "stats": lambda buffer: sorted(buffer.stats()),
    }
    plain, ours = (partial(make_buffer, kind) for kind in (LazyTensorStorage, CompressedStorage))
    assert not host_methods.compare_all(lambda: plain().storage, lambda: ours().storage, of_the_storage, stored)
    assert host_methods.compare_all(plain, ours, of_the_buffer, stored) == ({"add"} if envs else set())


def test_writes_through_views_and_tuples_of_indices_change_the_images():
    buffers = [make("two envs", kind) for kind in (CompressedStorage, LazyTensorStorage)]
    for buffer in buffers:
        buffer.extend(steps(0, 15, 2))
        buffer[1, 3] = steps(50, 1)[0]
        buffer[torch.tensor([0, 1]), torch.tensor([4, 7])] = steps(60, 2)
        buffer.storage[2]["pixels"][1, :, 5:9].zero_()
        buffer.storage[5:7].update_(steps(70, 4).view(2, 2))
    assert_same(*(buffer[:] for buffer in buffers))


def test_groups_of_agents_with_the_device_of_the_data():
    team = TensorDict({"pixels": FRAMES[:60].view(3, 20, 3, 32, 32), "features": torch.ones(3, 20, 99)}, [3, 20])
    storage = CompressedStorage(5, device="auto")
    storage.set(range(3), TensorDict({"team": team}, [3]))
    assert_same(storage[torch.arange(3)]["team"], team)
    assert list(arrays_of(storage)) == [("team", "pixels")]


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize("item", [lambda start: steps(start, 9), lambda start: FRAMES[start : start + 9]])
def test_files_travel_both_ways(item, is_used):
    def filled(kind, start=0):
        storage = kind(12)
        if start is not None:
            storage.set(range(9), item(start))
        return storage

    def check(kind, load):
        load(target := filled(kind, 50 if is_used else None))
        np.testing.assert_equal(host_methods.as_data(target[torch.arange(9)]), host_methods.as_data(item(0)))
        assert len(target) == 9 and (kind is LazyTensorStorage or 0 < target.picture_nbytes < FRAMES[:12].nbytes * 9)

    ours, theirs = filled(CompressedStorage), filled(LazyTensorStorage)
    assert b"rl_utils" not in pickle.dumps(ours.to_plain())
    for kind, source in itertools.product((CompressedStorage, LazyTensorStorage), (ours, theirs, ours.to_plain())):
        check(kind, lambda target, source=source: target.load_state_dict(source.state_dict()))
    if not (is_used or isinstance(item(0), TensorDict)):  # TorchRL loads a bare tensor's dump only in place.
        return
    theirs.dumps(folder := Path("dump"))
    check(CompressedStorage, lambda target: target.loads(folder))
    ours.dumps(folder)
    check(CompressedStorage, lambda target: target.loads(folder))
    with pytest.raises(FileNotFoundError):
        LazyTensorStorage(12).loads(folder)
    ours.checkpointer = TensorStorageCheckpointer()
    ours.dumps(folder)
    check(LazyTensorStorage, lambda target: target.loads(folder))


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_worker_reads_until_the_buffer_is_written_to(start_method, request):
    request.addfinalizer(partial(multiprocessing.set_start_method, multiprocessing.get_start_method(), force=True))
    multiprocessing.set_start_method(start_method, force=True)  # TorchRL's counters are made in this context.
    buffer = make("uniform", CompressedStorage)
    buffer.extend(steps(0, 8))
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": start_method}
    loader = torch.utils.data.DataLoader(buffer.storage.as_dataset(), 4, collate_fn=tensordict_collate, **options)
    assert_same(torch.cat(list(loader)), steps(0, 8))
    buffer.extend(steps(8, 4))
    with pytest.raises(RuntimeError, match="num_workers=0"):
        list(loader)


def test_a_state_needs_no_pickle_and_a_copy_takes_writes():
    storage, other = CompressedStorage(9, pictures="pixels", codec="residuals"), CompressedStorage(9)
    storage.set(range(4), steps(0, 4))
    torch.save(storage.state_dict(), "state.pt")
    other.load_state_dict(torch.load("state.pt", weights_only=True))
    assert_same(other[torch.arange(4)], steps(0, 4))
    twin = pickle.loads(pickle.dumps(storage))
    twin.set(4, steps(4, 1)[0])
    assert_same(twin[torch.arange(5)], steps(0, 5))
    assert {key: array.codec for key, array in arrays_of(twin).items()} == dict.fromkeys(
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


def loaded_from(folder):
    storage = CompressedStorage(60)
    storage.loads(Path(folder))
    return storage[torch.arange(len(storage))]


def test_a_dump_that_meets_a_full_disk_leaves_the_last_one():
    storage = CompressedStorage(60, codec="none")
    storage.set(range(3), steps(0, 3))
    storage.dumps("dump")
    files = sorted(Path("dump").rglob("*"))
    storage.set(range(60), steps(9, 60))
    with full_disk_at(100_000), pytest.raises(OSError):
        storage.dumps("dump")
    assert sorted(Path("dump").rglob("*")) == files
    assert_same(loaded_from("dump"), steps(0, 3))


@pytest.mark.slow
@pytest.mark.parametrize("first_kind", [CompressedStorage, LazyTensorStorage])
def test_a_dump_that_is_interrupted_at_any_line_leaves_the_old_rows_or_the_new(first_kind):
    old, new = first_kind(60), CompressedStorage(60, codec="none")
    old.set(range(2), steps(0, 2))
    new.set(range(3), steps(9, 3))
    lengths = set()
    for line in itertools.count(1):
        old.dumps(folder := f"dump-{line}")
        failed = fails_at_line(line, KeyboardInterrupt, partial(new.dumps, folder), within=adapter.__file__)
        rows = loaded_from(folder)
        assert_same(rows, steps(0, 2) if len(rows) == 2 else steps(9, 3))
        if not failed:
            break
        lengths.add(len(rows))
    assert lengths == {2, 3}
    assert len(rows) == 3


def test_a_dump_of_release_0_3_with_a_time_axis_opens():
    """It has six items of two steps, and each pixel of step k is 9k."""
    storage = CompressedStorage(9)
    storage.loads(DATA / "formats" / "torchrl_v1_time_axis")
    expected = (9 * torch.arange(12, dtype=torch.uint8)).view(6, 2, 1, 1, 1).expand(6, 2, 3, 20, 20)
    torch.testing.assert_close(storage[torch.arange(6)]["p"], expected)


def test_a_plain_dump_over_one_of_release_0_3_is_the_one_that_loads():
    folder = Path(shutil.copytree(DATA / "formats" / "torchrl_v1_time_axis", "dump"))
    plain, data = LazyTensorStorage(9), TensorDict({"p": FRAMES[:4].view(2, 2, 3, 32, 32)}, [2, 2])
    plain.set(range(2), data)
    plain.dumps(folder)
    storage = CompressedStorage(9)
    storage.loads(folder)
    assert_same(storage[torch.arange(2)], data)
