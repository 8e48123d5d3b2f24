"""States and pickles of buffers that have changed since, as when vectors were compressed as images of one row."""

import numpy as np
import pytest
import torch

from rl_utils.buffer_state import SavedBuffer
from rl_utils.compressed_array import CompressedArray, read_together
from rl_utils.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore:.*vectors")
VALUES = np.arange(18, dtype=np.float32).reshape(6, 3) / 7


class Vectors(SavedBuffer):
    def __init__(self, shape, seed=None):
        self.capacity, self.added, self.observation_shape = 9, 0, shape
        self.observations, self.next_observations = np.zeros((2, 9, *shape), np.float32)
        self.has_successor = np.zeros(9, bool)
        self.rng = None if seed is None else np.random.default_rng(seed)

    def __len__(self):
        return self.added


def old_buffer(shape, seed=None):
    old, width = Vectors(shape, seed), shape[0] if shape else 1
    old.observations = CompressedArray((9, 1, width), np.float32, codec="zstd-3")
    old.next_observations = CompressedArray((9, 1, width), np.float32, share=old.observations)
    old.observations[:5, 0], old.next_observations[:5, 0], old.added = VALUES[:5, :width], VALUES[1:, :width], 5
    return old


def assert_plain(buffer, shape):
    values = VALUES if shape else VALUES[:, 0]
    for column, rows in ((buffer.observations, values[:5]), (buffer.next_observations, values[1:])):
        assert type(column) is np.ndarray
        np.testing.assert_array_equal(column, np.concatenate((rows, np.zeros((4, *shape), np.float32))), strict=True)


@pytest.mark.parametrize("shape", [(3,), ()])
def test_an_old_state_loads_into_plain_columns(shape):
    buffer = Vectors(shape)
    buffer.observations[:] = 1
    buffer.load_state_dict(old_buffer(shape).state_dict())
    assert_plain(buffer, shape)


def test_vectors_of_another_length_are_refused():
    with pytest.raises(UserError, match="shape"):
        Vectors((4,)).load_state_dict(old_buffer((3,)).state_dict())


@pytest.mark.parametrize("shape", [(3,), ()])
def test_an_old_pickle_gets_plain_columns_unless_its_class_is_a_users_copy(shape):
    def unpickled(module):
        buffer = object.__new__(type("CompressedReplayBuffer", (Vectors,), {"__module__": module}))
        buffer.__setstate__(vars(old_buffer(shape)))
        return buffer

    assert_plain(unpickled("cleanrl_compressed.dqn_atari_compressed"), shape)
    assert type(unpickled("my_dqn").observations) is CompressedArray


def test_a_state_loads_whether_or_not_either_buffer_has_a_seed():
    unseeded, seeded = Vectors((3,)), Vectors((3,), seed=2)
    seeded.load_state_dict(unseeded.state_dict())
    unseeded.load_state_dict(seeded.state_dict())
    assert unseeded.rng.random() == seeded.rng.random() == np.random.default_rng(2).random()


def test_plain_columns_are_read_together_too():
    rows = np.array([4, 0])
    first, second = read_together((VALUES, rows), (VALUES, slice(2)), device="cpu")
    assert torch.equal(first, torch.from_numpy(VALUES[rows]))
    assert torch.equal(second, torch.from_numpy(VALUES[:2]))
    assert not np.shares_memory(second.numpy(), VALUES)


def test_behaviour_cloning_takes_a_state_and_a_pickle_that_have_a_discount():
    class Dataset(SavedBuffer):
        __module__ = "cleanrl_compressed.il_offline"

        def __len__(self):
            return 0

    dataset = Dataset()
    dataset.__setstate__({"_gamma": 0.9, "_whole": [], "_holdout_fraction": 0.1, "held_out_rows": [], "_own": 1})
    assert vars(dataset).keys() == {"holdout_fraction", "held_out_rows", "_own"}
    dataset.load_state_dict(dataset.state_dict() | {"gamma": 0.9, "held_out_rows": [3]})
    assert dataset.held_out_rows == [3]
