"""Rolling a policy out for whole episodes: for scores, for video or on screen."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np

from rl_utils.datasets import record_policy
from rl_utils.envs import description, normalisers, rendering, success_rate
from rl_utils.envs.guard import CannotRender, build_env, explaining_copies
from rl_utils.envs.workers import Workers, batch
from rl_utils.errors import UserError, notice
from rl_utils.evaluation.acting import Actor, evaluation_mode
from rl_utils.evaluation.videos import Recorder
from rl_utils.models import read_description

__all__ = ["Games", "Scores"]

# With the seed, these numbers name random streams that nothing else draws from.
_POLICY_STREAM, _SEED_STREAM = 3, 4

_Policy = Callable[[Any], np.ndarray]


def policy_stream(seed: int) -> np.random.Generator:
    return np.random.default_rng([seed, _POLICY_STREAM])


def seed_stream(seed: int) -> np.random.Generator:
    """It gives one seed for each episode, with `integers(2**31)`."""
    return np.random.default_rng([seed, _SEED_STREAM])


def return_so_far(env: gym.Env) -> float:
    """The return of the episode that is under way, for an env as `build_env` gives it."""
    # SB3's Monitor keeps the returns of all its episodes under this name, and this one's rewards in `rewards`.
    returns = env.get_wrapper_attr("episode_returns")
    return float(sum(env.get_wrapper_attr("rewards")) if isinstance(returns, list) else returns)


class Scores(list[float]):
    """The return of each episode: a list of floats that also knows how many of the episodes succeeded."""

    def __init__(self, scores: Iterable[float] = (), success_rate: float | None = None) -> None:
        super().__init__(scores)
        self.success_rate = success_rate
        """The share of episodes in which some step succeeded. None if the env reports no success."""


class Games:
    """An evaluation's episodes, on envs of their own. They run side by side, so that the policy sees batches.

    Env i runs episodes i, i + num_envs, ... to their end. Taking the first episodes to finish instead would
    favour short ones. On Atari an episode is a whole game, with all its lives. It is cut at `max_steps`, in case the
    env has no limit of its own (Atari's is 27,000). The first is recorded to `video_path`, by default under
    `videos/{run_name}/`.

    `make_env` is a script's, or one in CleanRL's form, which takes `idx` and returns a function that makes the env.
    `model` is the file that will be evaluated. An env that does not fit its description is refused, and any
    `NormalizeObservation` wrapper gets its statistics, frozen. During training, those are given as `statistics`.
    `renamed` has the env's names for any keys that the model knows by others.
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
        model: str | Path | None = None,
        renamed: dict[str, str] | None = None,
        statistics: normalisers.Statistics | None = None,
    ) -> None:
        if episodes < 0 or num_envs < 1:
            raise UserError(f"cannot evaluate {episodes} episodes on {num_envs} envs")
        if watch and capture_video:
            raise UserError("an env renders either to a window or to a video, not both")
        if watch:
            rendering.require_display()
        self.num_envs = 1 if watch else max(min(num_envs, episodes), 1)
        self.rng = policy_stream(seed)
        """For the policy's own randomness, apart from every stream that training uses."""
        self.episode_starts = np.ones(self.num_envs, bool)
        """Which rows of the policy's input begin an episode: a recurrent policy resets their hidden state."""
        self._seeds = seed_stream(seed).integers(2**31, size=episodes).tolist()
        self.is_opening = False  # True during the first reset, which is when some envs connect to their hardware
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
        makers = [partial(_make_copy, maker, env_id, index) for index, maker in enumerate(makers)]
        trained_on = None if model is None else read_description(model)
        self._statistics = trained_on.statistics if trained_on else statistics
        with ExitStack() as stack:
            processes = False if is_cleanrls else asynchronous
            self._workers = Workers(makers, env_id, processes, watch or capture_video, seed=(seed, _SEED_STREAM))
            stack.callback(self._workers.close)
            if trained_on:
                _, of_env = self._workers.run(_describe, {0: None})[0]
                trained_on.renamed(renamed or {}).check_against(of_env, "the env", needs_its_wrappers=True)
            # Without statistics, one env is enough to warn if any are needed.
            self._workers.run(_freeze, dict.fromkeys(range(self.num_envs if self._statistics else 1), self._statistics))
            self._recorder = None
            if capture_video and not is_cleanrls and self._can_render():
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

    def roll_out(self, act: Callable[..., Any], model: Any, args: Any) -> Scores:
        """The return of each episode, with actions from a script's `act(model, obs, action_space, args, rng)`."""
        actor = Actor(act, model, self.single_action_space, args)
        with evaluation_mode(model):
            return self.play(lambda obs: actor(obs, self.episode_starts, self.rng))

    def play(self, policy: _Policy) -> Scores:
        """The return of each episode. `policy` maps a row of observations for each env to a row of actions."""
        if self._save_dataset is not None:
            self._record(policy, self._save_dataset)
        if not self._seeds:
            return Scores()
        scores, lengths, successes = [0.0] * len(self._seeds), [0] * len(self._seeds), []
        observations: list[Any] = [None] * self.num_envs
        running = starting = {index: index for index in range(self.num_envs)}  # env -> episode
        self.is_opening = True
        while running:
            seeds = {index: (self._seeds[at], index if self.is_opening else 0) for index, at in starting.items()}
            for index, (observation, _) in self._workers.run(_begin, seeds).items():
                observations[index], self.episode_starts[index] = observation, True
            self.is_opening = False
            actions = policy(batch(self.single_observation_space, observations))
            if self._recorder and running.get(0) == 0:
                self._recorder.add_frame(self._workers.local[0])
            moves = {index: (actions[index], lengths[at] + 1 >= self._max_steps) for index, at in running.items()}
            results, starting = self._workers.run(_move, moves), {}
            for index, episode in list(running.items()):
                observations[index], (self.episode_starts[index], outcome) = results[index]
                lengths[episode] += 1
                if outcome is None:
                    continue
                if outcome.was_cut:
                    notice(f"warning: an evaluation episode was cut after {self._max_steps:,} steps")
                scores[episode] = outcome.score
                successes.append(outcome.success)
                del running[index]
                if episode + self.num_envs < len(scores):
                    running[index] = starting[index] = episode + self.num_envs
        return Scores(scores, success_rate(successes))

    def _record(self, policy: _Policy, path: str | Path) -> None:
        state = self.rng.bit_generator.state  # The scores must not depend on whether a dataset was recorded.
        steps, num_envs = self._dataset_steps, self.num_envs
        make_env = partial(_with_statistics, self._make_env, self._statistics) if self._statistics else self._make_env
        record_policy(make_env, self._env_id, policy, steps, path, seed=self._seed, num_envs=num_envs)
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


def _make_copy(maker: Callable[[], gym.Env], env_id: str, index: int) -> gym.Env:
    with explaining_copies(env_id, index, "--eval-num-envs 1"):
        return maker()


def _with_statistics(make_env: Callable[..., gym.Env], statistics: normalisers.Statistics, env_id: str) -> gym.Env:
    env = make_env(env_id)
    _freeze(env, statistics)
    return env


def _freeze(env: gym.Env, statistics: normalisers.Statistics | None) -> tuple[None, None]:
    normalisers.set_statistics(env, statistics, frozen=True)
    return None, None


def _describe(env: gym.Env, _: None) -> tuple[None, description.Description]:
    return None, description.of_env(env)


def _begin(env: Any, seed_and_copy: tuple[int, int]) -> tuple[Any, None]:
    seed, copy = seed_and_copy
    with explaining_copies(env.env_id, copy, "--eval-num-envs 1"):
        return env.reset(seed=seed)[0], None


def _move(env: gym.Env, move: tuple[Any, bool]) -> tuple[Any, tuple[bool, _Outcome | None]]:
    """The next observation, whether an episode ended, and the outcome if the whole game did, lives and all."""
    action, is_last = move
    observation, _, terminated, truncated, info = env.step(action)
    outcome = None
    if (terminated or truncated) and "episode" not in info:  # only a life was lost
        observation, info = env.reset()
    if "episode" in info:
        outcome = _Outcome(float(info["episode"]["r"]), info["episode"].get("success"), was_cut=False)
    elif is_last:
        outcome = _Outcome(return_so_far(env), env.get_wrapper_attr("pop_success")(), was_cut=True)
    return observation, (terminated or truncated, outcome)


def _build_to_render(make_env: Callable[..., gym.Env], env_id: str, watch: bool) -> gym.Env:
    """An env that cannot render still gives scores. Only `watch` has no point without an image."""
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
