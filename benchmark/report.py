"""How long a report on many runs takes, beside reading the same runs' event files with TensorBoard.

python -m benchmark.report
"""

import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmark._common import hardware, table
from cleanrl_compressed import dqn_atari_compressed as dqn
from rl_utils import cli, flags
from rl_utils._display.terminal import short_errors
from rl_utils._files.atomic import write_json
from rl_utils._files.run_folder import STATUS
from rl_utils.errors import UserError
from rl_utils.flags import saved_args
from rl_utils.flags.hints import check_values
from rl_utils.report._atari import RANDOM_AND_HUMAN
from rl_utils.run._metrics import Metrics

_GROUPS, _EVALUATIONS, _EPISODES = 3, 40, 10
_EPISODE_TAGS = ("charts/episodic_return", "charts/episodic_length")
_TAGS = (
    *("charts/epsilon", "charts/SPS"),
    *("losses/td_loss", "losses/q_values", "buffer/megabytes", "buffer/uncompressed_megabytes"),
)


@dataclass
class _Args:
    """Time `rl_utils.report` on made-up DQN runs: three settings on the 57 Atari games, with 40 evaluations each."""

    runs: flags.Length = 1000
    """how many run folders to make"""
    steps: flags.BufferSize = 10_000_000
    """the length of each run; its event file has an episode and a point of each loss for every 1,000 steps"""


def _write_events(folder: Path, steps: int) -> Path:
    metrics = Metrics(folder, dqn.Args(), {"id": "0" * 12}, step=0, sizes={})
    for step in range(0, steps, 1000):
        metrics.write(step, dict.fromkeys(_EPISODE_TAGS, step / steps))
        metrics.write(step, dict.fromkeys(_TAGS, 1.0))
    (name,) = metrics.sizes()
    metrics.close(failed=False)
    return folder / name


def _write_run(folder: Path, number: int, steps: int, events: Path) -> None:
    games = list(RANDOM_AND_HUMAN)
    rest, group = divmod(number, _GROUPS)
    seed, game_number = divmod(rest, len(games))
    game = games[game_number]
    args = dqn.Args(env_id=f"ALE/{game}-v5", seed=seed, n_step=1 + group, total_timesteps=steps)
    evaluated_at = [steps * count // _EVALUATIONS for count in range(1, _EVALUATIONS + 1)]
    random, human = RANDOM_AND_HUMAN[game]
    scores = random + (human - random) * np.random.default_rng(number).random((_EVALUATIONS, _EPISODES))
    status = {
        "format_version": 1,
        "id": f"{number:012x}",
        "step": steps,
        "total": steps,
        "finished": True,
        "evaluations": list(zip(evaluated_at, scores.mean(axis=1).tolist(), strict=True)),
        "episode_returns": list(zip(evaluated_at, scores.tolist(), strict=True)),
    }
    folder.mkdir(parents=True)
    saved_args.write(folder, args, args.algorithm, Path(dqn.__file__).name)
    write_json(folder / STATUS, status)
    (folder / events.name).hardlink_to(events)


def _time_report(runs: Path, out: Path) -> tuple[float, float]:
    """The seconds from the command's start to its first table, and to its end."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "rl_utils.report", str(runs), "--out", str(out)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        process.stdout.readline()
        until_tables = time.perf_counter() - began
        process.communicate()
    if process.returncode:
        raise UserError("the report failed")
    return until_tables, time.perf_counter() - began


def _main(args: _Args) -> None:
    check_values(args)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        events = _write_events(folder, args.steps)
        for number in range(args.runs):
            _write_run(folder / "runs" / str(number), number, args.steps, events)
        until_tables, until_files = _time_report(folder / "runs", folder / "report")
        began = time.perf_counter()
        EventAccumulator(str(events), size_guidance={"scalars": 0}).Reload()
        reading_events = (time.perf_counter() - began) * args.runs
    times = {
        "the report's tables": until_tables,
        "the report's tables, plots and files": until_files,
        "TensorBoard's reading of the event files (one was timed)": reading_events,
    }
    rows = [[work, f"{seconds:,.0f}", f"{reading_events / seconds:.0f}x"] for work, seconds in times.items()]
    print(f"{hardware()}\n\n{table([f'{args.runs:,} runs', 'Seconds', 'Against TensorBoard'], rows)}")


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
