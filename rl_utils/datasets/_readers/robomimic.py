"""robomimic's files, which LIBERO and MimicGen follow: one HDF5 file, with a group for each demo."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils.datasets._episodes import Episode, RobotDataset, only_last, sparse_successes
from rl_utils.datasets._io import open_hdf5
from rl_utils.datasets._origin import Origin
from rl_utils.datasets._readers.hdf5 import columns_of, numbered, optional
from rl_utils.errors import UserError
from rl_utils.observations import flatten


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
        self._marks_every_end = all(np.any(optional(data[name], "dones", [])[-1:]) for name in self._names)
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
            actions, rewards = demo["actions"][()], optional(demo, "rewards", None)
            terminations = self._terminations(demo, rewards)[steps]
            has_next_obs = bool(flatten(demo.get("next_obs", {})))
            yield Episode(
                actions=actions[steps],
                rewards=None if rewards is None else rewards[steps],
                terminations=terminations,
                # A demo goes on after a row that is done, so only its last row ends it.
                truncations=only_last(len(terminations)) & ~terminations,
                has_next=(has_next_obs or self._is_libero) | ~only_last(len(actions[steps])),
                observations=columns_of(demo["obs"]),
                next_observations=columns_of(demo["next_obs"]) if has_next_obs else None,
            )

    def _terminations(self, demo: Any, rewards: np.ndarray | None) -> np.ndarray:
        """`dones` marks each successful row, the last row of every demo, or both. Only success terminates."""
        dones = optional(demo, "dones", np.zeros(len(demo["actions"]))).astype(bool).reshape(-1)
        if self._marks_every_end:
            was_successful_before = len(dones) > 1 and dones[-2]
            dones[-1] = was_successful_before or sparse_successes(rewards, len(dones))[-1]
        return dones
