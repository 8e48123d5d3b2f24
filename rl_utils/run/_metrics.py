"""Writing scalars to TensorBoard and wandb, as one curve however often the run resumes."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rl_utils._files.atomic import write_bytes
from rl_utils._files.events import OUR_NAME
from rl_utils._files.run_folder import EVENTS
from rl_utils._upgrade.runs import event_file_ending
from rl_utils.errors import UserError, import_extra, notice, one_line
from rl_utils.flags import RunArgs, saved_args


def import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    return import_extra("wandb", "wandb", "--track")


class Metrics:
    """Writes events directly rather than through torch's writer thread, so that a checkpoint can note
    exactly where the files end, and a resumed run can cut off what was logged after that.
    """

    def __init__(self, folder: Path, args: RunArgs, status: dict[str, Any], step: int, sizes: dict[str, int]) -> None:
        self._folder = folder
        self._frames_per_step = args.frames_per_step()
        self._wandb: Any = None
        self._wandb_failed = False
        self._writer: Any = None
        if args.track:
            try:
                self._wandb = self._start_wandb(args, status.get("wandb_id", status["id"]))
            except Exception as error:  # wandb passes on the errors of sockets and of its helper process
                if step == 0:  # Nothing is lost yet, and the cause is often a missing login.
                    raise UserError(f"--track: {one_line(error)}") from error
                self._give_up_wandb(error)
        self._names = [name for name in sizes if OUR_NAME.fullmatch(name)]
        self._names.append(f"events.out.tfevents.{time.time_ns() / 1e9:.6f}.{len(sizes)}.{status['id']}")
        try:
            self._cut_back(status, sizes)
            self._writer = RecordWriter((folder / self._names[-1]).open("wb", buffering=0))
        except OSError as error:
            notice(f"warning: TensorBoard logging has stopped: {one_line(error)}")
        self._write(Event(file_version="brain.Event:2"))
        # A TensorBoard that is already running has read the part that was cut off: have it forget that.
        self._write(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def _cut_back(self, status: dict[str, Any], sizes: dict[str, int]) -> None:
        """Remove what this run logged after its checkpoint. Event files that others wrote are left alone."""
        ending = event_file_ending(status, len(sizes))
        for path in self._folder.glob(EVENTS):
            if not OUR_NAME.fullmatch(path.name):
                continue
            if path.name in sizes:
                if path.stat().st_size > sizes[path.name]:
                    # Cutting it in place would also cut a backup that was made of hard links.
                    write_bytes(path, path.read_bytes()[: sizes[path.name]])
            elif path.name.endswith(ending):
                path.unlink()

    def _start_wandb(self, args: RunArgs, run_id: str) -> Any:
        wandb = import_wandb()
        run = wandb.init(
            project=args.wandb_project_name,
            entity=args.wandb_entity,
            name=self._folder.resolve().name,
            id=run_id,
            resume="allow",
            dir=str(self._folder),  # wandb 0.19.0 refuses a Path
            settings=wandb.Settings(x_disable_stats=True, x_disable_machine_info=True),  # these probe the host
        )
        run.config.update(saved_args.values(args), allow_val_change=True)
        run.define_metric("*", step_metric="global_step")
        return run

    def write(self, step: int, scalars: dict[str, float]) -> None:
        if self._frames_per_step:
            scalars = scalars | {"charts/frames": step * self._frames_per_step}
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(Event(step=step, summary=Summary(value=values)))
        if self._wandb:
            try:
                self._wandb.log({**scalars, "global_step": step})
            except Exception as error:  # Slurm signals wandb's helper process too, which exits at once.
                self._give_up_wandb(error)

    def _give_up_wandb(self, error: Exception) -> None:
        notice(f"warning: wandb logging has stopped ({one_line(error)}); training and saving go on")
        self._wandb = None
        self._wandb_failed = True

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
        paths = (self._folder / name for name in self._names)
        return {path.name: path.stat().st_size for path in paths if path.exists()}

    def close(self, failed: bool) -> None:
        if self._writer:
            self._writer.close()
        if self._wandb:
            try:
                self._wandb.finish(exit_code=int(failed))
            except Exception as error:
                self._give_up_wandb(error)
        if self._wandb_failed:
            with suppress(Exception):  # Otherwise wandb does this as Python exits, and prints the same error in full.
                import_wandb().teardown()
