"""The benchmarks' own machinery. No time is asserted."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import PONG, ROOT, dqn

from benchmark import full_length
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


def test_a_full_length_run_keeps_its_tables_and_a_new_attempt_replaces_them_only_once_it_is_as_far(capsys):
    kept = Path("kept/ddpg-2")

    def train(folder, steps):
        flags = f"--total-timesteps {steps} --learning-starts 990 --batch-size 2 --eval-episodes 1 --env-id Pendulum-v1"
        full_length._train("ddpg-2", ROOT, Path(folder), kept, *flags.split())
        return np.loadtxt(kept / "memory.csv", delimiter=",", skiprows=1, ndmin=2)

    assert train("first", 1000)[:, 0].tolist() == [1000]
    memory = train("first", 1010)
    assert memory[:, 0].tolist() == [1000, 1010]
    assert (memory[:, 1] > 100).all()  # Torch alone takes more megabytes.
    assert ((memory[:, 2] < memory[:, 3]) & (memory[:, 3] <= memory[:, 1])).all()  # buffer, private and all
    assert np.array_equal(train("second", 1005), memory)
    assert (kept / "status.json").read_text() == Path("first/status.json").read_text()

    full_length._main(full_length._Args(results=Path("kept"), plot=Path("new/plot.png")))
    score = json.loads((kept / "status.json").read_text())["evaluations"][-1][1]
    assert f"| ddpg-2 | 1,010 | 1,010 | {score:,.0f} |" in capsys.readouterr().out
    assert Path("new/plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)])
def test_a_signal_to_the_full_length_command_ends_its_run_and_keeps_the_last_checkpoint(send, number):
    flags = "--env-id Pendulum-v1 --learning-starts 100 --checkpoint-frequency 300 --batch-size 2"
    program = (
        "from pathlib import Path; from benchmark.full_length import _ROOT, _train;"
        f"_train('ddpg-2', _ROOT, Path('run'), Path('kept'), *{flags.split()})"
    )
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    command = subprocess.Popen([sys.executable, "-c", program], env=variables, start_new_session=True)
    try:
        while command.poll() is None and not Path("kept/status.json").exists():
            time.sleep(0.1)
        (run,) = psutil.Process(command.pid).children()
        signalled_at = full_length._memory(Path("kept"))[0, 0]
        send(command.pid, number)
        assert command.wait(60) == 1
        assert not run.is_running()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(command.pid, signal.SIGKILL)
    status = json.loads(Path("run/status.json").read_text())
    assert status["step"] > signalled_at  # The signal made a checkpoint of its own.
    assert json.loads(Path("kept/status.json").read_text()) == status
