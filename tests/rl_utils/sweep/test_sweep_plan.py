"""What a sweep does before Ray starts, and without it."""

import dataclasses
import os
import sys
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest
import torch
from helpers import SCRIPTS, ddpg, dqn, python, rainbow, refusal, rnnsac

from rl_utils import cli
from rl_utils.flags.hints import flag_hints, flag_name, hint_parts
from rl_utils.hardware import machine
from rl_utils.report._atari import RANDOM_AND_HUMAN, find_game
from rl_utils.sweep import __main__ as command
from rl_utils.sweep import _heartbeat, _trial, planning, records
from rl_utils.sweep.__main__ import _main as sweep
from rl_utils.sweep._state import SweepFolder
from rl_utils.sweep.planning import SweepArgs, plan
from rl_utils.sweep.suites import SUITES


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setattr(command, "run_trials", lambda *_: pytest.fail("Ray was started"))


def test_the_plan_is_the_product_of_envs_grid_and_seeds():
    args = SweepArgs(
        "", seeds=(1, 2), env_ids=("CartPole-v1", "Acrobot-v1"), grid=("gamma=0.5,0.9", "memory=true,False")
    )
    trials = plan(args, rnnsac, ["--total-timesteps", "1e3"])
    assert len({trial.argv for trial in trials}) == 16
    assert " ".join(trials[-1].argv) == "--total-timesteps 1e3 --env-id Acrobot-v1 --gamma 0.9 --no-memory --seed 2"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("nothing.py", "there is no script"),
        ("rnnsac_pomdp --grid gama=1", "no such flag"),
        ("rnnsac_pomdp --grid gamma", "entries such as"),
        ("rnnsac_pomdp --grid gamma=0.5,2", "--gamma must be between 0 and 1"),
        ("rnnsac_pomdp --env-ids CartPol-v1", "did you mean CartPole-v1"),
        ("rnnsac_pomdp --cpus 0", "--cpus must be above 0"),
        ("rnnsac_pomdp --asha --env-ids CartPole-v1 Acrobot-v1", "one env at a time"),
        ("ddpg_continuous --asha --env-ids Pendulum-v1 --grid env-kwargs=g=1,g=2", "one env at a time"),
        ("ddpg_continuous --env-ids Pendulum-v1 --grid env-kwargs=g=1,2", "size=5,size=7 for two trials"),
        ("ddpg_continuous --env-ids Pendulum-v1 -- --env-kwargs gravity=1", "gravity"),
        ("rnnsac_pomdp --gpus 1.5", "--gpus must be a whole number, or between"),
        ("rnnsac_pomdp --cpus 1e-9", "--cpus must be 0.0001 or more"),
        ("rnnsac_pomdp --seeds 1e10", "--seed must be between"),
        ("rnnsac_pomdp --seeds 1 1e10", "--seed must be between"),
        ("rnnsac_pomdp --suite atari", "one of atari57, atari100k, mujoco"),
        ("rnnsac_pomdp --env-ids atari57", "--suite atari57"),
        ("dqn_atari_compressed --suite atari100k --env-ids CartPol-v1", "did you mean CartPole-v1"),
        ("rnnsac_pomdp --grid" + " gamma=0.1,0.2,0.3,0.4" * 20, "and a sweep takes 10,000"),
        ("rnnsac_pomdp -- --device cuda", "needs --gpus"),
        ("rnnsac_pomdp -- --seed 3", "use --seeds"),
        ("rnnsac_pomdp -- --eval-episodes 0", "--eval-episodes"),
    ],
)
def test_mistakes_are_refused_before_ray_starts(words, cause, capsys):
    assert cause in refusal(capsys, sweep, words.split())
    assert os.listdir() == []


NUMERIC = [name for name, hint in flag_hints(SweepArgs).items() if {int, float} & set(hint_parts(hint))]


@pytest.mark.parametrize("name", NUMERIC)
def test_odd_numbers_are_refused_by_name(name, capsys):
    # Any score is one to stop at.
    for value in ["nan"] if name == "stop_return" else ["nan", "inf", "-inf", "-1", "1e18", "1e300"]:
        message = refusal(capsys, sweep, ["rnnsac_pomdp", f"{flag_name(name)}={value}"])
        assert flag_name(name).removesuffix("s") in message


def test_the_env_is_tried_as_the_script_makes_it():
    made = []

    def make_env(env_id, render_mode=None, gamma="unset"):
        made.append(gamma)
        return rnnsac.make_env(env_id)

    script = SimpleNamespace(Args=rnnsac.Args, env_maker=lambda args: partial(make_env, gamma=args.gamma))
    plan(SweepArgs(""), script, ["--gamma", "0.5"])
    assert made == [0.5]


def test_env_kwargs_reach_every_trial_and_are_stored():
    def env_maker(args):
        made.append(args.env_kwargs)
        return ddpg.make_env

    made, script = [], SimpleNamespace(Args=ddpg.Args, env_maker=env_maker)
    args = SweepArgs("", seeds=(1, 2), grid=("env-kwargs=goal=[1,2],goal=[3,4]", "gamma=0.5", "env-kwargs=g=5"))
    shared = ["--env-id", "Pendulum-v1", "--env-kwargs", "name=a b", "g=1"]
    trials = plan(args, script, shared)
    assert made == [{"name": "a b", "g": 5, "goal": goal} for goal in ([1, 2], [3, 4])]
    assert trials[-1].env == "Pendulum-v1 g=5 'goal=[3, 4]' 'name=a b'"
    SweepFolder(Path(), args, Path(ddpg.__file__), trials)
    assert [cli.parse(ddpg.Args, argv).env_kwargs for argv in records.read(Path())["trials"][::2]] == made
    (trial,) = plan(SweepArgs(""), script, shared)
    assert cli.parse(ddpg.Args, trial.argv).env_kwargs == {"name": "a b", "g": 1}


@pytest.mark.parametrize(("suite", "size"), [("atari57", 57), ("atari100k", 26), ("mujoco", 5)])
def test_every_id_of_a_suite_is_registered(suite, size):
    assert len(SUITES[suite]) == size
    assert len(gym.registry.keys() & SUITES[suite]) == size


def test_the_report_aggregates_each_atari_suite_whole():
    assert [find_game(env_id).name for env_id in SUITES["atari57"]] == list(RANDOM_AND_HUMAN)
    assert {find_game(env_id).family for env_id in SUITES["atari57"]} == {"ALE/*-v5"}
    assert {find_game(env_id).family for env_id in SUITES["atari100k"]} == {"*NoFrameskip-v4"}


def test_a_suite_is_planned_with_one_of_its_envs_and_each_env_keeps_its_defaults(monkeypatch):
    made = []
    monkeypatch.setattr(planning, "_check_env", lambda script, args: made.append((args.env_id, args.frame_stack)))
    args = SweepArgs("", suite="atari100k", env_ids=("PongNoFrameskip-v4", "CartPole-v1"), seeds=(1, 2))
    trials = plan(args, dqn, [])
    assert [trial.env for trial in trials[::2]] == [*SUITES["atari100k"], "CartPole-v1"]
    assert trials[3].argv == ("--env-id", "AmidarNoFrameskip-v4", "--seed", "2")
    assert made == [("AlienNoFrameskip-v4", 4), ("CartPole-v1", 1)]


def test_keyword_arguments_are_tried_on_every_env_of_a_suite(monkeypatch):
    made = []
    monkeypatch.setattr(planning, "_check_env", lambda script, args: made.append(args.env_id))
    plan(SweepArgs("", suite="mujoco"), ddpg, ["--env-kwargs", "healthy_reward=0"])
    assert made == list(SUITES["mujoco"])


def test_the_grid_wins_over_a_preset():
    trials = plan(SweepArgs("", grid=("n-step=3,7",)), rainbow, ["--preset", "atari100k"])
    assert [trial.total_steps for trial in trials] == [100_000, 100_000]
    preset = rainbow.Args(preset="atari100k")
    assert preset.n_step != 3
    for trial, n_step in zip(trials, (3, 7), strict=True):
        assert dataclasses.asdict(cli.parse(rainbow.Args, trial.argv)) == dataclasses.asdict(preset) | {
            "n_step": n_step
        }


@pytest.mark.slow
def test_no_script_imports_ray():
    imports = "; ".join(f"import {script.__name__}" for script in SCRIPTS.values())
    modules = python("-c", f"{imports}; import sys; print(*sys.modules)").stdout.split()
    assert not {"ray", "wandb", "huggingface_hub", "h5py", "mujoco", "matplotlib", "stable_baselines3"} & set(modules)


@pytest.mark.parametrize("name", ["rnnsac_pomdp.py", "results.md", "curves.png", "trial-0", "tune", "sweep.json"])
def test_a_folder_that_is_no_sweep_is_left_as_it_is(name, capsys):
    Path("mine").mkdir()
    Path("mine", name).write_text("{}")
    assert name in refusal(capsys, sweep, ["rnnsac_pomdp", "--sweep-dir", "mine"])
    assert os.listdir("mine") == [name] and Path("mine", name).read_text() == "{}"


def test_a_sweep_may_share_its_folder_with_a_log_and_needs_no_ray_once_it_is_done(capsys):
    Path("sweep").mkdir()
    Path("sweep/slurm.out").write_text("mine")
    args = SweepArgs("rnnsac_pomdp")
    SweepFolder(Path("sweep"), args, Path(rnnsac.__file__), plan(args, rnnsac, [])).mark_ended(0)
    sweep(["rnnsac_pomdp", "--sweep-dir", "sweep"])
    assert "are done" in capsys.readouterr().err and Path("sweep/slurm.out").read_text() == "mine"
    assert "other trials" in refusal(capsys, sweep, ["rnnsac_pomdp", "--sweep-dir", "sweep", "--seeds", "2"])


@pytest.mark.slow
def test_a_living_trial_is_waited_for_and_a_killed_one_is_not(monkeypatch):
    monkeypatch.setattr(_heartbeat, "_INTERVAL", 0.01)
    monkeypatch.setattr(_heartbeat, "_SILENCE", 0.3)
    Path(".trial-0.alive").write_text("left by a killed process")
    waiter = threading.Thread(target=_heartbeat.wait_until_ended, args=([Path("trial-0"), Path("trial-1")],))
    with _heartbeat.beating(Path("trial-1")):
        waiter.start()
        time.sleep(0.8)
        assert waiter.is_alive()
    waiter.join(10)
    assert not waiter.is_alive() and os.listdir() == []


@pytest.mark.parametrize(("gpus", "flags", "device"), [(0, [], "cpu"), (1, [], "mps"), (0, ["--device", "mps"], "mps")])
def test_a_trial_takes_a_macs_gpu_only_if_it_asked_for_one(gpus, flags, device, monkeypatch):
    seen = []
    monkeypatch.setattr(planning, "import_script", lambda path: SimpleNamespace(Args=rnnsac.Args, train=seen.append))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    _trial._train({"folder": "run", "import_path": ".", "script": "", "argv": flags, "cpus": 1, "gpus": gpus}, None)
    (args,) = seen
    assert (machine.pick_device("auto", args.cuda).type if args.device == "auto" else args.device) == device
