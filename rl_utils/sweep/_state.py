"""A sweep's folder. It holds only JSON and ordinary run folders, so resuming needs none of Tune's pickles."""

from pathlib import Path

import numpy as np

from rl_utils._storage.files import check_version, read_json, write_bytes, write_json
from rl_utils._storage.folder import read_status
from rl_utils.errors import UserError, notice
from rl_utils.sweep._plan import SweepArgs, Trial

_VERSION = 1


class SweepFolder:
    def __init__(self, path: Path, sweep: SweepArgs, script: Path, trials: list[Trial]) -> None:
        """Note what the sweep is, or check that it is the one in the folder."""
        self.path, self.script, self._file = path, path / script.name, path / "sweep.json"
        stops = {name: getattr(sweep, name) for name in ("stop_return", "stop_steps", "asha", "grace_steps")}
        self._definition = {"script": script.name, "trials": [list(trial.argv) for trial in trials], **stops}
        self.ended: list[int] = []
        """The trials that finished, were stopped or were pruned."""
        if not self._file.exists():
            write_bytes(self.script, script.read_bytes())
            self._save()
            return
        saved = read_json(self._file)
        check_version(self._file, saved.get("format_version"), _VERSION)
        if changed := [name for name, value in self._definition.items() if saved.get(name) != value]:
            raise UserError(f"{path} holds a sweep with other {changed[0]}: repeat its command, or change --sweep-dir")
        if self.script.read_bytes() != script.read_bytes():
            notice(f"warning: {script.name} has changed; the sweep goes on with {self.script}, so its trials compare")
        self.ended = saved["ended"]

    def run_dir(self, index: int) -> Path:
        return self.path / f"trial-{index}"

    def evaluations(self, index: int) -> np.ndarray:
        """Rows of (step, mean return)."""
        return np.reshape(read_status(self.run_dir(index)).get("evaluations", []), (-1, 2))

    def mark_ended(self, index: int) -> None:
        self.ended = sorted({*self.ended, index})
        self._save()

    def _save(self) -> None:
        write_json(self._file, {"format_version": _VERSION, **self._definition, "ended": self.ended})
