"""A sweep's folder. It holds only JSON and ordinary run folders, so resuming needs none of Tune's pickles."""

from pathlib import Path
from typing import Any

import numpy as np

from rl_utils._files.atomic import write_bytes
from rl_utils._files.run_folder import read_status
from rl_utils._upgrade.runs import needs_an_earlier_release
from rl_utils.errors import UserError, notice
from rl_utils.sweep import records
from rl_utils.sweep.planning import SweepArgs, Trial

RESULTS = "results.md"
CURVES = "curves.png"
TUNE = "tune"  # Tune's own logs
RAY_LOG = Path(TUNE, "ray.log")


def trial_log(index: int) -> Path:
    """Where in the sweep's folder a trial's own output goes, with any traceback."""
    return Path(TUNE, f"trial-{index}.log")


def check_folder(path: Path, sweep: SweepArgs, script: Path, trials: list[Trial]) -> list[int]:
    """Refuse a folder that holds another sweep, or files that this one would overwrite. Returns the ended trials."""
    if path.exists() and not path.is_dir():
        raise UserError(f"--sweep-dir: {path} is a file")
    if not (path / records.FILE).exists():
        run_dirs = [records.trial_folder(path, index) for index in range(len(trials))]
        for ours in (path / script.name, path / RESULTS, path / CURVES, path / TUNE, *run_dirs):
            if ours.exists() or ours.is_symlink():
                raise UserError(
                    f"--sweep-dir: {path} is no sweep's folder (it has no {records.FILE}), "
                    f"and a sweep would overwrite its {ours.name}: choose another folder"
                )
        return []
    saved = records.read(path)
    for name, value in _definition(sweep, script, trials).items():
        if saved.get(name) != value:
            raise UserError(f"{path} holds a sweep with other {name}: repeat its command, or change --sweep-dir")
    return saved["ended"]


def record_sweep(path: Path, sweep: SweepArgs, script: Path, trials: list[Trial]) -> None:
    """Note what the sweep is, or check that it is the one in the folder, whose trials would otherwise be mixed up."""
    check_folder(path, sweep, script, trials)
    if not (path / records.FILE).exists():
        path.mkdir(parents=True, exist_ok=True)
        records.write(path, _definition(sweep, script, trials), ended=[])


def _definition(sweep: SweepArgs, script: Path, trials: list[Trial]) -> dict[str, Any]:
    """What must stay the same when a sweep continues. Resources and the cluster may change."""
    return {
        "script": script.name,
        "trials": [list(trial.argv) for trial in trials],
        "stop_return": sweep.stop_return,
        "stop_steps": sweep.stop_steps,
        "asha": sweep.asha,
        "grace_steps": sweep.grace_steps,
    }


class SweepFolder:
    def __init__(self, path: Path, sweep: SweepArgs, script: Path, trials: list[Trial]) -> None:
        """Note what the sweep is, or check that it is the one in the folder."""
        self.path = path
        self.script = path / script.name
        """The copy of the script that all trials run."""
        self.ended = check_folder(path, sweep, script, trials)
        """The trials that finished, were stopped or were pruned."""
        self._definition = _definition(sweep, script, trials)

        # The record comes first. Without it, the copy of the script would pass for a user's file.
        if not (path / records.FILE).exists():
            records.write(path, self._definition, self.ended)
        if self.script.exists() and needs_an_earlier_release(self.script.read_bytes()):
            earlier = self.script.with_suffix(".earlier.txt")
            write_bytes(earlier, self.script.read_bytes())
            write_bytes(self.script, script.read_bytes())
            notice(f"the sweep's copy of its script needs an earlier release, so it goes on with {script}")
            notice(f"  the old copy is kept as {earlier}")
        if not self.script.exists():
            write_bytes(self.script, script.read_bytes())

    def run_dir(self, index: int) -> Path:
        return records.trial_folder(self.path, index)

    def evaluations(self, index: int) -> np.ndarray:
        """Rows of (step, mean return)."""
        return np.reshape(read_status(self.run_dir(index)).get("evaluations", []), (-1, 2))

    def mark_ended(self, index: int) -> None:
        self.ended = sorted({*self.ended, index})
        records.write(self.path, self._definition, self.ended)
