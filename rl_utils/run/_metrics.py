"""Writing scalars to TensorBoard and wandb, as one curve however often the run resumes."""

import os
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rl_utils._storage import saved_args
from rl_utils._storage.folder import EVENTS
from rl_utils.errors import UserError, import_extra, notice, one_line
from rl_utils.flags import RunArgs


def import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    return import_extra("wandb", "wandb", "--track")


class Metrics:
    """Writes events directly rather than through torch's writer thread, so that a checkpoint can note
    exactly where the files end, and a resumed run can cut off what was logged after that.
    """

    def __init__(self, folder: Path, args: RunArgs, run_id: str, step: int, sizes: dict[str, int]) -> None:
        self._folder = folder
        self._wandb = self._start_wandb(args, run_id) if args.track else None
        for path in folder.glob(EVENTS):
            if path.name not in sizes:
                path.unlink()
            elif path.stat().st_size > sizes[path.name]:
                os.truncate(path, sizes[path.name])
        name = f"events.out.tfevents.{time.time_ns() / 1e9:.6f}.{len(sizes)}"
        self._writer: Any = RecordWriter((folder / name).open("wb", buffering=0))
        self._write(Event(file_version="brain.Event:2"))
        # A TensorBoard that is already running has read the part that was cut off: have it forget that.
        self._write(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def _start_wandb(self, args: RunArgs, run_id: str) -> Any:
        wandb = import_wandb()
        try:
            run = wandb.init(
                project=args.wandb_project_name,
                entity=args.wandb_entity,
                name=self._folder.resolve().name,
                id=run_id,
                resume="allow",
                dir=self._folder,
                settings=wandb.Settings(x_disable_stats=True, x_disable_machine_info=True),  # these probe the host
            )
        except wandb.Error as error:
            raise UserError(f"--track: {one_line(error)}") from error
        run.config.update(saved_args.values(args), allow_val_change=True)
        run.define_metric("*", step_metric="global_step")
        return run

    def write(self, step: int, scalars: dict[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(Event(step=step, summary=Summary(value=values)))
        if self._wandb:
            self._wandb.log({**scalars, "global_step": step})

    def _write(self, event: Any) -> None:
        event.wall_time = time.time()
        try:
            if self._writer:
                self._writer.write(event.SerializeToString())
        except OSError as error:
            notice(f"warning: TensorBoard logging has stopped: {one_line(error)}")
            self._writer.close()
            self._writer = None

    def sizes(self) -> dict[str, int]:
        return {path.name: path.stat().st_size for path in self._folder.glob(EVENTS)}

    def close(self, failed: bool) -> None:
        if self._writer:
            self._writer.close()
        if self._wandb:
            self._wandb.finish(exit_code=int(failed))
