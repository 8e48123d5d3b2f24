"""Turn run and sweep folders into a paper's tables and plots.

python -m rl_utils.report runs sweeps --out report
"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from rl_utils import cli
from rl_utils._display.terminal import short_errors
from rl_utils.errors import import_extra
from rl_utils.flags import NonNegativeInt
from rl_utils.flags.hints import check_values


@dataclass
class _Args:
    """Turn run and sweep folders into a paper's tables and plots."""

    folders: tyro.conf.Positional[tuple[str, ...]] = ("runs",)
    """run folders, sweep folders, or folders that hold them at any depth"""
    out: str = "report"
    """the folder for the CSV, Markdown and LaTeX tables and the PNG and PDF plots"""
    env_ids: tuple[str, ...] = ()
    """report on these envs only"""
    reference_scores: tuple[str, ...] = ()
    """CSV files with the columns env_id, random and expert; each is a suite, and gets its IQM; Atari's are built in"""
    training_curves: bool = True
    """also plot the returns of training episodes, which needs all the runs' TensorBoard files to be read"""
    split_by: tuple[str, ...] = ()
    """flags that should split groups although they cannot change learning, such as exp-name"""
    ignore: tuple[str, ...] = ()
    """flags that should split no group, such as a dataset that differs from game to game"""
    seed: NonNegativeInt = 0
    """the seed of the bootstrap"""


def _main(args: _Args) -> None:
    check_values(args)
    for module in ("scipy", "matplotlib"):
        import_extra(module, "report", "a report")
    from rl_utils.report._report import report  # This needs both.

    report(
        [Path(folder).expanduser() for folder in args.folders],
        Path(args.out).expanduser(),
        env_ids=args.env_ids,
        split_by=[flag.replace("-", "_") for flag in args.split_by],
        ignore=[flag.replace("-", "_") for flag in args.ignore],
        seed=args.seed,
        reference_files=[Path(file).expanduser() for file in args.reference_scores],
        plot_training=args.training_curves,
    )


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
