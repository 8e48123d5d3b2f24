"""Finding the robot datasets whose episodes are in others as well, as they are in a converted copy.

Equal actions only make two episodes suspects: a replay with another camera, lighting or reward has them too. The
suspects are then compared in full.
"""

import hashlib
from collections.abc import Collection

import numpy as np

from rl_utils.datasets._demos.file import DemosFile
from rl_utils.datasets._episodes import Episode, RobotDataset, steps_of
from rl_utils.datasets._errors import reading
from rl_utils.errors import UserError
from rl_utils.observations import as_planes, is_picture, shrink


def find_repeats(datasets: list[RobotDataset]) -> dict[RobotDataset, RobotDataset]:
    """The datasets to leave out, each with one that has all that its episodes hold."""
    if len(datasets) < 2:
        return {}
    actions = {dataset: [_hash_of_actions(episode) for episode in dataset.episodes()] for dataset in datasets}
    kept: list[RobotDataset] = []
    repeats = {}
    for dataset in sorted(datasets, key=_preference, reverse=True):
        originals: dict[int, RobotDataset] = {}  # for each episode that is in a kept dataset
        own_actions = set(actions[dataset])
        for other in kept:
            if suspects := own_actions.intersection(actions[other]):
                originals |= dict.fromkeys(_episodes_within(dataset, other, suspects), other)
        if not originals:
            kept.append(dataset)
            continue
        repeats[dataset] = originals[min(originals)]
        if len(originals) < len(actions[dataset]):
            raise UserError(
                f"{dataset.path} and {repeats[dataset].path} have {len(originals):,} episodes in common, which would "
                "count twice, and each has others: name only one of them"
            )
    return repeats


def _preference(dataset: RobotDataset) -> tuple[int, ...]:
    """The one that holds most stays. Of two such, that is our own file, and then the one with larger images."""
    own_step_bytes = sum(part.nbytes for part in dataset.example().values()) if isinstance(dataset, DemosFile) else 0
    return len(dataset), len(dataset.present_keys()), _has_rewards(dataset), own_step_bytes


def _has_rewards(dataset: RobotDataset) -> bool:
    return next(dataset.episodes()).rewards is not None


def _hash_of_actions(episode: Episode) -> bytes:
    return hashlib.sha256(episode.actions.tobytes()).digest()


def _episodes_within(dataset: RobotDataset, other: RobotDataset, suspects: Collection[bytes]) -> list[int]:
    """The numbers of the episodes of `dataset` that add nothing to `other`. Either may have been shrunk."""
    keys, with_rewards = dataset.present_keys(), _has_rewards(dataset)
    if not keys or not set(keys) <= set(other.present_keys()) or (with_rewards and not _has_rewards(other)):
        return []
    examples = dataset.example(keys), other.example(keys)
    sizes = {
        key: min(max(as_planes(example[key]).shape[1:]) for example in examples)
        for key in keys
        if all(is_picture(example[key]) for example in examples)
    }

    def hashes(source: RobotDataset) -> dict[int, bytes]:
        found = {}
        with reading(source.path):
            for number, episode in enumerate(source.episodes()):
                if _hash_of_actions(episode) in suspects:
                    found[number] = _hash_of_episode(episode, number, keys, sizes, with_rewards)
        return found

    known = set(hashes(other).values())
    return [number for number, digest in hashes(dataset).items() if digest in known]


def _hash_of_episode(
    episode: Episode, number: int, keys: list[str], sizes: dict[str, int], with_rewards: bool
) -> bytes:
    digest = hashlib.sha256(episode.actions.tobytes())
    if with_rewards:
        digest.update(np.asarray(episode.rewards).tobytes())
    for step in steps_of(episode, number, keys):
        for key, part in step.observation.items():
            digest.update(shrink(part, sizes.get(key)).tobytes())
    return digest.digest()
