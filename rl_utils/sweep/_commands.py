"""A sweep without Ray: one shell command for each trial, for a Slurm array or GNU parallel to run."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from rl_utils._display.terminal import command
from rl_utils.errors import UserError, notice, one_line
from rl_utils.sweep import records
from rl_utils.sweep._state import record_sweep
from rl_utils.sweep.planning import SweepArgs, Trial


def reserve_stdout() -> int:
    """Return a descriptor of the standard output, and send all else that this process prints to the standard error.

    A script or an env may print as it loads, even from C, and the shell would take that line for a command.
    """
    descriptor = os.dup(1)
    os.dup2(2, 1)
    return descriptor


def print_commands(sweep: SweepArgs, script: Path, trials: list[Trial], path: Path, descriptor: int) -> None:
    """Line N + 1 is always trial N, even if that has finished, so that a job array's indices keep their meaning."""
    if b"__main__" not in script.read_bytes():
        raise UserError(f'{script} has no `if __name__ == "__main__":` block, so its commands would train nothing')
    lines = [
        command(script, *trial.argv, "--run-dir", records.trial_folder(path, index), python=sys.executable)
        for index, trial in enumerate(trials)
    ]
    if any("\n" in line or "\r" in line for line in lines):
        raise UserError("--print-commands gives each trial one line, so no flag or path may hold a line break")

    try:
        record_sweep(path, sweep, script, trials)
        with suppress(BrokenPipeError), open(descriptor, "wb") as output:  # `| head` closes the pipe early.
            output.writelines(os.fsencode(line) + b"\n" for line in lines)
    except OSError as error:
        raise UserError(f"cannot write the sweep's folder or its commands: {one_line(error)}") from error
    longest = max(trial.total_steps for trial in trials)
    notice(f"{len(trials)} trials of up to {longest:,} steps, which will run in {path}")
