"""Playing whole games with a policy, for scores, for video or on screen."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np

from rl_utils import _video
from rl_utils._env_boundary import build_env
from rl_utils.errors import UserError, notice

__all__ = ["Games"]


class Games:
    """`episodes` games on envs of their own, played side by side so that the policy sees batches.

    Env i plays games i, i + num_envs, ... to their end. Taking the first games to finish instead would
    favour short ones. The first game is recorded to `video_path`, by default under `videos/{run_name}/`.
    A game is cut at `max_steps`, in case the env has no limit of its own (Atari's is 27,000).
    """

    def __init__(
        self,
        make_env: Callable[..., gym.Env],
        env_id: str,
        episodes: int,
        run_name: str = "eval",
        capture_video: bool = False,
        *,
        num_envs: int = 5,
        seed: int = 0,
        watch: bool = False,
        video_path: Path | None = None,
        max_steps: int = 30_000,
    ) -> None:
        if episodes < 0 or num_envs < 1:
            raise UserError(f"cannot play {episodes} episodes on {num_envs} envs")
        if watch and capture_video:
            raise UserError("an env renders either to a window or to a video, not both")
        if watch:
            _video.require_display()
        self.num_envs = 1 if watch else max(min(num_envs, episodes), 1)
        self.rng = np.random.default_rng([seed, 3])
        """For the policy's own randomness, apart from every stream that training uses."""
        self.episode_starts = np.ones(self.num_envs, bool)
        """Which rows of the policy's input begin an episode: a recurrent policy resets their state."""
        self._seeds = np.random.default_rng([seed, 4]).integers(2**31, size=episodes).tolist()
        self._max_steps = max_steps
        rendering = {"render_mode": "human" if watch else "rgb_array"} if watch or capture_video else {}
        with ExitStack() as stack:
            self._envs = [
                stack.enter_context(build_env(make_env, env_id, **({} if index else rendering)))
                for index in range(self.num_envs)
            ]
            self._recorder = None
            if capture_video:
                self._recorder = _video.Recorder(video_path or Path("videos", run_name, "replay.mp4"))
                stack.callback(self._recorder.close)
            self._cleanup = stack.pop_all()
        self.single_observation_space: Any = self._envs[0].observation_space
        self.single_action_space: Any = self._envs[0].action_space

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def play(self, policy: Callable[[np.ndarray], np.ndarray]) -> list[float]:
        """The score of each game. `policy` maps a row of observations for each env to a row of actions."""
        if not self._seeds:
            return []
        scores = [0.0] * len(self._seeds)
        playing = {index: index for index in range(self.num_envs)}  # env -> game
        observations = np.stack([env.reset(seed=seed)[0] for env, seed in zip(self._envs, self._seeds, strict=False)])
        self.episode_starts[:] = True
        while playing:
            actions = policy(observations)
            for index, game in list(playing.items()):
                observations[index], score = self._step(index, actions[index], record=game == 0)
                if score is not None:
                    scores[game] = score
                    del playing[index]
                    if (following := game + self.num_envs) < len(scores):
                        playing[index] = following
                        observations[index], _ = self._envs[index].reset(seed=self._seeds[following])
                        self.episode_starts[index] = True
        return scores

    def _step(self, index: int, action: Any, record: bool) -> tuple[Any, float | None]:
        """The env's next observation, and its score if the game is over."""
        env = self._envs[index]
        if record and self._recorder:
            self._recorder.add_frame(env)
        observation, _, terminated, truncated, info = env.step(action)
        self.episode_starts[index] = terminated or truncated
        if (terminated or truncated) and "episode" not in info:  # only a life was lost
            observation, info = env.reset()
        if "episode" in info:
            return observation, float(info["episode"]["r"])
        if env.get_wrapper_attr("episode_lengths") >= self._max_steps:
            notice(f"warning: an evaluation game was cut after {self._max_steps:,} steps")
            return observation, float(env.get_wrapper_attr("episode_returns"))
        return observation, None
