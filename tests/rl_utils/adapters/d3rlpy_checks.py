"""The checks that need d3rlpy. test_training.py runs this file with the Python that has it."""

import dataclasses
import errno
import io
import pickle
import sys
from functools import partial
from pathlib import Path

import host_methods
import host_runs
import numpy as np
import pytest
from d3rlpy import dataset as host
from make_adapter_samples import FRAMES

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
    assert [isinstance(part, CompressedArray) for part in ours.episodes[0].observations] == [True, False]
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


def check_every_public_method():
    columns = host_runs.camera_columns()
    frames = columns[0]

    def contents(data):
        return [episode.serialize() for episode in data.episodes], data.sample_transition_batch(30)

    def append_steps(data, clips=True):
        for step in range(9):
            data.append(frames[step], 1, 0.5)
            if clips and step % 4 == 3:
                data.clip_episode(terminated=step == 3)
        if isinstance(data, CompressedDataset):
            assert all(isinstance(episode.observations, CompressedArray) for episode in data.episodes)
            assert len(pickle.dumps(data)) < frames.nbytes / 2 + 400_000  # The writer has room for 10,000 actions.

    def class_of(data):
        return CompressedDataset if isinstance(data, CompressedDataset) else host.ReplayBuffer

    def through_a_file(data):
        data.dump(file := io.BytesIO())
        return contents(class_of(data).load(file, host.InfiniteBuffer()))

    def generated(data):
        return contents(class_of(data).from_episode_generator(host.EpisodeGenerator(*columns), host.FIFOBuffer(50)))

    calls = {
        "append": partial(append_steps, clips=False),
        "clip_episode": append_steps,
        "append_episode": lambda data: data.append_episode(host.MDPDataset(*columns).episodes[1]) or append_steps(data),
        "dump": through_a_file,
        "load": through_a_file,
        "from_episode_generator": generated,
        "sample_trajectory": lambda data: data.sample_trajectory(40),
        "sample_trajectory_batch": lambda data: data.sample_trajectory_batch(5, 3),
        "sample_transition_batch": lambda data: data.sample_transition_batch(50),
    }
    plain, ours = partial(host.MDPDataset, *columns), partial(compressed_dataset, *columns)
    assert not host_methods.compare_all(plain, ours, calls, contents)
    calls = {"deserialize": lambda episode: episode.deserialize(episode.serialize())}
    assert not host_methods.compare_all(lambda: plain().episodes[0], lambda: ours().episodes[0], calls, len)

    def mixed(make):
        online = host.create_fifo_replay_buffer(99, episodes=make().episodes[:1])
        np.random.seed(0)
        return host.MixedReplayBuffer(online, make(), 0.5).sample_transition_batch(20)

    assert_same(mixed(ours), mixed(plain))


def check_a_row_that_was_read_ahead_and_then_written():
    images = compressed_dataset(*host_runs.camera_columns()).episodes[0].observations
    images[1] = images[0] // 2
    assert np.array_equal(images[1], images[0] // 2)


class FillingDisk(io.FileIO):
    """It refuses one write, the first that goes past its size. So HDF5 can still close the file in good order."""

    def __init__(self, size):
        super().__init__("full.h5", "w+")
        self.size = size

    def write(self, data):
        if self.tell() + len(data) > self.size:
            self.size = np.inf
            raise OSError(errno.ENOSPC, "No space left on device")
        return super().write(data)


def check_a_dump_that_meets_a_full_disk():
    data = compressed_dataset(*host_runs.camera_columns())
    data.dump(whole := io.BytesIO())
    for share in (0.3, 0.6, 0.9):
        with pytest.raises(OSError):
            data.dump(file := FillingDisk(share * len(whole.getvalue())))
        for kind in (CompressedDataset, host.ReplayBuffer):
            with pytest.raises((KeyError, OSError)):
                kind.load(file, host.InfiniteBuffer())


def check_stored_samples():
    paths = sorted(Path(__file__).parents[2].glob("data/formats/adapters_v*/d3rlpy.pkl"))
    assert len(paths) > 1
    for path in paths:
        data = pickle.loads(path.read_bytes())
        for _ in range(2):
            data.append(FRAMES[0, :1, :16, :16], 0, 1.0)
        assert type(data.transition_picker) is host.BasicTransitionPicker and data.transition_count == 6
        found = [data.transition_picker(*data.buffer[row]).observation for row in range(6)]
        assert np.array_equal(found, FRAMES[[0, 1, 2, 3, 4, 0], :1, :16, :16])


check_every_public_method()
check_a_row_that_was_read_ahead_and_then_written()
check_a_dump_that_meets_a_full_disk()
check_stored_samples()
check_pickers_slicers_and_lists()
check_a_dataset(sys.argv[1])
host_runs.compare("first_half", "d3rlpy")
print("all checks passed")
