"""Small envs with every kind of space, which check the actions that they are given."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

OBSERVATIONS = {
    "vector": Box(400, 600, (3,)),
    "discrete": Discrete(5, start=2),
    "rgb": Box(0, 255, (40, 48, 3), np.uint8),
    "channels-first": Box(0, 255, (3, 40, 48), np.uint8),
    "gray": Box(0, 255, (12, 12), np.uint8),
    "float": Box(0, 1, (12, 12, 3), np.float32),
    "grid": Box(0, 1, (10, 10, 10), bool),
    "table": Box(-1, 1, (5, 5), np.float64),
    "dict": Dict(
        camera=Dict(front=Box(0, 255, (12, 12, 3), np.uint8)), joints=Box(-1, 1, (2,)), flags=Tuple([MultiBinary(2)])
    ),
    "with-text": Dict(joints=Box(-1, 1, (2,)), mission=Text(5)),
}
ACTIONS = {
    "discrete": Discrete(3, start=-1),
    "multi-discrete": MultiDiscrete([[2, 4], [3, 1]], start=[[1, 0], [0, 5]]),
    "multi-binary": MultiBinary(3),
    "box": Box(np.float32([[10, -np.inf]]), np.float32([[14, 0]])),
    "integer-box": Box(100, 200, (2,), np.uint8),
    "huge-box": Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (2,)),
}


class Spaces(gym.Env):
    """Shows random observations for six steps, and pays for the size of the action."""

    def __init__(self, observations="vector", actions="discrete"):
        self.observation_space, self.action_space = OBSERVATIONS[observations], ACTIONS[actions]

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps += 1
        return self._observe(), float(np.sum(action, dtype=float)), False, self.steps == 6, {}


class Masked(gym.Env):
    """One of four doors is locked at each step, which only the mask tells. A higher door pays more."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(4, start=1)

    def _lock(self):
        self.locked = self.np_random.integers(1, 5)
        return np.zeros(1, np.float32), {"action_mask": (np.arange(1, 5) != self.locked).astype(np.int8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._lock()

    def step(self, action):
        assert action != self.locked
        observation, info = self._lock()
        return observation, float(action), False, False, info


class Valve(gym.Env):
    """Its readings are around 500. It remembers the last one as the agent's wrappers were given it."""

    observation_space, action_space = Box(400, 600, (1,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted = self.np_random.uniform(-0.9, 0.9)
        return np.float32([500 + 100 * self.wanted]), {}

    def step(self, action):
        return np.float32([500 + 100 * self.wanted]), 1 - 2 * abs(float(action[0]) - self.wanted), False, False, {}


gym.register("Spaces-v0", Spaces, disable_env_checker=True)
gym.register("Masked-v0", Masked, max_episode_steps=10)
gym.register("Valve-v0", Valve, max_episode_steps=5)
