"""Deciding how many processes share some envs, and how those are started.

A user's env may hold a file, a thread, a child process or a robot, and no trial can find that out. So only envs that we
know get workers without being asked.
"""

import inspect
import itertools
import multiprocessing
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch

from rl_utils.envs.guard import layers

Maker = Callable[[], gym.Env]

_KNOWN_ENVS = ("ale_py.env", "rl_utils.dmc", "rl_utils.metaworld")  # A step of these outlasts the waking of a worker.
_KNOWN_CODE = ("gymnasium.", "ale_py.", "rl_utils.")
_ARITHMETIC = {"np", "numpy", "sign", "clip", "float", "int", "abs", "min", "max"}
# A process loads one of these when it connects to a display or starts to draw.
_GRAPHICS_LIBRARIES = re.compile(rb"/lib(X11|wayland-client|EGL|GLX?|OSMesa|vulkan)[._-]")


def shares(count: int, processes: int) -> list[range]:
    """The envs of each process, as evenly as they go."""
    ends = [count * number // processes for number in range(processes + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(ends)]


def is_known(env: gym.Env) -> bool:
    """Whether this is Atari, dm_control or Meta-World, and each wrapper is ours or Gymnasium's."""
    return type(env.unwrapped).__module__ in _KNOWN_ENVS and all(map(_is_known_layer, layers(env)))


def users_modules(env: gym.Env) -> list[str]:
    """The modules, but for the main program, from which the layers that we do not know are imported."""
    modules = {type(layer).__module__ for layer in layers(env)} - {"__main__"}
    return sorted(module for module in modules if not module.startswith(_KNOWN_CODE))


def _is_known_layer(layer: gym.Env) -> bool:
    functions = filter(callable, vars(layer).values())  # A wrapper such as TransformReward holds a user's function.
    return type(layer).__module__.startswith(_KNOWN_CODE) and all(map(_is_known_function, functions))


def _is_known_function(function: Any) -> bool:
    """Whether it is ours or Gymnasium's, or is plain arithmetic, such as `lambda reward: np.sign(float(reward))`."""
    if isinstance(function, partial):
        return _is_known_function(function.func)
    if isinstance(function, np.ufunc) or str(getattr(function, "__module__", "")).startswith(_KNOWN_CODE):
        return True
    if not inspect.isfunction(function) or function.__closure__ or function.__defaults__:
        return False
    return set(function.__code__.co_names) <= _ARITHMETIC and not any(map(inspect.iscode, function.__code__.co_consts))


def state_of(maker: Maker) -> bytes | None:
    """The maker with all the variables that it uses, or None if it cannot be sent to a worker."""
    try:
        with sent_with_variables(maker):
            return cloudpickle.dumps(maker)
    except Exception:  # An object's own __reduce__ can raise anything.
        return None


@contextmanager
def sent_with_variables(maker: Maker) -> Iterator[None]:
    """Pickle a user's `make_env` with the module's variables that it uses. Its name alone would lose their values."""
    names = {function.__module__ for function in _functions_in(maker)} - cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for name in names:
            if name in sys.modules and not name.startswith(_KNOWN_CODE):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


def _functions_in(value: Any) -> Iterator[Callable[..., Any]]:
    if isinstance(value, partial):
        for part in (value.func, *value.args):
            yield from _functions_in(part)
    elif inspect.isfunction(value):
        yield value


def forks_by_default() -> bool:
    return (multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]) == "fork"


def can_fork() -> bool:
    """Neither CUDA nor a renderer survives a fork, and a child that uses the parent's display kills the parent too."""
    if not forks_by_default() or torch.cuda.is_initialized():
        return False
    libraries = Path("/proc/self/maps")
    return libraries.exists() and not _GRAPHICS_LIBRARIES.search(libraries.read_bytes())
