"""Which runs are seeds of one experiment, and what to call each experiment."""

import functools
import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_utils.flags import saved_args
from rl_utils.report._code import differ_in_code, notes_on_code
from rl_utils.report._runs import LeftOut, Result
from rl_utils.scripts import OUR_SCRIPTS
from rl_utils.sweep.planning import import_script

# Entries of args.json that are no flags, and the flags that tell the runs of a group apart.
_NO_SETTINGS = {
    *("format_version", "written_by", "defaults", "pushed", "algorithm", "script"),
    *("env_id", "env_kwargs", "seed"),
}

# Flags that change neither what is learned nor what a score means. Any other flag splits groups, so one that a
# user adds is never pooled over by mistake. Flags such as `eval_epsilon` do change a score's meaning.
_HARMLESS = {
    *("device", "cuda", "torch_deterministic", "async_envs", "compile", "cudagraphs", "compression"),
    *("exp_name", "run_dir", "checkpoint_frequency", "save_model", "save_dataset", "dataset_steps", "log_dataset"),
    *("track", "wandb_project_name", "wandb_entity", "upload_model", "hf_entity", "hf_private"),
    *("eval_frequency", "eval_episodes", "eval_num_envs", "capture_video"),
    "preset",  # It only sets other flags, and those are saved.
}

_UNRECORDED = "unrecorded"
_USUAL = "usual"  # for a flag whose usual value depends on the env


@dataclass
class Group:
    """The runs of one script with the same settings."""

    algorithm: str
    script: str
    settings: dict[str, str]
    runs: dict[str, list[Result]] = field(default_factory=dict)
    """For each env, one run for each seed."""
    name: str = ""

    def all_runs(self) -> list[Result]:
        return [run for seeds in self.runs.values() for run in seeds]


@dataclass
class Grouping:
    groups: list[Group] = field(default_factory=list)
    repeats: list[LeftOut] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was pooled although it is not quite alike."""


def group_runs(results: list[Result], split_by: Collection[str] = (), ignore: Collection[str] = ()) -> Grouping:
    """`split_by` names harmless flags that should split groups all the same, and `ignore` those that should not."""
    by_script = defaultdict(list)
    for result in results:
        by_script[result.flags["algorithm"], str(result.flags.get("script") or "")].append(result)

    grouping = Grouping()
    algorithms = [algorithm for algorithm, _ in by_script]
    for (algorithm, script), runs in sorted(by_script.items()):
        # A user's edited copy of a script has the same algorithm, under another file name.
        title = algorithm if algorithms.count(algorithm) == 1 else f"{algorithm} ({Path(script).stem or 'no script'})"
        names = {name for run in runs for name in run.flags} - _NO_SETTINGS
        names -= (_HARMLESS - set(split_by)) | set(ignore)
        assumed = _values_for_older_runs(runs, sorted(names), title, grouping.notes)

        by_env = {name for run in runs for name in _set_by_env(run)}
        alike = defaultdict(list)
        for run in runs:
            texts = assumed | {name: _text(value) for name, value in run.flags.items() if name in names}
            values = tuple(_setting(run, name, texts[name], by_env) for name in sorted(names))
            alike[values].append(run)

        groups: dict[tuple[str, ...], Group] = {}
        for values, same_flags in alike.items():
            # An ablation is often made by editing the code. Then only its --exp-name says which runs go together.
            by_name = differ_in_code(same_flags) and "exp_name" not in ignore
            by_name = by_name and len({_text(run.flags.get("exp_name")) for run in same_flags}) > 1
            for run in same_flags:
                settings = dict(zip(sorted(names), values, strict=True))
                if by_name:
                    settings["exp_name"] = _text(run.flags.get("exp_name"))
                group = groups.setdefault(tuple(settings.values()), Group(algorithm, script, settings))
                if repeat := _add(group, run):
                    grouping.repeats.append(repeat)

        ordered = [groups[key] for key in sorted(groups, key=lambda values: [_rank(value) for value in values])]
        _name(ordered, title)
        for group in ordered:
            # A fixed order makes the seeded bootstrap give the same result however the folders are named.
            group.runs = {env: sorted(group.runs[env], key=lambda run: run.seed) for env in sorted(group.runs)}
            grouping.notes += _differences_within(group, ignore)
        grouping.groups += ordered
    return grouping


def _text(value: Any) -> str:
    """A flag's value, written so that equal values are equal text: 10 and 10.0 are one setting."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_text, value)) + "]"
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True, default=str)
    return str(value)


def _setting(run: Result, name: str, text: str, by_env: set[str]) -> str:
    """Runs that each have their env's own value of a flag are one experiment."""
    return _USUAL if name in by_env and text == _text(_usual_values(run).get(name)) else text


def _departures(group: Group) -> set[str]:
    """The settings in which any of its runs departs from its preset or its script's defaults."""
    found = set()
    for run in group.all_runs():
        usual = _usual_values(run)
        if not run.has_length_flag:
            usual.pop("total_timesteps", None)
        found |= {name for name in usual.keys() & run.flags.keys() if _text(run.flags[name]) != _text(usual[name])}
    return found


def _rank(text: str) -> tuple[int, float, str]:
    """Sorts numbers by size, and before other values."""
    try:
        return 0, float(text), text
    except ValueError:
        return 1, 0.0, text


def _values_for_older_runs(runs: list[Result], names: list[str], title: str, notes: list[str]) -> dict[str, str]:
    """For each flag that some of the runs lack, the value that they count as having."""
    assumed = {}
    for name in names:
        having = [run for run in runs if name in run.flags]
        if len(having) == len(runs):
            continue
        # A flag that a script gains has the earlier behaviour as its default. A resumed run relies on that too.
        declared = {_text(found[name]) for found in map(_plain_defaults, having) if name in found}
        used = {_text(run.flags[name]) for run in having}
        if len(declared) == 1:
            assumed[name] = declared.pop()
        elif len(used) == 1 and not differ_in_code(runs):  # A flag that comes with an edit is likely an ablation's.
            assumed[name] = used.pop()
            notes.append(f"{title}: runs that do not record {name} are pooled with those that have {assumed[name]}.")
        else:
            assumed[name] = _UNRECORDED
    return assumed


def _add(group: Group, run: Result) -> LeftOut | None:
    """Add a run, unless the group has its seed. A seed that the same code runs again is no new evidence."""
    seeds = group.runs.setdefault(run.env, [])
    for other in seeds:
        if other.seed == run.seed and not differ_in_code([run, other]):
            is_copy = run.status.get("id") == other.status.get("id")
            what = "a copy of" if is_copy else "the same settings and seed as"
            return LeftOut(run.folder, f"counted once: {what} {other.folder}")
    seeds.append(run)
    return None


def _name(groups: list[Group], title: str) -> None:
    """Name each group of one script by the settings in which it departs from the usual, or from the others."""
    # A preset sets a dozen flags at once, and its name says more than a list of them would.
    by_preset = defaultdict(list)
    for group in groups:
        presets = {_text(run.flags.get("preset")) for run in group.all_runs()}
        by_preset[presets.pop() if len(presets) == 1 else "None"].append(group)

    for preset, alike in by_preset.items():
        names = dict.fromkeys(name for group in alike for name in group.settings)
        for group in alike:
            departures = _departures(group)
            words = [title]
            if preset != "None" and (len(by_preset) > 1 or "preset" in departures):
                words.append(f"preset={preset}")
            differing = {name for name in names if len({other.settings.get(name) for other in alike}) > 1}
            own = [f"{name}={value}" for name, value in group.settings.items() if name in departures | differing]
            group.name = " ".join([*words, *own])


def _differences_within(group: Group, ignored: Iterable[str]) -> list[str]:
    runs = group.all_runs()
    notes = []
    for name in dict.fromkeys(["eval_episodes", *ignored]):
        values = sorted({_text(run.flags[name]) for run in runs if name in run.flags}, key=_rank)
        if len(values) > 1:
            notes.append(f"{group.name} pools runs that differ in {name}: {', '.join(values)}.")
    notes += notes_on_code(group.name, runs)
    for env, seeds in group.runs.items():
        if len({run.steps for run in seeds}) > 1:
            notes.append(f"{group.name} on {env}: a rule for stopping ended the seeds at different steps.")
    return notes


# ---- The defaults of a run's flags. A report never runs code that it finds in a run folder. ----


def _plain_defaults(result: Result) -> dict[str, Any]:
    """The plain defaults in the `Args` of a run's script."""
    return _saved_defaults(result).get("plain", {})


def _usual_values(result: Result) -> dict[str, Any]:
    """What the run's flags would be if only its env and its preset had been given."""
    return _plain_defaults(result) | _saved_defaults(result).get("preset", {})


def _set_by_env(result: Result) -> set[str]:
    """The flags whose usual value depends on the env."""
    return set(_saved_defaults(result).get("by_env", ()))


def _saved_defaults(result: Result) -> dict[str, Any]:
    """The defaults that the run saved. If it has none, those of the installed script with its script's name."""
    if "defaults" in result.flags:
        return result.flags["defaults"]
    args_class = _installed_args(result.script_name)
    return saved_args.defaults(args_class, result.flags.get("env_id"), result.flags.get("preset")) if args_class else {}


@functools.cache
def _installed_args(script_name: str) -> Any:
    path = OUR_SCRIPTS / script_name
    return import_script(path).Args if path.is_file() and not script_name.startswith("_") else None
