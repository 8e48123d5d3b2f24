from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from dataset_helpers import assert_chained, whole
from helpers import PONG, dqn, make_toy_env

from rl_utils import datasets
from rl_utils.errors import UserError


def press_the_lit_side(obs):
    return (obs[:, -1, 0, -1] > 0).astype(int)


@pytest.mark.parametrize("compression", ["none", "zstd-3", "tiles", "auto"])
def test_rows_are_what_the_env_gave(compression):
    make_env = partial(make_toy_env, frame_stack=2)
    datasets.record_policy(make_env, "lamp", press_the_lit_side, 49, "a.clips", compression=compression, num_envs=2)
    rows = whole("a.clips")
    assert rows.observations.shape == (49, 2, 36, 36) and set(rows.actions) == {0, 1}
    assert np.array_equal(rows.actions, press_the_lit_side(rows.observations)) and (rows.rewards == 1).all()
    assert np.flatnonzero(rows.episode_starts).tolist() == [0, 12, 24, 25, 37]
    assert np.flatnonzero(rows.truncations).tolist() == [11, 23, 36, 48] and not rows.terminations.any()
    assert np.array_equal(rows.next_observations[:, 0], rows.observations[:, 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"sb3_frames": True}, {"frames": "sb3", "padding": "zero", "sticky_actions": 0, "frame_stack": 4}),
        ({}, {"frames": "gymnasium", "padding": "reset", "sticky_actions": 0, "frame_stack": 4}),
        (
            {"cleanrl_frames": True, "sticky_actions": 0.1, "frame_stack": 2},
            {"frames": "cleanrl", "padding": "reset", "sticky_actions": 0.1, "frame_stack": 2},
        ),
    ],
)
def test_the_file_names_the_settings_of_the_env(flags, expected):
    datasets.record_policy(partial(dqn.make_env, **flags), PONG, lambda obs: [2], 30, "a.clips", recipe="up")
    always = {"max_pooled": True, "frame_skip": 4, "clipped_rewards": True, "episodic_life": True, "recipe": "up"}
    always["full_action_space"] = False
    assert datasets.read("a.clips").origin == datasets.Origin(PONG, 6, **always, **expected)
    assert_chained(whole("a.clips"))


def test_a_file_is_reused_or_refused_and_never_overwritten(capsys):
    record = partial(datasets.record_policy, make_toy_env, "lamp", press_the_lit_side, 5)
    record("a.clips", recipe="one")
    Path("notes").write_text("precious")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    record("a.clips", recipe="one", seed=5)
    assert "is reused" in capsys.readouterr().err
    for path, recipe in (("a.clips", "two"), ("a.clips", None), ("notes", "one")):
        with pytest.raises(UserError, match="already exists"):
            record(path, recipe=recipe)
    with pytest.raises(UserError, match="already exists"):
        datasets.record_policy(partial(make_toy_env, frame_stack=2), "lamp", None, 5, "a.clips", recipe="one")
    assert before == {path: path.read_bytes() for path in Path().iterdir()}


def test_a_file_that_appears_during_the_recording_is_kept(capsys):
    def policy(obs):
        Path("a.clips").write_text("another job's")
        return [0]

    datasets.record_policy(make_toy_env, "lamp", policy, 5, "a.clips")
    (ours,) = Path().glob("*/a.clips")
    assert Path("a.clips").read_text() == "another job's"
    assert len(datasets.read(ours)) == 5 and str(ours) in capsys.readouterr().err


def test_an_env_without_frames_is_recorded_as_a_robot():
    datasets.record_policy(gym.make, "CartPole-v1", lambda obs: [1], 5, "a.demos")
    (rows,) = datasets.read("a.demos")
    assert rows.actions.tolist() == [1] * 5 and rows.rewards.tolist() == [1] * 5
    velocities = rows.observations["observation"][:, 1]
    assert np.diff(velocities) == pytest.approx([0.195] * 4, abs=0.005)  # 10 N on about 1 kg, for 0.02 s
