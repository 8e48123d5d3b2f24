"""Saving an env in mid-episode without its help: keep the reset and the actions since, and play them again."""

from typing import Any, SupportsFloat

import ale_py
import gymnasium as gym
import numpy as np

_LONGEST_HISTORY = 200_000  # steps; an env that never ends must not fill the memory


class Replayable(gym.Wrapper):
    """Goes outermost. The history starts at the reset of a whole game, so resets after lost lives are part of it."""

    def __init__(self, env: gym.Env, index: int) -> None:
        super().__init__(env)
        self._index = index
        self._game_over = True
        self._start: dict[str, Any] | None = None
        self._actions: list[Any] = []
        self._resets: list[int] = []  # how many actions came before each later reset

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self._game_over or seed is not None:
            ale = getattr(self.unwrapped, "ale", None)
            self._start = {
                "seed": seed,
                "generator": self.np_random.bit_generator.state,
                # The emulator has a generator of its own. Seeding each game would reload the ROM each time.
                "emulator": ale.cloneState(include_rng=True).serialize() if ale and seed is None else None,
            }
            self._game_over, self._actions, self._resets = False, [], []
        elif self._start:
            self._resets.append(len(self._actions))
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if len(self._actions) < _LONGEST_HISTORY:
            self._actions.append(np.array(action))
        else:
            self._start = None
        result = self.env.step(action)
        self._game_over = "episode" in result[4]
        return result

    def history(self) -> dict[str, Any] | None:
        return self._start and {**self._start, "actions": np.array(self._actions), "resets": list(self._resets)}

    def replay(self, histories: list[dict[str, Any] | None]) -> Any:
        """Play this env's entry of `histories` again. Returns the last observation, or None if it cannot."""
        history = histories[self._index]
        if history is None:
            return None
        self.np_random.bit_generator.state = history["generator"]
        if history["emulator"]:
            self.get_wrapper_attr("ale").restoreState(ale_py.ALEState(history["emulator"]))
        self._game_over = True
        observation, _ = self.reset(seed=history["seed"])
        resets = set(history["resets"])
        for count, action in enumerate(history["actions"], start=1):
            observation, _, terminated, truncated, _ = self.step(action)
            if (terminated or truncated) != (count in resets):
                return None
            if count in resets:
                observation, _ = self.reset()
        return observation
