"""Gymnasium's vector envs, changed so that an `info` cannot stop a run and a worker's failure is one line."""

import multiprocessing
import pickle
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from rl_utils.envs._restoring import Replayable
from rl_utils.envs.guard import build_env
from rl_utils.errors import UserError


class _TolerantInfos:
    def _add_info(self, vector_infos: dict[str, Any], env_info: dict[str, Any], env_num: int) -> dict[str, Any]:
        """Gymnasium batches each key in one array, which fails if two envs disagree on a value's type or shape."""
        add_info = super()._add_info  # type: ignore[misc]
        try:
            return add_info(vector_infos, env_info, env_num)
        except Exception:
            for key, value in env_info.items():
                with suppress(Exception):
                    add_info(vector_infos, {key: value}, env_num)
            return vector_infos


class _Sync(_TolerantInfos, gym.vector.SyncVectorEnv):
    pass


class _Async(_TolerantInfos, gym.vector.AsyncVectorEnv):
    def _raise_if_errors(self, successes: Any) -> None:
        """Gymnasium prints a worker's traceback as warnings. A UserError says all in its one line."""
        if all(successes):
            return
        try:
            with warnings.catch_warnings(record=True) as tracebacks:
                super()._raise_if_errors(successes)
        except Exception as error:
            if not isinstance(error, UserError):
                error.add_note("\n".join(str(warning.message) for warning in tracebacks))
            raise

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        if self._state.value == "default" and all(worker.is_alive() for worker in self.processes):
            with suppress(EOFError, OSError):
                super().close_extras(timeout, terminate)
        # A worker may have been stopped in mid-step. Gymnasium would wait for it, and it ignores SIGTERM.
        for worker in self.processes:
            worker.kill()
            worker.join()


class _SendableInfo(gym.Wrapper):
    """A worker pickles each `info`. What cannot be pickled, such as a lock or a lambda, is left out."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, {key: value for key, value in info.items() if _survives_pickling(value)}

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        return *result, {key: value for key, value in info.items() if _survives_pickling(value)}


def _survives_pickling(value: Any) -> bool:
    if isinstance(value, int | float | str | np.generic):
        return True
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:  # An object's own __reduce__ can raise anything.
        return False
    return True


def _make_one(make_env: Callable[..., gym.Env], env_id: str, index: int, in_worker: bool) -> gym.Env:
    # Gymnasium also makes one env in the main process, to read its spaces.
    if in_worker and multiprocessing.current_process().name.startswith("Worker<"):
        # Terminals and schedulers signal the whole process group, and the last checkpoint needs the workers.
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), signal.SIG_IGN)
    guarded = build_env(make_env, env_id)
    env = Replayable(guarded, index)
    return _SendableInfo(env) if in_worker and guarded.has_users_layers else env


def batch(space: gym.Space, observations: list[Any]) -> Any:
    """One observation of each env as a fresh array with a row for each, or as dicts and tuples of such arrays."""
    out: Any = create_empty_array(space, len(observations))
    return concatenate(space, observations, out)


def make_vector(make_env: Callable[..., gym.Env], env_id: str, num_envs: int, asynchronous: bool) -> Any:
    """A vector env that resets an env within the step that ends its episode."""
    makers: Any = [partial(_make_one, make_env, env_id, index, asynchronous) for index in range(num_envs)]
    same_step = gym.vector.AutoresetMode.SAME_STEP
    if not asynchronous:
        return _Sync(makers, autoreset_mode=same_step)
    # A renderer's threads do not survive a fork, and a worker would wait for them for ever.
    with build_env(make_env, env_id) as env:
        renders_with_opengl = env.render_mode is not None and "OpenGL" in sys.modules
    return _Async(makers, autoreset_mode=same_step, context="spawn" if renders_with_opengl else None)
