"""Writing a run's models and checkpoints, so that a broken one never replaces a sound one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from rl_utils import checkpoint
from rl_utils._files.run_folder import BEST_MODEL, CHECKPOINT, MODEL_SUFFIX
from rl_utils._upgrade.runs import upgrade_checkpoint
from rl_utils.errors import UserError, notice, one_line
from rl_utils.run._folder import RunFolder
from rl_utils.run._schedule import Schedule
from rl_utils.run._team import Team

Model = nn.Module | tuple[nn.Module, ...]


class Saver:
    """`state` is all that a checkpoint holds besides the schedule. With no `model_name`, no model file is kept.

    Rank 0 reads and writes the states of all ranks, in one file, so that one rename publishes them together.
    """

    def __init__(
        self,
        team: Team,
        folder: RunFolder,
        schedule: Schedule,
        state: dict[str, Any],
        model: Model,
        model_name: str | None,
        write_model: Callable[[Model, Path], None],
    ) -> None:
        self._team, self._folder, self._schedule, self._state = team, folder, schedule, state
        self.model, self._model_name, self._write_model = model, model_name, write_model

    def restore(self) -> dict[str, Any]:
        """Load the checkpoint into the state and the schedule, and return what was saved beside them."""
        path = self._folder.path / CHECKPOINT
        of_each_rank = []
        if self._team.leads:
            whole = upgrade_checkpoint(checkpoint.load(path, in_place=True))
            states = [whole["state"], *whole.pop("other_ranks", [])]
            if len(states) != self._team.count:
                raise UserError(
                    f"the run in {self._folder.path} has {len(states)} rank(s), and cannot go on with "
                    f"{self._team.count}: give torchrun the same --nproc-per-node and --nnodes as before"
                )
            of_each_rank = [whole | {"state": state} for state in states]
        saved = self._team.deal(of_each_rank)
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
        if not self._team.leads:
            self._team.collect(tree_map_only(torch.Tensor, torch.Tensor.cpu, checkpoint.snapshot(self._state)))
            return False
        _, *other_ranks = self._team.collect(None)
        try:
            self.write_latest_model()  # The model goes first: it is small, and what a user would miss most.
            state = checkpoint.snapshot(self._state, lend=True)  # A copy would double a buffer of vectors.
            content = {"state": state, **self._schedule.state_dict(), **beside}
            content |= {"other_ranks": other_ranks} if other_ranks else {}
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
