"""A sweep's flags, and the trials that they stand for."""

import copy
import itertools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, NamedTuple

import tyro

from rl_utils import cli
from rl_utils.envs.guard import build_env
from rl_utils.errors import UserError
from rl_utils.flags import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from rl_utils.flags.hints import Rule, at_most, check_values, flag_hints, flag_name, hint_parts
from rl_utils.flags.keywords import env_name, format_keywords
from rl_utils.scripts import OUR_SCRIPTS, import_file
from rl_utils.sweep.suites import SUITES

_OWN_FLAGS = {"seed": "--seeds", "run_dir": "--sweep-dir", "resume": "--sweep-dir", "evaluate": "the script itself"}
_RAY_FLAGS = (
    *("stop_return", "stop_steps", "asha", "grace_steps"),
    *("address", "cpus", "gpus", "memory_gb", "max_failures"),
)
_MOST_TRIALS = 10_000

# Ray counts resources in ten-thousandths, and lets trials share a GPU only if each takes less than a whole one.
_Cpus = Annotated[PositiveFloat, Rule("0.0001 or more", lambda value: value >= 1e-4), at_most(4096)]
_Gpus = Annotated[
    NonNegativeFloat,
    Rule("a whole number, or between 0.0001 and 1", lambda value: value % 1 == 0 or 1e-4 <= value < 1),
    at_most(256),
]
_Steps = Annotated[PositiveInt, at_most(10**15)]
_Suite = Annotated[str, Rule(f"one of {', '.join(SUITES)}", lambda name: name in SUITES)]
_Score = Annotated[float, Rule("a number", lambda value: not math.isnan(value))]


@dataclass
class SweepArgs:
    """Run a script over seeds, envs and a grid of flags. Flags after `--` go to every trial."""

    script: tyro.conf.Positional[str]
    """a script's file, or the name of one of ours, such as dqn_atari_compressed"""
    seeds: tuple[int, ...] = (1,)
    """each setting runs once with each seed"""
    env_ids: tuple[str, ...] = ()
    """the envs; by default the script's own"""
    suite: _Suite | None = None
    """add a benchmark's envs: atari57, atari100k or mujoco; this sets neither a preset nor the number of steps"""
    grid: tuple[str, ...] = ()
    """flags and their values, as in: learning-rate=1e-4,3e-4 n-step=1,3 env-kwargs=size=5,size=7"""
    sweep_dir: str | None = None
    """the sweep's folder, on a shared disk if there is a cluster; the same command again resumes the sweep in it"""
    print_commands: bool = False
    """do not start Ray: print one shell command for each trial, for a Slurm array or GNU parallel"""
    stop_return: _Score | None = None
    """stop a trial at its first evaluation with this score"""
    stop_steps: _Steps | None = None
    """stop a trial at its first evaluation after this many steps, without shortening its schedules"""
    asha: bool = False
    """prune with ASHA: at each rung, only the best third of the trials go on"""
    grace_steps: _Steps | None = None
    """ASHA's first rung, each later one three times as far; by default a ninth of the run"""
    address: str | None = None
    """a Ray cluster's address; by default a private Ray is started on this machine"""
    cpus: _Cpus = 1
    """CPUs for each trial"""
    gpus: _Gpus = 0
    """GPUs for each trial; a fraction lets trials share one"""
    memory_gb: Annotated[NonNegativeFloat, at_most(100_000)] = 0
    """memory to reserve for each trial"""
    max_failures: Annotated[NonNegativeInt, at_most(1_000_000)] = 3
    """how often a trial may die and continue from its checkpoint"""


@dataclass(frozen=True)
class Trial:
    env: str  # as `env_name` gives it
    setting: str  # its values of the grid, for the table
    seed: int
    argv: tuple[str, ...]
    total_steps: int


class _Choice(NamedTuple):
    """One value of one flag of the grid."""

    label: str
    words: list[str]


def find_script(name: str) -> Path:
    """A script's file, from its path or from the name of one of ours."""
    stem = name.removeprefix("cleanrl_compressed.").removesuffix(".py")
    for path in (Path(name).expanduser(), OUR_SCRIPTS / f"{stem}.py"):
        if path.is_file():
            return path.resolve()
    known = ", ".join(path.stem for path in sorted(OUR_SCRIPTS.glob("[!_]*.py")))
    raise UserError(f"there is no script {name!r}: give a file, or one of {known}")


def import_script(path: Path) -> ModuleType:
    module = import_file(path)
    for needed in ("Args", "env_maker" if hasattr(module, "env_maker") else "make_env", "train"):
        if not hasattr(module, needed):
            raise UserError(f"{path} cannot be swept: it has no {needed}")
    return module


def plan(sweep: SweepArgs, script: ModuleType, shared_flags: list[str]) -> list[Trial]:
    """Every trial, with its flags and env checked here, so that a typo does not surface on a worker an hour later."""
    check_values(sweep)
    for name in _RAY_FLAGS:
        if sweep.print_commands and getattr(sweep, name) != getattr(SweepArgs, name):
            raise UserError(f"{flag_name(name)} is for Ray, and would have no effect with --print-commands")
    shared = cli.parse(script.Args, shared_flags)
    typed = vars(shared)["_typed"]
    for name, instead in _OWN_FLAGS.items():
        if name in typed:
            raise UserError(f"{flag_name(name)} cannot go to every trial: use {instead}")

    for env_id in SUITES.keys() & sweep.env_ids:
        raise UserError(f"--env-ids: {env_id} is a suite, so give it as --suite {env_id}")
    suite = SUITES[sweep.suite] if sweep.suite else ()
    envs = [["--env-id", env_id] for env_id in dict.fromkeys([*suite, *sweep.env_ids])] or [[]]
    axes = [_axis(entry, script) for entry in sweep.grid]
    seeds = list(dict.fromkeys(sweep.seeds))
    count = len(envs) * math.prod(map(len, axes)) * len(seeds)
    if count == 0:
        raise UserError("--seeds needs at least one seed")
    if count > _MOST_TRIALS:
        raise UserError(f"the envs, --grid and --seeds make {count:,} trials, and a sweep takes {_MOST_TRIALS:,}")

    trials: list[Trial] = []
    checked_envs = set()
    for env, choices in itertools.product(envs, itertools.product(*axes)):
        # Parsing is slow, so the seeds of a setting share it.
        argv = [*shared_flags, *env, *_grid_flags(choices, shared)]
        args = cli.parse(script.Args, [*argv, "--seed", str(seeds[0])])
        _check_trial(sweep, args)
        if not trials:
            _check_seeds(args, seeds)

        # Making 57 envs is slow too. A suite's ids are right, so its first env shows whether the script takes them.
        # Keyword arguments, such as a game's mode, may suit one env and not the next.
        env_kwargs = getattr(args, "env_kwargs", {})
        kind_of_env = sweep.suite if args.env_id in suite and not env_kwargs else args.env_id
        env_settings = repr([kind_of_env, *(getattr(args, name) for name in args.env_flags)])
        # An imitation script may have no env id yet, since it takes that from its data.
        if args.env_id and env_settings not in checked_envs:
            _check_env(script, args)
            checked_envs.add(env_settings)

        setting = " ".join(choice.label for choice in choices)
        total_steps, _ = args.schedule()
        name = env_name(args.env_id, env_kwargs)
        trials += [Trial(name, setting, seed, (*argv, "--seed", str(seed)), total_steps) for seed in seeds]
    if sweep.asha and len({trial.env for trial in trials}) > 1:
        raise UserError("--asha would rank scores of different envs against each other: sweep one env at a time")
    return trials


def _axis(entry: str, script: ModuleType) -> list[_Choice]:
    """The choices in a `name=a,b` entry of the grid."""
    flag, _, listed = entry.partition("=")
    name = flag.lstrip("-").replace("-", "_")
    # A keyword's value may be a list, so there a comma starts a choice only if another NAME= follows.
    values = re.split(r",(?=\w+=)", listed) if name == "env_kwargs" else listed.split(",")
    hints = flag_hints(script.Args)
    if not all(values):
        raise UserError(f"--grid takes entries such as learning-rate=1e-4,3e-4, not {entry!r}")
    if name == "env_kwargs" and any(re.match(r"\w+=[^[({'\"]*,", value) for value in values):
        raise UserError(f"--grid {entry} is ambiguous: write size=5,size=7 for two trials, or size=[5,7] for one list")
    if name in _OWN_FLAGS:
        raise UserError(f"--grid {flag}: use {_OWN_FLAGS[name]}")
    if name not in hints:
        raise UserError(f"--grid {flag}: no such flag")

    is_switch = bool in hint_parts(hints[name]) and type(None) not in hint_parts(hints[name])
    choices = []
    for value in values:
        if is_switch and value.lower() in ("true", "false"):  # A switch takes no value.
            words = [flag_name(name if value.lower() == "true" else f"no_{name}")]
        else:
            words = [flag_name(name), value]
        choices.append(_Choice(f"{flag}={value}", words))
    return choices


def _grid_flags(choices: tuple[_Choice, ...], shared: Any) -> list[str]:
    """A flag that is given twice keeps only its last value, so all the env's keyword arguments go into one."""
    words, keywords = [], []
    for choice in choices:
        if choice.words[0] == "--env-kwargs":
            keywords += choice.words[1:]
        else:
            words += choice.words
    return [*words, "--env-kwargs", *format_keywords(shared.env_kwargs), *keywords] if keywords else words


def _check_trial(sweep: SweepArgs, args: Any) -> None:
    args.check()
    if args.eval_episodes == 0:
        raise UserError("a sweep compares evaluations, so --eval-episodes must be 1 or more")
    if args.device.startswith("cuda") and sweep.gpus == 0 and not sweep.print_commands:
        raise UserError(f"--device {args.device} needs --gpus: a trial sees only the GPUs that it is given")


def _check_seeds(args: Any, seeds: list[int]) -> None:
    seeded = copy.copy(args)
    for seed in seeds:
        seeded.seed = seed
        check_values(seeded)


def _check_env(script: ModuleType, args: Any) -> None:
    """Make the env once: with the script's `env_maker`, or with a `make_env` that needs none of the flags."""
    if hasattr(script, "env_maker"):
        build_env(script.env_maker(args), args.env_id).close()
    elif not args.env_settings():
        build_env(script.make_env, args.env_id).close()
