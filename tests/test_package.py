import ast
import importlib
import inspect
import re
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, SCRIPTS, anyppo, cql, dqn, drqv2, il, ppo, python, rainbow, scripts_with, small, weights


@pytest.mark.slow
def test_the_wheel_trains_outside_the_checkout():
    for name in ("cleanrl_compressed", "rl_utils"):
        shutil.copytree(ROOT / name, Path("source", name), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", *Path("dist").glob("*.whl"))
    sources = {path.relative_to("source") for path in Path("source").glob("[cr]*/**/*.py")}
    assert sources == {path.relative_to("site") for path in Path("site").rglob("*.py")}

    table_flags = "--env-id", "CartPole-v1", "--steps", 20, "--methods", "none"
    with Path("site/cleanrl_compressed/dqn_atari_compressed.py").open("a") as installed:
        installed.write("# installed\n")
    python("-m", "cleanrl_compressed.dqn_atari_compressed", *small(dqn), "--run-dir", "run", env={"PYTHONPATH": "site"})
    assert "Pick --" in python("-m", "rl_utils.codec_table", *table_flags, env={"PYTHONPATH": "site"}).stdout
    assert Path("run/dqn_atari_compressed.py").read_text().endswith("# installed\n") and weights("run").isfinite().all()


@pytest.mark.parametrize("name", SCRIPTS)
def test_scripts_have_one_order_and_one_evaluate_signature(name):
    tree = ast.parse(inspect.getsource(SCRIPTS[name]))
    names = [node.name for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
    buffer = next(name for name in names if name.startswith("Compressed"))
    landmarks = ["Args", "make_env", "env_maker", buffer, "make_model", "act", "evaluate", "train"]
    assert [name for name in names if name in landmarks] == landmarks
    assert names[-1] == "train"
    assert not {"play", "play_games"} & set(names)
    assert " ".join(inspect.signature(SCRIPTS[name].evaluate).parameters).startswith(
        "model_path make_env env_id eval_episodes run_name Model device capture_video"
    )


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_uses_every_flag_that_it_declares(name):
    script = SCRIPTS[name]
    source, declared = inspect.getsource(script), vars(script.Args)["__annotations__"]
    read_by_run = {"exp_name", "preset", "total_timesteps", "eval_frequency", "checkpoint_frequency", "epochs"}
    read_by_run |= {"eval_episodes", "seed"}  # PPO takes `run.seed`, which differs between ranks.
    for flag in declared.keys() - read_by_run - set(script.Args.env_flags):
        if "ClassVar" not in str(declared[flag]):
            assert re.search(rf"\bargs\.{flag}\b", source), flag


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_holds_nothing_that_it_does_not_use(name):
    tree = ast.parse(inspect.getsource(SCRIPTS[name]))
    defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    used |= {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    called_by_the_library = {"forward", "make_model", "frames_per_step", "nbytes", "uncompressed_nbytes", "state_dict"}
    called_by_the_library |= {"load_state_dict", "_rows_of_a_column"}
    in_the_manual = {"steps", "get", "observation_nbytes"}
    unused = defined - used - called_by_the_library - in_the_manual
    assert {name for name in unused if not name.startswith("__")} == set()


def is_the_same(name, *owners):
    return len({inspect.getsource(getattr(owner, name)) for owner in owners}) == 1


def test_repeated_code_is_identical():
    assert is_the_same("epsilon_greedy", *(SCRIPTS[name] for name in scripts_with("epsilon_greedy")))
    for name in ("act", "evaluate"):
        assert is_the_same(name, dqn, il, cql)
    for name in ("make_env", "env_maker"):
        assert is_the_same(name, il, cql)
        assert is_the_same(name, dqn, ppo)
    assert is_the_same("convolutions", dqn, rainbow)
    assert is_the_same("convolutions", ppo, anyppo)
    assert str(dqn.make_env("PongNoFrameskip-v4")) == str(rainbow.make_env("PongNoFrameskip-v4"))


def test_the_replay_buffers_differ_only_where_the_algorithms_do():
    of_dqn, of_drqv2, of_rainbow = (script.CompressedReplayBuffer for script in (dqn, drqv2, rainbow))
    for name in ("_checked", "add", "sample", "get", "_n_step_returns"):
        assert is_the_same(name, of_dqn, of_drqv2)
    for name in ("_checked", "steps"):
        assert is_the_same(name, of_dqn, of_rainbow)
    lines = [inspect.getsource(buffer._n_step_returns).splitlines() for buffer in (of_dqn, of_rainbow)]
    assert ["np.float64" in other for one, other in zip(*lines, strict=True) if one != other] == [True]


def test_no_private_file_lies_loose():
    assert [path.name for path in sorted((ROOT / "rl_utils").glob("_*.py"))] == ["__init__.py", "_version.py"]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_imports_only_public_names(name):
    imports = [node for node in ast.parse(inspect.getsource(SCRIPTS[name])).body if isinstance(node, ast.ImportFrom)]
    for node in (node for node in imports if node.module.startswith("rl_utils.")):
        assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)
