"""Deciding how many processes share some envs, and how those are started."""

import copy
import itertools
import multiprocessing
import pickle
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import CloudpickleWrapper

from rl_utils.errors import UserError
from rl_utils.hardware import machine

_LEAST_SECONDS = 3e-4  # A process must take this much of a step off the others, since waking it takes a part of that.
_TRIED_STEPS, _TRIED_SECONDS = 15, 0.1


class Plan(NamedTuple):
    local: int  # how many envs stay in this process
    shares: Sequence[range] = ()  # the envs of each worker
    observation_space: Any = None
    start_method: str = "spawn"
    is_automatic: bool = False
    made: Sequence[gym.Env] = ()  # the first envs, if they exist already


def plan_for(makers: Sequence[Callable[[], gym.Env]], env_id: str, asynchronous: Any, keeps_first: bool) -> Plan:
    """`Workers` explains the arguments."""
    count, is_automatic = len(makers), asynchronous is None
    if is_automatic:
        processes = 1 if multiprocessing.current_process().daemon else machine.usable_cores()  # It may start none.
    else:
        processes = count if asynchronous is True else asynchronous or 1
    if processes < 1:
        raise UserError(f"{env_id} cannot be shared among {processes} processes")
    processes = min(processes, count)
    if processes == 1 and (asynchronous is not True or keeps_first):
        return Plan(count)

    generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
    memory = _memory_of(makers[0])
    env = makers[0]()
    # A maker that counts its calls, say to hand out levels, would begin its count anew in each worker.
    if is_automatic and (memory is None or _memory_of(makers[0]) != memory):
        return Plan(count, made=[env])
    try:
        with env:  # This one is thrown away, so the envs that count never notice the trial.
            if is_automatic:
                processes = min(processes, int(count * _seconds_a_step(env) / _LEAST_SECONDS))
            space = env.observation_space
        # An env that draws from a global generator would get other numbers in another process.
        draws = pickle.dumps(generators[:2]) != pickle.dumps((random.getstate(), np.random.get_state()))
        draws = draws or not generators[2].equal(torch.get_rng_state())
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        torch.set_rng_state(generators[2])
    if is_automatic and (draws or processes < 2):
        return Plan(count)

    shares = [range(*ends) for ends in itertools.pairwise(count * at // processes for at in range(processes + 1))]
    local = len(shares.pop(0)) if asynchronous is not True or keeps_first else 0
    # A renderer's threads do not survive a fork. A fork server would die of a SIGTERM to the whole process group, and
    # its workers would then count as dead.
    default = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    can_fork = default == "fork" and "OpenGL" not in sys.modules
    return Plan(local, shares, space, "fork" if can_fork else "spawn", is_automatic)


def _memory_of(maker: Callable[[], gym.Env]) -> bytes | None:
    """All that a worker would be told of it, or None if it cannot be told."""
    try:
        return pickle.dumps(CloudpickleWrapper(maker))
    except Exception:  # An object's own __reduce__ can raise anything.
        return None


def _seconds_a_step(env: gym.Env) -> float:
    """The median over a few random actions, or 0 if the env will not take those."""
    seconds: list[float] = []
    actions = copy.deepcopy(env.action_space)
    actions.seed(0)
    try:
        env.reset(seed=0)
        while len(seconds) < _TRIED_STEPS and (len(seconds) < 3 or sum(seconds) < _TRIED_SECONDS):
            action, began = actions.sample(), time.perf_counter()
            _, _, terminated, truncated, _ = env.step(action)
            seconds.append(time.perf_counter() - began)
            if terminated or truncated:
                env.reset()
    except Exception:  # If it is the env's fault, the real ones will show it.
        return 0
    return statistics.median(seconds)
