import ast
import importlib
import inspect
import pkgutil
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, SCRIPTS, dqn, il, ppo, python, small, weights

import rl_utils


def test_the_wheel_trains_outside_the_checkout():
    for name in ("cleanrl_compressed", "rl_utils"):
        shutil.copytree(ROOT / name, Path("source", name), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", *Path("dist").glob("*.whl"))
    sources = {path.relative_to("source") for path in Path("source").glob("[cr]*/**/*.py")}
    assert sources == {path.relative_to("site") for path in Path("site").rglob("*.py")}

    with Path("site/cleanrl_compressed/dqn_atari_compressed.py").open("a") as installed:
        installed.write("# installed\n")
    python("-m", "cleanrl_compressed.dqn_atari_compressed", *small(dqn), "--run-dir", "run", env={"PYTHONPATH": "site"})
    assert Path("run/dqn_atari_compressed.py").read_text().endswith("# installed\n") and weights("run").isfinite().all()


@pytest.mark.parametrize("name", SCRIPTS)
def test_scripts_have_one_order_and_one_evaluate_signature(name):
    tree = ast.parse(inspect.getsource(SCRIPTS[name]))
    names = [node.name for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
    assert names[:3] == ["Args", "make_env", "Batch"] and names[3].startswith("Compressed") and names[-1] == "train"
    assert " ".join(inspect.signature(SCRIPTS[name].evaluate).parameters).startswith(
        "model_path make_env env_id eval_episodes run_name Model device capture_video"
    )


def test_repeated_code_is_identical():
    for name in ("QNetwork", "epsilon_greedy", "evaluate"):
        assert inspect.getsource(getattr(dqn, name)) == inspect.getsource(getattr(il, name))
    assert str(dqn.make_env("PongNoFrameskip-v4")) == str(ppo.make_env("PongNoFrameskip-v4"))


def test_no_script_is_imported_by_another_or_by_rl_utils():
    for path in (*ROOT.glob("cleanrl_compressed/*.py"), *ROOT.glob("rl_utils/**/*.py")):
        imports = [
            node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        assert not any("cleanrl_compressed" in ast.unparse(node) for node in imports), path


@pytest.mark.parametrize("name", [info.name for info in pkgutil.iter_modules(rl_utils.__path__) if info.name[0] != "_"])
def test_all_lists_what_a_module_makes_public(name):
    module = importlib.import_module(f"rl_utils.{name}")
    own = {key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__}
    assert {key for key in own if key[0] != "_"} <= set(module.__all__) <= set(vars(module))
