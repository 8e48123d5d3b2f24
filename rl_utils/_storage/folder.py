"""A run's folder: its name, its lock, and the small files in it."""

import itertools
import re
import time
import uuid
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rl_utils._storage import saved_args
from rl_utils._storage.files import check_version, read_json, write_bytes, write_json
from rl_utils.errors import UserError, notice, one_line
from rl_utils.flags import RunArgs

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


def lock_folder(folder: Path) -> FileLock:
    """The system drops the lock when its process dies, so a killed run leaves none behind."""
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UserError(f"another process is using {folder}") from None
    return lock


class RunFolder:
    """Nothing is created before `create`, so that bad input leaves no folder behind."""

    def __init__(self, args: RunArgs) -> None:
        """If the folder holds a run, merge its saved flags into `args`."""
        self._args = args
        self._lock: FileLock | None = None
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
        elif chosen and any(any(self.path.glob(name)) for name in (CHECKPOINT, EVENTS, "*" + MODEL_SUFFIX)):
            raise UserError(f"--run-dir: {self.path} has another run's files but no {saved_args.FILE}")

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
