"""The checks that need d3rlpy. test_training.py runs this file with the Python that has it."""

import dataclasses
import io
import pickle
import sys

import host_runs
import numpy as np
from d3rlpy import dataset as host

from rl_utils import datasets
from rl_utils.adapters.d3rlpy import CompressedDataset, compressed_dataset
from rl_utils.compressed_array import CompressedArray


def assert_same(ours, theirs):
    for field in dataclasses.fields(ours):
        if field.name != "transitions":
            np.testing.assert_equal(getattr(ours, field.name), getattr(theirs, field.name))


def check_pickers_slicers_and_lists():
    frames, *others = host_runs.camera_columns()
    joints = np.arange(2.0 * len(frames), dtype=np.float32).reshape(-1, 2)
    for observations, picker in (
        (frames, host.FrameStackTransitionPicker(3)),
        ([frames, joints], host.MultiStepTransitionPicker(3, 0.9)),
    ):
        ours = pickle.loads(pickle.dumps(compressed_dataset(observations, *others, transition_picker=picker)))
        theirs = host.MDPDataset(observations, *others, transition_picker=picker)
        # Each side reads the file that the other wrote.
        ours.dump(our_file := io.BytesIO())
        theirs.dump(their_file := io.BytesIO())
        ours = CompressedDataset.load(their_file, transition_picker=picker)
        theirs = host.ReplayBuffer.load(our_file, host.InfiniteBuffer(), transition_picker=picker)
        assert ours.dataset_info == theirs.dataset_info and ours.transition_count == theirs.transition_count
        for draw in (lambda data: data.sample_transition_batch(99), lambda data: data.sample_trajectory_batch(20, 4)):
            batches = []
            for data in (ours, theirs):
                np.random.seed(0)
                batches.append(draw(data))
            assert_same(*batches)
    assert [type(part) for part in ours.episodes[0].observations] == [CompressedArray, np.ndarray]
    assert len({id(episode.observations[0]._pool) for episode in ours.episodes}) == 1


def check_a_dataset(path):
    """Every row whose successor is known, or not needed, is one transition, and no other."""
    data, chunks = compressed_dataset(path), list(datasets.read(path))
    rows = datasets.Chunk(*map(np.concatenate, zip(*chunks, strict=True)))
    whole = np.flatnonzero(rows.has_next | rows.terminations)
    picked = [data.transition_picker(*data.buffer[number]) for number in range(data.transition_count)]
    assert len(picked) == len(whole) > 100
    for row, step in zip(whole, picked, strict=True):
        assert np.array_equal(step.observation, rows.observations[row]) and step.terminal == rows.terminations[row]
        assert (step.action[0], step.reward[0]) == (rows.actions[row], rows.rewards[row])
        assert step.terminal or np.array_equal(step.next_observation, rows.next_observations[row])


check_pickers_slicers_and_lists()
check_a_dataset(sys.argv[1])
host_runs.compare("first_half", "d3rlpy")
print("all checks passed")
