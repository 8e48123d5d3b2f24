"""The env that `Policy.make_env` gives."""

from typing import Any

import gymnasium as gym

from rl_utils.envs import description, normalisers, rendering
from rl_utils.evaluation import return_so_far, seed_stream
from rl_utils.inputs import MASK


class EvaluationEnv(gym.Wrapper):
    """A script's env without the wrappers that the policy applies itself, and with --evaluate's episodes."""

    def __init__(self, whole: gym.Env, trained_on: description.Description, seed: int) -> None:
        normalisers.set_statistics(whole, trained_on.statistics, frozen=True)
        base, _ = description.split(whole)
        super().__init__(base)
        self._whole = whole
        self._seeds = seed_stream(seed)
        self._return = 0.0
        # What the policy may need beside the latest observation:
        self.observation: Any = None
        self.reward: float | None = None
        self.action_mask: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        seed = int(self._seeds.integers(2**31)) if seed is None else seed
        self.observation, info = self.env.reset(seed=seed, options=options)
        self.reward, self.action_mask, self._return = None, info.get(MASK), 0.0
        return self.observation, info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self.env is self._whole:  # Its rewards may be clipped, and it may end an episode at each lost life.
            if (terminated or truncated) and "episode" not in info:
                observation, info = self.env.reset()
                terminated, truncated = "episode" in info, False
            total = float(info["episode"]["r"]) if "episode" in info else return_so_far(self.env)
            reward, self._return = total - self._return, total
        self.observation, self.reward, self.action_mask = observation, float(reward), info.get(MASK)
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        rendering.close(self._whole)
