"""Inspect or convert offline Atari data.

python -m rl_utils.datasets info PATH
python -m rl_utils.datasets convert IN OUT
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tyro

from rl_utils._display.terminal import format_bytes, short_errors
from rl_utils.datasets._find import read
from rl_utils.datasets._origin import common_origin
from rl_utils.datasets._packed import Packed, pack
from rl_utils.datasets._record import check_writable


def _describe_episodes(data: Packed) -> tuple[str, str]:
    if data.origin.shuffled:
        return "unknown: the rows are shuffled", "unknown"
    columns = data.columns
    firsts = np.flatnonzero(columns["episode_starts"])
    ended = (columns["terminations"] | columns["truncations"])[np.append(firsts[1:], len(data)) - 1]
    scores = np.add.reduceat(columns["rewards"].astype(np.float64), firsts)[ended]
    summary = f"mean {scores.mean():.2f}, from {scores.min():g} to {scores.max():g}" if len(scores) else "unknown"
    return f"{len(firsts):,}, of which {len(scores):,} have their end", summary


def _info(path: str, /) -> None:
    """Print a dataset's format, transitions, episodes, scores and sizes."""
    dataset = read(path)
    data = pack(dataset)
    files = [found for found in (dataset.path, *dataset.path.rglob("*")) if found.is_file()]
    episodes, scores = _describe_episodes(data)
    lines = {
        "format": dataset.format,
        "transitions": f"{len(data):,}",
        "episodes": episodes,
        "scores": scores,
        **{name: "unknown" if value is None else value for name, value in dataclasses.asdict(data.origin).items()},
        "other_settings": ", ".join(data.origin.other_settings) or "none known",
        "size on disk": format_bytes(sum(file.stat().st_size for file in files)),
        "size in memory": f"{format_bytes(data.nbytes)} ({data.nbytes / len(data):.0f} B a transition)",
        "uncompressed": format_bytes(2 * len(data) * data.clips.observation_nbytes),
    }
    width = max(map(len, lines)) + len(": ")
    print("\n".join(f"{name + ':':{width}}{value}" for name, value in lines.items()))


def _convert(source: str, target: Path, /, env_id: str | None = None) -> None:
    """Save any readable dataset in our own format.

    Args:
        source: a file, a folder or the id of a local Minari dataset
        target: the file to write, by custom with the suffix .clips
        env_id: the env to name in the file, for data that names none
    """
    dataset = read(source)
    origin = common_origin([dataset], env_id=env_id)
    check_writable(target)
    data = pack(dataset)
    data.origin = origin
    data.save(target)
    print(f"wrote {len(data):,} transitions to {target} ({format_bytes(target.stat().st_size)})")


def _main(argv: Sequence[str] | None = None) -> None:
    with short_errors():
        tyro.extras.subcommand_cli_from_dict({"info": _info, "convert": _convert}, args=argv, description=__doc__)


if __name__ == "__main__":
    _main()
