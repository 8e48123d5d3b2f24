"""What each release's adapters saved opens in the adapter, and as a dataset."""

import pickle

import numpy as np
import pytest
import torch
from dataset_helpers import assert_same, whole
from helpers import DATA
from make_adapter_samples import FRAMES

from rl_utils.adapters.tianshou import CompressedVectorReplayBuffer
from rl_utils.adapters.torchrl import CompressedStorage

pytestmark = pytest.mark.parametrize("folder", sorted(DATA.glob("formats/adapters_v*")), ids=lambda path: path.name)


def unpickled(path):
    return pickle.loads(path.read_bytes())


def test_sb3s_and_tianshous(folder):
    assert np.array_equal(unpickled(folder / "sb3.pkl").observations[:4, 0], FRAMES[:4])
    for buffer in (
        unpickled(folder / "tianshou.pkl"),
        CompressedVectorReplayBuffer.load_hdf5(folder / "tianshou.hdf5"),
    ):
        assert np.array_equal(buffer[:].obs_next, FRAMES[1:]) and np.array_equal(buffer.buffers[0][:].obs, FRAMES[:4])
    for name in ("sb3.pkl", "tianshou.pkl", "tianshou.hdf5"):
        assert_same(whole(folder / name)[:4], (FRAMES[:4], np.zeros(4), np.ones(4), FRAMES[1:]))


def test_torchrls(folder):
    from_dump, from_state = CompressedStorage(6, ndim=2), CompressedStorage(6, ndim=2)
    from_dump.loads(folder / "torchrl")
    from_state.load_state_dict(torch.load(folder / "torchrl.pt", weights_only=True))
    for storage in (from_dump, from_state, unpickled(folder / "torchrl.pkl")):
        found = storage[:].transpose(0, 1)  # A storage has time first.
        assert np.array_equal(found["pixels"].flatten(0, 1), FRAMES[:4]) and found["n"].eq(1).all()
        assert len(storage) == 4 and storage.picture_nbytes > 0
