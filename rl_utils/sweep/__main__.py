"""Run a script over seeds, envs and a grid of flags: on Ray Tune, or by printing a command for each trial.

python -m rl_utils.sweep rnnsac_pomdp --seeds 1 2 3 --grid gamma=0.95,0.99 -- --total-timesteps 20000
python -m rl_utils.sweep dqn_atari_compressed --suite atari57 --sweep-dir sweeps/dqn --print-commands
"""

import importlib.util
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from rl_utils import cli
from rl_utils._display.terminal import short_errors
from rl_utils.errors import UserError, import_extra, notice
from rl_utils.sweep._commands import print_commands, reserve_stdout
from rl_utils.sweep._driver import run_trials
from rl_utils.sweep._state import SweepFolder, check_folder, trial_log
from rl_utils.sweep.planning import SweepArgs, Trial, find_script, import_script, plan


def _sweep(argv: list[str]) -> None:
    split = argv.index("--") if "--" in argv else len(argv)
    sweep = cli.parse(SweepArgs, argv[:split])
    shared_flags = argv[split + 1 :]
    if sweep.print_commands:
        stdout = reserve_stdout()
        print_commands(sweep, *_prepare(sweep, shared_flags), stdout)
    else:
        _run_on_ray(sweep, shared_flags)


def _prepare(sweep: SweepArgs, shared_flags: list[str]) -> tuple[Path, list[Trial], Path]:
    """The script, the trials and the sweep's folder."""
    script = find_script(sweep.script)
    sys.path.insert(0, str(script.parent))  # The user's script may import modules that lie beside it.
    trials = plan(sweep, import_script(script), shared_flags)
    path = Path(sweep.sweep_dir or Path("sweeps", f"{script.stem}__{int(time.time())}")).expanduser().resolve()
    return script, trials, path


def _run_on_ray(sweep: SweepArgs, shared_flags: list[str]) -> None:
    if importlib.util.find_spec("ray") is None:  # Importing Ray must wait until its environment is set.
        import_extra("ray", "sweep", "a sweep without --print-commands")
    import_extra("matplotlib", "sweep", "a sweep without --print-commands")
    from rl_utils.sweep._report import report

    script, trials, path = _prepare(sweep, shared_flags)
    errors: dict[int, str] = {}
    if len(check_folder(path, sweep, script, trials)) < len(trials):
        errors = run_trials(sweep, script, trials, path)
    else:
        notice(f"all {len(trials)} trials in {path} are done")
    folder = SweepFolder(path, sweep, script, trials)
    if len({*folder.ended, *errors}) < len(trials):  # Tune ends early and in order on SIGUSR1.
        notice(f"interrupted; to resume, run the same command with --sweep-dir {path}")
        raise SystemExit(130)
    report(script, trials, folder, errors)
    if errors:
        index, cause = min(errors.items())
        where = f"trial {index}, whose output is in {path / trial_log(index)}"
        raise UserError(f"{len(errors)} of {len(trials)} trials failed; {where}, with: {cause}")


def _main(argv: Sequence[str] | None = None) -> None:
    with short_errors():
        _sweep(list(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    _main()
