"""--log-dataset: every transition of a run, once."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from dataset_helpers import assert_same, whole
from helpers import DATA, PONG, at_step, cql, dqn, interrupted_at, main, rainbow, refusal, train, weights

from rl_utils import checkpoint, datasets
from rl_utils.datasets import _log
from rl_utils.envs._restoring import Replayable

pytestmark = pytest.mark.slow

FLAGS = "--total-timesteps", 150, "--num-envs", 3, "--learning-starts", 130, "--buffer-size", 20


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(_log, "_SHARD_ROWS", 30)


def logged(name, *flags, script=dqn):
    return train(script, *FLAGS, "--log-dataset", f"{name}-log", *flags, run_dir=name)


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.clips")}


@pytest.mark.parametrize("script", [dqn, rainbow])
def test_the_log_has_all_that_the_buffer_was_given_and_changes_no_weight(script, toy_pixels, monkeypatch, capsys):
    plain = weights(train(script, *FLAGS, run_dir="plain"))
    steps, add = [], script.CompressedReplayBuffer.add

    def spy(rb, obs, next_obs, actions, rewards, terminations, truncations):
        steps.append((obs.copy(), actions, rewards, next_obs.copy(), terminations, truncations))
        return add(rb, obs, next_obs, actions, rewards, terminations, truncations=truncations)

    monkeypatch.setattr(script.CompressedReplayBuffer, "add", spy)
    assert weights(logged("run", script=script)).equal(plain)
    # Every episode has 12 steps, so the envs' episodes take turns. The last ones have 2.
    order = [
        (step, env) for first in range(0, 50, 12) for env in range(3) for step in range(first, min(first + 12, 50))
    ]
    capsys.readouterr()
    found = whole("run-log")
    assert_same(found[:6], ([steps[step][field][env] for step, env in order] for field in range(6)))
    assert found.episode_starts.tolist() == [step % 12 == 0 for step, _ in order] and found.has_next.all()
    assert len(files("run-log")) == 5 and capsys.readouterr().err == ""


class Killed(BaseException):
    pass


def kill():
    raise Killed


def test_after_kills_interrupts_a_move_and_an_extension_the_log_is_an_unbroken_runs(toy_pixels):
    flags = "--exploration-fraction", 0, "--end-e", 0.5, "--checkpoint-frequency", 45
    logged("whole", *flags)
    for step in (39, 81):  # before the first checkpoint, and then when a shard has been written since the last one
        with at_step(step, kill), pytest.raises(Killed):
            logged("run", *flags, "--total-timesteps", 120)
    with interrupted_at(51, signal.SIGINT):
        logged("run", *flags, "--total-timesteps", 120)
    assert len(datasets.read("run-log")) == 51
    logged("run", *flags, "--total-timesteps", 120)
    Path("run-log").rename("moved")
    main(dqn, "--resume", "run", "--log-dataset", "moved", "--total-timesteps", 150)
    assert_same(whole("moved"), whole("whole-log"))
    assert weights("run").equal(weights("whole"))


def test_the_folder_can_be_read_while_the_run_goes_on(toy_pixels):
    opened = []
    with at_step(57, lambda: opened.append(datasets.read("run-log"))):
        logged("run", "--checkpoint-frequency", 54)
    early = whole(opened[0])  # Its last shard has been replaced since.
    assert len(early.actions) == 54
    assert_same((field[:42] for field in early), (field[:42] for field in whole("run-log")))


def test_an_episode_that_never_ends_is_not_kept_in_memory(toy_pixels, monkeypatch):
    monkeypatch.setattr(_log, "_LONGEST_EPISODE", 5)
    logged("run")
    assert np.diff(np.flatnonzero(whole("run-log").episode_starts)).max() == 5 and len(datasets.read("run-log")) == 150


def test_what_would_lose_or_mix_rows_is_refused(toy_pixels, capsys):
    with interrupted_at(90):
        logged("run")
    before = files("run-log")
    assert "another run's log" in refusal(capsys, train, dqn, "--log-dataset", "run-log", run_dir="second")
    assert "added or dropped" in refusal(capsys, main, dqn, "--resume", "run", "--log-dataset", "None")
    assert "lacks elsewhere/000000.clips" in refusal(capsys, main, dqn, "--resume", "run", "--log-dataset", "elsewhere")
    assert "--save-dataset" in refusal(capsys, main, dqn, "--evaluate", "run", "--log-dataset", "new")
    main(dqn, "--evaluate", "run", "--eval-episodes", 1)
    os.remove("run-log/log.json")
    assert "other data" in refusal(capsys, train, dqn, "--log-dataset", "run-log", run_dir="second")
    assert files("run-log") == before and sorted(os.listdir()) == ["run", "run-log"]
    with interrupted_at(9):
        train(dqn, run_dir="unlogged")
    assert "added or dropped" in refusal(capsys, main, dqn, "--resume", "unlogged", "--log-dataset", "new")
    message = refusal(capsys, train, cql, "--dataset", "run", run_dir="cql")
    assert "--log-dataset FOLDER" in message and "datasets.Writer" in message


def test_the_log_names_its_env():
    train(dqn, "--env-id", PONG, "--sticky-actions", "--frame-skip", 8, "--sb3-frames", "--log-dataset", "log")
    origin = datasets.read("log").origin
    assert (origin.env_id, origin.n_actions, origin.sticky_actions, origin.frame_skip) == (PONG, 6, 0.25, 8)
    assert origin.clipped_rewards and origin.episodic_life and (origin.frames, origin.padding) == ("sb3", "zero")


@pytest.mark.parametrize("version", ["log_v1", "log_v2"])
def test_a_stored_log_reads_and_goes_on(version):
    shutil.copytree(DATA / "formats" / version, ".", dirs_exist_ok=True)
    stored, buffer = whole("log"), checkpoint.load("run/checkpoint.zip")["state"]["script"]["buffer"]
    rb = rainbow.CompressedReplayBuffer(99, gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(6))
    rb.load_state_dict(buffer)
    batch = rb.get(range(40))
    assert_same(stored[:2], (batch.observations, batch.actions[:, 0]))
    main(rainbow, "--resume", "run", "--total-timesteps", 50)
    assert_same((field[:40] for field in whole("log")), stored)
    assert whole("log").episode_starts.tolist() == [True] + [False] * 49


def as_the_last_release_left_it(log):
    marker = json.loads(Path(log, "log.json").read_text())
    Path(log, "log.json").write_text(json.dumps({"format_version": 1, "run": marker["run"]}))


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(("first", "second"), [("run", "copy"), ("copy", "run")])
def test_of_a_run_and_its_copy_the_second_to_go_on_needs_a_log_of_its_own(first, second, is_old, toy_pixels, capsys):
    with interrupted_at(90):
        logged("run")
    shutil.copytree("run", "copy")
    main(dqn, "--resume", first)
    if is_old:
        as_the_last_release_left_it("run-log")
    finished = files("run-log")
    assert "give --log-dataset a new folder" in refusal(capsys, main, dqn, "--resume", second)
    main(dqn, "--resume", second, "--log-dataset", "own")
    assert files("run-log") == finished and len(datasets.read("run-log")) == 150
    assert_same(whole("own"), whole("run-log"))


def test_a_copy_from_before_the_first_checkpoint_cuts_nothing(toy_pixels, capsys):
    with at_step(9, lambda: shutil.copytree("run", "copy")):
        logged("run")
    assert "later rows" in refusal(capsys, main, dqn, "--resume", "copy")
    assert len(datasets.read("run-log")) == 150


@pytest.mark.parametrize("fault", ["old marker", "kill before publishing", "full disk"])
def test_a_run_keeps_its_own_log_wherever_it_was_stopped(fault, toy_pixels, monkeypatch):
    flags = "--checkpoint-frequency", 45
    logged("whole", *flags)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(Killed), at_step(81 if fault == "old marker" else 99, kill):
        faults = {
            "old marker": lambda: None,
            "kill before publishing": lambda: patch.setattr(datasets.DatasetLog, "publish", lambda log: kill()),
            "full disk": lambda: patch.setattr(checkpoint, "save", full),
        }
        with at_step(60, faults[fault]):
            logged("run", *flags)
    if fault == "old marker":
        as_the_last_release_left_it("run-log")
    logged("run", *flags)
    assert_same(whole("run-log"), whole("whole-log"))


def test_an_env_that_could_not_be_restored_starts_an_episode_in_the_log(toy_pixels, monkeypatch):
    with interrupted_at(7):
        train(dqn, "--log-dataset", "log")
    monkeypatch.setattr(Replayable, "replay", lambda env, histories: None)
    main(dqn, "--resume", "run")
    assert np.flatnonzero(whole("log").episode_starts).tolist() == [0, 7, 19, 31, 43, 55]
