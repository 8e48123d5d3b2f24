"""The training envs: stepped together, reset as they end, and restored in mid-episode."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import iterate

from rl_utils.envs.vectors import batch, make_vector
from rl_utils.errors import UserError, notice
from rl_utils.hardware import machine

__all__ = ["Envs"]

_ENV_STREAM = 2  # With the seed, this number names a random stream that nothing else draws from.
_RECENT_EPISODES = 20


def success_rate(successes: Sequence[bool | None]) -> float | None:
    """The share of episodes that succeeded, or None if none tells. Some envs tell only when they succeed."""
    if all(success is None for success in successes):
        return None
    return successes.count(True) / len(successes)


class Envs:
    """A Gymnasium vector env with same-step autoreset, arranged so that transitions are hard to get wrong.

    Act on `observations`. `step` returns each env's true next observation, also when its episode
    ended; the first observation of the new episode is then in `observations`, and marked in `episode_starts`.
    With `asynchronous` each env runs in a process of its own. None means so if there are more cores than envs.

    Observations have a row for each env. Those of a Dict or Tuple space are dicts or tuples of such arrays.
    """

    observations: Any
    episode_starts: np.ndarray

    def __init__(
        self, make_env: Callable[..., gym.Env], env_id: str, num_envs: int, seed: int, asynchronous: bool | None = False
    ) -> None:
        if asynchronous is None:
            asynchronous = 1 < num_envs < machine.usable_cores()
        self._env_id = env_id
        self._vector = make_vector(make_env, env_id, num_envs, asynchronous)
        self.num_envs = num_envs
        self.single_observation_space: Any = self._vector.single_observation_space
        self.single_action_space: Any = self._vector.single_action_space
        self.action_space: Any = self._vector.action_space
        self._finished: list[tuple[float, int]] = []  # the score and length of episodes that are not yet logged
        self._successes: deque[bool | None] = deque(maxlen=_RECENT_EPISODES)
        # The envs are not seeded with seed + i, since runs seeded 1 and 2 would then share most of their envs.
        self._rng = np.random.default_rng([seed, _ENV_STREAM])
        self.single_action_space.seed(int(self._rng.integers(2**31)))
        self.action_space.seed(int(self._rng.integers(2**31)))
        try:
            self._restart()
        except BaseException:
            self.close()
            raise

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Returns next observations, rewards, terminations, truncations and infos, batched by env."""
        self.observations, rewards, terminations, truncations, infos = self._ask(self._vector.step, actions)
        self.episode_starts = terminations | truncations
        next_observations = self.observations
        if "final_obs" in infos:
            of_each_env = list(iterate(self._vector.observation_space, self.observations))
            for env in np.flatnonzero(self.episode_starts):
                of_each_env[env] = infos["final_obs"][env]
            next_observations = batch(self.single_observation_space, of_each_env)
            # An Atari game can also end within the reset after a lost life. Its score is then in `infos` itself.
            for info in (infos.get("final_info", {}), infos):
                for env in np.flatnonzero(info.get("_episode", ())):
                    self._finished.append((float(info["episode"]["r"][env]), int(info["episode"]["l"][env])))
                    is_told = "success" in info["episode"] and info["episode"]["_success"][env]
                    self._successes.append(bool(info["episode"]["success"][env]) if is_told else None)
        return next_observations, rewards, terminations, truncations, infos

    def pop_finished_games(self) -> list[tuple[float, int]]:
        """The score and length of each whole episode that ended since the last call."""
        finished, self._finished = self._finished, []
        return finished

    @property
    def recent_success_rate(self) -> float | None:
        """The share of the last 20 episodes in which some step succeeded. None if the env reports no success."""
        return success_rate(self._successes)

    def state_dict(self) -> dict[str, Any]:
        return {
            "histories": self._ask(self._vector.call, "history"),
            "observations": self.observations,
            "episode_starts": self.episode_starts,
            "generators": [generator.bit_generator.state for generator in self._generators()],
            "successes": list(self._successes),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for generator, saved in zip(self._generators(), state["generators"], strict=True):
            generator.bit_generator.state = saved
        self._successes = deque(state.get("successes", ()), maxlen=_RECENT_EPISODES)  # Older checkpoints have none.
        self.observations = state["observations"]
        self.episode_starts = state["episode_starts"]
        replayed = self._ask(self._vector.call, "replay", state["histories"])
        is_restored = all(observation is not None for observation in replayed) and data_equivalence(
            batch(self.single_observation_space, list(replayed)), self.observations, exact=True
        )
        if not is_restored:
            notice(
                "warning: the env could not be restored in mid-episode, so the run continues with a new episode, "
                "and not exactly as it would have"
            )
            self._restart()

    def close(self) -> None:
        self._vector.close()

    def _ask(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except (EOFError, ConnectionError) as error:
            workers = getattr(self._vector, "processes", [])
            for worker in workers:
                worker.join(0.5 / len(workers))  # A pipe closes a moment before the exit code is known.
            codes = [worker.exitcode for worker in workers if worker.exitcode]
            if not codes:
                raise
            cause = f"was killed by signal {-codes[0]}" if codes[0] < 0 else f"exited with code {codes[0]}"
            raise UserError(f"a worker process of {self._env_id} {cause}; the last checkpoint is untouched") from error

    def _generators(self) -> list[np.random.Generator]:
        return [self._rng, self.single_action_space.np_random, self.action_space.np_random]

    def _restart(self) -> None:
        seeds = self._rng.integers(2**31, size=self.num_envs).tolist()
        self.observations, _ = self._ask(self._vector.reset, seed=seeds)
        self.episode_starts = np.ones(self.num_envs, bool)
