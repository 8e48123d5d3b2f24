"""Every kind of SB3 buffer, beside its plain self."""

import copy
import inspect
import pickle
import tracemalloc
from functools import partial
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import host_methods
import numpy as np
import pytest
import stable_baselines3
import torch
from array_helpers import shaded
from helpers import python
from host_runs import Camera
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common import buffers

from rl_utils.adapters.sb3 import _subclass, compressed
from rl_utils.compressed_array import CompressedArray
from rl_utils.errors import UserError

IMAGE, VECTOR, ACTIONS = (
    gym.spaces.Box(0, 255, (3, 32, 32), np.uint8),
    gym.spaces.Box(0, 99, (2,)),
    gym.spaces.Discrete(3),
)
GOALS = gym.spaces.Dict({"observation": IMAGE, "achieved_goal": VECTOR, "desired_goal": VECTOR})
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
    "replay": (buffers.ReplayBuffer, IMAGE, {}),
    "optimised": (buffers.ReplayBuffer, IMAGE, {"optimize_memory_usage": True, "handle_timeout_termination": False}),
    "n-step": (buffers.NStepReplayBuffer, IMAGE, {"n_steps": 3}),
    "dict": (buffers.DictReplayBuffer, GOALS, {}),
    "her": (HerReplayBuffer, GOALS, {"env": REWARDS}),
    "subclass": (WithThumbnails, IMAGE, {}),
    "rollout": (buffers.RolloutBuffer, IMAGE, {}),
    "dict rollout": (buffers.DictRolloutBuffer, GOALS, {}),
}


def observe(space, step):
    images, goal = FRAMES[[step, step + 40]], np.full((2, 2), step, np.float32)
    return images if space is IMAGE else {"observation": images, "achieved_goal": goal, "desired_goal": goal + 1}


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
        images = held if space is IMAGE else [part["observation"] for part in held]
        assert type(other) is type(ours) and (other.obs_shape, other.observation_space) == (theirs.obs_shape, space)
        assert len({array._pool for array in images}) == 1
        assert np.array_equal(images[0], theirs.observations if space is IMAGE else theirs.observations["observation"])
        assert space is IMAGE or type(held[0]["desired_goal"]) is np.ndarray
    assert kind != "subclass" or ours.thumbnails.shape == (20, 32, 32)


def test_a_subclass_of_a_compressed_class_pickles_as_itself():
    assert type(pickle.loads(pickle.dumps(OnTop(9, IMAGE, ACTIONS)))) is OnTop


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
        {"camera": IMAGE, "objects": gym.spaces.Box(0, 1, (20, 20)), "map": gym.spaces.Box(0, 9, (7, 7, 3), np.uint8)}
    )
    assert kinds(space) == {"camera": "auto"} and kinds(space, pictures=["map"], codec="tiles") == {"map": "tiles"}
    assert type(compressed(buffers.ReplayBuffer)(9, VECTOR, ACTIONS).observations) is np.ndarray
    with pytest.raises(UserError, match="'camra', but the data has only camera, map, objects"):
        kinds(space, pictures="camra")
    with pytest.raises(UserError, match="unknown compression"):
        compressed(buffers.ReplayBuffer, codec="zip")
    with pytest.raises(UserError, match="takes SB3's ReplayBuffer"):
        compressed(dict)


def test_n_steps_is_never_dropped():
    line = r'compressed\(NStepReplayBuffer\), replay_buffer_kwargs={"n_steps": 3, "gamma": 0.5}'

    def model(plain, **keywords):
        settings = {"replay_buffer_class": compressed(plain), "buffer_size": 9, "gamma": 0.5}
        return DQN("CnnPolicy", Camera(), **settings, **keywords)

    right = {"n_steps": 3, "gamma": 0.5}
    for plain, keywords in [
        (buffers.ReplayBuffer, {"n_steps": 3}),
        (buffers.ReplayBuffer, {"replay_buffer_kwargs": right}),
        (buffers.NStepReplayBuffer, {"n_steps": 3}),  # The buffer's own gamma is 0.99.
    ]:
        with pytest.raises(UserError, match=line):
            model(plain, **keywords)
    assert model(buffers.NStepReplayBuffer, n_steps=3, replay_buffer_kwargs=right).replay_buffer.n_steps == 3


def test_another_major_version_is_refused(monkeypatch):
    monkeypatch.setattr(stable_baselines3, "__version__", "1.8.0")
    with pytest.raises(
        UserError, match=r"cannot serve stable_baselines3 1\.8\.0 .* tested with stable_baselines3 2\.9"
    ):
        _subclass.__wrapped__(buffers.ReplayBuffer, OnTop._options)


@pytest.mark.parametrize("kind", KINDS)
def test_every_public_method_does_what_the_plain_buffers_does(kind):
    plain, space, options = KINDS[kind]
    is_rollout = "rollout" in kind

    def make(cls):
        buffer = cls(20 if is_rollout else 40, space, ACTIONS, device="cpu", n_envs=2, **copy.copy(options))
        list(batches(buffer, space))
        return buffer

    def step(buffer):
        ends = np.array([True, False])
        if is_rollout:
            buffer.reset()
            return observe(space, 9), np.ones(2), np.ones(2), ends, torch.ones(2), torch.ones(2)
        return observe(space, 9), observe(space, 3), np.ones(2), np.ones(2), ends, [{}, {}]

    def set_env(buffer):
        buffer.env = None
        buffer.set_env(REWARDS)

    calls = {
        "add": lambda buffer: buffer.add(*step(buffer)),
        "extend": lambda buffer: buffer.extend(*([part] * 3 for part in step(buffer))),
        "sample": lambda buffer: buffer.sample(9),
        "swap_and_flatten": lambda b: b.swap_and_flatten(
            b.observations if space is IMAGE else b.observations["observation"]
        ),
        "to_torch": lambda buffer: buffer.to_torch(FRAMES[:2]),
        "compute_returns_and_advantage": lambda b: (
            b.reset() or b.compute_returns_and_advantage(torch.ones(2), np.ones(2))
        ),
        "set_env": set_env,
    }

    def contents(buffer):
        return {name: value for name, value in vars(buffer).items() if name != "_picture_shapes"}

    assert not host_methods.compare_all(partial(make, plain), partial(make, compressed(plain)), calls, contents)


@pytest.mark.parametrize("kind", KINDS)
def test_buffers_become_plain_and_compressed_again(kind):
    plain, space, options = KINDS[kind]
    theirs, ours = (cls(20, space, ACTIONS, n_envs=2, **options) for cls in (plain, compressed(plain)))
    list(batches(theirs, space))
    list(batches(ours, space))
    taken, given = compressed(plain).from_plain(theirs), ours.to_plain()
    assert type(given) is plain and b"rl_utils" not in pickle.dumps(given)
    assert b"CompressedArray" in pickle.dumps(taken)
    for buffer in (given, taken.to_plain()):
        np.testing.assert_equal(host_methods.as_data(vars(buffer)), host_methods.as_data(vars(theirs)))


@pytest.mark.slow
@pytest.mark.parametrize("is_installed", [True, False])
def test_a_models_zip_loads_with_and_without_us(is_installed):
    DQN("CnnPolicy", Camera(), buffer_size=9, replay_buffer_class=compressed(buffers.ReplayBuffer, codec="tiles")).save(
        "m"
    )
    program = "import sys, stable_baselines3\n" + ("" if is_installed else "sys.modules['rl_utils'] = None\n")
    program += "print(getattr(stable_baselines3.DQN.load('m').replay_buffer.observations, 'codec', 'plain'))"
    assert python("-c", program).stdout.split()[-1] == ("tiles" if is_installed else "plain")


def test_cleanrls_classes_which_have_no_sb3_base():
    """CleanRL's module is a copy of an older SB3's, whose rollout is float32."""
    source = inspect.getsource(buffers).replace("dtype=self.observation_space.dtype", "dtype=np.float32")
    exec(source, copied := {"__name__": "cleanrl_utils.buffers"})
    for name in ("ReplayBuffer", "RolloutBuffer"):
        theirs, ours = (cls(20, IMAGE, ACTIONS, n_envs=2) for cls in (copied[name], compressed(copied[name])))
        found = []
        for buffer in (ours, theirs):
            with mock.patch.object(buffers, "RolloutBuffer", copied["RolloutBuffer"]):
                found.append(list(batches(buffer, IMAGE)))
        torch.testing.assert_close(*found, rtol=0, atol=0)
        assert isinstance(ours.observations, CompressedArray) and not isinstance(ours, buffers.BaseBuffer)
