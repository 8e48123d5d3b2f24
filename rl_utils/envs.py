"""The training envs: stepped together, reset as they end, and restored in mid-episode."""

import multiprocessing
import signal
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from rl_utils._env_boundary import build_env
from rl_utils._replay import Replayable
from rl_utils.errors import notice

__all__ = ["Envs"]


def _build_for_training(make_env: Callable[..., gym.Env], env_id: str, index: int, in_worker: bool) -> gym.Env:
    if in_worker and multiprocessing.current_process().name.startswith("Worker<"):
        # Terminals and schedulers signal the whole process group, and the last checkpoint needs the workers.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return Replayable(build_env(make_env, env_id), index)


class Envs:
    """A Gymnasium vector env with same-step autoreset, arranged so that transitions are hard to get wrong.

    Act on `observations`. `step` returns each env's true next observation, also when its episode
    ended; the first observation of the new episode is then in `observations`, and marked in `episode_starts`.
    """

    observations: np.ndarray
    episode_starts: np.ndarray

    def __init__(
        self, make_env: Callable[..., gym.Env], env_id: str, num_envs: int, seed: int, asynchronous: bool = False
    ) -> None:
        makers: Any = [partial(_build_for_training, make_env, env_id, i, asynchronous) for i in range(num_envs)]
        vector_class = gym.vector.AsyncVectorEnv if asynchronous else gym.vector.SyncVectorEnv
        self._vector: Any = vector_class(makers, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
        self.num_envs = num_envs
        self.single_observation_space: Any = self._vector.single_observation_space
        self.single_action_space: Any = self._vector.single_action_space
        self.action_space: Any = self._vector.action_space
        self._finished: list[tuple[float, int]] = []  # (score, length) of games that are not yet logged
        # Not seed + i, with which runs seeded 1 and 2 would share most of their envs.
        self._rng = np.random.default_rng([seed, 2])
        self.single_action_space.seed(int(self._rng.integers(2**31)))
        self.action_space.seed(int(self._rng.integers(2**31)))
        try:
            self._restart()
        except BaseException:
            self.close()
            raise

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Returns next observations, rewards, terminations, truncations and infos, batched by env."""
        self.observations, rewards, terminations, truncations, infos = self._vector.step(actions)
        self.episode_starts = terminations | truncations
        next_observations = self.observations
        if "final_obs" in infos:
            next_observations = next_observations.copy()
            for env in np.flatnonzero(self.episode_starts):
                next_observations[env] = infos["final_obs"][env]
            for info in (infos.get("final_info", {}), infos):  # a game can also end within the reset after a lost life
                for env in np.flatnonzero(info.get("_episode", ())):
                    self._finished.append((float(info["episode"]["r"][env]), int(info["episode"]["l"][env])))
        return next_observations, rewards, terminations, truncations, infos

    def pop_finished_games(self) -> list[tuple[float, int]]:
        """The score and length of each whole game that ended since the last call."""
        finished, self._finished = self._finished, []
        return finished

    def state_dict(self) -> dict[str, Any]:
        return {
            "histories": self._vector.call("history"),
            "observations": self.observations,
            "episode_starts": self.episode_starts,
            "generators": [generator.bit_generator.state for generator in self._generators()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for generator, saved in zip(self._generators(), state["generators"], strict=True):
            generator.bit_generator.state = saved
        self.observations, self.episode_starts = state["observations"], state["episode_starts"]
        replayed = self._vector.call("replay", state["histories"])
        if not all(
            now is not None and np.array_equal(np.asarray(now, then.dtype), then)
            for now, then in zip(replayed, self.observations, strict=True)
        ):
            notice("warning: the env could not be restored in mid-episode, so the run continues with a new episode")
            self._restart()

    def close(self) -> None:
        workers = getattr(self._vector, "processes", [])
        if workers and (self._vector._state.value != "default" or not all(w.is_alive() for w in workers)):
            for worker in workers:  # stopped in mid-step; Gymnasium would wait for them, and they ignore SIGTERM
                worker.kill()
            self._vector.closed = True
        self._vector.close()

    def _generators(self) -> list[np.random.Generator]:
        return [self._rng, self.single_action_space.np_random, self.action_space.np_random]

    def _restart(self) -> None:
        self.observations, _ = self._vector.reset(seed=self._rng.integers(2**31, size=self.num_envs).tolist())
        self.episode_starts = np.ones(self.num_envs, bool)
