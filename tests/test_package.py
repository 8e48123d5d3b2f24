import ast
import importlib
import inspect
import re
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, SCRIPTS, cql, dqn, drqv2, il, python, scripts_with, small, weights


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
    landmarks = ["Args", "make_env", "env_maker", "Batch", buffer, "evaluate", "play", "train"]
    assert [name for name in names if name in landmarks] == landmarks and names[-1] == "train"
    assert " ".join(inspect.signature(SCRIPTS[name].evaluate).parameters).startswith(
        "model_path make_env env_id eval_episodes run_name Model device capture_video"
    )


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_uses_every_flag_that_it_declares(name):
    script = SCRIPTS[name]
    source, declared = inspect.getsource(script), vars(script.Args)["__annotations__"]
    read_by_run = {"exp_name", "preset", "total_timesteps", "eval_frequency", "checkpoint_frequency", "epochs"}
    for flag in declared.keys() - read_by_run - set(script.Args.env_flags):
        if "ClassVar" not in str(declared[flag]):
            assert re.search(rf"\bargs\.{flag}\b", source), flag


def test_repeated_code_is_identical():
    assert len({inspect.getsource(SCRIPTS[name].epsilon_greedy) for name in scripts_with("epsilon_greedy")}) == 1
    for name in ("QNetwork", "play_games", "evaluate"):
        assert inspect.getsource(getattr(dqn, name)) == inspect.getsource(getattr(il, name))
    for name in ("make_env", "env_maker", "Batch", "CompressedDataset", "play_games"):
        assert inspect.getsource(getattr(cql, name)) == inspect.getsource(getattr(il, name))
    for name in ("add", "sample", "get"):
        assert len({inspect.getsource(getattr(script.CompressedReplayBuffer, name)) for script in (dqn, drqv2)}) == 1
    learners = [SCRIPTS[name] for name in scripts_with("frame_skip") if name not in scripts_with("dataset")]
    assert len(learners) > 2 and len({str(script.make_env("PongNoFrameskip-v4")) for script in learners}) == 1


def test_no_private_file_lies_loose():
    assert [path.name for path in sorted((ROOT / "rl_utils").glob("_*.py"))] == ["__init__.py", "_version.py"]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_imports_only_public_names(name):
    imports = [node for node in ast.parse(inspect.getsource(SCRIPTS[name])).body if isinstance(node, ast.ImportFrom)]
    for node in (node for node in imports if node.module.startswith("rl_utils.")):
        assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)
