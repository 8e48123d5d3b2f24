"""robomimic's files, which LIBERO and MimicGen follow, and ManiSkill's. Both have an HDF5 group for each episode."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils._files.atomic import read_json
from rl_utils.datasets._io import open_hdf5
from rl_utils.datasets._origin import Origin
from rl_utils.datasets._robots.dataset import Episode, RobotDataset, in_pieces, only_last, sparse_successes
from rl_utils.errors import UserError
from rl_utils.observations import flatten


def numbered(group: Any, prefix: str) -> list[str]:
    """The names such as demo_0, demo_1, ..., in the order of their numbers. HDF5 would put 10 before 2."""
    names = [name for name in group if re.fullmatch(prefix + r"_\d+", name)]
    return sorted(names, key=lambda name: int(name.rpartition("_")[2]))


def _columns(stored: Any) -> dict[str, Any]:
    return {name: in_pieces(column) for name, column in flatten(stored).items()}


def _optional(group: Any, name: str, default: Any) -> Any:
    return group[name][()] if name in group else default


class Robomimic(RobotDataset):
    format = "robomimic"

    def __init__(self, path: Path, file: Any = None) -> None:
        self._file, self._absolute_path = file or open_hdf5(path), path.absolute()
        data = self._file["data"]
        self._names = numbered(data, "demo")
        if not flatten(data[self._names[0]].get("obs", {})):
            raise UserError(
                f"{path} is a raw robomimic file, with the simulator's states and no observations: "
                "make those with robomimic's dataset_states_to_obs.py"
            )
        # LIBERO's row t has the observation after action t, and the one before action 0 is not stored.
        self._is_libero = "bddl_file_name" in data.attrs and not flatten(data[self._names[0]].get("next_obs", {}))
        self._marks_every_end = all(np.any(_optional(data[name], "dones", [])[-1:]) for name in self._names)
        env_name = json.loads(data.attrs.get("env_args", "{}")).get("env_name")
        origin = Origin(other_settings=(f"env_name={env_name}",) if env_name else ())  # That is no Gymnasium id.
        lengths = [max(len(data[name]["actions"]) - self._is_libero, 0) for name in self._names]
        super().__init__(path, origin, sum(lengths))

    def __reduce__(self) -> tuple[Any, ...]:
        return Robomimic, (self._absolute_path,)

    def _episodes(self) -> Iterator[Episode]:
        steps = slice(1, None) if self._is_libero else slice(None)
        for name in self._names:
            demo = self._file["data"][name]
            actions, rewards = demo["actions"][()], _optional(demo, "rewards", None)
            terminations = self._terminations(demo, rewards)[steps]
            has_next_obs = bool(flatten(demo.get("next_obs", {})))
            yield Episode(
                actions=actions[steps],
                rewards=None if rewards is None else rewards[steps],
                terminations=terminations,
                # A demo goes on after a row that is done, so only its last row ends it.
                truncations=only_last(len(terminations)) & ~terminations,
                has_next=(has_next_obs or self._is_libero) | ~only_last(len(actions[steps])),
                observations=_columns(demo["obs"]),
                next_observations=_columns(demo["next_obs"]) if has_next_obs else None,
            )

    def _terminations(self, demo: Any, rewards: np.ndarray | None) -> np.ndarray:
        """`dones` marks each successful row, the last row of every demo, or both. Only success terminates."""
        dones = _optional(demo, "dones", np.zeros(len(demo["actions"]))).astype(bool).reshape(-1)
        if self._marks_every_end:
            was_successful_before = len(dones) > 1 and dones[-2]
            dones[-1] = was_successful_before or sparse_successes(rewards, len(dones))[-1]
        return dones


class ManiSkill(RobotDataset):
    format = "maniskill"

    def __init__(self, path: Path, file: Any = None) -> None:
        file = file or open_hdf5(path)
        self._file, self._absolute_path, self._names = file, path.absolute(), numbered(file, "traj")
        if not any(column.size for column in flatten(file[self._names[0]].get("obs", {})).values()):
            raise UserError(
                f"{path} is a raw ManiSkill file, with no observations: make those with "
                "`python -m mani_skill.trajectory.replay_trajectory --save-traj --obs-mode ...`"
            )
        about = path.with_name(path.name.removesuffix(".gz")).with_suffix(".json")
        content = read_json(about) if about.is_file() else {}
        modes = {episode["control_mode"] for episode in content.get("episodes", []) if "control_mode" in episode}
        if len(modes) > 1:
            raise UserError(f"{path} mixes the control modes {' and '.join(sorted(modes))}, whose actions differ")
        env_id = content.get("env_info", {}).get("env_id")  # The id alone does not make that env again.
        settings = [f"env_id={env_id}"] * bool(env_id) + [f"control_mode={mode}" for mode in modes]
        length = sum(len(file[name]["actions"]) for name in self._names)
        super().__init__(path, Origin(other_settings=tuple(settings)), length)

    def __reduce__(self) -> tuple[Any, ...]:
        return ManiSkill, (self._absolute_path,)

    def _episodes(self) -> Iterator[Episode]:
        for name in self._names:
            trajectory = self._file[name]
            length = len(trajectory["actions"])
            yield Episode(
                actions=trajectory["actions"][()],
                rewards=_optional(trajectory, "rewards", None),
                terminations=trajectory["terminated"][()],
                truncations=trajectory["truncated"][()],
                has_next=np.ones(length, bool),
                observations=_columns(trajectory["obs"]),
            )
