"""Making an env with a script's `make_env`, and guarding all that crosses between a user's code and ours.

A user's env may reuse its arrays, change the action it is given, or use an info key that Gymnasium needs.
Wrappers such as a frame stack would be misled before any check on the outside could help. So an `_Inner`
guard goes directly above each layer that a user wrote, and a `Guarded` wrapper goes around the whole.
"""

import copy
import difflib
import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np

from rl_utils.envs import _values as values
from rl_utils.errors import UserError, import_extra, notice, one_line

_TRUSTED = ("gymnasium.", "ale_py.", "rl_utils.")
_VECTOR_KEYS = ("_episode", "final_obs", "_final_obs", "final_info", "_final_info")  # vector envs write these

_Step = tuple[Any, Any, bool, bool, dict[str, Any]]


class CannotRender(UserError):
    """The env, or its `make_env`, takes no `render_mode`."""


def build_env(make_env: Callable[..., gym.Env], env_id: str, **options: Any) -> "Guarded":
    """Call a script's `make_env`, with errors that name the cause and with scores in `info["episode"]`."""
    if "mujoco" in str(getattr(gym.registry.get(env_id), "entry_point", "")):
        import_extra("mujoco", "mujoco", env_id)
    try:
        env = make_env(env_id, **options)
    except (gym.error.Error, ImportError) as error:
        if env_id in gym.registry or ":" in env_id:
            raise UserError(f"cannot make {env_id}: {one_line(error)}") from error
        close = difflib.get_close_matches(env_id, list(gym.registry), n=2)
        hint = f" (did you mean {' or '.join(close)}?)" if close else ""
        raise UserError(f"--env-id {env_id!r} is unknown{hint}; gymnasium.pprint_registry() lists the ids") from error
    except TypeError as error:
        if "unexpected keyword argument 'render_mode'" in str(error):
            raise CannotRender(f"{env_id} takes no render_mode") from error
        raise
    if not isinstance(env, gym.Env):
        raise UserError(f"make_env must return a Gymnasium env, and for {env_id} it returned a {type(env).__name__}")
    _skip_unread_screens(env)
    return Guarded(env, env_id)


@contextmanager
def explaining_copies(env_id: str, index: int, cure: str) -> Iterator[None]:
    """Around the making or the first reset of env number `index`. A robot cannot be opened twice."""
    try:
        yield
    except Exception as error:
        if index == 0 or isinstance(error, UserError):
            raise
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise UserError(
            f"cannot open copy {index + 1} of {env_id} ({cause}). If it can be opened only once, give {cure}"
        ) from error


def layers(env: gym.Env) -> Iterator[gym.Env]:
    """Each wrapper from the outside in, and then the env itself."""
    yield env
    while isinstance(env, gym.Wrapper):
        env = env.env
        yield env


def _skip_unread_screens(env: gym.Env) -> None:
    """AtariPreprocessing reads the screens it needs from the emulator, and ignores the game's own observations.

    Making those takes a tenth of a step. If no other wrapper could look at them, let the game return its RAM instead.
    """
    kinds = [type(layer) for layer in layers(env)]
    if gym.wrappers.AtariPreprocessing in kinds:
        below = kinds[kinds.index(gym.wrappers.AtariPreprocessing) + 1 :]
        if set(below) <= {gym.wrappers.OrderEnforcing, gym.wrappers.TimeLimit, ale_py.AtariEnv}:
            vars(env.unwrapped)["_obs_type"] = "ram"


def is_guard(layer: gym.Env) -> bool:
    """Whether this is one of the wrappers that `build_env` adds."""
    return isinstance(layer, _Inner | _ScoreTap | Guarded)


def _is_users(layer: gym.Env) -> bool:
    return not type(layer).__module__.startswith(_TRUSTED)


def _keeps_score(layer: gym.Env) -> bool:
    """Whether this is Gymnasium's RecordEpisodeStatistics, or SB3's Monitor, which reports in the same way."""
    return isinstance(layer, gym.Wrapper) and "episode_returns" in vars(layer)


def _move_aside(info: dict[str, Any], key: str) -> None:
    if key in info:
        info[f"env_{key}"] = info.pop(key)


class _Inner(gym.Wrapper):
    """Copies and converts, but refuses nothing: a wrapper further out may be there to mend the value."""

    def __init__(self, env: gym.Env, env_id: str) -> None:
        super().__init__(env)
        self.doubt: values.Unclear | None = None  # about the latest result, in case a wrapper then fails on it
        self.succeeded: bool | None = None  # at any step of this episode; None until a step tells
        self._scored_below = any(map(_keeps_score, layers(env)))
        parameters = inspect.signature(env.reset).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self._reset_takes = [name for name in ("seed", "options") if takes_any or name in parameters]
        if "seed" not in self._reset_takes:
            notice(f"warning: the reset() of {env_id} takes no seed, so --seed may not repeat a run")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.doubt = None
        arguments: dict[str, Any] = {"seed": seed, "options": options}
        if "seed" not in self._reset_takes and seed is not None:
            self.np_random = np.random.default_rng(seed)
        observation, info = values.reset_result(self.env.reset(**{name: arguments[name] for name in self._reset_takes}))
        return self._observation(observation), self._info(info)

    def step(self, action: Any) -> _Step:
        self.doubt = None
        observation, reward, terminated, truncated, info = values.step_result(self.env.step(copy.copy(action)))
        info = self._info(info)
        # Success is read here, since a wrapper that repeats actions passes on only the last step's info.
        if not self.succeeded and (success := values.success(info)) is not None:
            self.succeeded = success
        return (
            self._observation(observation),
            self._converted(values.reward, reward),
            self._converted(values.end_flag, terminated, "terminated"),
            self._converted(values.end_flag, truncated, "truncated"),
            info,
        )

    def _converted(self, convert: Callable[..., Any], value: Any, *arguments: Any) -> Any:
        try:
            return convert(value, *arguments)
        except values.Unclear as doubt:
            self.doubt = doubt
            return copy.deepcopy(value)

    def _observation(self, observation: Any) -> Any:
        return self._converted(values.observation, observation, self.observation_space, False)

    def _info(self, info: Any) -> dict[str, Any]:
        info = values.info(info)
        if not self._scored_below:
            _move_aside(info, "episode")
        return info


class _ScoreTap(gym.Wrapper):
    """Sits directly above the wrapper that keeps score, so that no wrapper further out can lose a score."""

    latest: dict[str, Any] | None = None

    def step(self, action: Any) -> _Step:
        result = self.env.step(action)
        self.latest = result[4].get("episode", self.latest)
        return result


class Guarded(gym.Wrapper):
    """The outermost wrapper. Its results have the types and shapes that the spaces promise, or it raises UserError.

    `info["episode"]` is there exactly when a whole episode has ended, with its score. If the env reports success,
    `info["episode"]["success"]` says whether any step had it. Discrete actions count from 0.
    """

    def __init__(self, env: gym.Env, env_id: str) -> None:
        if not any(map(_keeps_score, layers(env))):
            env = gym.wrappers.RecordEpisodeStatistics(env)
        super().__init__(env)
        self.env_id = env_id
        self.observation_space = env.observation_space  # To ask for it at each step would go through every wrapper.
        self._inner: list[_Inner] = []
        self._succeeded: bool | None = None
        stack: list[Any] = list(layers(self))
        score_keeper = next(filter(_keeps_score, stack))
        for outer, layer in itertools.pairwise(stack):
            if _is_users(layer) and not _is_users(outer):
                outer.env = _Inner(layer, env_id)
                self._inner.append(outer.env)
            if layer is score_keeper:
                outer.env = self._tap = _ScoreTap(outer.env)
        self._first_action = 0
        if isinstance(env.action_space, gym.spaces.Discrete) and env.action_space.start != 0:
            self._first_action = int(env.action_space.start)
            self.action_space = gym.spaces.Discrete(env.action_space.n)

    @property
    def has_users_layers(self) -> bool:
        return bool(self._inner)

    def pop_success(self) -> bool | None:
        """Whether any step since the last call succeeded. Of the layers that tell, the outermost is believed."""
        reports = [*(guard.succeeded for guard in self._inner), self._succeeded]
        self._succeeded = None
        for guard in self._inner:
            guard.succeeded = None
        return next((report for report in reports if report is not None), None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:  # Any other reset may only follow a lost life.
            self.pop_success()
        try:
            observation, info = self.env.reset(seed=seed, options=options)
            return values.observation(observation, self.observation_space), self._info(info)
        except Exception as error:
            self._explain(error)
            raise

    def step(self, action: Any) -> _Step:
        if self._first_action:
            action = action + self._first_action
        try:
            observation, reward, terminated, truncated, info = self.env.step(copy.copy(action))
            # Our own envs and Gymnasium's have no inner guard to read this.
            if not self._succeeded and (success := values.success(info)) is not None:
                self._succeeded = success
            return (
                values.observation(observation, self.observation_space),
                values.reward(reward),
                values.end_flag(terminated, "terminated"),
                values.end_flag(truncated, "truncated"),
                self._info(info),
            )
        except Exception as error:
            self._explain(error)
            raise

    def _explain(self, error: Exception) -> None:
        """Raise a UserError if an unclear value is to blame. Any other error keeps its traceback."""
        doubts = [guard.doubt for guard in self._inner if guard.doubt]
        if doubts or isinstance(error, values.Unclear):
            raise UserError(f"{self.env_id} returned {doubts[-1] if doubts else error}") from error

    def _info(self, info: dict[str, Any]) -> dict[str, Any]:
        score, self._tap.latest = self._tap.latest, None
        if self._inner:
            for key in _VECTOR_KEYS:
                _move_aside(info, key)
            if info.get("episode") is not score:
                _move_aside(info, "episode")
        if score is not None:
            success = self.pop_success()
            info["episode"] = score if success is None else score | {"success": success}
        return info
