"""However many processes share the envs, the results are the same."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import PONG, Arm, arm_expert, at_step, dqn, interrupted_at, ppo, python, refusal, train, weights

from rl_utils.envs import Envs, rendering
from rl_utils.evaluation import Games
from rl_utils.hardware import machine


class Slow(Arm):
    def step(self, action):
        time.sleep(0.002)
        *result, info = super().step(action)
        return *result, info | {"pid": os.getpid()}


class Wordy(Slow):
    observation_space = gym.spaces.Tuple([gym.spaces.Text(9, charset="-0123456789."), gym.spaces.Discrete(2)])

    def _observe(self):
        return f"{self.hand:.2f}", int(self.side > 0)


class Careless(Slow):
    def step(self, action):
        return super().step(np.random.uniform(10, 14, 1).astype(np.float32))


class Homebound(Slow):
    def __init__(self):
        assert not multiprocessing.current_process().daemon


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 4)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "fork")
    monkeypatch.delitem(sys.modules, "OpenGL", raising=False)  # An earlier test's would have each worker start afresh.


def play(kind, asynchronous, num_envs=5):
    with closing(Envs(lambda _: gym.wrappers.TimeLimit(kind(), 4), "", num_envs, 0, asynchronous)) as envs:
        steps = [(*envs.step(envs.action_space.sample()), envs.observations) for _ in range(9)]
    with np.printoptions(threshold=10**6):
        return repr([step[:4] + step[5:] for step in steps]), steps[0][4]["pid"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Slow, Wordy])
def test_the_steps_are_the_same_in_any_number_of_processes(kind, four_cores):
    expected, _ = play(kind, False)
    for asynchronous, processes, here in [(2, 2, 2), (3, 3, 1), (None, 4, 1), (True, 5, 0), (9, 5, 1)]:
        steps, pids = play(kind, asynchronous)
        assert steps == expected and len(set(pids)) == processes and pids.count(os.getpid()) == here
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("kind", [Careless, Homebound])
def test_an_env_that_would_differ_or_fail_in_a_worker_stays_here(kind, four_cores):
    np.random.seed(0)
    expected = play(kind, False)
    np.random.seed(0)
    assert play(kind, None) == expected


def test_a_maker_that_counts_its_calls_gives_each_env_its_own_number(four_cores):
    levels = iter(range(3))

    def make_env(_):
        level = next(levels)
        return gym.wrappers.TransformReward(Slow(), lambda _: level)

    with closing(Envs(make_env, "", 3, 0)) as envs:
        assert envs.step(envs.action_space.sample())[1].tolist() == [0, 1, 2]


def test_a_cheap_env_gets_no_workers(four_cores):
    with closing(Envs(gym.make, "CartPole-v1", 2, 0)):
        assert not multiprocessing.active_children()


@pytest.mark.slow
def test_scores_are_the_same_in_any_number_of_processes(four_cores):
    def scores(asynchronous):
        with Games(lambda _: gym.wrappers.TimeLimit(Slow(), 4), "", 11, num_envs=3, asynchronous=asynchronous) as games:
            return games.play(lambda obs: np.where(arm_expert(obs) < 12, 10, 14).astype(np.float32)), len(
                multiprocessing.active_children()
            )

    expected, _ = scores(False)
    assert 0 < expected.success_rate < 1
    assert [scores(count) for count in (2, True)] == [(expected, 1), (expected, 3)]


@pytest.mark.slow
def test_the_number_may_change_on_resume_and_a_dead_worker_is_one_line(four_cores, capsys):
    flags = "--env-id", PONG, "--num-envs", 3, "--total-timesteps", 72
    with interrupted_at(30):
        train(ppo, *flags, "--async-envs", 2)
    assert weights(train(ppo, *flags, "--async-envs")).equal(
        weights(train(ppo, *flags, "--no-async-envs", run_dir="alone"))
    )
    with at_step(6, lambda: multiprocessing.active_children()[0].kill()):
        line = refusal(capsys, train, dqn, *flags, "--async-envs", 3, run_dir="other")
    assert "was killed by signal 9" in line and not multiprocessing.active_children()


UNGUARDED = """
import multiprocessing, os, signal, time, gymnasium as gym
from cleanrl_compressed import ddpg_continuous as ddpg
from rl_utils.hardware import machine

multiprocessing.set_start_method("forkserver")
machine.usable_cores = lambda: 2
print("the program begins", flush=True)

class Mine(gym.envs.classic_control.PendulumEnv):
    steps = 0

    def step(self, action):
        time.sleep(0.002)
        self.steps += 1
        if self.steps == 30 and multiprocessing.parent_process():
            os.killpg(0, signal.SIGTERM)
        return super().step(action)

gym.register("Mine-v0", Mine)
ddpg.train(ddpg.Args(env_id="Mine-v0", num_envs=2, total_timesteps=200, eval_episodes=0, run_dir="run"))
"""


@pytest.mark.slow
def test_with_no_fork_the_program_is_not_run_again_and_sigterm_to_all_gives_a_checkpoint():
    Path("program.py").write_text("import gymnasium.envs.classic_control" + UNGUARDED)
    done = python("program.py", check=False, start_new_session=True)
    assert done.returncode == 128 + signal.SIGTERM and done.stdout.count("the program begins") == 1, done.stderr
    assert "interrupted at step 60; the checkpoint is saved" in done.stderr


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        ("0::/job/step", {"job/cpu.max": "350000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(line, files, cores, monkeypatch):
    for name, text in {"own": line, **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", Path())
    monkeypatch.setattr(machine, "_OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("device", "visible", "chosen"),
    [("cuda:1", "", "1"), ("cuda:1", "4,6", "6"), ("cuda:0", "GPU-5f", None), ("cpu", "3", None)],
)
def test_egl_draws_on_the_runs_gpu(device, visible, chosen, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.delenv("MUJOCO_EGL_DEVICE_ID", raising=False)
    with rendering.on_gpu_of(torch.device(device)):
        assert os.environ.get("MUJOCO_EGL_DEVICE_ID") == chosen
    assert "MUJOCO_EGL_DEVICE_ID" not in os.environ
