"""A sweep's folder. It holds only JSON and ordinary run folders, so resuming needs none of Tune's pickles."""

from pathlib import Path
from typing import Any

import numpy as np

from rl_utils._files.atomic import write_bytes
from rl_utils._files.run_folder import read_status
from rl_utils.errors import UserError
from rl_utils.sweep import _record
from rl_utils.sweep._plan import SweepArgs, Trial

RESULTS = "results.md"
CURVES = "curves.png"
TUNE = "tune"  # Tune's own logs


def check_folder(path: Path, sweep: SweepArgs, script: Path, trials: list[Trial]) -> list[int]:
    """Refuse a folder that holds another sweep, or files that this one would overwrite. Returns the ended trials."""
    if path.exists() and not path.is_dir():
        raise UserError(f"--sweep-dir: {path} is a file")
    if not (path / _record.FILE).exists():
        run_dirs = [_record.trial_folder(path, index) for index in range(len(trials))]
        for ours in (path / script.name, path / RESULTS, path / CURVES, path / TUNE, *run_dirs):
            if ours.exists() or ours.is_symlink():
                raise UserError(
                    f"--sweep-dir: {path} is no sweep's folder (it has no {_record.FILE}), "
                    f"and a sweep would overwrite its {ours.name}: choose another folder"
                )
        return []
    saved = _record.read(path)
    for name, value in _definition(sweep, script, trials).items():
        if saved.get(name) != value:
            raise UserError(f"{path} holds a sweep with other {name}: repeat its command, or change --sweep-dir")
    return saved["ended"]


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
        if not (path / _record.FILE).exists():
            _record.write(path, self._definition, self.ended)
        if not self.script.exists():
            write_bytes(self.script, script.read_bytes())

    def run_dir(self, index: int) -> Path:
        return _record.trial_folder(self.path, index)

    def evaluations(self, index: int) -> np.ndarray:
        """Rows of (step, mean return)."""
        return np.reshape(read_status(self.run_dir(index)).get("evaluations", []), (-1, 2))

    def mark_ended(self, index: int) -> None:
        self.ended = sorted({*self.ended, index})
        _record.write(self.path, self._definition, self.ended)
