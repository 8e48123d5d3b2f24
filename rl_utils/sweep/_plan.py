"""A sweep's flags, and the trials that they stand for."""

import hashlib
import importlib.util
import itertools
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import tyro

from rl_utils import cli
from rl_utils._env_boundary import build_env
from rl_utils._flag_types import check_values, flag_hints, flag_name
from rl_utils._released import bind_flags
from rl_utils.errors import UserError
from rl_utils.flags import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

OUR_SCRIPTS = Path(__file__).parents[2] / "cleanrl_compressed"
_OWN_FLAGS = {"seed": "--seeds", "run_dir": "--sweep-dir", "resume": "--sweep-dir", "evaluate": "the script itself"}


@dataclass
class SweepArgs:
    """Run a script over seeds, envs and a grid of flags on Ray Tune. Flags after `--` go to every trial."""

    script: tyro.conf.Positional[str]
    """a script's file, or the name of one of ours, such as dqn_atari_compressed"""
    seeds: tuple[int, ...] = (1,)
    """each setting runs once with each seed"""
    env_ids: tuple[str, ...] = ()
    """the envs; by default the script's own"""
    grid: tuple[str, ...] = ()
    """flags and their values, as in: learning-rate=1e-4,3e-4 n-step=1,3"""
    sweep_dir: str | None = None
    """the sweep's folder, on a shared disk if there is a cluster; the same command again resumes the sweep in it"""
    stop_return: float | None = None
    """stop a trial at its first evaluation with this score"""
    stop_steps: PositiveInt | None = None
    """stop a trial at its first evaluation after this many steps, without shortening its schedules"""
    asha: bool = False
    """prune with ASHA: at each rung, only the best third of the trials go on"""
    grace_steps: PositiveInt | None = None
    """ASHA's first rung, each later one three times as far; by default a ninth of the run"""
    address: str | None = None
    """a Ray cluster's address; by default a private Ray is started on this machine"""
    cpus: PositiveFloat = 1
    """CPUs for each trial"""
    gpus: NonNegativeFloat = 0
    """GPUs for each trial; a fraction lets trials share one"""
    memory_gb: NonNegativeFloat = 0
    """memory to reserve for each trial"""
    max_failures: NonNegativeInt = 3
    """how often a trial may die and continue from its checkpoint"""


@dataclass(frozen=True)
class Trial:
    env_id: str
    setting: str  # its values of the grid, for the table
    seed: int
    argv: tuple[str, ...]
    total_steps: int


def find_script(name: str) -> Path:
    for path in (
        Path(name).expanduser(),
        OUR_SCRIPTS / (name.removeprefix("cleanrl_compressed.").removesuffix(".py") + ".py"),
    ):
        if path.is_file():
            return path.resolve()
    known = ", ".join(path.stem for path in sorted(OUR_SCRIPTS.glob("[!_]*.py")))
    raise UserError(f"there is no script {name!r}: give a file, or one of {known}")


def import_script(path: Path) -> ModuleType:
    name = f"_swept_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    if spec is None:
        raise UserError(f"{path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if missing := [needed for needed in ("Args", "make_env", "evaluate", "train") if not hasattr(module, needed)]:
        raise UserError(f"{path} cannot be swept: it has no {missing[0]}")
    return module


def _axis(entry: str, script: ModuleType) -> list[tuple[str, list[str]]]:
    """For each value of a `name=a,b` entry, its label and its command-line words."""
    flag, _, values = entry.partition("=")
    name = flag.lstrip("-").replace("-", "_")
    if not all(values.split(",")):
        raise UserError(f"--grid takes entries such as learning-rate=1e-4,3e-4, not {entry!r}")
    if name in _OWN_FLAGS or name not in flag_hints(script.Args):
        raise UserError(f"--grid {flag}: " + (f"use {_OWN_FLAGS[name]}" if name in _OWN_FLAGS else "no such flag"))
    switches = (
        {"true": [flag_name(name)], "false": [flag_name(f"no_{name}")]} if flag_hints(script.Args)[name] is bool else {}
    )
    return [(f"{flag}={value}", switches.get(value.lower(), [flag_name(name), value])) for value in values.split(",")]


def plan(sweep: SweepArgs, script: ModuleType, shared_flags: list[str]) -> list[Trial]:
    """Every trial, with its flags and env checked here, so that a typo does not surface on a worker an hour later."""
    check_values(sweep)
    if clashes := vars(cli.parse(script.Args, shared_flags))["_typed"] & _OWN_FLAGS.keys():
        name = min(clashes)
        raise UserError(f"{flag_name(name)} cannot go to every trial: use {_OWN_FLAGS[name]}")
    trials, checked_envs = [], {""}  # an imitation script takes its env from the data
    envs = [["--env-id", env_id] for env_id in dict.fromkeys(sweep.env_ids)] or [[]]
    axes = [_axis(entry, script) for entry in sweep.grid]
    for env, values, seed in itertools.product(envs, itertools.product(*axes), dict.fromkeys(sweep.seeds)):
        argv = [*shared_flags, *env, *(word for _, words in values for word in words), "--seed", str(seed)]
        args = cli.parse(script.Args, argv)
        args.check()
        if args.eval_episodes == 0:
            raise UserError("a sweep compares evaluations, so --eval-episodes must be 1 or more")
        if args.env_id not in checked_envs:
            build_env(bind_flags(script.make_env, args), args.env_id).close()
            checked_envs.add(args.env_id)
        setting = " ".join(label for label, _ in values)
        trials.append(Trial(args.env_id, setting, seed, tuple(argv), args.schedule()[0]))
    if not trials:
        raise UserError("--seeds needs at least one seed")
    if sweep.asha and len({trial.env_id for trial in trials}) > 1:
        raise UserError("--asha would rank scores of different envs against each other: sweep one env at a time")
    return trials
