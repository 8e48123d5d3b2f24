"""Playing whole games with a policy, for scores, for video or on screen."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np

from rl_utils.envs import rendering, success_rate
from rl_utils.envs.guard import CannotRender, build_env
from rl_utils.envs.workers import Workers, batch
from rl_utils.errors import UserError, notice

__all__ = ["Games", "Scores"]

# With the seed, these numbers name random streams that nothing else draws from.
_POLICY_STREAM, _SEED_STREAM = 3, 4

_Policy = Callable[[Any], np.ndarray]


class Scores(list[float]):
    """The score of each game: a list of floats that also knows how many of the games succeeded."""

    def __init__(self, scores: Iterable[float] = (), success_rate: float | None = None) -> None:
        super().__init__(scores)
        self.success_rate = success_rate
        """The share of games in which some step succeeded. None if the env reports no success."""


class Games:
    """`episodes` games on envs of their own, played side by side so that the policy sees batches.

    Env i plays games i, i + num_envs, ... to their end. Taking the first games to finish instead would
    favour short ones. The first game is recorded to `video_path`, by default under `videos/{run_name}/`.
    A game is cut at `max_steps`, in case the env has no limit of its own (Atari's is 27,000).
    `make_env` is a script's, or one in CleanRL's form, which takes `idx` and returns a function that makes the env.
    With `save_dataset`, `play` first records `dataset_steps` transitions of its policy to that file.
    `asynchronous` is as for `Envs`, and changes no score.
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
        save_dataset: str | Path | None = None,
        dataset_steps: int = 100_000,
        asynchronous: bool | int | None = None,
    ) -> None:
        if episodes < 0 or num_envs < 1:
            raise UserError(f"cannot play {episodes} episodes on {num_envs} envs")
        if watch and capture_video:
            raise UserError("an env renders either to a window or to a video, not both")
        if watch:
            rendering.require_display()
        self.num_envs = 1 if watch else max(min(num_envs, episodes), 1)
        self.rng = np.random.default_rng([seed, _POLICY_STREAM])
        """For the policy's own randomness, apart from every stream that training uses."""
        self.episode_starts = np.ones(self.num_envs, bool)
        """Which rows of the policy's input begin an episode: a recurrent policy resets their state."""
        self._seeds = np.random.default_rng([seed, _SEED_STREAM]).integers(2**31, size=episodes).tolist()
        self._max_steps = max_steps
        self._make_env, self._env_id, self._seed = make_env, env_id, seed
        self._save_dataset, self._dataset_steps = save_dataset, dataset_steps
        makers: list[Any] = [partial(build_env, make_env, env_id)] * self.num_envs
        is_cleanrls = "idx" in inspect.signature(make_env).parameters  # Such a make_env records its own video.
        if is_cleanrls:
            known = {"capture_video": capture_video, "run_name": run_name}
            of_each = ({"seed": seed + index, "idx": index, **known} for index in range(self.num_envs))
            makers = [partial(_build_as_cleanrl_does, make_env, env_id, arguments) for arguments in of_each]
        elif watch or capture_video:
            makers[0] = partial(_build_to_render, make_env, env_id, watch)
        with ExitStack() as stack:
            self._workers = Workers(makers, env_id, False if is_cleanrls else asynchronous, watch or capture_video)
            stack.callback(self._workers.close)
            self._recorder = None
            if capture_video and not is_cleanrls and self._can_render():
                from rl_utils.evaluation.videos import Recorder

                self._recorder = Recorder(video_path or Path("videos", run_name, "replay.mp4"))
                stack.callback(self._recorder.close)
            self._cleanup = stack.pop_all()
        self.single_observation_space: Any = self._workers.observation_space
        """As for `Envs`, so that a network can be built from either."""
        self.single_action_space: Any = self._workers.action_space
        """The same for actions."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def play(self, policy: _Policy) -> Scores:
        """The score of each game. `policy` maps a row of observations for each env to a row of actions."""
        if self._save_dataset is not None:
            self._record(policy, self._save_dataset)
        if not self._seeds:
            return Scores()
        scores, lengths, successes = [0.0] * len(self._seeds), [0] * len(self._seeds), []
        observations: list[Any] = [None] * self.num_envs
        playing = starting = {index: index for index in range(self.num_envs)}  # env -> game
        while playing:
            seeds = {index: self._seeds[game] for index, game in starting.items()}
            for index, (observation, _) in self._workers.run(_begin, seeds).items():
                observations[index], self.episode_starts[index] = observation, True
            actions = policy(batch(self.single_observation_space, observations))
            if self._recorder and playing.get(0) == 0:
                self._recorder.add_frame(self._workers.local[0])
            moves = {index: (actions[index], lengths[game] + 1 >= self._max_steps) for index, game in playing.items()}
            results, starting = self._workers.run(_move, moves), {}
            for index, game in list(playing.items()):
                observations[index], (self.episode_starts[index], outcome) = results[index]
                lengths[game] += 1
                if outcome is None:
                    continue
                if outcome.was_cut:
                    notice(f"warning: an evaluation game was cut after {self._max_steps:,} steps")
                scores[game] = outcome.score
                successes.append(outcome.success)
                del playing[index]
                if game + self.num_envs < len(scores):
                    playing[index] = starting[index] = game + self.num_envs
        return Scores(scores, success_rate(successes))

    def _record(self, policy: _Policy, path: str | Path) -> None:
        from rl_utils.datasets import record_policy

        state = self.rng.bit_generator.state  # The scores must not depend on whether a dataset was recorded.
        steps, num_envs = self._dataset_steps, self.num_envs
        record_policy(self._make_env, self._env_id, policy, steps, path, seed=self._seed, num_envs=num_envs)
        self.rng.bit_generator.state = state

    def _can_render(self) -> bool:
        if self._workers.local[0].render_mode is None:
            notice("warning: no video was recorded, since the env has no render_mode")
        return self._workers.local[0].render_mode is not None


# ---- These run in the process that holds the env. ----


class _Outcome(NamedTuple):
    score: float
    success: bool | None
    was_cut: bool


def _begin(env: gym.Env, seed: int) -> tuple[Any, None]:
    return env.reset(seed=seed)[0], None


def _move(env: gym.Env, move: tuple[Any, bool]) -> tuple[Any, tuple[bool, _Outcome | None]]:
    """The next observation, whether an episode ended, and the outcome if the whole game did."""
    action, is_last = move
    observation, _, terminated, truncated, info = env.step(action)
    outcome = None
    if (terminated or truncated) and "episode" not in info:  # only a life was lost
        observation, info = env.reset()
    if "episode" in info:
        outcome = _Outcome(float(info["episode"]["r"]), info["episode"].get("success"), was_cut=False)
    elif is_last:
        # SB3's Monitor keeps the scores of all its games under this name, and those of this game in `rewards`.
        score = env.get_wrapper_attr("episode_returns")
        score = sum(env.get_wrapper_attr("rewards")) if isinstance(score, list) else score
        outcome = _Outcome(float(score), env.get_wrapper_attr("pop_success")(), was_cut=True)
    return observation, (terminated or truncated, outcome)


def _build_to_render(make_env: Callable[..., gym.Env], env_id: str, watch: bool) -> gym.Env:
    """An env that cannot render still gives scores. Only `watch` has no point without a picture."""
    try:
        return build_env(make_env, env_id, render_mode="human" if watch else "rgb_array")
    except CannotRender:
        if watch:
            raise
        return build_env(make_env, env_id)


def _build_as_cleanrl_does(make_env: Callable[..., Any], env_id: str, known: dict[str, Any]) -> gym.Env:
    """CleanRL's scripts differ in which of these arguments their make_env takes."""
    wanted = inspect.signature(make_env).parameters
    arguments = {name: value for name, value in known.items() if name in wanted}
    return build_env(lambda env_id: make_env(env_id, **arguments)(), env_id)
