"""A learner gets every recorded step once, and so does each of its workers."""

import copy
import multiprocessing
import os
import pickle
import re
import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import DATA, ROOT, python, spaces
from robot_samples import episodes, write_aloha, write_maniskill, write_robomimic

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
        lambda: write_aloha("a", count=2),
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


def write_actions(actions):
    states = np.arange(len(actions) + 1.0)[:, None]
    with datasets.Writer("a.demos") as writer:
        writer.add({"state": states[:-1]}, np.array(actions), None, {"state": states[1:]}, np.zeros(len(actions)))
    return ["a.demos"]


def test_an_action_that_never_varied_keeps_its_value():
    demos = datasets.Demonstrations(write_actions([[-1.0, 0.25], [3.0, 0.25]]))
    assert demos.single_action_space.low.tolist() == [-1, 0.25]
    assert demos.single_action_space.high.tolist() == [3, 0.25]
    # The first action is off by half its range, and the second not at all.
    assert demos.error_of(lambda obs: np.array([[1, 0.25]] * 2), np.arange(2)) == 0.5


def test_actions_beyond_the_bounds_are_refused_or_clipped(capsys):
    paths = write_actions([[1.25, 0.5], [0.0, -1.5], [1.0, -1.0]])
    envs = spaces(gym.spaces.Dict(state=gym.spaces.Box(-9, 9, (1,))), gym.spaces.Box(-1, 1, (2,)))
    with pytest.raises(UserError, match="--clip-demonstrations"):
        datasets.Demonstrations(paths, envs=envs)
    assert datasets.Demonstrations(paths, envs=envs, clip_actions=True).actions.tolist() == [[1, 0.5], [0, -1], [1, -1]]
    assert "clipped 2 of 3 actions, by up to 0.5" in capsys.readouterr().err


def test_what_is_true_of_many_files_is_said_once(capsys):
    datasets.Demonstrations([write_aloha("a", count=5)], image_size=8, keys=["images/top"])
    not_using, shrinking = capsys.readouterr().err.splitlines()
    assert not_using == "not using qpos of a/episode_0.hdf5, a/episode_1.hdf5, a/episode_2.hdf5 and 2 more"
    assert shrinking.startswith("shrinking images/top from (64, 96, 3) to (8, 8, 3)")


@pytest.fixture
def recipe():
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/datasets.md").read_text("utf-8"), re.M | re.S)
    (code,) = (block for block in blocks if "class ActionChunks" in block)
    Path("recipe.py").write_text(code)
    return "recipe.py"


def test_the_manuals_action_chunks_stay_within_their_episode(recipe):
    chunks = runpy.run_path(recipe)["ActionChunks"](datasets.Demonstrations([write_aloha("a", count=2)]), horizon=3)
    steps = [(episode, step) for episode in episodes(2) for step in range(len(episode["actions"]))]
    assert len(chunks) == len(steps)
    for row, (episode, step) in enumerate(steps):
        observation, actions, is_padding = chunks[row]
        expected = episode["actions"][step : step + 3].tolist()
        assert actions.tolist() == (expected + expected[-1:] * 2)[:3]
        assert is_padding.tolist() == [place >= len(expected) for place in range(3)]
        assert np.array_equal(observation["qpos"], episode["state"][step])


@pytest.mark.slow
def test_the_manuals_recipe_runs_with_spawned_workers(recipe):
    printed = python(recipe, write_aloha("a", count=2)).stdout
    assert printed.strip() == "{'images/top': (11, 2, 3, 64, 96), 'qpos': (11, 3)} (11, 16, 2)"
