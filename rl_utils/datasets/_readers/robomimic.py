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
from rl_utils.errors import UserError, notice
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
        env = _json_attribute(data, "env_args")
        kwargs = env.get("env_kwargs") or {}
        # LIBERO gives one task for the file, and RoboCasa one for each demo.
        instruction = "".join(_json_attribute(data, "problem_info").get("language_instruction") or "") or None
        self._tasks = {name: _json_attribute(data[name], "ep_meta").get("lang") or instruction for name in self._names}
        origin = Origin(
            other_settings=(f"env_name={env['env_name']}",) if env.get("env_name") else (),  # That is no Gymnasium id.
            env_kwargs=kwargs,
            max_episode_steps=None if kwargs.get("ignore_done") else kwargs.get("horizon"),
            fps=kwargs.get("control_freq"),
            tasks=tuple(dict.fromkeys(filter(None, self._tasks.values()))),
        )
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
                task=self._tasks[name],
            )

    def _terminations(self, demo: Any, rewards: np.ndarray | None) -> np.ndarray:
        """`dones` marks each successful row, the last row of every demo, or both. Only success terminates."""
        dones = optional(demo, "dones", np.zeros(len(demo["actions"]))).astype(bool).reshape(-1)
        if self._marks_every_end:
            was_successful_before = len(dones) > 1 and dones[-2]
            dones[-1] = was_successful_before or sparse_successes(rewards, len(dones))[-1]
        return dones


def _json_attribute(group: Any, name: str) -> dict[str, Any]:
    """It only describes the demos, so they can be read without it."""
    try:
        content = json.loads(group.attrs.get(name, "{}"))
    except (TypeError, ValueError):
        content = None
    if not isinstance(content, dict):
        notice(f"left out the attribute {name} of {group.name} in {group.file.filename}: it is no JSON object")
        return {}
    return content
