"""A checkpoint is written from a buffer's own columns, and read back into them, with no copy in between."""

import sys
import tracemalloc
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from helpers import ddpg, dqn, interrupted_at, train

from rl_utils import checkpoint
from rl_utils.errors import UserError
from rl_utils.run._saver import Saver

WIDTH = 1000  # DDPG's saved rows are then in blocks of 8.
STATES = gym.spaces.Box(-1, 1, (WIDTH,))


class Wide(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (4 * WIDTH,))

    def __init__(self, discrete, render_mode=None):
        self.action_space = gym.spaces.Discrete(2) if discrete else gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        return self.np_random.random(4 * WIDTH, np.float32), 0.0, False, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("script", [ddpg, dqn])
def test_a_run_saves_and_loads_its_vectors_without_a_copy(script, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Wide-v0", Wide, max_episode_steps=20, kwargs={"discrete": script is dqn})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    peaks = {}

    def measured(name):
        method = getattr(Saver, name)

        def call(*arguments, **options):
            tracemalloc.start()
            result = method(*arguments, **options)
            peaks[name] = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return result

        monkeypatch.setattr(Saver, name, call)

    measured("write_checkpoint")
    measured("restore")
    flags = "--env-id", spec.id, "--num-envs", 50, "--buffer-size", 6000, "--batch-size", 2
    flags += "--learning-starts", 6050, "--total-timesteps", 6100
    states_bytes = 6000 * Wide.observation_space.sample().nbytes
    with interrupted_at(6050):
        train(script, *flags)
    assert peaks["write_checkpoint"] < states_bytes / 4
    train(script, *flags)
    assert peaks["restore"] < states_bytes / 2  # DDPG's four networks alone take a sixth.


def filled(script, steps, kind=None):
    actions = gym.spaces.Discrete(2) if script is dqn else gym.spaces.Box(-1, 1, (1,))
    buffer = (kind or script.CompressedReplayBuffer)(21, STATES, actions, seed=0)
    for step in range(steps):
        buffer.add(np.full((1, WIDTH), step), np.full((1, WIDTH), step + 1), [step % 2], [step], [False])
    return buffer


def save(buffer):
    checkpoint.save("saved.zip", checkpoint.snapshot({"rb": buffer}, lend=True))


@pytest.mark.parametrize("script", [ddpg, dqn])
@pytest.mark.parametrize("steps", [0, 5, 8, 21, 30, 32, 47, 64])
def test_the_file_is_that_of_a_state_dict_wherever_the_ring_stands(script, steps):
    buffer, loaded = filled(script, steps), filled(script, 3)
    save(buffer)
    np.testing.assert_equal(checkpoint.load("saved.zip")["rb"], buffer.state_dict())
    loaded.load_state_dict(checkpoint.load("saved.zip", in_place=True)["rb"])
    Path("saved.zip").write_bytes(bytes(Path("saved.zip").stat().st_size))  # The buffer must keep no view of it.
    if steps:
        batch = loaded.get(np.arange(len(loaded)))
        assert sorted(batch.rewards.flatten().tolist()) == list(range(max(steps - 21, 0), steps))
        assert batch.observations.eq(batch.rewards).all()
        assert batch.next_observations.eq(batch.rewards + 1).all()
    assert len(loaded) == min(steps, 21)


@pytest.mark.parametrize("script", [ddpg, dqn])
def test_a_changed_bit_in_a_column_is_found(script):
    save(filled(script, 20))
    data = bytearray(Path("saved.zip").read_bytes())
    data[data.index(np.full(WIDTH, 14, np.float32).tobytes()) + 100] ^= 1
    Path("saved.zip").write_bytes(data)
    with pytest.raises(UserError, match="damaged"):
        checkpoint.load("saved.zip", in_place=True)


@pytest.mark.parametrize("script", [ddpg, dqn])
def test_a_checkpoint_that_was_zipped_again_still_loads(script):
    buffer = filled(script, 20)
    save(buffer)
    with zipfile.ZipFile("saved.zip") as old, zipfile.ZipFile("again.zip", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    np.testing.assert_equal(checkpoint.load("again.zip", in_place=True)["rb"], buffer.state_dict())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_in_place_takes_the_files_size_in_address_space_once():
    buffer = dqn.CompressedReplayBuffer(500, STATES, gym.spaces.Discrete(2))
    for step in range(500):
        buffer.add(np.full((1, WIDTH), step), np.full((1, WIDTH), step + 1), [0], [step], [False])
    save(buffer)
    file = Path("saved.zip").resolve()
    state = checkpoint.load(file, in_place=True)
    mapped_bytes = sum(part.size for part in psutil.Process().memory_maps() if part.path == str(file))
    assert 2 * state["rb"]["observations"].nbytes <= mapped_bytes < 1.25 * file.stat().st_size


def test_a_users_own_state_dict_is_what_is_saved():
    class Doubling(dqn.CompressedReplayBuffer):
        def state_dict(self):
            state = super().state_dict()
            state["rewards"] *= 2
            return state

    class Forwarding:
        def __getattr__(self, name):
            return getattr(filled(dqn, 3), name)

        def state_dict(self):
            return "mine"

    buffer = filled(dqn, 3, Doubling)
    save(buffer)
    assert checkpoint.load("saved.zip")["rb"]["rewards"].flatten().tolist() == [0, 2, 4]
    assert buffer.get([0, 1, 2]).rewards.flatten().tolist() == [0, 1, 2]
    save(Forwarding())
    assert checkpoint.load("saved.zip")["rb"] == "mine"
