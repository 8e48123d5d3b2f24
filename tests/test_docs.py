"""Runs what the README, the manual and the scripts' headers tell users to run, at small sizes."""

import gzip
import importlib
import itertools
import json
import operator
import os
import re
import runpy
import shlex
import shutil
import sys
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from array_helpers import shaded
from helpers import (
    PONG_DATA,
    ROOT,
    SCRIPTS,
    Lamp,
    dqn,
    interrupted_at,
    main,
    rainbow,
    scalars,
    train,
    weights,
)
from stable_baselines3.common.buffers import ReplayBuffer

from benchmark import full_length
from rl_utils import checkpoint, cli, datasets
from rl_utils.compressed_array._kernels import threads as _threads
from rl_utils.evaluation import Games
from rl_utils.flags import saved_args
from rl_utils.hardware import machine
from rl_utils.metaworld import MetaWorld
from rl_utils.policy import load_policy
from rl_utils.report import __main__ as report
from rl_utils.sweep.planning import SweepArgs, find_script, import_script, plan

# The other pages use what these make.
FIRST = [ROOT / "README.md", *(ROOT / f"docs/{name}.md" for name in ("imitation", "ppo", "ppo-any-env"))]
PAGES = FIRST + sorted(set((ROOT / "docs").glob("*.md")) - set(FIRST)) + [ROOT / "CONTRIBUTING.md"]
BY_STEM = {Path(script.__file__).stem: script for script in SCRIPTS.values()}
# Appended to a documented command: of two values for a flag, the last counts.
SHRINK = {
    "dqn_atari_compressed": "--total-timesteps 24 --learning-starts 16 --batch-size 2 --buffer-size 99",
    "rainbow_atari_compressed": "--total-timesteps 24 --learning-starts 20 --batch-size 2 --buffer-size 99",
    "ppo_atari_compressed": "--total-timesteps 8 --num-envs 2 --num-steps 4 --update-epochs 1",
    "ppo_compressed": "--total-timesteps 8 --num-envs 2 --num-steps 4 --update-epochs 1 --num-minibatches 2",
    "benchmark.ranks": "--rounds 1",
    "benchmark.ppo": "--steps 1 --rounds 1",
    "ddpg_continuous": "--total-timesteps 20 --learning-starts 16 --batch-size 2 --buffer-size 99",
    "il_offline": "--updates-per-epoch 2 --eval-frequency 99 --expert-steps 50 --num-envs 1",
    "cql_offline": "--updates-per-epoch 2 --total-timesteps 2 --n-quantiles 2",
    "drqv2_continuous_compressed": "--total-timesteps 4 --learning-starts 2 --batch-size 2 --hidden-size 8 "
    "--image-size 32 --fast-rendering",
    "rlpd_continuous_compressed": "--total-timesteps 4 --learning-starts 2 --batch-size 2 --gradient-steps 1 "
    "--hidden-size 8 --eval-num-envs 1",
    "rl_utils.metaworld": "--episodes 1",
    "benchmark.cores": "--num-envs 2 --rounds 1 --env-steps 2 --release None",
    "benchmark.robot": "--steps 40 --video-sizes 128",
    "rnnsac_pomdp": "--total-timesteps 100 --learning-starts 90",
    "benchmark.adapters": "--hosts SB3 TorchRL Tianshou --steps 50",
    "benchmark.buffers": "--games Pong --steps 50 --scaling-size 300",
    "benchmark.compression": "--steps 100",
    "benchmark.drqv2": "--steps 30 --tasks walker-walk --methods residuals --batch-size 2 --rounds 1",
    "benchmark.offline": "--size 100 --shard-size 50 --updates 1 --memory-cap-gb 1000 --rounds 1 --release None",
    "benchmark.sb3_ddpg": "--total-timesteps 20 --learning-starts 16 --eval-episodes 1",
    "benchmark.states": "--steps 60",
    "benchmark.scale": "--envs 3 --rows 4 --steps 4 --tensor-rows 12",
    "benchmark.storage": "--size 100",
    "benchmark.full_length": "",
    "benchmark.curves": "--window 0",
    "benchmark.training": "--rounds 1 --release None",
    "benchmark.report": "--runs 2 --steps 4000",
    "benchmark.pictures": "--steps 40 --kinds ball-still sensor-noise depth-uint16 --video None",
    "benchmark.tricks": "--rounds 1",
    "benchmark.gpu": "--size 100 --rounds 1",
    "benchmark.tiles_picture": "--steps 100",
    "rl_utils.codec_table": "--steps 50",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)


def commands(texts):
    lines = (part for text in texts for line in text.replace("\\\n", " ").splitlines() for part in line.split("&&"))
    return [shlex.split(line)[1:] for line in dict.fromkeys(lines) if line.split()[:1] == ["python"]]


def kept_run(folder):
    """The flags and the status of a run in benchmark/results."""
    return [json.loads((folder / name).read_text()) for name in ("args.json", "status.json")]


def flags_that_differ(flags, args):
    as_saved = json.loads(json.dumps(saved_args.values(args)))  # A tuple is saved as a list.
    compared = flags.keys() & as_saved.keys() - {"compression", "async_envs"}  # Those two change no weight.
    return {name for name in compared if flags[name] != as_saved[name]}


def run_documented(words):
    target, *argv = words[1:] if words[0] == "-m" else words
    stem = Path(target.removeprefix("cleanrl_compressed.")).stem
    if stem in BY_STEM:
        cli.parse(BY_STEM[stem].Args, argv).check()  # also at its real size
        shrink = "--total-timesteps 30" if "--resume" in argv else "" if "--evaluate" in argv else SHRINK[stem]
        if "--cloning-steps" in argv:
            shrink += " --cloning-steps 2" + " --total-timesteps 0" * ("0" in argv)
        main(BY_STEM[stem], *argv, *shrink.split(), "--eval-episodes", 1)
    elif target == "rl_utils.sweep":  # test_sweep.py runs Ray
        split = argv.index("--") if "--" in argv else len(argv)
        sweep = cli.parse(SweepArgs, argv[:split])
        assert len(plan(sweep, import_script(find_script(sweep.script)), argv[split + 1 :])) > 1
    elif target == "rl_utils.report":
        report._main(cli.parse(report._Args, argv))
    elif target.startswith("rl_utils."):
        importlib.import_module(f"{target}.__main__")._main(argv + SHRINK.get(target, "").split())
    elif target not in ("pytest", "docs/make_reference.py"):
        module = importlib.import_module(target)
        module._main(cli.parse(getattr(module, "_Args", None) or module.Args, argv + SHRINK[target].split()))


def made_up_robot_steps(policy, count):
    front = np.moveaxis(shaded(count, 128), 1, -1).copy()
    return {"front": front, "wrist": 255 - front, "hand": np.arange(4 * count, dtype=np.float32).reshape(count, 4)}


@pytest.fixture
def short_games(monkeypatch, unseen_windows):
    monkeypatch.setitem(Games.__init__.__kwdefaults__, "max_steps", 20)


@pytest.mark.slow
def test_the_commands_in_the_manual(hub, short_games, monkeypatch, capsys):
    from benchmark import (
        _race,
        adapters,
        buffers,
        cores,
        drqv2,
        gpu,
        offline,
        pictures,
        ranks,
        robot,
        storage,
        training,
        tricks,
    )

    # The benchmarks' measuring, without repetitions or processes. tests/test_benchmark.py runs a real race.
    for module in (adapters, buffers, drqv2, offline, pictures, robot, storage):
        monkeypatch.setattr(module, "in_new_process", operator.call)
    monkeypatch.setattr(buffers.time_sampling, "__defaults__", (1, 1))
    # Rendering needs the `dmc` extra and EGL, so made-up pictures stand in for dm_control's.
    monkeypatch.setattr(
        pictures,
        "render",
        lambda task, count, depth=False: (
            np.moveaxis(shaded(count), 1, -1) / np.float32(99) if depth else np.moveaxis(shaded(count), 1, -1).copy()
        ),
    )
    monkeypatch.setattr(drqv2, "render", pictures.render)
    monkeypatch.setattr(
        MetaWorld, "_image", lambda env, name: np.full((128, 128, 3), int(1000 * env._state[1]) % 256, np.uint8)
    )
    for module in (cores, robot):
        monkeypatch.setattr(module, "robot_steps", made_up_robot_steps)
    monkeypatch.setattr(machine, "share_of_cores", machine.share_of_cores)  # A benchmark changes these two.
    monkeypatch.setattr(_threads, "_threads", _threads._threads)
    monkeypatch.setattr(offline.resource, "setrlimit", lambda *limit: None)
    monkeypatch.setattr(offline, "_whole_command", lambda path: 0)
    monkeypatch.setattr(offline, "_convert", lambda tree, source: (0, 0))
    monkeypatch.setattr(ranks, "_steps_a_second", lambda *_: 1.0)  # test_ranks.py runs torchrun.
    timing = _race.Timing(np.ones(1), 0, 0, 0, None)
    for module in (training, gpu, tricks):
        monkeypatch.setattr(module, "race", lambda course, contestants, rounds: dict.fromkeys(contestants, timing))
    Path("buffer.hdf5").write_bytes(gzip.decompress(PONG_DATA.read_bytes()))
    Path("docs/images").mkdir(parents=True)
    shutil.copytree(ROOT / "benchmark/results", "benchmark/results")

    for words in commands(block for page in PAGES for block in blocks(page, "bash")):
        run_documented(words)
    for page in ("README.md", "docs/datasets.md", "docs/models.md"):
        exec(blocks(page, "python")[0], {})
    for block in blocks("docs/deploying.md", "python"):
        exec(block, {})
    logged = datasets.read("logs/pong")
    rb = dqn.CompressedReplayBuffer(99, gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), Lamp.action_space, n_step=3)
    for obs, action, reward, next_obs, terminated, *_ in zip(*next(iter(logged)), strict=True):
        rb.add([obs], [next_obs], [action], [reward], [terminated])
    exec(blocks("docs/datasets.md", "python")[1], {"datasets": datasets, "rb": rb})
    assert np.array_equal(next(iter(datasets.read("mine.clips"))).observations, next(iter(logged)).observations)

    output = capsys.readouterr().out
    assert all(
        part in output
        for part in ("| rle-old |", "| ours, zstd-3 |", "| DQN |", "| Dopamine |", "| TorchRL |", "(50, 4, 84, 84)")
    )
    assert len(hub.repos) == 2 and len(datasets.read("buffer.clips")) == 160
    assert checkpoint.load("runs/pendulum/checkpoint.zip")["step"] == 30
    assert {path.name for path in Path("docs/images").iterdir()} == {"buffers.png", "ppo.png", "tiles.png"}
    assert Path("report-pong/curves.png").exists()
    assert all(part in output for part in ("Pick --compression", "Frames are exact", "| Rainbow's, tiles |"))


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_the_commands_in_a_scripts_header(name, short_games, capsys):
    if name == "il":
        train(dqn, "--env-id", "PongNoFrameskip-v4", run_dir="runs/pong")
    for words in commands([SCRIPTS[name].__doc__]):
        run_documented(words)
    assert re.search(r"mean return .* over 1 episodes.*\nvideo: ", capsys.readouterr().out)


def test_links_lead_somewhere_and_every_page_is_listed():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page, target)
    assert all(f"({page.relative_to(ROOT).as_posix()})" in PAGES[0].read_text(encoding="utf-8") for page in PAGES[1:])


def test_rainbows_page_gives_the_final_score_of_every_kept_run():
    page, folders = (ROOT / "docs/rainbow.md").read_text(encoding="utf-8"), ROOT / "benchmark/results/atari100k"
    rows = {line.split(" | ")[0].removeprefix("| "): line.split(" | ") for line in page.splitlines()}
    assert list(folders.iterdir())
    for folder in folders.iterdir():
        flags, status = kept_run(folder)
        step, score = status["evaluations"][-1]
        shown = rows[flags["env_id"].removesuffix("NoFrameskip-v4")][flags["seed"]]
        assert step == 100_000 and shown == (f"{score:,.0f}" if score >= 100 else f"{score:.1f}")


@pytest.mark.parametrize("prefix, page", [("ppo", "ppo-any-env.md"), ("dqn", "dqn.md")])
def test_the_pages_give_the_final_score_of_every_kept_run_outside_atari(prefix, page):
    page = (ROOT / "docs" / page).read_text(encoding="utf-8")
    folders = sorted((ROOT / "benchmark/results/any-env").glob(f"{prefix}-*"))
    assert folders
    success_rates = []
    for flags, status in map(kept_run, folders):
        step, returns = status["episode_returns"][-1]
        assert step == flags["total_timesteps"]
        if "DoorKey" in flags["env_id"]:
            success_rates.append(f"{np.mean(np.array(returns) > 0):.0%}")
        else:
            row = next(line for line in page.splitlines() if line.startswith(f"| {flags['env_id']} |"))
            assert row.split(" | ")[flags["seed"]] == f"{np.mean(returns):,.0f}"
    for start in range(0, len(success_rates), 3):
        assert "| {}, {} and {} |".format(*success_rates[start : start + 3]) in page


def test_the_page_of_full_length_runs_gives_the_table_of_those_that_are_kept(capsys):
    full_length._main(full_length._Args())
    assert capsys.readouterr().out.strip() in (ROOT / "docs/full-length.md").read_text(encoding="utf-8")


def test_rlpds_page_gives_the_success_rate_of_every_kept_run():
    page = (ROOT / "docs/rlpd.md").read_text(encoding="utf-8")
    table = page[page.index("| Success rate |") :].splitlines()[2:8]
    rows = dict(zip(("states", "sac", "plain", "cloning", "cameras", "button"), table, strict=True))
    folders = list((ROOT / "benchmark/results/rlpd").iterdir())
    assert folders
    for folder in folders:
        flags, status = kept_run(folder)
        name, rate = folder.name.rpartition("-")[0], f"{status['success_rates'][-1][1]:.0%}"
        if name in rows:
            assert rows[name].split(" | ")[flags["seed"]] == rate
        else:  # The other tasks have one seed each, and stand in the text.
            assert f"{name} {rate}" in page


def test_the_readmes_pong_recipe_made_every_kept_run_and_the_pages_give_their_scores():
    page, readme = ((ROOT / name).read_text(encoding="utf-8") for name in ("docs/dqn.md", "README.md"))
    (words,) = (words for words in commands(blocks("README.md", "bash")) if "PongNoFrameskip-v4" in words)
    documented = cli.parse(dqn.Args, words[1:])
    scores = []
    for folder in (ROOT / "benchmark/results/pong").iterdir():
        flags, status = kept_run(folder)
        assert flags_that_differ(flags, documented) <= {"seed"}
        step, returns = status["episode_returns"][-1]
        assert step == flags["total_timesteps"]
        assert f"| {flags['seed']} | {np.mean(returns):.1f} ± {np.std(returns):.1f} |" in page
        scores.append(np.mean(returns))
    assert f"| Pong | {np.mean(scores):.1f} after {step:,} steps" in readme


def test_ppos_page_gives_the_command_and_the_final_score_of_the_kept_run():
    folder = ROOT / "benchmark/results/ppo"
    flags, status = kept_run(folder)
    (words,) = commands(blocks("docs/ppo.md", "bash"))
    documented = cli.parse(SCRIPTS["ppo"].Args, words[2:])
    assert not flags_that_differ(flags, documented)
    step, returns = status["episode_returns"][-1]
    assert step == flags["total_timesteps"]
    assert f"**{np.mean(returns):.1f} ± {np.std(returns):.1f}**" in (ROOT / "docs/ppo.md").read_text(encoding="utf-8")


def test_drqv2s_page_gives_the_final_score_of_every_kept_run():
    page, folders = (ROOT / "docs/drqv2.md").read_text(encoding="utf-8"), ROOT / "benchmark/results/drqv2"
    rows = {line.split(" | ")[0].removeprefix("| "): line.split(" | ") for line in page.splitlines()}
    assert list(folders.iterdir())
    for folder in folders.iterdir():
        flags, status = kept_run(folder)
        step, score = status["evaluations"][-1]
        task = " ".join(flags["env_id"].removeprefix("dm_control/").split("-")[:2])
        assert step * flags["action_repeat"] == 100_000 and rows[task][flags["seed"]] == f"{score:,.0f}"


@pytest.mark.parametrize(
    "name, row, command_page, command_index",
    [
        ("bc", "Cloning", "docs/imitation.md", 1),
        ("cql", "CQL", "docs/cql.md", 0),
        ("cql0", "CQL with weight 0", "docs/cql.md", 1),
    ],
)
def test_the_offline_commands_made_the_kept_runs_and_cqls_page_gives_their_scores(
    name, row, command_page, command_index
):
    flags, status = kept_run(ROOT / "benchmark/results/offline" / name)
    _, _, *argv = commands(blocks(command_page, "bash"))[command_index]
    documented = cli.parse(BY_STEM[Path(flags["script"]).stem].Args, argv)
    game_flags = {"env_id", "full_action_space", "sticky_actions"}
    frame_flags = {"max_pooled", "cleanrl_frames", "sb3_frames", "frame_stack", "padding"}
    assert flags_that_differ(flags, documented) <= game_flags | frame_flags  # These follow the data.
    step, returns = status["episode_returns"][-1]
    assert step == 50_000
    page = (ROOT / "docs/cql.md").read_text(encoding="utf-8")
    assert f"| {row} | {np.mean(returns):.1f} ± {np.std(returns):.1f} |" in page


def test_the_readme_gives_the_final_scores_of_cloning_and_cql():
    statuses = [kept_run(ROOT / "benchmark/results/offline" / name)[1] for name in ("bc", "cql")]
    scores = [np.mean(status["episode_returns"][-1][1]) for status in statuses]
    assert f"| {scores[0]:.1f} and {scores[1]:.1f}, one seed |" in (ROOT / "README.md").read_text(encoding="utf-8")


# All that a pasted buffer needs beside NumPy, torch, Gymnasium and the standard library.
OUR_IMPORTS = """
from rl_utils.buffer_state import SavedBuffer
from rl_utils.compressed_array import CompressedArray, read_together
from rl_utils.hardware import to_device_together
"""


def paste(script, until, more_imports=""):
    source, names = Path(script.__file__).read_text(), {}
    others = source[source.index("\nimport ") : source.index("from rl_utils")]
    exec(others + OUR_IMPORTS + more_imports + source[source.index("class Batch") : source.index(until)], names)
    return names


def test_rainbows_buffer_can_be_pasted_with_its_tree():
    more_imports = "from rl_utils.errors import UserError\nfrom rl_utils.hardware import to_numpy\n"
    buffer_class = paste(rainbow, "def convolutions", more_imports)["CompressedReplayBuffer"]
    space = Lamp.observation_space
    rb = buffer_class(9, space, Lamp.action_space, n_step=1, alpha=1, stack_axis=None)
    for reward in range(4):
        rb.add([space.sample()], [space.sample()], [0], [reward], [False])
    rb.update_priorities(range(4), [0, 1, 0, 3])
    assert rb.sample(4).rewards.flatten().tolist() == [1, 3, 3, 3]


@pytest.mark.slow
def test_each_dataloader_worker_draws_its_own_batches():
    space = Lamp.observation_space
    rb = dqn.CompressedReplayBuffer(200, space, Lamp.action_space, stack_axis=None, seed=0)
    for step in range(200):
        rb.add([np.full(space.shape, step)], [np.full(space.shape, step + 1)], [0], [step], [False])
    exec(blocks("docs/recipes.md", "python")[1], names := {"rb": rb})
    batches = list(itertools.islice(names["loader"], 4))
    assert len({tuple(batch.indices.tolist()) for batch in batches}) == 4
    assert all(batch.observations[:, 0, 0].tolist() == batch.indices.tolist() for batch in batches)


class Plain(np.ndarray):
    """What the recipes would use without us."""

    def __new__(cls, shape, dtype, share=None):
        return np.zeros(shape, dtype).view(cls)

    @staticmethod
    def from_array(array, share):
        return array


@pytest.mark.slow
@pytest.mark.parametrize("number", range(2), ids=["dreamer", "drqv2"])
def test_a_compressed_array_recipe_gives_the_plain_result_in_less_memory(number, monkeypatch, capsys):
    code = blocks("docs/compressed-array.md", "python")[number].replace("STEPS = 10_000", "STEPS = 150")
    plain = re.sub(r"from rl_utils.compressed_array .*", "", code)
    results = []
    for source in (code, plain):
        monkeypatch.setitem(sys.modules, "recipe", module := types.ModuleType("recipe"))
        module.CompressedArray = Plain
        exec(source, vars(module))
        results.append(tuple(map(np.array, module.batch)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    ours, theirs = map(float, re.findall(r"([\d.]+) MB", capsys.readouterr().out))
    assert ours < theirs / 8


@pytest.mark.slow
def test_the_adapters_examples_make_compressed_buffers():
    sb3, torchrl, tianshou = names = {}, {}, {}
    for code, defined in zip(blocks("docs/adapters.md", "python"), names, strict=True):
        exec(code, defined)
    assert sb3["images"].shape == (1_000_000, 1, 4, 84, 84) and sb3["images"].nbytes < 1e8
    assert torchrl["images"].eq(1).all() and 0 < torchrl["buffer"].storage.picture_nbytes < 1e8
    assert tianshou["buffer"].maxsize == 1_000_000


@pytest.mark.slow
def test_the_pasted_buffer_takes_the_place_of_sb3s_in_a_hand_written_loop():
    pasted = paste(dqn, until="def convolutions")
    loop = re.sub(r"from cleanrl_compressed.*\n", "", blocks("docs/recipes.md", "python")[0])
    loop = loop.replace("STEPS = 2000", "STEPS = 60").replace("100_000", "100")
    ours, theirs = (
        {"CompressedReplayBuffer": pasted["CompressedReplayBuffer"]},
        {"CompressedReplayBuffer": ReplayBuffer},
    )
    for names in (ours, theirs):  # the same draws make the same run
        torch.manual_seed(0)
        np.random.seed(0)
        exec(loop, names)
    assert theirs["rb"].dones.any() and ours["rb"].nbytes < theirs["rb"].observations.nbytes / 20
    torch.testing.assert_close(ours["q_network"].state_dict(), theirs["q_network"].state_dict())


def test_the_pasted_buffer_takes_the_calls_of_cleanrls_dqn():
    """CleanRL's buffer is a copy of SB3's. Its loop passes a dict of infos from a Gymnasium vector env."""
    envs = gym.vector.SyncVectorEnv([lambda: gym.wrappers.FrameStackObservation(Lamp(), 4)])
    spaces = envs.single_observation_space, envs.single_action_space
    ours = paste(dqn, until="def convolutions")["CompressedReplayBuffer"](100, *spaces, "cpu")
    theirs = ReplayBuffer(100, *spaces, "cpu", handle_timeout_termination=False)
    obs, _ = envs.reset(seed=0)
    for _ in range(30):
        actions = envs.action_space.sample()
        next_obs, rewards, terminations, _, infos = envs.step(actions)
        for rb in (ours, theirs):
            rb.add(obs, next_obs, actions, rewards, terminations, infos)
        obs = next_obs
    batches = []
    for rb in (ours, theirs):
        np.random.seed(0)
        batches.append(rb.sample(32))
    for field in ("observations", "actions", "next_observations", "dones", "rewards"):
        assert getattr(batches[0], field).equal(getattr(batches[1], field)), field


@pytest.mark.slow
def test_another_pixel_env():
    source = Path(dqn.__file__).read_text()
    old = source[source.index("def make_env") : source.index("class Batch")]
    Path("pixels.py").write_text(source.replace(old, blocks("docs/recipes.md", "python")[2]))
    flags = "--env-id CartPole-v1 --frame-stack 4 --total-timesteps 300 --buffer-size 300 --learning-starts 280"
    main(import_script(Path("pixels.py").resolve()), *flags.split(), "--eval-episodes", 1, "--run-dir", "run")
    assert scalars("run", "buffer/megabytes")[0][1] < scalars("run", "buffer/uncompressed_megabytes")[0][1] / 50
    assert scalars("run", "eval/mean_return")[0][1] > 7


@pytest.mark.slow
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
    policy = load_policy("run", script="walk.py")
    assert policy(policy.make_env().reset()[0]) in (0, 1)


def test_the_reference_is_current_and_has_every_public_name():
    maker = runpy.run_path(ROOT / "docs/make_reference.py")
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert page == maker["render"](), "run `python docs/make_reference.py`"
    exports = {module: maker["load"](module).exports for module in maker["public_modules"]()}
    assert [name for module, names in exports.items() for name in names if f"## `{name}`" not in page] == []
