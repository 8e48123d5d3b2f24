"""The benchmarks' own machinery. No time is asserted."""

from contextlib import closing

import numpy as np
import pytest
from helpers import PONG, dqn

from benchmark._race import Contestant, Course, race
from benchmark._recording import record
from rl_utils.envs import Envs

pytestmark = pytest.mark.slow


def test_a_recording_is_what_the_env_gave_and_is_reused():
    recording = record(PONG, 60, num_envs=2)
    with closing(Envs(dqn.make_env, PONG, 2, seed=1)) as envs:
        for step in range(30):
            obs, next_obs, actions, *_ = recording.step(step)
            assert np.array_equal(obs, envs.observations) and np.array_equal(next_obs, envs.step(actions)[0])
    assert len(record(PONG, 20, num_envs=2)) == 10 and len(record(PONG, 20, 2).frames) == len(recording.frames)


def test_a_race_times_each_round_of_each_contestant():
    flags = {"env_id": "Pendulum-v1", "learning_starts": 4, "buffer_size": 300, "device": "cpu"}
    contestants = {"ours": Contestant({}), "SB3": Contestant({}, sb3=True)}
    timings = race(Course("ddpg_continuous", flags, warm_up=6, round=4, turn=2), contestants, rounds=3)
    assert [timing.speeds.shape for timing in timings.values()] == [(3,), (3,)]
    assert 0 < timings["ours"].in_buffer < 1 and timings["SB3"].in_buffer == 0 and timings["SB3"].in_envs > 0
