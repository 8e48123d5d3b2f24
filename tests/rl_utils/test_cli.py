import dataclasses
import io
import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tyro
from helpers import SCRIPTS, ddpg, dqn, il, interrupted_at, main, ppo, refusal, rnnsac, scalars, small, train

from rl_utils import cli
from rl_utils.run import _monitor


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("--total-timesteps 1e6", "total_timesteps", 1_000_000),
        ("--total_timesteps=2.5E5", "total_timesteps", 250_000),
        ("--buffer-size 1_000_000", "buffer_size", 1_000_000),
        ("--env_id ALE/Pong-v5", "env_id", "ALE/Pong-v5"),
        ("--exp-name 1e3", "exp_name", "1e3"),
        ("--compression ZSTD-3", "compression", "ZSTD-3"),
        ("--sticky-actions --seed 2", "sticky_actions", 0.25),
        ("--sticky-actions 0.1", "sticky_actions", 0.1),
        ("--no-sticky-actions", "sticky_actions", 0),
        ("--no_cuda", "cuda", False),
        ("--async-envs", "async_envs", True),
    ],
)
def test_values_as_people_type_them(words, name, value):
    args = cli.parse(dqn.Args, words.split())
    args.check()
    assert getattr(args, name) == value


@pytest.mark.parametrize(
    ("script", "words", "cause"),
    [
        (
            dqn,
            "--compression zip",
            "unknown compression 'zip'; choose from auto, tiles, residuals, none, delta, zstd (-100..22)",
        ),
        (dqn, "--compression zstd99", "zstd has no level 99"),
        (dqn, "--env-id PongNoFrameSkip-v4", "did you mean PongNoFrameskip-v4"),
        (ppo, "--env-id CartPole-v1", "use dqn_atari_compressed.py or ppo_compressed.py"),
        (ddpg, "--env-id Pendullum-v1", "did you mean Pendulum-v1"),
        (rnnsac, "--env-id StatelessCartpole-v1", "did you mean StatelessCartPole-v1"),
        (dqn, "--total-timesteps 0", "--total-timesteps must be 1 or more"),
        (dqn, "--total-timesteps 1.5", "--total-timesteps must be a whole number"),
        (dqn, "--n-step -1", "--n-step must be 1 or more"),
        (dqn, "--gamma nan", "--gamma must be between 0 and 1"),
        (dqn, "--sticky-actions 2", "--sticky-actions must be between 0 and 1"),
        (dqn, "--buffer-size 8", "--batch-size 32 cannot exceed --buffer-size 8"),
        (dqn, "--exp-name a/b", "--exp-name must be usable as a file name"),
        (dqn, "--device abacus", "--device abacus cannot be used"),
        (dqn, "--no-cuda --device cuda", "contradicts"),
        (dqn, "--resume a --evaluate b", "--resume and --evaluate cannot be combined"),
        (dqn, "--upload-model --no-save-model", "contradicts"),
        (dqn, "--capture-video --eval-episodes 0", "--capture-video needs --eval-episodes"),
        (dqn, "--evaluate runs/typo", "is not a model file, a run folder or a Hub repo id"),
        (ppo, "--total-timesteps 1000", "must cover one rollout"),
        (ddpg, "--compression tiles", "is for images"),
        (dqn, "--save-dataset x", "--save-dataset needs --evaluate"),
        (dqn, "--cudagraphs --device cpu", "need a CUDA device"),
        (dqn, "--buffer-size 1e12 --total-timesteps 1e12", "--buffer-size must be at most 1,000,000,000"),
        (ddpg, "--learning-rate 0", "--learning-rate must be above 0"),
        (rnnsac, "--burn-in 30", "--burn-in 30 cannot exceed --sequence-length 20"),
        (il, "", "give --dataset"),
        (il, "--expert x", "--save-dataset"),
        (il, "--dataset x --epochs 0", "--epochs 0 only records"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(script, words, cause, capfd):
    with pytest.raises(SystemExit) as stop:
        main(script, *words.split())
    assert stop.value.code == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("error: ") and cause in line
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("module", "flag", "extra"),
    [
        ("wandb", "--track", "wandb"),
        ("imageio_ffmpeg", "--capture-video", "video"),
        ("huggingface_hub", "--upload-model", "hub"),
    ],
)
def test_a_missing_extra_gives_its_install_command(module, flag, extra, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install "cleanrl-compressed[{extra}]"' in refusal(capsys, main, rnnsac, flag)
    assert os.listdir() == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_args_json_saved_again_on_windows(encoding):
    with interrupted_at(40):
        train(ddpg, run_dir="my runs/first try/")
    path = Path("my runs/first try/args.json")
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    main(ddpg, "--resume", "my runs/first try/")
    assert json.loads(path.with_name("status.json").read_text())["finished"]


@pytest.mark.parametrize("name", SCRIPTS)
def test_help_explains_every_flag(name, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        tyro.cli(SCRIPTS[name].Args, args=["--help"])
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    for field in dataclasses.fields(SCRIPTS[name].Args):
        assert "--" + field.name.replace("_", "-") in text
        assert tyro._docstrings.get_field_docstring(SCRIPTS[name].Args, field.name, ()), field.name


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_speed_score_and_sizes(terminal, toy_pixels, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setattr(sys, "stderr", screen)
    run = train(dqn)
    assert all(part in screen.getvalue() for part in ("60/60", "steps/s, score", "(uncompressed 518kB)"))
    assert ("\r" in screen.getvalue()) == terminal
    assert scalars(run, "buffer/uncompressed_megabytes") == [(60, pytest.approx(50 * 2 * 4 * 36 * 36 / 1e6))]
    assert scalars(run, "charts/SPS") and scalars(run, "buffer/megabytes")


def test_a_rollout_that_was_just_emptied_is_shown_at_its_full_size(toy_pixels, capsys):
    run = train(ppo, "--total-timesteps", 18)  # A whole rollout is 16 steps, so the second has only begun.
    assert "(uncompressed 82.9kB)" in capsys.readouterr().out
    assert scalars(run, "buffer/uncompressed_megabytes") == [(18, pytest.approx(16 * 4 * 36 * 36 / 1e6))]


def test_a_full_ring_is_not_measured_at_every_step_though_it_can_be_reset(toy_pixels, monkeypatch):
    measured_at = []

    class Ring(dqn.CompressedReplayBuffer):
        def reset(self):
            pass

        @property
        def uncompressed_nbytes(self):
            measured_at.append(self.added)
            return super().uncompressed_nbytes

    monkeypatch.setattr(dqn, "CompressedReplayBuffer", Ring)
    monkeypatch.setattr(_monitor, "_SECONDS_PER_LINE", float("inf"))
    train(dqn)  # The ring is full from step 50 on, and the only line and the only point are those of step 60.
    assert set(measured_at) == {60}


@pytest.mark.parametrize(
    ("learning_starts", "expected"),
    [
        # A step takes one second without an update and six with one. The hour's evaluation at step 30 does not count.
        (10, {11: "04:54 left", 31: "02:54 left", 60: "00:00 left"}),
        (20, {11: "updates begin in 00:09", 21: "03:54 left"}),
        (11, {12: "04:48 left"}),  # A line falls due on the very step at which the pace changes.
        (60, {11: "00:49 left"}),  # There will be no update to wait for.
    ],
)
def test_the_time_left_comes_from_steps_with_updates(learning_starts, expected, toy_pixels, monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    advance = _monitor.Monitor.advance

    def timed_advance(monitor, step, games):
        clock.now += 1 if step <= learning_starts else 6
        advance(monitor, step, games)

    def play(*_, **__):
        clock.now += 3600
        return [0.0]

    monkeypatch.setattr(_monitor, "time", clock)
    monkeypatch.setattr(_monitor.Monitor, "advance", timed_advance)
    monkeypatch.setattr(dqn.Games, "roll_out", play)
    train(dqn, "--learning-starts", learning_starts, "--eval-episodes", 1, "--eval-frequency", 30)
    shown = {int(step): text for step, text in re.findall(r"step (\d+)/60: ([^,]+)", capsys.readouterr().out)}
    assert {step: shown.get(step) for step in expected} == expected


def test_no_save_model(toy_pixels):
    main(ppo, *small(ppo), "--no-save-model", "--eval-episodes", 1, "--run-dir", "run")
    assert scalars("run", "eval/mean_return") and not list(Path("run").glob("*.cleanrl_model"))
