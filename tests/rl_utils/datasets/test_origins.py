import dataclasses

import gymnasium as gym
import pytest
from dataset_helpers import SAMPLES, assert_same, minari_copy, whole
from helpers import PONG

from rl_utils import datasets
from rl_utils.errors import UserError

W = gym.wrappers


class Homemade(gym.Wrapper, gym.utils.RecordConstructorArgs):
    def __init__(self, env):
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)


def small_gray(env):
    return W.GrayscaleObservation(W.ResizeObservation(env, (84, 84)))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (
            lambda: W.AtariPreprocessing(gym.make("ALE/Breakout-v5", frameskip=1, mode=8, difficulty=1)),
            {"mode": 8, "difficulty": 1, "sticky_actions": 0.25, "frame_skip": 4, "other_settings": ()},
        ),
        (
            lambda: small_gray(gym.make("ALE/Pong-v5")),
            {"max_pooled": False, "frame_skip": 4, "other_settings": ("the wrapper GrayscaleObservation",)},
        ),
        (lambda: small_gray(W.MaxAndSkipObservation(gym.make(PONG), 2)), {"max_pooled": True, "frame_skip": 2}),
        (lambda: W.AtariPreprocessing(gym.make("ALE/Pong-v5"), frame_skip=1), {"max_pooled": False, "frame_skip": 4}),
        (lambda: gym.make("ALE/Pong-v5", frameskip=(2, 5)), {"frame_skip": 0, "other_settings": ("noop_max=0",)}),
        (
            lambda: W.AtariPreprocessing(gym.make(PONG, 900, full_action_space=True), 5, terminal_on_life_loss=True),
            {
                "episodic_life": True,
                "full_action_space": True,
                "other_settings": ("max_episode_steps=900", "noop_max=5"),
            },
        ),
        (
            lambda: Homemade(gym.make(PONG)),
            {"frame_skip": None, "max_pooled": None, "other_settings": ("the wrapper Homemade",)},
        ),
    ],
)
def test_minari_gives_the_settings_of_its_env(make, expected):
    origin = datasets.read(minari_copy("data", env=make())).origin
    assert {name: getattr(origin, name) for name in expected} == expected


def test_datasets_that_disagree(capsys):
    def made_with(**settings):
        return datasets.Dataset(SAMPLES, datasets.Origin(**settings), 1)

    first = made_with(sticky_actions=0.25, mode=8, frame_stack=2, other_settings=("a",))
    merged = datasets.common_origin([first, made_with(sticky_actions=0.0, padding="zero", other_settings=("b", "a"))])
    assert merged == datasets.Origin(padding="zero", frame_stack=2, other_settings=("a", "b"))
    said = capsys.readouterr().err
    assert "sticky_actions (0.25 and 0.0)" in said and "mode (8 and None)" in said
    assert datasets.common_origin([first], mode=0) == dataclasses.replace(first.origin, mode=0)
    with pytest.raises(UserError, match="frame_stack: 2 and 4"):
        datasets.common_origin([first, made_with(frame_stack=4)])


def test_a_stored_file_of_version_2_keeps_its_settings():
    dataset = datasets.read(SAMPLES / "own/v2.clips")
    assert (len(dataset), dataset.observation_shape) == (94, (2, 84, 84))
    assert (dataset.origin.frames, dataset.origin.other_settings) == ("gymnasium", ("max_episode_steps=200",))
    assert_same(whole(dataset), whole(datasets.restack(datasets.read(SAMPLES / "minari/v0.5.4_arrow_stacked"), 2)))
