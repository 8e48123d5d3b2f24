"""Run a script over seeds, envs and a grid of flags on Ray Tune.

python -m rl_utils.sweep rnnsac_pomdp --seeds 1 2 3 --grid gamma=0.95,0.99 -- --total-timesteps 20000
"""

import importlib.util
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from rl_utils import cli
from rl_utils._files import check_version, read_json, write_bytes, write_json
from rl_utils._folder import lock_folder
from rl_utils.errors import UserError, import_extra, notice, one_line
from rl_utils.sweep import _ray
from rl_utils.sweep._plan import SweepArgs, Trial, find_script, import_script, plan

_VERSION = 1


def _start_or_resume(sweep: SweepArgs, script: Path, trials: list[Trial], folder: Path) -> bytes:
    """Note what the sweep is, or check that it is the one in the folder. Returns the script that it began with."""
    stops = {name: getattr(sweep, name) for name in ("stop_return", "stop_steps", "asha", "grace_steps")}
    definition = {"script": script.name, "trials": [list(trial.argv) for trial in trials], **stops}
    path, copy = folder / "sweep.json", folder / script.name
    if not path.exists():
        write_bytes(copy, script.read_bytes())
        write_json(path, {"format_version": _VERSION, **definition})
        return copy.read_bytes()
    saved = read_json(path)
    check_version(path, saved.get("format_version"), _VERSION)
    if changed := [name for name, value in definition.items() if saved.get(name) != value]:
        raise UserError(f"{folder} holds a sweep with other {changed[0]}: repeat its command, or use a new --sweep-dir")
    if copy.read_bytes() != script.read_bytes():
        notice(f"warning: {script.name} has changed; the sweep goes on with {copy}, so that its trials compare")
    return copy.read_bytes()


def _sweep(argv: list[str]) -> None:
    split = argv.index("--") if "--" in argv else len(argv)
    sweep = cli.parse(SweepArgs, argv[:split])
    if importlib.util.find_spec("ray") is None:  # importing it must wait until its environment is set
        import_extra("ray", "sweep", "a sweep")
    import_extra("matplotlib", "sweep", "a sweep")
    from rl_utils.sweep._report import report

    script = find_script(sweep.script)
    sys.path.insert(0, str(script.parent))
    trials = plan(sweep, import_script(script), argv[split + 1 :])
    folder = Path(sweep.sweep_dir or Path("sweeps", f"{script.stem}__{int(time.time())}")).expanduser().resolve()
    with _ray.connected(sweep):
        folder.mkdir(parents=True, exist_ok=True)
        lock = lock_folder(folder)
        source = _start_or_resume(sweep, script, trials, folder)
        notice(f"{len(trials)} trials in {folder}")
        results, ended = _ray.fit(sweep, script, source, trials, folder)
        lock.release()
    if not ended:
        notice(f"interrupted; to resume, run the same command with --sweep-dir {folder}")
        raise SystemExit(130)
    report(script, trials, results, folder)
    if failed := [result for result in results if result.error]:
        cause = one_line(failed[0].error)[-200:]
        raise UserError(f"{len(failed)} of {len(trials)} trials failed; see {failed[0].path}: {cause}")


def _main(argv: Sequence[str] | None = None) -> None:
    with cli._short_errors():
        _sweep(list(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    _main()
