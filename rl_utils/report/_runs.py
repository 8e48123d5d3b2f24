"""Finding run folders, and reading each one's result: from `args.json` and `status.json`, or from CleanRL's events."""

import fnmatch
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rl_utils._files.run_folder import CHECKPOINT, EVENTS, STATUS, read_status
from rl_utils.errors import UserError, one_line
from rl_utils.flags import saved_args
from rl_utils.flags.keywords import env_name
from rl_utils.report import _cleanrl
from rl_utils.report._atari import plain_id
from rl_utils.sweep import records as sweep_record

# Any of these marks a folder as a run's, even one that has lost the others.
_RUN_FILES = {saved_args.FILE, STATUS, CHECKPOINT}


@dataclass
class Result:
    """A run that has ended and has a final score."""

    folder: Path
    flags: dict[str, Any]
    """All of `args.json`, with the run's real length, its number of ranks, and its sweep's rules for stopping."""
    status: dict[str, Any]
    evaluations: list[tuple[int, float]]
    """The step and the mean return of each evaluation."""
    has_length_flag: bool
    """False if `--total-timesteps` was left empty, so that other flags gave the run's length."""

    @property
    def env_id(self) -> str:
        return plain_id(self.flags["env_id"])

    @property
    def env(self) -> str:
        """The id with any keyword arguments. They make it another env, to which no published score applies."""
        return env_name(self.env_id, self.flags["env_kwargs"])

    @property
    def script_name(self) -> str:
        return Path(str(self.flags.get("script"))).name

    @property
    def seed(self) -> int:
        return self.flags["seed"]

    @property
    def steps(self) -> int:
        return self.evaluations[-1][0]

    @property
    def final(self) -> float:
        return self.evaluations[-1][1]

    @property
    def best(self) -> float:
        return max(score for _, score in self.evaluations)

    @property
    def success_rate(self) -> float | None:
        """That of the final evaluation. None if the env reports no success."""
        rate = self.at_final_evaluation("success_rates")
        return rate if isinstance(rate, int | float) and 0 <= rate <= 1 else None

    def recorded(self, name: str) -> list[str]:
        """One of the status's lists of versions, such as `git_commits`."""
        versions = self.status.get(name)
        return list(map(str, versions)) if isinstance(versions, list) else []

    def at_final_evaluation(self, name: str) -> Any:
        """The final value in one of the status's lists of (step, value), or None if it has no such list."""
        entries = self.status.get(name)
        for entry in entries if isinstance(entries, list) else []:
            if isinstance(entry, list) and len(entry) == 2 and entry[0] == self.steps:
                return entry[1]
        return None


class LeftOut(NamedTuple):
    folder: Path
    reason: str


def read_runs(places: Sequence[Path]) -> tuple[list[Result], list[LeftOut]]:
    """The results in and below these folders, and the runs that have none."""
    reader = _Reader()
    for place in places:
        if not place.exists():
            raise UserError(f"there is no folder {place}")
    for place in places:
        if place.is_dir():
            reader.search(place)
        elif place.name in (*_RUN_FILES, sweep_record.FILE) or place.match(EVENTS):
            reader.search(place.parent)
        else:  # A shell's `runs/*` also names the files that lie there.
            reader.left_out.append(LeftOut(place, "not a folder"))
    return reader.results, reader.left_out


class _Reader:
    def __init__(self) -> None:
        self.results: list[Result] = []
        self.left_out: list[LeftOut] = []
        self._visited: set[Path] = set()
        self._sweeps: dict[Path, dict[str, Any]] = {}

    def search(self, top: Path) -> None:
        for folder, files in self._walk(top):
            try:
                if sweep_record.FILE in files:
                    self._list_unstarted_trials(folder)
                if _RUN_FILES.intersection(files):
                    self._read(folder, *_read_own(folder, files))
                elif fnmatch.filter(files, EVENTS):
                    self._read(folder, *_cleanrl.read(folder))
            except UserError as error:
                self.left_out.append(LeftOut(folder, f"unreadable: {one_line(error)}"))

    def _walk(self, top: Path) -> Iterator[tuple[Path, list[str]]]:
        """Each folder that we have not seen yet, with the names of its files."""

        def note(error: OSError) -> None:
            self.left_out.append(LeftOut(Path(error.filename), f"unreadable: {error.strerror}"))

        for path, subfolders, files in os.walk(top, onerror=note, followlinks=True):
            folder = Path(path)
            real = folder.resolve()
            if real in self._visited:  # It was named twice, or a link leads to it, perhaps in a circle.
                subfolders.clear()
                continue
            self._visited.add(real)
            # Hidden folders hold what editors and version control keep, such as old copies of status.json.
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            yield folder, files

    def _sweep(self, folder: Path) -> dict[str, Any]:
        """A folder's `sweep.json`, which is read once for all of its trials."""
        real = folder.resolve()
        if real not in self._sweeps:
            self._sweeps[real] = sweep_record.read(folder)
        return self._sweeps[real]

    def _list_unstarted_trials(self, folder: Path) -> None:
        for index in range(len(self._sweep(folder)["trials"])):
            trial = sweep_record.trial_folder(folder, index)
            if not any((trial / name).exists() for name in _RUN_FILES):
                self.left_out.append(LeftOut(trial, "unfinished: this trial has not started"))

    def _read(self, folder: Path, flags: dict[str, Any], status: dict[str, Any]) -> None:
        if flags.get("env_kwargs") is None:
            flags["env_kwargs"] = {}
        _check_types(flags, saved_args.FILE, algorithm=str, env_id=str, env_kwargs=dict, seed=int)
        _check_types(status, STATUS, step=int, total=int, finished=bool)
        # A run can be extended, and imitation counts epochs. This is the length in every case.
        has_length_flag = flags.get("total_timesteps") is not None
        flags["total_timesteps"] = status["total"]
        flags["torchrun_ranks"] = _ranks(status)
        result = Result(folder, flags, status, _evaluations(status), has_length_flag)

        sweep, ended = self._sweep_of_trial(folder)
        for rule in ("stop_steps", "stop_return"):
            # The prefix keeps these apart from a script's own flags. Other runs have None, which is a value like any.
            flags[f"sweep_{rule}"] = sweep.get(rule)

        ended_by_sweep = ended and not status["finished"]
        reason = _cut_at_stop(result, sweep) if ended_by_sweep else _why_no_result(result)
        if reason:
            self.left_out.append(LeftOut(folder, reason))
        else:
            self.results.append(result)

    def _sweep_of_trial(self, folder: Path) -> tuple[dict[str, Any], bool]:
        """The sweep that a run belongs to, or nothing; and whether that sweep is done with it."""
        real = folder.resolve()
        match = re.fullmatch(r"trial-(\d+)", real.name)
        if not (match and (real.parent / sweep_record.FILE).is_file()):
            return {}, False
        sweep = self._sweep(real.parent)
        return sweep, int(match[1]) in sweep["ended"]


def _read_own(folder: Path, files: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    for name in (saved_args.FILE, STATUS):
        if name not in files:
            raise UserError(f"it has no {name}")
    return saved_args.read(folder), read_status(folder)


def _check_types(content: dict[str, Any], file: str, **types: type) -> None:
    for name, expected in types.items():
        if not isinstance(content.get(name), expected):
            raise UserError(f"its {file} has no valid {name}")


def _ranks(status: dict[str, Any]) -> Any:
    """Each rank adds its own envs to a batch, so their number is a setting. It cannot change when a run resumes."""
    match status.get("machines"):
        case [*_, {"ranks": count}]:
            return count
    return 1


def _evaluations(status: dict[str, Any]) -> list[tuple[int, float]]:
    try:
        return sorted((int(step), float(score)) for step, score in status.get("evaluations", []))
    except (TypeError, ValueError, OverflowError) as error:
        raise UserError(f"the evaluations in its {STATUS} are not pairs of step and score") from error


def _why_no_result(result: Result) -> str | None:
    step, total = result.status["step"], result.status["total"]
    if not result.status["finished"]:
        return f"unfinished: at step {step:,} of {total:,}"
    if not result.evaluations:
        return "not evaluated"
    if result.steps < step:
        return f"not evaluated at its end: it ran {step:,} steps, and was last evaluated at {result.steps:,}"
    if not all(math.isfinite(score) for _, score in result.evaluations):
        return "an evaluation's score is not finite"
    return None


def _cut_at_stop(result: Result, sweep: dict[str, Any]) -> str | None:
    """End a trial at the evaluation where it met its sweep's rule for stopping. If it met none, ASHA pruned it."""
    for count, (step, score) in enumerate(result.evaluations, start=1):
        if sweep_record.should_stop(step, score, sweep.get("stop_steps"), sweep.get("stop_return")):
            del result.evaluations[count:]
            return None
    return f"unfinished: its sweep pruned it at step {result.status['step']:,} of {result.status['total']:,}"
