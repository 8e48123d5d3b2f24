"""The datasets of earlier releases, and what their checkpoints and pickles say about them."""

import dataclasses
import pkgutil
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from rl_utils._files import archive
from rl_utils._upgrade.stores import KeyedPictures
from rl_utils.errors import notice

# For each module of rl_utils.datasets that pickles name and that is gone: where its names are today.
_MOVED = {
    "_dopamine": {"Dopamine": "_readers.dopamine:Dopamine"},
    "_mapped": {"_reopen": "_clips.file:_reopen"},
    "_packed": {"Packed": "_clips.indexed:InMemory"},
    "_packed_set": {"PackedSet": "_clips.packed_set:PackedSet"},
    "_robots": {},
    "_robots.demonstrations": {"Demonstrations": "_demonstrations:Demonstrations"},
    "_robots.file": {"RobotFile": "_demos.file:DemosFile"},
    "_sb3": {"SB3": "_readers.sb3:SB3"},
}


def register_moved_modules() -> None:
    """Python imports a package before any module in it, so its __init__ can supply the modules that pickles name."""
    for name, members in _MOVED.items():
        module = ModuleType(f"rl_utils.datasets.{name}")
        for member, place in members.items():
            setattr(module, member, pkgutil.resolve_name(f"rl_utils.datasets.{place}"))
        sys.modules[module.__name__] = module


def upgrade_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Those of a pickled `PackedSet`, or of one of its parts. Up to release 0.3, a part had a store of clips."""
    renamed = {"pictures": "images", "_pictures": "_images"}
    attributes = {renamed.get(name, name): value for name, value in attributes.items()}
    if "clips" in attributes:
        attributes["images"], attributes["columns"] = read_without_blocks(attributes)
        del attributes["clips"]
    return attributes


def has_blocks(content: dict[str, Any]) -> bool:
    """A .clips file of version 1 or 2 has none: it is a store of clips, and a column for each field."""
    return "clips" not in content


def numbers_checksum_in(index: dict[str, Any]) -> int | None:
    """The index of a .clips file of version 3 has none."""
    return index.get("numbers_checksum")


def read_without_blocks(content: dict[str, Any]) -> tuple[Any, dict[str, np.ndarray]]:
    """Its images, as (rows, 2, ...), and its other columns."""
    columns = {name: column for name, column in content["columns"].items() if name not in ("keys", "next_keys")}
    return KeyedPictures(content["clips"], content["columns"]), columns


def upgrade_demos_index(path: Path, index: dict[str, Any]) -> dict[str, Any]:
    """A .demos file of version 1 has no tasks, and may have been converted when LIBERO was read wrongly."""
    if "tasks" in index:
        return index
    if any(text.lower().startswith("env_name=libero") for text in index["origin"]["other_settings"]):
        notice(f"warning: if {path} was converted from LIBERO's own files, its actions are a step late: convert again")
    return index | {"tasks": [None] * int(index["steps"]["episode_starts"].sum())}


def is_same_recording(path: Path, stored: Any, wanted: Any, sticky_actions: float | None) -> bool:
    """Whether two Origins agree in all that the file at `path`, which has the first, could store."""
    kind, version = archive.format_of(path)
    if kind == "dataset" and version < 4:
        wanted = dataclasses.replace(wanted, env_kwargs={}, max_episode_steps=None)
    if kind == "robot dataset" and version < 2:
        wanted = dataclasses.replace(wanted, env_kwargs={}, max_episode_steps=None, other_settings=())
    return _with_unsaid_settings(stored, sticky_actions) == _with_unsaid_settings(wanted, sticky_actions)


def _with_unsaid_settings(origin: Any, sticky_actions: float | None) -> Any:
    """A recording of version 1 leaves unsaid the settings that it did not change. `sticky_actions` is its env id's."""
    return dataclasses.replace(
        origin,
        sticky_actions=sticky_actions if origin.sticky_actions is None else origin.sticky_actions,
        frame_stack=origin.frame_stack or 4,
        frames=origin.frames or "gymnasium",
        episodic_life=bool(origin.episodic_life),
        full_action_space=bool(origin.full_action_space),
    )


def is_unmarked_log_ahead(
    later_shards: list[Path], open_shard: Callable[[Path], Any], own_rows: int, full_rows: int, full_bytes: int
) -> bool:
    """A log.json of version 1 names no checkpoint, so the shards must tell whether a later one was published.

    `later_shards` follow the checkpoint's full ones, after which it has `own_rows`. Between two checkpoints a run
    writes only full shards of whole episodes, so any other that has more rows is a later checkpoint's.
    """
    if not later_shards:
        return False
    last = open_shard(later_shards[-1])
    if len(later_shards) == 1 and len(last) <= own_rows:
        return False
    is_full = len(last) >= full_rows or later_shards[-1].stat().st_size >= full_bytes
    return not (is_full and (last.column("terminations") | last.column("truncations"))[-1])


def upgrade_demonstrations_state(
    saved: dict[str, Any], own: dict[str, Any], formats: Collection[str]
) -> dict[str, Any]:
    """A state with no version is from when LIBERO's actions were read a step late, and time limits as terminations.

    Its first checksum covers those. The others cover the observations, and still tell whether the data is the same.
    """
    if "version" in saved:
        return saved
    numbers, *observations = saved["checksums"]
    own_numbers, *own_observations = own["checksums"]
    if numbers != own_numbers and observations == own_observations and {"robomimic", "lerobot"} & set(formats):
        notice(
            "warning: this run began when LIBERO's actions were read a step late, and time limits in LeRobot's and "
            "robomimic's files as terminations. It goes on with the corrected steps"
        )
        numbers = own_numbers
    return saved | {"version": own["version"], "checksums": [numbers, *observations]}
