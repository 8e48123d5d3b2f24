"""Runs what the README, the manual and the scripts' headers tell users to run, at small sizes."""

import gzip
import importlib
import operator
import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import PONG_DATA, ROOT, SCRIPTS, dqn, il, interrupted_at, main, scalars, small, train, weights
from stable_baselines3.common.buffers import ReplayBuffer

from rl_utils import checkpoint, cli, datasets
from rl_utils.evaluation import Games
from rl_utils.sweep._plan import SweepArgs, find_script, import_script, plan

FIRST = [ROOT / "README.md", ROOT / "docs/imitation.md"]  # the others use what these make
PAGES = FIRST + sorted(set((ROOT / "docs").glob("*.md")) - set(FIRST))
BY_STEM = {Path(script.__file__).stem: script for script in SCRIPTS.values()}
# Appended to a documented command: of two values for a flag, the last counts.
SHRINK = {
    "dqn_atari_compressed": "--total-timesteps 24 --learning-starts 16 --batch-size 2 --buffer-size 99",
    "ppo_atari_compressed": "--total-timesteps 8 --num-envs 2 --num-steps 4 --update-epochs 1",
    "ddpg_continuous": "--total-timesteps 20 --learning-starts 16 --batch-size 2 --buffer-size 99",
    "il_offline": "--updates-per-epoch 2 --eval-frequency 99 --expert-steps 50 --num-envs 1",
    "rnnsac_pomdp": "--total-timesteps 100 --learning-starts 90",
    "benchmark.buffers": "--games Pong --steps 100 --scaling-size 500",
    "benchmark.compression": "--steps 100",
    "benchmark.sb3_ddpg": "--total-timesteps 20 --learning-starts 16 --eval-episodes 1",
    "benchmark.states": "--steps 60",
    "benchmark.storage": "--size 100",
    "benchmark.curves": "--window 0",
    "benchmark.training": "--rounds 1",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)


def commands(texts):
    lines = (part for text in texts for line in text.replace("\\\n", " ").splitlines() for part in line.split("&&"))
    return [words[1:] for words in map(shlex.split, dict.fromkeys(lines)) if words[:1] == ["python"]]


def run_documented(words):
    target, *argv = words[1:] if words[0] == "-m" else words
    stem = Path(target.removeprefix("cleanrl_compressed.")).stem
    if stem in BY_STEM:
        cli.parse(BY_STEM[stem].Args, argv).check()  # also at its real size
        shrink = "--total-timesteps 30" if "--resume" in argv else "" if "--evaluate" in argv else SHRINK[stem]
        main(BY_STEM[stem], *argv, *shrink.split(), "--eval-episodes", 1)
    elif target == "rl_utils.sweep":  # test_sweep.py runs Ray
        split = argv.index("--") if "--" in argv else len(argv)
        sweep = cli.parse(SweepArgs, argv[:split])
        assert len(plan(sweep, import_script(find_script(sweep.script)), argv[split + 1 :])) > 1
    elif target == "rl_utils.datasets":
        importlib.import_module("rl_utils.datasets.__main__")._main(argv)
    elif target != "pytest":
        module = importlib.import_module(target)
        module._main(cli.parse(getattr(module, "_Args", None) or module.Args, argv + SHRINK[target].split()))


@pytest.fixture
def short_games(monkeypatch):
    monkeypatch.setitem(Games.__init__.__kwdefaults__, "max_steps", 20)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")


def test_the_commands_in_the_manual(hub, short_games, monkeypatch, capsys):
    from benchmark import buffers, storage, training

    # The benchmarks' measuring, without repetitions. Only the training benchmark needs its own processes.
    for module in (buffers, storage):
        monkeypatch.setattr(module, "in_new_process", operator.call)
    monkeypatch.setattr(buffers.time_sampling, "__defaults__", (1, 1))
    off_policy = {"learning_starts": 4, "buffer_size": 300}
    for name, flags in (("dqn", off_policy), ("ppo", {"num_steps": 2, "num_envs": 4}), ("ddpg", off_policy)):
        monkeypatch.setitem(training._CASES, name, training._Case(flags, warm_up=8, measured=8, turn=4))
    Path("buffer.hdf5").write_bytes(gzip.decompress(PONG_DATA.read_bytes()))
    Path("docs/images").mkdir(parents=True)

    for words in commands(block for page in PAGES for block in blocks(page, "bash")):
        run_documented(words)
    exec(blocks("docs/datasets.md", "python")[0], {})

    output = capsys.readouterr().out
    assert all(
        part in output for part in ("| rle-old |", "| ours, zstd-3 |", "| DQN |", "| Dopamine |", "(50, 4, 84, 84)")
    )
    assert len(hub.repos) == 2 and len(datasets.read("buffer.clips")) == 160
    assert checkpoint.load("runs/pendulum/checkpoint.zip")["step"] == 30
    assert {path.name for path in Path("docs/images").iterdir()} == {"buffers.png", "pong.png"}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_commands_in_a_scripts_header(name, short_games, capsys):
    if name == "il":
        train(dqn, "--env-id", "PongNoFrameskip-v4", run_dir="runs/pong")
    for words in commands([SCRIPTS[name].__doc__]):
        run_documented(words)
    assert re.search(r"mean return .* over 1 games\nvideo: ", capsys.readouterr().out)


def test_links_lead_somewhere_and_every_page_is_listed():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page, target)
    assert all(f"(docs/{page.name})" in PAGES[0].read_text(encoding="utf-8") for page in PAGES[1:])


def test_ci_runs_the_readmes_test_command():
    assert blocks("README.md", "bash")[0].splitlines()[1] in (ROOT / ".ci/run").read_text()


def test_the_pasted_buffer_takes_the_place_of_sb3s_in_a_hand_written_loop(monkeypatch):
    source, pasted = Path(dqn.__file__).read_text(), {}
    exec(
        source[: source.index("@dataclass")] + source[source.index("class Batch") : source.index("class QNetwork")],
        pasted,
    )
    loop = re.sub(r"from cleanrl_compressed.*\n", "", blocks("docs/recipes.md", "python")[0])
    loop = loop.replace("STEPS = 2000", "STEPS = 60").replace("100_000", "100")
    ours, theirs = (
        {"CompressedReplayBuffer": pasted["CompressedReplayBuffer"]},
        {"CompressedReplayBuffer": ReplayBuffer},
    )
    for names in (ours, theirs):  # the same draws make the same run
        torch.manual_seed(0)
        rng = np.random.default_rng(0)
        monkeypatch.setattr(np.random, "default_rng", lambda _, rng=rng: rng)
        monkeypatch.setattr(
            ReplayBuffer, "sample", lambda rb, n, rng=rng: rb._get_samples(rng.integers(rb.pos, size=n))
        )
        exec(loop, names)
        monkeypatch.undo()
    assert theirs["rb"].dones.any() and ours["rb"].nbytes < theirs["rb"].observations.nbytes / 20
    torch.testing.assert_close(ours["q_network"].state_dict(), theirs["q_network"].state_dict())


def edited(script, page):
    source = Path(script.__file__).read_text()
    for diff in blocks(page, "diff"):
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
        assert source.count(old) == 1
        source = source.replace(old, new)
    Path("edited.py").write_text(source)
    return import_script(Path("edited.py").resolve())


def test_prioritised_replay_trains_and_resumes():
    script, flags = edited(dqn, "docs/recipes.md"), small(dqn)
    main(script, *flags, "--run-dir", "whole")
    with interrupted_at(40):
        main(script, *flags, "--run-dir", "run")
    main(script, "--resume", "run")
    priorities = checkpoint.load("run/checkpoint.zip")["state"]["script"]["priorities"]
    assert len(set(priorities)) > 3 and priorities.min() > 0 and weights("run").equal(weights("whole"))


def test_cql():
    main(edited(il, "docs/imitation.md"), *small(il), "--run-dir", "run")
    ((_, total),), ((_, td_loss),) = scalars("run", "losses/loss"), scalars("run", "losses/td_loss")
    assert td_loss > 0 and total - td_loss == pytest.approx(np.log(6), abs=0.1)


def test_another_pixel_env():
    source = Path(dqn.__file__).read_text()
    old = source[source.index("def make_env") : source.index("class Batch")]
    Path("pixels.py").write_text(source.replace(old, blocks("docs/recipes.md", "python")[1]))
    flags = "--env-id CartPole-v1 --total-timesteps 300 --buffer-size 300 --learning-starts 280 --eval-episodes 1"
    main(import_script(Path("pixels.py").resolve()), *flags.split(), "--run-dir", "run")
    assert scalars("run", "buffer/megabytes")[0][1] < scalars("run", "buffer/uncompressed_megabytes")[0][1] / 50
    assert scalars("run", "eval/mean_return")[0][1] > 7


def test_the_new_algorithm(monkeypatch):
    Path("walk.py").write_text(blocks("docs/new-algorithm.md", "python")[0])

    def walk(folder):
        monkeypatch.setattr(sys, "argv", ["walk.py", "--run-dir", folder])
        runpy.run_path("walk.py", run_name="__main__")

    with interrupted_at(500):
        walk("run")
    walk("run")
    walk("whole")
    assert weights("run").equal(weights("whole")) and "best.cleanrl_model" in os.listdir("run")
