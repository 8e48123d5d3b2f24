"""Inspect or convert offline Atari data.

python -m rl_utils.datasets info PATH
python -m rl_utils.datasets convert IN OUT
"""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tyro

from rl_utils._display.terminal import format_bytes, short_errors
from rl_utils.datasets._convert import convert
from rl_utils.datasets._dataset import spans
from rl_utils.datasets._file import FILE_COMPRESSION
from rl_utils.datasets._find import read
from rl_utils.datasets._origin import common_origin
from rl_utils.datasets._packed_set import PackedSet


def _describe_episodes(data: PackedSet) -> tuple[str, str]:
    firsts = np.flatnonzero(data.column("episode_starts"))
    ended = (data.column("terminations") | data.column("truncations"))[np.append(firsts[1:], len(data)) - 1]
    scores = np.zeros(len(firsts))
    for start, stop in spans(len(data), 50_000):
        rows = np.arange(start, stop)
        episodes = firsts.searchsorted(rows, side="right") - 1
        rewards = data.take(rows, ["rewards"])["rewards"]
        scores[episodes[0] : episodes[-1] + 1] += np.bincount(episodes - episodes[0], rewards)
    scores = scores[ended]
    summary = f"mean {scores.mean():.2f}, from {scores.min():g} to {scores.max():g}" if len(scores) else "unknown"
    return f"{len(firsts):,}, of which {len(scores):,} have their end", summary


def _info(path: str, /) -> None:
    """Print a dataset's format, transitions, episodes, scores and sizes."""
    dataset = read(path)
    data, origin = PackedSet([dataset], FILE_COMPRESSION), dataset.origin
    files = [found for found in (dataset.path, *dataset.path.rglob("*")) if found.is_file()]
    episodes, scores = ("unknown: the rows are shuffled", "unknown") if origin.shuffled else _describe_episodes(data)
    lines = {
        "format": dataset.format,
        "transitions": f"{len(data):,}",
        "episodes": episodes,
        "scores": scores,
        **{name: "unknown" if value is None else value for name, value in dataclasses.asdict(origin).items()},
        "other_settings": ", ".join(origin.other_settings) or "none known",
        "size on disk": format_bytes(sum(file.stat().st_size for file in files)),
        "size in memory": f"{format_bytes(data.nbytes)} ({data.nbytes / len(data):.0f} B a transition)",
        "uncompressed": format_bytes(2 * len(data) * math.prod(data.observation_shape)),
    }
    width = max(map(len, lines)) + len(": ")
    print("\n".join(f"{name + ':':{width}}{value}" for name, value in lines.items()))


def _convert(source: str, target: Path, /, env_id: str | None = None) -> None:
    """Save any readable dataset in our own format. After an interruption, the same command goes on.

    Args:
        source: a file, a folder or the id of a local Minari dataset
        target: the file to write, by custom with the suffix .clips
        env_id: the env to name in the file, for data that names none
    """
    dataset = read(source)
    convert(dataset, target, common_origin([dataset], env_id=env_id))
    print(f"wrote {len(dataset):,} transitions to {target} ({format_bytes(target.stat().st_size)})")


def _main(argv: Sequence[str] | None = None) -> None:
    with short_errors():
        tyro.extras.subcommand_cli_from_dict({"info": _info, "convert": _convert}, args=argv, description=__doc__)


if __name__ == "__main__":
    _main()
