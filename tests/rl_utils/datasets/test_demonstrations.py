"""A learner gets every recorded step once, and so does each of its workers."""

import copy
import multiprocessing
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import DATA
from robot_samples import write_maniskill, write_robomimic

from rl_utils import datasets
from rl_utils.errors import UserError

STEPS = 6


def write(path, cameras=("front",), seed=0, reward=0.0, marked_step=None):
    rng = np.random.default_rng(seed)
    actions, images = rng.random((STEPS, 2), np.float32), rng.integers(255, size=(STEPS + 1, 16, 16, 3), dtype=np.uint8)
    if marked_step is not None:
        images[marked_step, 0, 0] = 255
    rows = dict.fromkeys(cameras, images) | {"state": np.arange(STEPS + 1.0)[:, None]}
    now, after = ({key: part[steps] for key, part in rows.items()} for steps in (np.s_[:-1], np.s_[1:]))
    with datasets.Writer(path) as writer:
        writer.add(now, actions, None if reward is None else np.full(STEPS, reward), after, np.zeros(STEPS))
    return actions


def test_paths_and_open_datasets_all_count_once_and_in_their_order():
    actions = [write(path, seed=seed) for seed, path in enumerate(["a.demos", "more/b.demos", "more/c.demos"])]
    opened = datasets.read("more")
    demos = datasets.Demonstrations([opened, "a.demos", opened, "more/b.demos"])
    assert np.array_equal(demos.actions, np.concatenate([*actions[1:], actions[0]]))
    assert np.array_equal(datasets.Demonstrations("a.demos").actions, actions[0])


@pytest.mark.parametrize(
    ("second", "kept"),
    [
        ({}, "a"),
        ({"cameras": ["wrist"]}, "ab"),
        ({"marked_step": 4}, "ab"),
        ({"reward": 1.0}, "ab"),
        ({"reward": None}, "a"),
        ({"cameras": ["front", "wrist"]}, "b"),
    ],
)
def test_a_file_with_the_same_actions_is_a_repeat_only_if_it_adds_nothing(second, kept):
    write("a.demos")
    write("b.demos", **second)
    assert "".join(found.path.stem for found in datasets.read_all(["a.demos", "b.demos"])) == kept


@pytest.mark.parametrize(
    "make",
    [
        lambda: DATA / "formats" / "robot_v1.demos",
        lambda: write_robomimic("a.hdf5", count=2),
        lambda: write_maniskill("a.h5", count=2),
        lambda: DATA / "datasets" / "robots" / "minari_dict_hdf5",
        lambda: DATA / "datasets" / "robots" / "minari_dict_arrow",
        lambda: DATA / "datasets" / "robots" / "lerobot_v3.0",
    ],
)
def test_a_pickle_outlives_its_original_and_gives_the_same_rows(make, monkeypatch):
    demos = datasets.Demonstrations([make()], image_size=8)
    rows = np.arange(len(demos))
    expected, pickled = demos.tensors(rows), pickle.dumps(demos)
    del demos
    monkeypatch.chdir("..")
    torch.testing.assert_close(pickle.loads(pickled).tensors(rows), expected, rtol=0, atol=0)


@pytest.mark.parametrize("image_size", [None, 8])
def test_a_copy_refuses_a_file_that_has_changed(image_size):
    write("a.demos")
    demos = datasets.Demonstrations(["a.demos"], image_size=image_size)
    os.remove("a.demos")
    write("a.demos", reward=1.0)
    with pytest.raises(UserError, match=r"a\.demos has changed"):
        copy.deepcopy(demos)


def save_rows_without_converting(demos, path):
    Path(path).write_bytes(demos.observations(np.arange(len(demos)))["wrist"].tobytes())


@pytest.mark.slow
def test_a_spawned_worker_shares_the_converted_file():
    demos = datasets.Demonstrations([write_robomimic("a.hdf5", count=2)], image_size=8)
    write_robomimic("other.hdf5", count=1)
    os.replace("other.hdf5", "a.hdf5")  # Converting again would now be refused.
    worker = multiprocessing.get_context("spawn").Process(target=save_rows_without_converting, args=(demos, "rows"))
    worker.start()
    worker.join()
    assert Path("rows").read_bytes() == demos.observations(np.arange(len(demos)))["wrist"].tobytes()
