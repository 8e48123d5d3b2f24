"""Choosing, creating and locking a run's folder."""

import itertools
import os
import re
import sys
import time
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl_utils._files.atomic import write_bytes, write_json
from rl_utils._files.locks import FolderLock, lock_folder
from rl_utils._files.run_folder import (
    CHECKPOINT,
    EARLIER_COPY,
    EVENTS,
    MODEL_SUFFIX,
    MODULES,
    STATUS,
    STATUS_VERSION,
    read_status,
)
from rl_utils.errors import UserError, notice, one_line
from rl_utils.flags import RunArgs, saved_args
from rl_utils.run._code import digest, git_commit, library_digest, own_modules


class RunFolder:
    """Nothing is created before `create`, so that bad input leaves no folder behind."""

    def __init__(self, args: RunArgs) -> None:
        self._args = args
        self._lock: FolderLock | None = None
        self._script: Path | None = None
        self._copied_modules: dict[str, Path] = {}
        self._modules_seen = 0  # how many modules were loaded when we last looked
        chosen = args.resume if args.resume is not None else args.run_dir
        self.path = Path(chosen or "runs").expanduser()
        self.continued = chosen is not None and (self.path / saved_args.FILE).is_file()
        self.status: dict[str, Any] = {"format_version": STATUS_VERSION, "id": uuid.uuid4().hex[:12], "step": 0}
        if chosen == "":
            raise UserError("--resume and --run-dir need a folder, and got an empty name")
        if self.continued:
            self.status |= read_status(self.path)
            if self._is_a_copy():  # Two runs that logged to one wandb run would mix their curves.
                self.status["wandb_id"] = uuid.uuid4().hex[:12]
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
            self._script = script
            self._copy_modules()
            self._record_versions()
            saved_args.write(self.path, args, args.algorithm, script.name if script else None)
        except OSError as error:
            raise UserError(f"cannot write to the run folder {self.path}: {one_line(error)}") from error

    def lock(self) -> None:
        self._lock = self._lock or lock_folder(self.path)

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()

    def update_status(self, **changes: Any) -> None:
        if len(sys.modules) != self._modules_seen:  # The loop may have imported more of the user's modules.
            with suppress(OSError):  # The status matters more than these copies.
                self._copy_modules()
        self.status |= changes
        write_json(self.path / STATUS, self.status)

    def note_start(self, step: int, total: int, machine: dict[str, Any]) -> None:
        """The status keeps where each stretch of the run was trained. Steps after `step` will be taken again."""
        machines = [entry for entry in self.status.get("machines", []) if entry["from_step"] < step]
        if not (machines and machine.items() <= machines[-1].items()):
            machines.append({"from_step": step, **machine})
        self.update_status(total=total, finished=False, machines=machines, place=self._place())

    def _place(self) -> dict[str, int]:
        """Where the folder is. The path is hashed, since a status may be published."""
        return {"path": zlib.crc32(os.fsencode(self.path.resolve())), "inode": self.path.stat().st_ino}

    def _is_a_copy(self) -> bool:
        """A renamed folder keeps its inode, and one that was fetched back from storage keeps its path."""
        here = self._place()
        return not here.items() & self.status.get("place", here).items()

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
        copy = self.path / script.name
        earlier = self.path / Path(saved_args.read(self.path).get("script") or copy).name if self.continued else copy
        _keep_copy(script.read_bytes(), copy, earlier)

    def _copy_modules(self) -> None:
        """Copy the user's modules that this process has not copied yet, and note in the status what they hold."""
        self._modules_seen = len(sys.modules)
        modules = self.status.setdefault("modules", {})
        for name, path in own_modules(self._script, self._args.env_id).items():
            if name not in self._copied_modules:
                copy, source = self.path / MODULES / name, path.read_bytes()
                copy.parent.mkdir(parents=True, exist_ok=True)
                _keep_copy(source, copy, earlier=copy)
                modules[name] = digest(source)
                self._copied_modules[name] = path

    def _record_versions(self) -> None:
        """Each list has an entry for each version that some stretch of the run was trained with."""
        files = [*([self._script] if self._script else []), *self._copied_modules.values()]
        for key, version in (("git_commits", git_commit(files)), ("rl_utils", library_digest())):
            versions = self.status.setdefault(key, [])
            if version and version not in versions:
                versions.append(version)


def _keep_copy(source: bytes, copy: Path, earlier: Path) -> None:
    """Write `copy`. If the run's `earlier` copy of that file has other content, it is kept under another name."""
    if earlier.is_file() and earlier.read_bytes() != source:
        kept = earlier.with_name(f"{earlier.name}{EARLIER_COPY}{time.time_ns()}")
        earlier.replace(kept)
        notice(f"warning: {copy.name} has changed since this run last used it; the old one is kept as {kept}")
    if not copy.exists():
        write_bytes(copy, source)
