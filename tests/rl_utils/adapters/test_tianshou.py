"""Tianshou's buffers, beside their plain selves."""

import pickle

import numpy as np
import pytest
from array_helpers import shaded
from tianshou import data
from tianshou.data import Batch

from rl_utils.adapters import tianshou as adapter
from rl_utils.compressed_array import CompressedArray, _array

FRAMES = shaded(99)
KINDS = {
    "ReplayBuffer": {"size": 20},
    "VectorReplayBuffer": {"total_size": 20, "buffer_num": 2},
    "PrioritizedReplayBuffer": {"size": 20, "alpha": 0.6, "beta": 0.4},
    "PrioritizedVectorReplayBuffer": {"total_size": 20, "buffer_num": 2, "alpha": 0.6, "beta": 0.4},
}
FORMS = {
    "pictures": {},
    "dict": {},
    "stacked": {"stack_num": 3, "save_only_last_obs": True, "ignore_obs_next": True, "sample_avail": True},
}


def fill(buffer, form, steps):
    def observe(step):
        pictures = FRAMES[[step, step + 45]]
        return Batch(camera=pictures, joints=np.full((2, 3), step)) if form == "dict" else pictures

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
    return buffer.sample(30)[0].to_dict(), buffer[:].to_dict(), buffer.unfinished_index()


def pictures_of(buffer):
    return buffer.obs.camera if isinstance(buffer.obs, Batch) else buffer.obs


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
def test_batches_are_those_of_the_plain_buffer_also_after_saving(kind, form):
    cls, arguments = getattr(adapter, f"Compressed{kind}"), KINDS[kind] | FORMS[form]
    ours, theirs = fill(cls(**arguments), form, range(23)), fill(getattr(data, kind)(**arguments), form, range(40))
    ours.save_hdf5("buffer.hdf5")
    for buffer in (pickle.loads(pickle.dumps(ours)), cls.load_hdf5("buffer.hdf5"), ours):
        np.testing.assert_equal(drawn(fill(buffer, form, range(23, 40))), drawn(theirs))
        assert isinstance(pictures_of(buffer), CompressedArray)
        assert form != "dict" or (
            type(buffer.obs.joints) is np.ndarray and buffer.obs.camera._pool is buffer.obs_next.camera._pool
        )
        if hasattr(buffer, "buffers"):
            assert np.array_equal(pictures_of(buffer.buffers[1]), pictures_of(theirs.buffers[1]))


def test_nothing_decodes_the_whole_array(monkeypatch):
    buffer = fill(adapter.CompressedVectorReplayBuffer(20, 2), "pictures", range(20))
    monkeypatch.setattr(adapter, "_ROWS_AT_ONCE", 4)
    monkeypatch.setattr(_array, "_WARN_BYTES", 2 * 4 * FRAMES[0].nbytes)  # obs and obs_next
    monkeypatch.setattr(
        _array.warnings, "warn", lambda message, *_, **__: "decodes" in str(message) and pytest.fail(message)
    )
    fill(buffer, "pictures", range(20, 30)).save_hdf5("buffer.hdf5")
    assert not type(buffer).load_hdf5("buffer.hdf5").hasnull() and len(pickle.loads(pickle.dumps(buffer))) == 20
    buffer.rew[17] = np.nan
    assert buffer.hasnull()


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
    assert type(fill(adapter.CompressedReplayBuffer(9, pictures=[]), "pictures", range(2)).obs) is np.ndarray
    with pytest.raises(ValueError, match=r"'pixels', but the data has only obs\.camera, obs\.joints"):
        fill(adapter.CompressedReplayBuffer(9, pictures="pixels"), "dict", range(2))
