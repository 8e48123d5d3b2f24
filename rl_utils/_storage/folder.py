"""A run's folder: its name, its lock, and the small files in it."""

import errno
import itertools
import re
import sys
import time
import uuid
from pathlib import Path
from typing import Any, Self

from rl_utils._storage import saved_args
from rl_utils._storage.files import check_version, read_json, write_bytes, write_json
from rl_utils.errors import UserError, notice, one_line
from rl_utils.flags import RunArgs

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

CHECKPOINT, STATUS, BEST_MODEL, MODEL_SUFFIX = "checkpoint.zip", "status.json", "best.cleanrl_model", ".cleanrl_model"
EVENTS, LOCK = "events.out.tfevents.*", ".lock"
_STATUS_VERSION = 1


def best_model(folder: Path) -> Path:
    """A run folder's best model, else its latest."""
    if (folder / BEST_MODEL).is_file():
        return folder / BEST_MODEL
    models = sorted(folder.glob("*" + MODEL_SUFFIX))
    if len(models) != 1:
        raise UserError(f"{folder} holds {'several models: name one' if models else f'no {MODEL_SUFFIX} file'}")
    return models[0]


def read_status(folder: Path) -> dict[str, Any]:
    if not (folder / STATUS).exists():
        return {}
    status = read_json(folder / STATUS)
    check_version(folder / STATUS, status.get("format_version"), _STATUS_VERSION)
    return status


class FolderLock:
    """Keeps a second process out of a folder. The system drops it when its process dies, so none is left behind.

    filelock is not used, since without `flock` it turns to a lock file that would outlive a killed run.
    """

    def __init__(self, folder: Path) -> None:
        self._file = (folder / LOCK).open("a")
        try:
            if sys.platform == "win32":
                msvcrt.locking(self._file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self._file.close()
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise UserError(f"another process is using {folder}") from None
            notice(f"warning: {folder} cannot be locked ({one_line(error)}), so do not start two processes in it")

    def release(self) -> None:
        if not self._file.closed and sys.platform != "win32":
            fcntl.flock(self._file, fcntl.LOCK_UN)  # Forked workers share the open file, so closing is not enough.
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def lock_folder(folder: Path) -> FolderLock:
    try:
        return FolderLock(folder)
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {one_line(error)}") from error


class RunFolder:
    """Nothing is created before `create`, so that bad input leaves no folder behind."""

    def __init__(self, args: RunArgs) -> None:
        """If the folder holds a run, merge its saved flags into `args`."""
        self._args = args
        self._lock: FolderLock | None = None
        chosen = args.resume if args.resume is not None else args.run_dir
        self.path = Path(chosen or "runs").expanduser()
        self.continued = chosen is not None and (self.path / saved_args.FILE).is_file()
        self.status: dict[str, Any] = {"format_version": _STATUS_VERSION, "id": uuid.uuid4().hex[:12], "step": 0}
        if chosen == "":
            raise UserError("--resume and --run-dir need a folder, and got an empty name")
        if self.continued:
            saved_args.merge_for_resume(args, self.path)
            self.status |= read_status(self.path)
        elif args.resume is not None:
            raise UserError(f"--resume: there is no run in {self.path} (it has no {saved_args.FILE})")
        elif chosen and any(any(self.path.glob(name)) for name in (CHECKPOINT, STATUS, EVENTS, "*" + MODEL_SUFFIX)):
            raise UserError(f"--run-dir: {self.path} has another run's files but no {saved_args.FILE}")

    def check_restart(self) -> None:
        """The run has no checkpoint. It may start from step 0 only if it never had one, or made nothing to lose."""
        if not self.continued:
            return
        has_model = any(self.path.glob("*" + MODEL_SUFFIX))
        history_unknown = not (self.path / STATUS).exists()
        if self.status["step"] or (has_model and (history_unknown or self.status.get("left_early"))):
            raise UserError(
                f"{self.path / CHECKPOINT} is missing, and starting again would overwrite the run's models: "
                "choose another folder"
            )

    def create(self, script: Path | None) -> None:
        args = self._args
        try:
            if args.resume is None and args.run_dir is None:
                self.path = self._claim_new_name()
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock()
            if not self.continued and (self.path / saved_args.FILE).exists():
                raise UserError(f"another process has started a run in {self.path}")
            if script:
                self._copy_script(script)
            saved_args.write(self.path, args, args.algorithm, script.name if script else None)
        except OSError as error:
            raise UserError(f"cannot write to the run folder {self.path}: {one_line(error)}") from error

    def lock(self) -> None:
        self._lock = self._lock or lock_folder(self.path)

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()

    def update_status(self, **changes: Any) -> None:
        self.status |= changes
        write_json(self.path / STATUS, self.status)

    def _claim_new_name(self) -> Path:
        env_id = re.sub(r"[^\w.-]", "-", self._args.env_id)
        name = f"{env_id}__{self._args.exp_name}__{self._args.seed}__"
        self.path.mkdir(exist_ok=True)
        for second in itertools.count(int(time.time())):
            try:
                (self.path / f"{name}{second}").mkdir()  # atomic: of two runs started together, one moves on
                break
            except FileExistsError:
                continue
        return self.path / f"{name}{second}"

    def _copy_script(self, script: Path) -> None:
        copy, source = self.path / script.name, script.read_bytes()
        earlier = self.path / Path(saved_args.read(self.path).get("script") or copy).name if self.continued else copy
        if earlier.is_file() and earlier.read_bytes() != source:
            kept = earlier.with_name(f"{earlier.name}.before-{time.time_ns()}")
            earlier.replace(kept)
            notice(f"warning: {script.name} has changed since this run last used it; the old one is kept as {kept}")
        if not copy.exists():
            write_bytes(copy, source)
