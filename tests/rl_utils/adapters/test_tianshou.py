"""Tianshou's buffers, beside their plain selves."""

import pickle
from functools import partial
from pathlib import Path

import host_methods
import numpy as np
import pytest
import torch
from array_helpers import full_disk_at, shaded
from tianshou import data
from tianshou.data import Batch

from rl_utils.adapters import tianshou as adapter
from rl_utils.compressed_array import CompressedArray, CompressedTensor, _array

FRAMES = shaded(99)
KINDS = {
    "ReplayBuffer": {"size": 20},
    "VectorReplayBuffer": {"total_size": 20, "buffer_num": 2},
    "PrioritizedReplayBuffer": {"size": 20, "alpha": 0.6, "beta": 0.4},
    "PrioritizedVectorReplayBuffer": {"total_size": 20, "buffer_num": 2, "alpha": 0.6, "beta": 0.4},
}
FORMS = {
    "images": {},
    "dict": {},
    "tensors": {},
    "stacked": {"stack_num": 3, "save_only_last_obs": True, "ignore_obs_next": True, "sample_avail": True},
}


def fill(buffer, form, steps):
    def observe(step):
        images = FRAMES[[step, step + 45]]
        images = torch.from_numpy(images) if form == "tensors" else images
        return Batch(camera=images, joints=np.full((2, 3), step)) if form == "dict" else images

    for step in steps:
        info = {"lives": [step, 1]} | ({"found": [1.5, step]} if step > 25 else {})  # One key turns up in mid-run.
        ends = {"terminated": [step % 7 == 6, False], "truncated": [False, step % 5 == 4]}
        both = Batch(obs=observe(step), obs_next=observe(step + 1), act=[step, 0], rew=[1, step], info=info, **ends)
        buffer.add(both if hasattr(buffer, "buffers") else both[0])
    return buffer


def drawn(buffer):
    np.random.seed(0)
    for part in (buffer, *getattr(buffer, "buffers", ())):
        part._random_state.seed(0)
    return host_methods.as_data([buffer.sample(30)[0], buffer[:], buffer.unfinished_index()])


def images_of(buffer):
    return buffer.obs.camera if isinstance(buffer.obs, Batch) else buffer.obs


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
def test_batches_are_those_of_the_plain_buffer_also_after_saving(kind, form):
    cls, arguments = getattr(adapter, f"Compressed{kind}"), KINDS[kind] | FORMS[form]
    ours, theirs = fill(cls(**arguments), form, range(23)), fill(getattr(data, kind)(**arguments), form, range(40))
    ours.save_hdf5("buffer.hdf5")
    for buffer in (pickle.loads(pickle.dumps(ours)), cls.load_hdf5("buffer.hdf5"), ours):
        np.testing.assert_equal(drawn(fill(buffer, form, range(23, 40))), drawn(theirs))
        assert isinstance(images_of(buffer), CompressedArray | CompressedTensor)
        assert form != "dict" or (
            type(buffer.obs.joints) is np.ndarray and buffer.obs.camera._pool is buffer.obs_next.camera._pool
        )
        if hasattr(buffer, "buffers"):
            assert np.array_equal(images_of(buffer.buffers[1]), images_of(theirs.buffers[1]))


def test_nothing_decodes_the_whole_array(monkeypatch):
    buffer = fill(adapter.CompressedVectorReplayBuffer(20, 2), "images", range(20))
    monkeypatch.setattr(_array, "_WARN_BYTES", 2 * 4 * FRAMES[0].nbytes)  # obs and obs_next
    monkeypatch.setattr(
        _array.warnings, "warn", lambda message, *_, **__: "decodes" in str(message) and pytest.fail(message)
    )
    fill(buffer, "images", range(20, 30)).save_hdf5("buffer.hdf5")
    assert not type(buffer).load_hdf5("buffer.hdf5").hasnull() and len(pickle.loads(pickle.dumps(buffer))) == 20
    buffer.rew[17] = np.nan
    assert buffer.hasnull()
    merged = adapter.CompressedReplayBuffer(20)
    merged.update(buffer)
    merged.dropnull()
    assert len(merged) == 19 and isinstance(merged.obs, CompressedArray)


def test_a_plain_buffer_can_be_taken_over():
    plain, updated = fill(data.ReplayBuffer(20), "dict", range(20)), adapter.CompressedReplayBuffer(20)
    plain.save_hdf5("plain.hdf5")
    updated.update(plain)
    for buffer in (updated, adapter.CompressedReplayBuffer.load_hdf5("plain.hdf5")):
        np.testing.assert_equal(buffer[:].to_dict(), plain[:].to_dict())
        assert isinstance(buffer.obs.camera, CompressedArray)


def test_the_options():
    buffer = fill(adapter.CompressedReplayBuffer(9, pictures="camera", codec="tiles"), "dict", range(2))
    assert buffer.obs.camera.codec == buffer.obs_next.camera.codec == "tiles"
    assert type(fill(adapter.CompressedReplayBuffer(9, pictures=[]), "images", range(2)).obs) is np.ndarray
    with pytest.raises(ValueError, match=r"'pixels', but the data has only obs\.camera, obs\.joints"):
        fill(adapter.CompressedReplayBuffer(9, pictures="pixels"), "dict", range(2))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["images", "dict", "tensors"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_public_method_does_what_the_plain_buffers_does(kind, form):
    rows = np.array([3, 11])

    def make(cls, steps=range(13)):
        return fill(cls(**KINDS[kind]), form, steps)

    def through_hdf5(buffer):
        buffer.save_hdf5("buffer.hdf5")
        return type(buffer).load_hdf5("buffer.hdf5")._meta

    def from_data(buffer):
        columns = [buffer[:][name] for name in ("obs", "act", "rew", "terminated", "truncated", "done", "obs_next")]
        return type(buffer).from_data(*columns)[:] if kind == "ReplayBuffer" else None  # The others need more.

    def update(buffer):
        sources = [fill(cls(9), form, range(15, 20)) for cls in (data.ReplayBuffer, adapter.CompressedReplayBuffer)]
        return [buffer.update(source) for source in sources]

    def dropnull(buffer):
        """Tianshou's own joins the images along their first axis, so the oracle is the rows that it should keep."""
        buffer.rew[3] = np.nan
        kept = buffer._meta[np.arange(20) != 3].obs
        buffer.dropnull()
        found = images_of(buffer) if isinstance(buffer, adapter._Compressed) else getattr(kept, "camera", kept)
        buffer._meta.obs = buffer._meta.obs_next = Batch()
        return found

    calls = {
        "add": lambda buffer: fill(buffer, form, range(26, 29)),
        "dropnull": dropnull,
        "from_data": from_data,
        "get": lambda buffer: [buffer.get(index, "obs", stack_num=n) for index in (rows, [2, 5]) for n in (1, 3)],
        "get_buffer_indices": lambda buffer: buffer.get_buffer_indices(2, 5),
        "get_weight": lambda buffer: buffer.get_weight(rows),
        "init_weight": lambda buffer: buffer.init_weight(rows),
        "load_hdf5": through_hdf5,
        "save_hdf5": through_hdf5,
        "next": lambda buffer: buffer.next(rows),
        "prev": lambda buffer: buffer.prev(rows),
        "sample": lambda buffer: [buffer.sample(size) for size in (5, 0)],
        "sample_indices": lambda buffer: buffer.sample_indices(5),
        "set_array_at_key": lambda b: b.set_array_at_key(b.obs_next[rows + 1], "obs", rows) if form != "dict" else None,
        "set_batch": lambda buffer: buffer.set_batch(buffer._meta[np.arange(20)[::-1].copy()]),
        "set_beta": lambda buffer: buffer.set_beta(0.9),
        "update": update,
        "update_weight": lambda buffer: buffer.update_weight(rows, np.ones(2)),
    }
    plain, ours = partial(make, getattr(data, kind)), partial(make, getattr(adapter, f"Compressed{kind}"))
    raised = host_methods.compare_all(plain, ours, calls, lambda buffer: (buffer._meta, len(buffer)))
    assert raised == ({"update"} if "Vector" in kind else set())


@pytest.mark.parametrize("form", ["dict", "tensors"])
@pytest.mark.parametrize("kind", KINDS)
def test_files_travel_both_ways(kind, form):
    plain_class, cls = getattr(data, kind), getattr(adapter, f"Compressed{kind}")
    ours, theirs = (fill(made(**KINDS[kind]), form, range(13)) for made in (cls, plain_class))
    theirs.save_hdf5("plain.hdf5")
    given = ours.to_plain()
    assert type(given) is plain_class and b"rl_utils" not in pickle.dumps(given)
    taken = [cls.from_plain(theirs), cls.load_hdf5("plain.hdf5")]
    assert all(isinstance(images_of(buffer), CompressedArray | CompressedTensor) for buffer in taken)
    for buffer in (theirs, given, *taken):
        np.testing.assert_equal(
            drawn(fill(buffer, form, range(13, 20))), drawn(fill(cls(**KINDS[kind]), form, range(20)))
        )
    ours.save_hdf5("ours.hdf5")
    with pytest.raises(ValueError, match="to_plain"):
        plain_class.load_hdf5("ours.hdf5")


def test_a_plain_buffer_merges_the_children_of_ours():
    merged = [data.ReplayBuffer(30), data.ReplayBuffer(30)]
    for target, cls in zip(merged, (data.VectorReplayBuffer, adapter.CompressedVectorReplayBuffer), strict=True):
        for child in fill(cls(20, 2), "dict", range(7)).buffers:
            target.update(child)
    np.testing.assert_equal(*map(drawn, merged))


def test_a_camera_that_turns_up_late_is_compressed_and_searched_for_nan_once(monkeypatch):
    buffer, decoded, decode = adapter.CompressedVectorReplayBuffer(20, 1), [], CompressedArray._decode
    monkeypatch.setattr(CompressedArray, "_decode", lambda array, ids: decoded.append(len(ids)) or decode(array, ids))
    for step in range(6):
        obs = Batch(joints=[[step]]) if step == 0 else Batch(joints=[[step]], depth=FRAMES[[step]] / 3.0)
        buffer.add(Batch(obs=obs, act=[0], rew=[0], terminated=[False], truncated=[False]))
        assert not buffer.hasnull()
    buffer.buffers[0].obs.depth[2, 0, 5, 5] = np.nan
    assert decoded == [1] * 5 and buffer.hasnull()


def test_a_manager_of_plain_columns_is_refused():
    with pytest.raises(ValueError, match="use CompressedVectorReplayBuffer"):
        fill(data.ReplayBufferManager([adapter.CompressedReplayBuffer(9) for _ in range(2)]), "images", range(1))


def test_a_save_that_meets_a_full_disk_leaves_the_last_one():
    buffer = fill(adapter.CompressedReplayBuffer(20, codec="none"), "images", range(2))
    buffer.save_hdf5("buffer.hdf5")
    before = Path("buffer.hdf5").read_bytes()
    fill(buffer, "images", range(2, 20))
    with full_disk_at(len(before)), pytest.raises(OSError):
        buffer.save_hdf5("buffer.hdf5")
    assert list(Path().iterdir()) == [Path("buffer.hdf5")]
    assert Path("buffer.hdf5").read_bytes() == before
