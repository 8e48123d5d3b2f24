"""Writing a run's models and checkpoints, so that a broken one never replaces a sound one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from rl_utils import checkpoint
from rl_utils._files.run_folder import BEST_MODEL, CHECKPOINT, MODEL_SUFFIX
from rl_utils._upgrade.runs import upgrade_checkpoint
from rl_utils.errors import UserError, notice, one_line
from rl_utils.run._folder import RunFolder
from rl_utils.run._schedule import Schedule

Model = nn.Module | tuple[nn.Module, ...]


class Saver:
    """`state` is all that a checkpoint holds besides the schedule. With no `model_name`, no model file is kept."""

    def __init__(
        self,
        folder: RunFolder,
        schedule: Schedule,
        state: dict[str, Any],
        model: Model,
        model_name: str | None,
        write_model: Callable[[Model, Path], None],
    ) -> None:
        self._folder, self._schedule, self._state = folder, schedule, state
        self.model, self._model_name, self._write_model = model, model_name, write_model

    def restore(self) -> dict[str, Any]:
        """Load the checkpoint into the state and the schedule, and return what was saved beside them."""
        path = self._folder.path / CHECKPOINT
        saved = upgrade_checkpoint(checkpoint.load(path))
        if ("log" in saved["state"]) != ("log" in self._state):
            raise UserError("--log-dataset cannot be added or dropped on resume, since a log holds its whole run")
        try:
            checkpoint.restore(self._state, saved.pop("state"))
        except (KeyError, RuntimeError, ValueError) as error:
            raise UserError(f"{path} does not fit this script: {one_line(error)}") from error
        self._schedule.load_state_dict(saved)
        return saved

    def check_weights(self) -> None:
        networks = self.model if isinstance(self.model, tuple) else (self.model,)
        if not all(weight.isfinite().all() for network in networks for weight in network.parameters()):
            raise UserError(
                f"the weights are not finite at step {self._schedule.step:,}, so training stopped; "
                "the last checkpoint is untouched"
            )

    def write_checkpoint(self, beside: dict[str, Any], required: bool) -> bool:
        """Returns whether the checkpoint was saved. If it is not `required`, a failure is only a warning."""
        is_saved = False
        step = self._schedule.checkpointed = self._schedule.step
        try:
            self.write_latest_model()  # The model goes first: it is small, and what a user would miss most.
            content = {"state": checkpoint.snapshot(self._state), **self._schedule.state_dict(), **beside}
            checkpoint.save(self._folder.path / CHECKPOINT, content)
            is_saved = True
            self._folder.update_status(**self._schedule.status())
        except OSError as error:
            message = f"cannot save step {step:,} in {self._folder.path} ({one_line(error)}); earlier files are intact"
            if required:
                raise UserError(message) from error
            notice(f"warning: {message}")
        return is_saved

    def write_latest_model(self) -> None:
        if self._model_name:
            self._write_model(self.model, self._folder.path / (self._model_name + MODEL_SUFFIX))

    def write_best_model(self) -> None:
        try:
            if self._model_name:
                self._write_model(self.model, self._folder.path / BEST_MODEL)
        except OSError as error:
            notice(f"warning: cannot save the best model, of step {self._schedule.step:,}: {one_line(error)}")

    def model_to_publish(self) -> Path:
        best = self._folder.path / BEST_MODEL
        return best if best.exists() else self._folder.path / f"{self._model_name}{MODEL_SUFFIX}"
