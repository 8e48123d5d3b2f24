"""Saving an env in mid-episode without its help: keep the reset and the actions since, and play them again."""

import copy
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import ale_py
import gymnasium as gym
import numpy as np

from rl_utils.envs.guard import Guarded, layers

_LONGEST_HISTORY = 200_000  # steps; an env that never ends must not fill the memory
_SHORTEST_CHECK = 100  # steps; a replay of fewer says little about whether a user's env has been restored


@dataclass
class _Episode:
    """A whole episode. On Atari that is a game, so the resets after lost lives are part of it."""

    start: dict[str, Any]  # the seed, the generators and the normalisers, just before its first reset
    actions: list[Any] = field(default_factory=list)
    resets: list[int] = field(default_factory=list)  # how many actions came before each later reset
    checksum: int = 0  # of its rewards

    def saved(self) -> dict[str, Any]:
        return self.start | {"actions": np.array(self.actions), "resets": list(self.resets), "checksum": self.checksum}


class Replayable(gym.Wrapper):
    """Goes around a guarded env, and can bring a new copy of it to the same point."""

    def __init__(self, env: Guarded) -> None:
        super().__init__(env)
        self.guarded = env
        self._episode_over = True
        self._episode: _Episode | None = None
        self._previous: _Episode | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self._episode_over or seed is not None:
            ale = getattr(self.unwrapped, "ale", None)
            start = {
                "seed": seed,
                "generator": self.np_random.bit_generator.state,
                # The emulator has a generator of its own. Seeding each game would reload the ROM each time.
                "emulator": ale.cloneState(include_rng=True).serialize() if ale and seed is None else None,
                "normalisers": [copy.copy(getattr(owner, name)) for owner, name in self._normalisers()],
            }
            self._previous = self._episode if self._episode_over and self.guarded.has_users_layers else None
            self._episode = _Episode(start)
            self._episode_over = False
        elif self._episode:
            self._episode.resets.append(len(self._episode.actions))
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        self._episode_over = "episode" in result[4]
        if self._episode and len(self._episode.actions) < _LONGEST_HISTORY:
            self._episode.actions.append(np.array(action))
            self._episode.checksum = zlib.crc32(struct.pack("<d", result[1]), self._episode.checksum)
        else:
            self._episode = None
        return result

    def history(self) -> dict[str, Any] | None:
        if self._episode is None:
            return None
        history = self._episode.saved()
        if self._previous and len(self._episode.actions) < _SHORTEST_CHECK:
            history["previous"] = self._previous.saved()
        return history

    def replay(self, history: dict[str, Any] | None) -> Any:
        """Play what `history` gave again. Returns the last observation, or None if the env strays."""
        if history is None:
            return None
        self._episode = None
        self.guarded.pop_success()
        # A user's env may keep state of its own from one episode to the next. That shows as other rewards.
        previous_matches = "previous" not in history or self._replay_episode(history["previous"]) is not None
        observation = self._replay_episode(history)
        return observation if previous_matches else None

    def _replay_episode(self, saved: dict[str, Any]) -> Any:
        self.np_random.bit_generator.state = saved["generator"]
        if saved["emulator"]:
            try:
                self.get_wrapper_attr("ale").restoreState(ale_py.ALEState(saved["emulator"]))
            except Exception:  # Another release of ale-py, or another ROM, made it. The emulator may raise anything.
                return None
        normalisers = list(self._normalisers())
        restorable = len(normalisers) == len(saved["normalisers"])
        if restorable:
            for (owner, name), value in zip(normalisers, saved["normalisers"], strict=True):
                setattr(owner, name, copy.copy(value))
        self._episode_over = True
        observation, _ = self.reset(seed=saved["seed"])
        resets = set(saved["resets"])
        for count, action in enumerate(saved["actions"], start=1):
            observation, _, terminated, truncated, _ = self.step(action)
            if count in resets and (terminated or truncated):
                observation, _ = self.reset()
            elif count in resets or ((terminated or truncated) and count < len(saved["actions"])):
                return None
        same_rewards = self._episode and saved["checksum"] in (None, self._episode.checksum)
        return observation if restorable and same_rewards else None

    def _normalisers(self) -> Iterator[tuple[Any, str]]:
        """Where Gymnasium's NormalizeObservation and NormalizeReward keep what they carry across episodes."""
        for layer in layers(self.env):
            attributes = vars(layer)
            if "discounted_reward" in attributes:
                yield layer, "discounted_reward"
            for statistics in (attributes[name] for name in ("obs_rms", "return_rms") if name in attributes):
                yield from ((statistics, name) for name in ("mean", "var", "count"))
