"""ManiSkill's trajectories: an HDF5 file with a group for each episode, and a JSON file that describes the env."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils._files.atomic import read_json
from rl_utils.datasets._episodes import Episode, RobotDataset
from rl_utils.datasets._io import open_hdf5
from rl_utils.datasets._origin import Origin
from rl_utils.datasets._readers.hdf5 import columns_of, numbered, optional
from rl_utils.errors import UserError
from rl_utils.observations import flatten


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
        env = content.get("env_info") or {}
        kwargs = (env.get("env_kwargs") or {}) | ({"control_mode": min(modes)} if modes else {})
        # Its envs give batches of tensors, and so are not what `env_id` promises: an env that a script can train in.
        settings = [f"env_id={env['env_id']}"] if env.get("env_id") else []
        origin = Origin(
            other_settings=(*settings, *(f"control_mode={mode}" for mode in modes)),
            env_kwargs={name: value for name, value in kwargs.items() if name != "render_mode"},
            max_episode_steps=env.get("max_episode_steps"),
            fps=(kwargs.get("sim_config") or {}).get("control_freq"),
        )
        super().__init__(path, origin, sum(len(file[name]["actions"]) for name in self._names))

    def __reduce__(self) -> tuple[Any, ...]:
        return ManiSkill, (self._absolute_path,)

    def _episodes(self) -> Iterator[Episode]:
        for name in self._names:
            trajectory = self._file[name]
            length = len(trajectory["actions"])
            yield Episode(
                actions=trajectory["actions"][()],
                rewards=optional(trajectory, "rewards", None),
                terminations=trajectory["terminated"][()],
                truncations=trajectory["truncated"][()],
                has_next=np.ones(length, bool),
                observations=columns_of(trajectory["obs"]),
            )
