"""Consecutive observations, from an env with random actions or from a recording."""

import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np

from rl_utils import atari, datasets
from rl_utils.envs import Envs
from rl_utils.errors import UserError, one_line

Steps = Iterator[tuple[np.ndarray, bool]]  # each observation, and whether it begins an episode


def default_env(env_id: str, render_mode: str | None = None) -> gym.Env:
    """An Atari game gets the usual stacks of four gray 84x84 frames. Any other env is taken as it is."""
    if not (env_id.startswith("ALE/") or "NoFrameskip" in env_id):
        return gym.make(env_id)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(atari.make(env_id, None, None)), 4)


def from_env(make_env: Callable[..., gym.Env], env_id: str, seed: int) -> Steps:
    with closing(Envs(make_env, env_id, 1, seed)) as envs:
        if not isinstance(envs.single_observation_space, gym.spaces.Box):
            raise UserError(f"{env_id} has {envs.single_observation_space}: wrap it to give one array, in --make-env")
        while True:
            yield envs.observations[0], bool(envs.episode_starts[0])
            envs.step(envs.action_space.sample())


def from_file(path: str, key: str | None) -> Steps:
    """A NumPy file with an observation in each row, or a dataset."""
    if Path(path).suffix.lower() not in (".npy", ".npz"):
        for chunk in datasets.read(path):
            yield from zip(chunk.observations, chunk.episode_starts.tolist(), strict=True)
        return
    rows = _read_array(Path(path).expanduser(), key)
    if rows.ndim < 2 or rows.size == 0:
        raise UserError(f"{path} has shape {rows.shape}; it needs one observation for each step, along its first axis")
    for step, row in enumerate(rows):
        yield row, step == 0


def _read_array(path: Path, key: str | None) -> np.ndarray:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            name = loaded.files[0] if key is None and len(loaded.files) == 1 else key
            if name not in loaded.files:
                raise UserError(f"{path} holds {', '.join(loaded.files)}: name the observations with --key")
            return loaded[name]
    except UserError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"cannot read {path} as an array of numbers: {one_line(error)}") from error


def stacked(steps: Steps, count: int) -> Steps:
    """Stack the last `count` observations on a new first axis, as Gymnasium's FrameStackObservation does."""
    latest: deque[np.ndarray] = deque(maxlen=count)
    for observation, starts in steps:
        latest.extend([observation] * (count if starts or not latest else 1))
        yield np.stack(latest), starts
