"""Recording one rollout of a game, so that every contestant is given the same transitions."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from tqdm import trange

from cleanrl_compressed.dqn_atari_compressed import make_env
from rl_utils.envs import Envs

RECORDINGS = Path("runs/recordings")


@dataclass
class Recording:
    """Transitions kept as single frames and indices into them, which owes nothing to the code being measured."""

    frames: np.ndarray  # mapped from a file, so that they count as nobody's memory
    stacks: np.ndarray  # (steps, 2, envs, 4): the frames of obs and of next_obs
    actions: np.ndarray  # (steps, envs), like the rest
    rewards: np.ndarray
    dones: np.ndarray

    def __len__(self) -> int:
        return len(self.stacks)

    @property
    def num_envs(self) -> int:
        return self.actions.shape[1]

    @property
    def spaces(self) -> tuple[Any, Any]:
        return gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(int(self.actions.max()) + 1)

    def step(self, index: int) -> tuple[Any, ...]:
        """The arguments of a replay buffer's `add`. A recording never repeats: tiles would store that for free."""
        obs, next_obs = self.frames[self.stacks[index]]
        return obs, next_obs, self.actions[index], self.rewards[index], self.dones[index], [{}] * self.num_envs


def record(env_id: str, steps: int, num_envs: int = 1, make_policy: Callable[[Envs], Any] | None = None) -> Recording:
    """`steps` transitions over all envs. By default they are random, and kept in `RECORDINGS` at 7 kB a step."""
    length = max(steps // num_envs, 1)
    RECORDINGS.mkdir(parents=True, exist_ok=True)
    folder = RECORDINGS / f"{env_id.replace('/', '_')}-{num_envs}{'-trained' if make_policy else ''}"
    if make_policy or not folder.exists() or len(_open(folder)) < length:
        with tempfile.TemporaryDirectory(dir=RECORDINGS) as scratch:
            _play(env_id, length, num_envs, make_policy, Path(scratch, "new"))
            shutil.rmtree(folder, ignore_errors=True)
            Path(scratch, "new").rename(folder)
    return _open(folder, length)


def _open(folder: Path, length: int | None = None) -> Recording:
    frames = np.asarray(np.memmap(folder / "frames.bin", np.uint8, "r")).reshape(-1, 84, 84)
    with np.load(folder / "columns.npz") as columns:
        return Recording(frames, **{name: column[:length] for name, column in columns.items()})


def _play(env_id: str, length: int, num_envs: int, make_policy: Callable[[Envs], Any] | None, folder: Path) -> None:
    folder.mkdir()
    stacks = np.zeros((length, 2, num_envs, 4), np.int32)
    actions, rewards, dones = (np.zeros((length, num_envs), dtype) for dtype in (np.int64, np.float32, bool))
    with closing(Envs(make_env, env_id, num_envs, seed=1)) as envs, (folder / "frames.bin").open("wb") as file:
        policy = make_policy(envs) if make_policy else lambda _: envs.action_space.sample()
        numbers: dict[bytes, int] = {}  # of the last step's frames
        for step in trange(length, desc=f"recording {env_id}", leave=False, disable=None):
            obs = envs.observations
            actions[step] = policy(obs)
            next_obs, rewards[step], terminations, truncations, _ = envs.step(actions[step])
            dones[step] = terminations | truncations
            frames = [frame.tobytes() for frame in np.reshape([obs, next_obs], (-1, 84 * 84))]
            for frame in frames:
                if frame not in numbers:
                    numbers[frame] = file.tell() // len(frame)
                    file.write(frame)
            numbers = {frame: numbers[frame] for frame in frames}
            stacks[step].flat = [numbers[frame] for frame in frames]
    np.savez(folder / "columns.npz", stacks=stacks, actions=actions, rewards=rewards, dones=dones)
