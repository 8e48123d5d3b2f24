"""The training envs: stepped together, reset as they end, and restored in mid-episode."""

import multiprocessing
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import batch_space, iterate

from rl_utils.envs import description, normalisers
from rl_utils.envs._restoring import Replayable
from rl_utils.envs.guard import build_env, explaining_copies
from rl_utils.envs.workers import Job, Workers, batch, survives_pickling
from rl_utils.errors import notice

__all__ = ["Envs"]

_ENV_STREAM = 2  # With the seed, this number names a random stream that nothing else draws from.
_RECENT_EPISODES = 20


def success_rate(successes: Sequence[bool | None]) -> float | None:
    """The share of episodes that succeeded, or None if none tells. Some envs tell only when they succeed."""
    if all(success is None for success in successes):
        return None
    return successes.count(True) / len(successes)


class Envs:
    """Envs that step together and reset as they end, arranged so that transitions are hard to get wrong.

    Act on `observations`. `step` returns each env's true next observation, also when its episode
    ended; the first observation of the new episode is then in `observations`, and marked in `episode_starts`.

    `asynchronous` is how many processes share the envs. False is this one alone, and True gives each env its own.
    None takes the cores that this process may use for Atari, dm_control and Meta-World, and this one for other envs.

    Observations have a row for each env. Those of a Dict or Tuple space are dicts or tuples of such arrays.
    """

    observations: Any
    """What each env shows now."""
    episode_starts: np.ndarray
    """For each env, whether that is the first observation of an episode."""
    has_action_mask: bool
    """Whether the first reset's `info` had an `action_mask`."""

    def __init__(
        self,
        make_env: Callable[..., gym.Env],
        env_id: str,
        num_envs: int,
        seed: int,
        asynchronous: bool | int | None = None,
    ) -> None:
        makers = [partial(_make_one, make_env, env_id, index) for index in range(num_envs)]
        self._workers = Workers(makers, env_id, asynchronous, seed=(seed, _ENV_STREAM))
        self.num_envs = num_envs
        self.single_observation_space: Any = self._workers.observation_space
        """That of one env."""
        self.single_action_space: Any = self._workers.action_space
        """That of one env. Discrete actions count from 0."""
        self.action_space: Any = batch_space(self.single_action_space, num_envs)
        """That of all envs together. Its `sample` is seeded, and saved with the checkpoint."""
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
        observations, outcomes = self._run(_step, iterate(self.action_space, actions))
        rewards, terminations, truncations, infos = zip(*outcomes, strict=True)
        terminated, truncated = np.array(terminations), np.array(truncations)
        self.observations = next_observations = batch(self.single_observation_space, observations)
        self.episode_starts = terminated | truncated
        if any(terminations) or any(truncations):
            finals = [info.get("final_obs", obs) for info, obs in zip(infos, observations, strict=True)]
            next_observations = batch(self.single_observation_space, finals)
        for info in filter(None, infos):
            # An Atari game can also end within the reset after a lost life. Its score is then in the reset's info.
            for episode in filter(None, (info.get("final_info", {}).get("episode"), info.get("episode"))):
                self._finished.append((float(episode["r"]), int(episode["l"])))
                self._successes.append(episode.get("success"))
        return next_observations, np.array(rewards, np.float64), terminated, truncated, _Infos(self.num_envs).of(infos)

    def pop_finished_games(self) -> list[tuple[float, int]]:
        """The score and length of each whole episode that ended since the last call."""
        finished, self._finished = self._finished, []
        return finished

    @property
    def recent_success_rate(self) -> float | None:
        """The share of the last 20 episodes in which some step succeeded. None if the env reports no success."""
        return success_rate(self._successes)

    def describe(self) -> description.Description:
        """What a model that is trained on these envs must know of them."""
        result = self._workers.run(_describe, {0: None})[0][1]
        result.statistics = self.normaliser_statistics()
        return result

    def normaliser_statistics(self) -> normalisers.Statistics:
        """Those of any `NormalizeObservation` wrappers, over all envs."""
        return normalisers.pooled(self._run(_statistics, [None] * self.num_envs)[1])

    def start_from(self, statistics: normalisers.Statistics) -> None:
        """Begin anew, with each env's `NormalizeObservation` wrappers set to its share of these statistics."""
        shares = [each | {"count": each["count"] / self.num_envs} for each in statistics]
        self._run(_set_statistics, [shares] * self.num_envs)
        self._restart()

    def state_dict(self) -> dict[str, Any]:
        return {
            "histories": self._run(_history, [None] * self.num_envs)[1],
            "observations": self.observations,
            "episode_starts": self.episode_starts,
            "generators": [generator.bit_generator.state for generator in self._generators()],
            "successes": list(self._successes),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for generator, saved in zip(self._generators(), state["generators"], strict=True):
            generator.bit_generator.state = saved
        self._successes = deque(state["successes"], maxlen=_RECENT_EPISODES)
        self.observations = state["observations"]
        self.episode_starts = state["episode_starts"]
        replayed, _ = self._run(_replay, state["histories"])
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
        """End the envs and their processes."""
        self._workers.close()

    def _run(self, job: Job, arguments: Any) -> tuple[Any, ...]:
        """Each env's observation, and what else each gave."""
        results = self._workers.run(job, dict(zip(range(self.num_envs), arguments, strict=True)))
        return tuple(zip(*(results[index] for index in range(self.num_envs)), strict=True))

    def _generators(self) -> list[np.random.Generator]:
        return [self._rng, self.single_action_space.np_random, self.action_space.np_random]

    def _restart(self) -> None:
        seeds = self._rng.integers(2**31, size=self.num_envs).tolist()
        observations, masked = self._run(_reset, enumerate(seeds))
        self.observations = batch(self.single_observation_space, observations)
        self.has_action_mask = any(masked)
        self.episode_starts = np.ones(self.num_envs, bool)


class _Infos(gym.vector.VectorEnv):
    """Batches the envs' infos as Gymnasium's vector envs do."""

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs

    def of(self, infos: Sequence[dict[str, Any]]) -> dict[str, Any]:
        batched: dict[str, Any] = {}
        for index, info in enumerate(infos):
            if info:
                self._add_info(batched, info, index)
        return batched

    def _add_info(self, vector_infos: dict[str, Any], env_info: dict[str, Any], env_num: int) -> dict[str, Any]:
        """Gymnasium batches each key in one array, which fails if two envs disagree on a value's type or shape."""
        try:
            return super()._add_info(vector_infos, env_info, env_num)
        except Exception:
            for key, value in env_info.items():
                with suppress(Exception):
                    super()._add_info(vector_infos, {key: value}, env_num)
            return vector_infos


# ---- These run in the process that holds the env. ----


def _make_one(make_env: Callable[..., gym.Env], env_id: str, index: int) -> Replayable:
    with explaining_copies(env_id, index, "--num-envs 1"):
        return Replayable(build_env(make_env, env_id))


def _reset(env: Replayable, index_and_seed: tuple[int, int]) -> tuple[Any, bool]:
    index, seed = index_and_seed
    with explaining_copies(env.guarded.env_id, index, "--num-envs 1"):  # Some envs connect only now.
        observation, info = env.reset(seed=seed)
    return observation, info.get("action_mask") is not None


def _describe(env: Replayable, _: None) -> tuple[None, description.Description]:
    return None, description.of_env(env.guarded)


def _statistics(env: Replayable, _: None) -> tuple[None, normalisers.Statistics]:
    return None, normalisers.statistics_of(env)


def _set_statistics(env: Replayable, statistics: normalisers.Statistics) -> tuple[None, None]:
    normalisers.set_statistics(env, statistics, frozen=False)
    return None, None


def _step(env: Replayable, action: Any) -> tuple[Any, Any]:
    observation, reward, terminated, truncated, info = env.step(action)
    info = _sendable(env, info)
    if terminated or truncated:
        final = {"final_obs": observation, "final_info": info}
        observation, info = env.reset()
        info = final | _sendable(env, info)
    return observation, (reward, terminated, truncated, info)


def _sendable(env: Replayable, info: dict[str, Any]) -> dict[str, Any]:
    """A worker pickles each `info`. What cannot be pickled, such as a lock or a lambda, is left out."""
    if env.guarded.has_users_layers and multiprocessing.parent_process():
        return {key: value for key, value in info.items() if survives_pickling(value)}
    return info


def _history(env: Replayable, _: None) -> tuple[None, Any]:
    return None, env.history()


def _replay(env: Replayable, history: Any) -> tuple[Any, None]:
    return env.replay(history), None
