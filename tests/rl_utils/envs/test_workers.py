"""However many processes share the envs, the results are the same."""

import multiprocessing
import os
import random
import signal
import subprocess
import time
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from helpers import (
    PONG,
    Arm,
    arm_expert,
    at_step,
    ddpg,
    dqn,
    interrupted_at,
    ppo,
    python,
    refusal,
    rlpd,
    train,
    weights,
)

from rl_utils.envs import Envs, _sharing, workers
from rl_utils.errors import UserError
from rl_utils.evaluation import Games
from rl_utils.hardware import machine
from rl_utils.run import signals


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
        *result, info = super().step(action)
        return *result, info | {"draws": np.array([random.random(), np.random.random(), torch.rand(1).item()])}


@pytest.fixture
def four_cores(monkeypatch, forks):
    monkeypatch.setattr(machine, "usable_cores", lambda: 4)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "fork")


def play(kind, asynchronous, num_envs=5):
    with closing(Envs(lambda _: gym.wrappers.TimeLimit(kind(), 4), "", num_envs, 0, asynchronous)) as envs:
        steps = [(*envs.step(envs.action_space.sample()), envs.observations) for _ in range(9)]
    with np.printoptions(threshold=10**6):
        return repr([step[:4] + step[5:] for step in steps]), steps[0][4]["pid"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Slow, Wordy])
def test_the_steps_are_the_same_in_any_number_of_processes(kind, four_cores):
    expected, _ = play(kind, False)
    for asynchronous, processes, here in [(2, 2, 2), (3, 3, 1), (None, 1, 5), (True, 5, 0), (9, 5, 1)]:
        steps, pids = play(kind, asynchronous)
        assert steps == expected
        assert (len(set(pids)), pids.count(os.getpid())) == (processes, here)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(("asynchronous", "made_here"), [(None, 4), (False, 4), (2, 2), (True, 0)])
def test_a_users_env_is_never_made_or_stepped_in_vain(asynchronous, made_here, four_cores):
    def note(event):
        with Path("events").open("a") as file:
            print(event, "here" if os.getpid() == pid else "there", file=file)

    def make_env(_):
        note("made")
        return gym.wrappers.TransformReward(Slow(), lambda reward: note("stepped") or reward)

    pid = os.getpid()
    Envs(make_env, "", 4, 0, asynchronous).close()
    expected = ["made here"] * made_here + ["made there"] * (4 - made_here)
    assert sorted(Path("events").read_text().splitlines()) == expected


class Mine(gym.Wrapper):
    pass


LEVELS = iter(range(10**6))


def with_next_level(env_id):
    return gym.wrappers.TimeLimit(dqn.make_env(env_id), 100 + next(LEVELS))


def with_noise(env_id):
    return gym.wrappers.TransformReward(dqn.make_env(env_id), lambda reward: reward + np.random.normal())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_env", "env_id", "count"),
    [
        (dqn.make_env, PONG, 1),
        (ppo.make_env, PONG, 1),
        (rlpd.make_env, "metaworld/reach-v3", 1),
        (rlpd.make_env, "dm_control/cartpole-balance-v0", 1),
        (lambda env_id: Mine(dqn.make_env(env_id)), PONG, 0),
        (with_noise, PONG, 0),
        (with_next_level, PONG, 0),
        (gym.make, "CartPole-v1", 0),
    ],
)
def test_only_envs_that_we_know_get_workers_unasked(make_env, env_id, count, four_cores):
    with closing(Envs(make_env, env_id, 2, 0)):
        assert len(multiprocessing.active_children()) == count


def test_each_worker_has_its_own_seeded_global_generators(four_cores):
    def draws(seed):
        with closing(Envs(lambda _: Careless(), "", 3, seed, True)) as envs:
            return envs.step(envs.action_space.sample())[4]["draws"].ravel().tolist()

    first = draws(1)
    assert len(set(first + draws(2))) == 18
    assert draws(1) == first


class Simulated(Slow):
    """Its reset starts a simulator in each of three ways. `close` ends them, or forgets to."""

    def __init__(self, forgets=False, hangs=False):
        self.forgets, self.hangs = forgets, hangs

    def reset(self, **options):
        self.programs = [subprocess.Popen(["sleep", "60"], start_new_session=alone) for alone in (False, True)]
        self.fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        self.fork.start()
        with Path("pids").open("a") as file:
            print(*(each.pid for each in (*self.programs, self.fork)), file=file)
        return super().reset(**options)

    def step(self, action):
        if self.hangs:
            os.kill(self.hangs, signal.SIGTERM)
            time.sleep(60)
        return super().step(action)

    def close(self):
        if not self.forgets:
            for each in (*self.programs, self.fork):
                each.terminate()
            self.fork.join()
            Path("codes").write_text(str([*(program.wait() for program in self.programs), self.fork.exitcode]))


def survivors(count=3):
    pids = list(map(int, Path("pids").read_text().split()))
    assert len(pids) == count
    return [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_an_env_can_start_simulators_and_terminate_them(asynchronous, four_cores):
    with signals.Signals():
        Envs(lambda _: Simulated(), "", 1, 0, asynchronous).close()
    assert Path("codes").read_text() == str([-signal.SIGTERM.value] * 3)


def test_simulators_that_an_env_forgets_end_with_its_worker(four_cores):
    Envs(lambda _: Simulated(forgets=True), "", 1, 0, True).close()
    assert survivors() == []


def test_a_workers_death_is_noticed_though_its_simulators_live_and_they_end_too(four_cores):
    with closing(Envs(lambda _: Simulated(), "", 1, 0, True)) as envs:
        _, with_own_session, _ = survivors()
        os.kill(with_own_session, signal.SIGKILL)  # Nothing would tie that one to the run any more.
        multiprocessing.active_children()[0].kill()
        with pytest.raises(UserError, match="killed by signal 9"):
            envs.step(envs.action_space.sample())
    assert survivors() == []


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--async-envs", "--no-async-envs"])
def test_sigterm_ends_a_run_whose_env_hangs(flag, four_cores, monkeypatch, capsys):
    run_pid = os.getpid()
    monkeypatch.setattr(signals, "_PATIENCE", 0.2)
    monkeypatch.setattr(workers, "_SECONDS_IF_BUSY", 0.1)
    monkeypatch.setattr(ddpg, "make_env", lambda *_, **__: gym.wrappers.FlattenObservation(Simulated(hangs=run_pid)))
    with pytest.raises(SystemExit) as stop:
        train(ddpg, flag)
    assert stop.value.code == 128 + signal.SIGTERM
    assert "an env has hung" in capsys.readouterr().err
    assert survivors() == []


KILLED = """
import os, signal, subprocess, time, gymnasium as gym
from rl_utils.envs import Envs

def hang(reward):
    with open("pids", "w") as file:
        print(os.getpid(), subprocess.Popen(["sleep", "60"]).pid, file=file)
    os.kill(run_pid, signal.SIGKILL)
    time.sleep(600)

if __name__ == "__main__":
    run_pid = os.getpid()
    envs = Envs(lambda env_id: gym.wrappers.TransformReward(gym.make(env_id), hang), "CartPole-v1", 1, 0, True)
    envs.step(envs.action_space.sample())
"""


@pytest.mark.slow
def test_a_worker_that_hangs_and_its_simulator_do_not_outlive_a_run_that_is_killed():
    Path("program.py").write_text(KILLED)
    assert python("program.py", check=False).returncode == -signal.SIGKILL  # This waits for all that hold its output.
    time.sleep(0.2)
    assert survivors(2) == []


def test_a_process_that_has_started_cuda_is_not_forked(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert not _sharing.can_fork()


@pytest.mark.slow
def test_workers_that_cannot_be_forked_say_which_module_they_import_afresh(four_cores, monkeypatch, capsys):
    monkeypatch.setattr(_sharing, "can_fork", lambda: False)
    monkeypatch.setattr(workers, "_warned_modules", set())
    assert play(Slow, 2)[0] == play(Slow, False)[0]
    assert f"They import {__name__} afresh" in capsys.readouterr().err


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
    assert "was killed by signal 9" in line
    assert not multiprocessing.active_children()


UNGUARDED = """
import multiprocessing, os, signal
from cleanrl_compressed import dqn_atari_compressed as dqn
from helpers import at_step
from rl_utils.hardware import machine

multiprocessing.set_start_method("forkserver")
machine.usable_cores = lambda: 2
print("the program begins", flush=True)

def signal_the_whole_job():
    (worker,) = multiprocessing.active_children()
    for pid in (worker.pid, os.getpid()):
        os.kill(pid, signal.SIGTERM)

with at_step(60, signal_the_whole_job):
    dqn.train(dqn.Args(num_envs=2, total_timesteps=200, buffer_size=200, eval_episodes=0, run_dir="run"))
"""


@pytest.mark.slow
def test_with_no_fork_the_program_is_not_run_again_and_sigterm_to_all_gives_a_checkpoint():
    Path("program.py").write_text(UNGUARDED)
    done = python("program.py", check=False)
    assert done.returncode == 128 + signal.SIGTERM, done.stderr
    assert done.stdout.count("the program begins") == 1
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
