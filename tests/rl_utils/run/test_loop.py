"""The calls that a script's loop makes, and what a cluster does to a run."""

import dataclasses
import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from helpers import (
    DATA,
    ROOT,
    at_step,
    ddpg,
    dqn,
    interrupted_at,
    main,
    make_toy_env,
    rainbow,
    refusal,
    rnnsac,
    scalars,
    small,
    train,
    weights,
)

from rl_utils import checkpoint
from rl_utils.run import Run
from rl_utils.sweep.planning import import_script


def arguments(**flags):
    defaults = {"env_id": "Pendulum-v1", "total_timesteps": 10, "learning_starts": 0, "eval_episodes": 0}
    return ddpg.Args(run_dir="run", **defaults | flags)


def status():
    return json.loads(Path("run/status.json").read_text())


def test_a_forgotten_advance_is_an_error():
    with pytest.raises(RuntimeError, match="advance"), Run(arguments()) as run:
        run.resume({}, torch.nn.Linear(1, 1))
        while not run.done:
            pass


def test_an_evaluation_must_record_scores():
    with pytest.raises(RuntimeError, match=r"run\.record"), Run(arguments(eval_episodes=1)) as run:
        run.resume({}, torch.nn.Linear(1, 1))
        run.advance()
        with run.evaluation_games(ddpg.make_env):
            pass


@pytest.mark.parametrize("signalled", [False, True])
def test_a_break_out_of_the_loop(signalled, capsys):
    model, code = torch.nn.Linear(1, 1, bias=False), None
    try:
        with Run(arguments(checkpoint_frequency=4)) as run:
            run.resume({}, model)
            for step in range(1, 8):
                if run.checkpoint_due:
                    run.save()
                model.weight.data.fill_(step)
                run.advance()
            if signalled:
                signal.raise_signal(signal.SIGTERM)
    except SystemExit as stop:
        code = stop.code
    assert code == (143 if signalled else None) and "run.stop()" in capsys.readouterr().err
    assert weights("run").item() == 7 and checkpoint.load("run/checkpoint.zip")["step"] == 4
    assert not status()["finished"]


def test_the_folder_keeps_the_script_that_is_named():
    with Run(arguments(), script=ddpg.__file__) as run:
        run.resume({}, torch.nn.Linear(1, 1))
    assert [path.name for path in Path("run").glob("*.py")] == [Path(ddpg.__file__).name]


def test_after_checkpoint_hears_of_every_evaluation():
    heard = []

    class Args(ddpg.Args):
        def after_checkpoint(self, folder):
            heard.append((folder, status()["step"], len(status()["evaluations"])))

    ddpg.train(Args(**dataclasses.asdict(arguments(eval_episodes=1, eval_frequency=4, batch_size=2))))
    assert heard == [(Path("run"), 4, 1), (Path("run"), 8, 2), (Path("run"), 10, 3)]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_run_leaves_the_callers_floats_and_cudnn_alone(threads):
    if threads > 1 and torch.__version__ < "2.7":
        pytest.skip("the OpenMP in torch 2.6 cannot restart its workers, so they keep the run's setting")

    def tiny_numbers_survive():
        return bool((torch.full((200_000,), 1e-30) * 1e-10).view(torch.int32).all())  # That many take all threads.

    torch.set_num_threads(threads)
    try:
        with Run(arguments()):
            assert not tiny_numbers_survive() and torch.backends.cudnn.deterministic
        assert tiny_numbers_survive() and not torch.backends.cudnn.deterministic
    finally:
        torch.set_num_threads(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "old", "new"),
    [
        (rainbow, "nn.Conv2d(64, 64, kernel_size=3, stride=1),", "nn.Identity(),"),
        (rnnsac, "self.encoder.append(nn.ReLU())", "self.encoder.append(nn.LayerNorm(size))"),
    ],
)
def test_a_copy_with_another_encoder_is_evaluated(script, old, new, monkeypatch, capsys):
    Path("edited.py").write_text(Path(script.__file__).read_text().replace(old, new))
    edited = import_script(Path("edited.py").resolve())
    assert old in Path(script.__file__).read_text()
    if script is rainbow:
        monkeypatch.setattr(edited, "make_env", make_toy_env)
    main(edited, *small(script), "--eval-episodes", 1, "--run-dir", "run")
    main(edited, "--evaluate", "run")
    assert f"returns: {status()['evaluations'][0][1]:g}\n" in capsys.readouterr().out


def test_a_new_script_passes_only_what_it_names(monkeypatch):
    seen, make_env, act = [], ddpg.make_env, ddpg.noisy_actions
    monkeypatch.setattr(ddpg, "make_env", lambda env_id, gamma=None: seen.append(gamma) or make_env(env_id))
    monkeypatch.setattr(ddpg, "noisy_actions", lambda *given: seen.append(given[3]) or act(*given))
    train(ddpg, "--total-timesteps", 10, "--eval-episodes", 1, "--eval-exploration-noise", 0.3)
    assert set(seen) == {None, 0.3}


@pytest.mark.slow
def test_the_folder_keeps_each_score_and_where_it_was_trained():
    with interrupted_at(70):
        train(ddpg, "--eval-episodes", 2, "--eval-frequency", 60)
    main(ddpg, "--resume", "run")
    means = [[step, pytest.approx(sum(scores) / 2)] for step, scores in status()["episode_returns"]]
    assert status()["evaluations"] == means and [step for step, _ in means] == [60, 120]
    (machine,) = status()["machines"]
    assert (machine["from_step"], machine["device"], machine["versions"]["torch"]) == (0, "cpu", torch.__version__)


def test_a_closed_terminal_saves_unless_it_is_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with interrupted_at(50, signal.SIGHUP):
            train(ddpg)
        assert status()["step"] == 50
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        with at_step(60, lambda: signal.raise_signal(signal.SIGHUP)):
            train(ddpg)
        assert status()["finished"]
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.slow
def test_a_closed_pipe_loses_nothing():
    chatty = Path(ddpg.__file__).read_text().replace("run.advance()", "print('a' * 999); run.advance()")
    Path("chatty.py").write_text(chatty)
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "chatty.py", *small(ddpg), "--run-dir", "run"]
    done = subprocess.run(command, stdout=writer, stderr=writer, env={**os.environ, "PYTHONPATH": str(ROOT)})
    os.close(writer)
    assert done.returncode == 0 and status()["finished"]


@pytest.mark.slow
def test_a_signal_to_every_process_still_saves_a_tracked_run():
    command = [sys.executable, ddpg.__file__, *small(ddpg), "--run-dir", "run", "--track"]
    command += ["--total-timesteps", "1e6", "--learning-starts", "9e5"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        next(line for line in process.stderr if "should reach" in line or "training on" in line)
        helpers = psutil.Process(process.pid).children(recursive=True)
        assert helpers
        for helper in helpers:
            helper.terminate()
        warning = next(line for line in process.stderr if "warning" in line)
        process.terminate()
        rest = process.stderr.read()
    assert "wandb logging has stopped" in warning and "wandb logging" not in rest and "Traceback" not in rest
    assert process.returncode == 143 and status()["step"] > 0


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_flock(number, monkeypatch, capsys):
    def unsupported(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with interrupted_at(50):
        train(ddpg)
    assert capsys.readouterr().err.count("cannot be locked") == 1
    assert Path("run/.lock").exists()
    train(ddpg)
    assert status()["finished"]


def test_a_folder_with_only_its_model_is_not_started_afresh(capsys):
    before = weights(train(ddpg))
    for name in ("checkpoint.zip", "status.json"):
        Path("run", name).unlink()
    assert "would overwrite the run's models" in refusal(capsys, train, ddpg)
    assert weights("run").equal(before)


@pytest.mark.slow
def test_event_files_of_others_are_left_alone():
    (other_run,) = train(ddpg, run_dir="other").glob("events.*")
    with interrupted_at(50):
        train(ddpg)
    theirs = [Path(shutil.copy(other_run, "run")), Path("run/events.out.tfevents.1700000000.host.123.0")]
    theirs[1].write_text("by SummaryWriter")
    with interrupted_at(70):
        train(ddpg)
    theirs[1].write_text("by SummaryWriter, and more")
    train(ddpg)
    assert [path.read_bytes() for path in theirs] == [other_run.read_bytes(), b"by SummaryWriter, and more"]


def test_what_the_first_release_logged_after_its_checkpoint_is_cut():
    shutil.copytree(DATA / "formats/v1/ddpg", "run")
    late = Path("run/events.out.tfevents.1790000000.000001.1")
    late.write_text("logged after the checkpoint")
    main(ddpg, "--resume", "run", "--total-timesteps", 1402)
    assert not late.exists() and scalars("run", "charts/SPS")


@pytest.mark.slow
def test_a_run_on_the_old_cleanrl_frames_is_told_of_the_new(capsys):
    shutil.copytree(DATA / "formats/v1/dqn", "run")
    saved = json.loads(Path("run/args.json").read_text())
    Path("run/args.json").write_text(json.dumps(saved | {"cleanrl_frames": True}))
    for total, warned in ((61, True), (62, False)):
        main(dqn, "--resume", "run", "--total-timesteps", total)
        assert ("other gray weights" in capsys.readouterr().err) == warned
