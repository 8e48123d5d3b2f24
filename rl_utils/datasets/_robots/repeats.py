"""Finding the robot datasets whose episodes are in others as well, as they are in a converted copy."""

import hashlib

import numpy as np

from rl_utils.datasets._robots.dataset import Episode, RobotDataset
from rl_utils.datasets._robots.file import RobotFile
from rl_utils.errors import UserError
from rl_utils.observations import as_planes, is_picture, shrink


def find_repeats(datasets: list[RobotDataset]) -> dict[RobotDataset, RobotDataset]:
    """The datasets to leave out, each with one that has its episodes. The longer stays, and of two such, our own."""
    if len(datasets) < 2:
        return {}
    seen: dict[bytes, tuple[RobotDataset, Episode]] = {}  # by the hash of the actions
    repeats = {}
    for dataset in sorted(datasets, key=lambda dataset: (-len(dataset), not isinstance(dataset, RobotFile))):
        episodes = [(hashlib.sha256(episode.actions.tobytes()).digest(), episode) for episode in dataset.episodes()]
        known = [(*seen[key], episode) for key, episode in episodes if key in seen]
        if known and _begin_alike(*known[0][1:]):
            original = repeats[dataset] = known[0][0]
            if len(known) < len(episodes):
                raise UserError(
                    f"{dataset.path} and {original.path} have {len(known):,} episodes in common, which would count "
                    "twice, and each has others: name only one of them"
                )
        # The comparison has used up some first rows, so the episodes are listed afresh.
        for kept in {*([known[0][0]] if known else []), dataset} - repeats.keys():
            seen |= {hashlib.sha256(episode.actions.tobytes()).digest(): (kept, episode) for episode in kept.episodes()}
    return repeats


def _begin_alike(one: Episode, other: Episode) -> bool:
    """Whether their first observations agree in all that both have. Either may have been shrunk."""
    for key in one.observations.keys() & other.observations.keys():
        parts = [np.asarray(next(iter(episode.observations[key]))) for episode in (one, other)]
        if all(map(is_picture, parts)):
            size = min(max(as_planes(part).shape[1:]) for part in parts)
            parts = [shrink(part, size) for part in parts]
        if not np.array_equal(parts[0], parts[1], equal_nan=True):
            return False
    return True
