"""Every kind of SB3 buffer, beside its plain self."""

import copy
import pickle
import tracemalloc
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
import torch
from array_helpers import shaded
from host_runs import Camera
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common import buffers

from rl_utils.adapters.sb3 import _subclass, compressed
from rl_utils.compressed_array import CompressedArray
from rl_utils.errors import UserError

PICTURE, VECTOR, ACTIONS = (
    gym.spaces.Box(0, 255, (3, 32, 32), np.uint8),
    gym.spaces.Box(0, 99, (2,)),
    gym.spaces.Discrete(3),
)
GOALS = gym.spaces.Dict({"observation": PICTURE, "achieved_goal": VECTOR, "desired_goal": VECTOR})
FRAMES = shaded(90)
REWARDS = SimpleNamespace(env_method=lambda name, achieved, desired, *_, **__: [(achieved == desired).all(1) * 1.0])


class WithThumbnails(buffers.ReplayBuffer):
    """A user's subclass, which allocates by the real shape."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.thumbnails = np.zeros((self.buffer_size, self.obs_shape[1], self.observations.shape[-1]))


class OnTop(compressed(buffers.ReplayBuffer)):
    pass


KINDS = {
    "replay": (buffers.ReplayBuffer, PICTURE, {}),
    "optimised": (buffers.ReplayBuffer, PICTURE, {"optimize_memory_usage": True, "handle_timeout_termination": False}),
    "n-step": (buffers.NStepReplayBuffer, PICTURE, {"n_steps": 3}),
    "dict": (buffers.DictReplayBuffer, GOALS, {}),
    "her": (HerReplayBuffer, GOALS, {"env": REWARDS}),
    "subclass": (WithThumbnails, PICTURE, {}),
    "rollout": (buffers.RolloutBuffer, PICTURE, {}),
    "dict rollout": (buffers.DictRolloutBuffer, GOALS, {}),
}


def observe(space, step):
    pictures, goal = FRAMES[[step, step + 40]], np.full((2, 2), step, np.float32)
    return pictures if space is PICTURE else {"observation": pictures, "achieved_goal": goal, "desired_goal": goal + 1}


def batches(buffer, space):
    np.random.seed(0)
    is_rollout = isinstance(buffer, buffers.RolloutBuffer)
    for step in range(40):  # That is two rollouts, or two laps of a ring.
        actions, rewards, dones = np.array([step % 3, 1]), np.array([step, 0]), np.array([step % 7 == 6, step % 5 == 4])
        if not is_rollout:
            buffer.add(observe(space, step), observe(space, step + 1), actions, rewards, dones, [{}, {}])
            continue
        if step % 20 == 0:
            buffer.reset()
        buffer.add(observe(space, step), actions, rewards, dones, torch.ones(2), torch.zeros(2))
        if buffer.full:
            yield from buffer.get(16)
    if not is_rollout:
        yield buffer.sample(64)


@pytest.mark.parametrize("kind", KINDS)
def test_batches_are_those_of_the_plain_buffer(kind):
    plain, space, options = KINDS[kind]
    size = 20 if "rollout" in kind else 40
    theirs, ours = (cls(size, space, ACTIONS, device="cpu", n_envs=2, **options) for cls in (plain, compressed(plain)))
    torch.testing.assert_close(list(batches(ours, space)), list(batches(theirs, space)), rtol=0, atol=0)
    for other in (pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
        held = [getattr(other, name) for name in ("observations", "next_observations") if hasattr(theirs, name)]
        pictures = held if space is PICTURE else [part["observation"] for part in held]
        assert type(other) is type(ours) and (other.obs_shape, other.observation_space) == (theirs.obs_shape, space)
        assert len({array._pool for array in pictures}) == 1
        assert np.array_equal(
            pictures[0], theirs.observations if space is PICTURE else theirs.observations["observation"]
        )
        assert space is PICTURE or type(held[0]["desired_goal"]) is np.ndarray
    assert kind != "subclass" or ours.thumbnails.shape == (20, 32, 32)


def test_a_subclass_of_a_compressed_class_pickles_as_itself():
    assert type(pickle.loads(pickle.dumps(OnTop(9, PICTURE, ACTIONS)))) is OnTop


@pytest.mark.parametrize("plain", [buffers.ReplayBuffer, buffers.RolloutBuffer])
def test_the_plain_array_is_never_allocated(plain):
    tracemalloc.start()
    buffer = compressed(plain)(100_000, gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), ACTIONS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert buffer.observations.shape == (100_000, 1, 4, 84, 84) and peak < 10e6


def test_the_options():
    def kinds(space, **options):
        held = compressed(buffers.DictReplayBuffer, **options)(9, space, ACTIONS).observations
        return {key: array.codec for key, array in held.items() if isinstance(array, CompressedArray)}

    space = gym.spaces.Dict(
        {"camera": PICTURE, "objects": gym.spaces.Box(0, 1, (20, 20)), "map": gym.spaces.Box(0, 9, (7, 7, 3), np.uint8)}
    )
    assert kinds(space) == {"camera": "auto"} and kinds(space, pictures=["map"], codec="tiles") == {"map": "tiles"}
    assert type(compressed(buffers.ReplayBuffer)(9, VECTOR, ACTIONS).observations) is np.ndarray
    with pytest.raises(UserError, match="'camra', but the data has only camera, map, objects"):
        kinds(space, pictures="camra")
    with pytest.raises(UserError, match="codec must be"):
        compressed(buffers.ReplayBuffer, codec="zstd")
    with pytest.raises(UserError, match="takes SB3's ReplayBuffer"):
        compressed(dict)


def test_n_steps_is_never_dropped_in_silence(monkeypatch):
    settings = {"replay_buffer_class": compressed(buffers.ReplayBuffer), "buffer_size": 9}
    with pytest.warns(UserWarning, match="n_steps=3"):
        DQN("CnnPolicy", Camera(), n_steps=3, **settings)
    with pytest.raises(UserError, match=r"compressed\(NStepReplayBuffer\)"):
        DQN("CnnPolicy", Camera(), replay_buffer_kwargs={"n_steps": 3}, **settings)
    monkeypatch.setattr(stable_baselines3, "__version__", "2.7.0")
    with pytest.warns(UserWarning, match="ignores n_steps"):
        _subclass.__wrapped__(buffers.ReplayBuffer, OnTop._options)
    monkeypatch.setattr(stable_baselines3, "__version__", "1.8.0")
    with pytest.raises(
        UserError, match=r"cannot serve stable_baselines3 1\.8\.0 .* tested with stable_baselines3 2\.9"
    ):
        _subclass.__wrapped__(buffers.ReplayBuffer, OnTop._options)
