"""Partly observed tasks. Importing this registers `StatelessCartPole-v1`."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.utils import RecordConstructorArgs

__all__ = ["AppendActionAndReward", "ScaleByBounds", "StatelessCartPole"]

_POSITIONS = [0, 2]


class StatelessCartPole(CartPoleEnv):
    """CartPole showing only the cart's position and the pole's angle. Their velocities must be remembered."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode=render_mode)
        full: Any = self.observation_space
        self.observation_space = gym.spaces.Box(full.low[_POSITIONS], full.high[_POSITIONS])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = super().reset(seed=seed, options=options)
        return observation[_POSITIONS], info

    def step(self, action: Any) -> Any:
        observation, *rest = super().step(action)
        return observation[_POSITIONS], *rest


gym.register("StatelessCartPole-v1", "rl_utils.pomdp:StatelessCartPole", max_episode_steps=500, reward_threshold=475)


class ScaleByBounds(gym.ObservationWrapper, RecordConstructorArgs):
    """Scales each component that has real bounds so that they lie within -4 and 4. The others stay as they are."""

    def __init__(self, env: gym.Env) -> None:
        RecordConstructorArgs.__init__(self)
        gym.ObservationWrapper.__init__(self, env)
        space: Any = env.observation_space
        reach = np.maximum(np.abs(space.low.astype(float)), np.abs(space.high.astype(float)))
        bounded = (reach > 0) & (reach < 1e6)  # Some envs write "unbounded" as a huge number.
        self.scale = 4 / np.where(bounded, reach, 4)
        self.observation_space = gym.spaces.Box(self.observation(space.low), self.observation(space.high))

    def observation(self, observation: Any) -> np.ndarray:
        return (observation * self.scale).astype(np.float32)


class AppendActionAndReward(gym.Wrapper, RecordConstructorArgs):
    """Extends a flat observation with the previous action, one-hot, and reward. Both are zero after a reset.

    `action=False` or `reward=False` leaves that part out.
    """

    def __init__(self, env: gym.Env, action: bool = True, reward: bool = True) -> None:
        RecordConstructorArgs.__init__(self, action=action, reward=reward)
        gym.Wrapper.__init__(self, env)
        space: Any = env.observation_space
        actions: Any = env.action_space
        self.n_actions = int(actions.n) if action else 0
        self.first_action = int(actions.start)
        self.n_rewards = 1 if reward else 0
        low = self._extend(space.low, [0] * self.n_actions, -np.inf)
        high = self._extend(space.high, [1] * self.n_actions, np.inf)
        self.observation_space = gym.spaces.Box(low, high)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._extend(observation, [0] * self.n_actions, 0), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        one_hot = self.first_action + np.arange(self.n_actions) == action
        return self._extend(observation, one_hot, float(reward)), reward, terminated, truncated, info

    def _extend(self, observation: Any, one_hot: Any, reward: float) -> np.ndarray:
        return np.concatenate((observation, one_hot, [reward] * self.n_rewards), dtype=np.float32)
