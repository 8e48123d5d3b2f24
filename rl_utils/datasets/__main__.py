"""Inspect or convert offline data, of Atari or of a robot.

python -m rl_utils.datasets info PATH
python -m rl_utils.datasets convert IN OUT
"""

import dataclasses
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from tqdm import tqdm

from rl_utils._display.terminal import format_bytes, short_errors
from rl_utils.datasets._clips.convert import convert
from rl_utils.datasets._clips.packed_set import PackedSet
from rl_utils.datasets._clips.writing import FILE_COMPRESSION
from rl_utils.datasets._dataset import Dataset, spans
from rl_utils.datasets._demos.file import save_demos
from rl_utils.datasets._episodes import RobotDataset
from rl_utils.datasets._errors import listed
from rl_utils.datasets._find import read
from rl_utils.datasets._origin import common_origin
from rl_utils.errors import UserError
from rl_utils.observations import shrink

_ROBOT_FIELDS = ("fps", "joint_names", "tasks")  # of an Origin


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
    return f"{len(firsts):,}, of which {len(scores):,} have their end", _summary(scores) if len(scores) else "unknown"


def _summary(scores: np.ndarray) -> str:
    return f"mean {scores.mean():.2f}, from {scores.min():g} to {scores.max():g}"


def _info(path: str, /) -> None:
    """Print a dataset's format, transitions, episodes, scores and sizes."""
    dataset = read(path)
    files = [found for found in (dataset.path, *dataset.path.rglob("*")) if found.is_file()]
    lines = {"format": dataset.format, "transitions": f"{len(dataset):,}"}
    lines |= _describe_robot(dataset) if isinstance(dataset.parts[0], RobotDataset) else _describe_atari(dataset)
    lines["size on disk"] = format_bytes(sum(file.stat().st_size for file in files))
    width = max(map(len, lines)) + len(": ")
    print("\n".join(f"{name + ':':{width}}{value}" for name, value in lines.items()))


def _describe_robot(dataset: Any) -> dict[str, Any]:
    scores, extremes, count = [], [], 0
    for episode in (episode for part in dataset.parts for episode in part.episodes()):
        count += 1
        extremes += [episode.actions.min(), episode.actions.max()]
        scores += [] if episode.rewards is None else [episode.rewards.sum()]
    lines = {
        "episodes": f"{count:,}",
        "scores": _summary(np.array(scores)) if scores else "unknown: there are no rewards",
        "action range": f"from {min(extremes):g} to {max(extremes):g}",
    }
    for name, paths_by_form in _forms(dataset.parts).items():
        if len(paths_by_form) == 1:
            lines[name] = next(iter(paths_by_form))
        else:
            lines[name] = "; ".join(f"{form} in {listed(paths)}" for form, paths in paths_by_form.items())
    uncompressed = sum(len(part) * row.nbytes for part in dataset.parts for row in _present_example(part).values())
    origin = dataset.origin
    return lines | {
        **{f"joints in {key}": ", ".join(names) for key, names in origin.joint_names.items()},
        "fps": f"{origin.fps:g}" if origin.fps else "unknown",
        "tasks": listed([repr(task) for task in origin.tasks]) or "unknown",
        "env_id": origin.env_id or "unknown",
        "env_kwargs": json.dumps(origin.env_kwargs) if origin.env_kwargs else "none known",
        "max_episode_steps": origin.max_episode_steps or "unknown",
        "other_settings": ", ".join(origin.other_settings) or "none known",
        "uncompressed": format_bytes(uncompressed),
    }


def _present_example(part: RobotDataset) -> dict[str, np.ndarray]:
    return part.example(keys) if (keys := part.present_keys()) else {}


def _forms(parts: list[RobotDataset], image_size: int | None = None) -> dict[str, dict[str, list[Path]]]:
    """For the actions, the rewards and each observation: each form that it takes, and the files in which it does."""
    keys = sorted({key for part in parts for key in part.observation_keys})
    forms: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for part in parts:
        episode, example = next(part.episodes()), _present_example(part)
        forms["actions"][f"{episode.actions.dtype} {episode.actions.shape[1:]}"].append(part.path)
        forms["rewards"]["absent" if episode.rewards is None else "recorded"].append(part.path)
        for key in keys:
            if key in example:
                form = f"{example[key].dtype} {shrink(example[key], image_size).shape}"
            else:
                form = f"absent ({reason})" if (reason := part.why_absent(key)) else "absent"
            forms[f"observation {key}"][form].append(part.path)
    return forms


def _check_alike(parts: list[RobotDataset], image_size: int | None) -> None:
    """One file has one form of step. Finding that out midway would waste the conversion so far."""
    for part in parts:
        part.example()  # This refuses a part that lacks a video.
    for name, paths_by_form in _forms(parts, image_size).items():
        if len(paths_by_form) > 1:
            found = "; ".join(f"{form} in {listed(paths)}" for form, paths in paths_by_form.items())
            raise UserError(f"these cannot be one file, since they differ in their {name}: {found}")


def _describe_atari(dataset: Dataset) -> dict[str, Any]:
    data, origin = PackedSet([dataset], FILE_COMPRESSION), dataset.origin
    episodes, scores = ("unknown: the rows are shuffled", "unknown") if origin.shuffled else _describe_episodes(data)
    settings = {name: value for name, value in dataclasses.asdict(origin).items() if name not in _ROBOT_FIELDS}
    return {
        "episodes": episodes,
        "scores": scores,
        **{name: "unknown" if value is None else value for name, value in settings.items()},
        "env_kwargs": json.dumps(origin.env_kwargs) if origin.env_kwargs else "none known",
        "other_settings": ", ".join(origin.other_settings) or "none known",
        "size in memory": f"{format_bytes(data.nbytes)} ({data.nbytes / len(data):.0f} B a transition)",
        "uncompressed": format_bytes(2 * len(data) * math.prod(data.observation_shape)),
    }


def convert_file(source: str, target: Path, /, env_id: str | None = None, image_size: int | None = None) -> None:
    """Save any readable dataset in our own format. After an interruption, the same command keeps finished Atari shards.

    Args:
        source: a file, a folder, the id of a local Minari dataset, or that of a LeRobot dataset on the Hub
        target: the file to write, by custom with the suffix .clips for Atari, and .demos for a robot
        env_id: the env to name in the file, for data that names none
        image_size: shrink a robot's images, so that no side is longer than this
    """
    if image_size is not None and image_size < 8:
        raise UserError(f"--image-size must be 8 or more, not {image_size}")
    dataset = read(source)
    origin, parts = common_origin([dataset], env_id=env_id), dataset.parts
    if robots := [part for part in parts if isinstance(part, RobotDataset)]:
        _check_alike(robots, image_size)
        steps = (step for part in robots for step in part.steps(image_size=image_size))
        save_demos(target, tqdm(steps, "converting", len(dataset), unit=" rows", disable=None), origin)
    elif image_size is None:
        convert(dataset, target, origin)
    else:
        raise UserError("--image-size is for a robot's images: Atari frames stay 84x84")
    print(f"wrote {len(dataset):,} transitions to {target} ({format_bytes(target.stat().st_size)})")


def _main(argv: Sequence[str] | None = None) -> None:
    with short_errors():
        tyro.extras.subcommand_cli_from_dict({"info": _info, "convert": convert_file}, args=argv, description=__doc__)


if __name__ == "__main__":
    _main()
