"""Spreading envs over processes. Each holds several, and hands their observations back through shared memory.

Only where an env lives changes, never what it is asked or in which order. So the number of processes changes no result.
"""

import math
import multiprocessing
import multiprocessing.util
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import CloudpickleWrapper, concatenate, create_empty_array

from rl_utils.envs._sharing import Plan, plan_for
from rl_utils.errors import UserError
from rl_utils.hardware import machine
from rl_utils.observations import flatten

Job = Callable[[Any, Any], tuple[Any, Any]]  # job(env, argument) gives an observation or None, and anything else
_FIXED_SIZE = (gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)


def batch(space: gym.Space, observations: Sequence[Any]) -> Any:
    """One observation of each env as a fresh array with a row for each, or as dicts and tuples of such arrays."""
    if isinstance(space, gym.spaces.Box):
        return np.array(observations, space.dtype)
    if isinstance(space, gym.spaces.Dict):
        return {key: batch(part, [observation[key] for observation in observations]) for key, part in space.items()}
    out: Any = create_empty_array(space, len(observations))
    return concatenate(space, observations, out)


class Workers:
    """One env for each of the `makers`. The first ones stay in this process, unless `asynchronous` is True.

    asynchronous: how many processes share the envs, this one included. False is 1, and True gives each env its own.
        None takes the cores that this process may use, if a step is slow enough to gain from that.
    keeps_first: env 0 stays here in any case, as `self.local[0]`.
    """

    def __init__(
        self,
        makers: Sequence[Callable[[], gym.Env]],
        env_id: str,
        asynchronous: bool | int | None,
        keeps_first: bool = False,
    ) -> None:
        self._env_id = env_id
        self._workers: list[tuple[Any, Any, range]] = []  # each one's process, pipe and envs
        self._unanswered: list[Any] = []  # pipes
        self.local: list[Any] = []
        # This also runs at exit, before multiprocessing would wait for ever for workers that ignore its SIGTERM.
        self.close = multiprocessing.util.Finalize(self, _close, (self._workers, self._unanswered, self.local), None, 0)
        plan = plan_for(makers, env_id, asynchronous, keeps_first)
        try:
            self._start(makers, plan)
            spaces: Any = self._gather() | {index: _spaces(env) for index, env in enumerate(self.local)}
        except BaseException as error:
            self.close()
            if asynchronous is not None or not plan.shares or not isinstance(error, Exception):
                raise
            # Nobody asked for workers, so an env that cannot live in one stays here.
            Workers.__init__(self, makers, env_id, False)
            return
        self.observation_space, self.action_space = spaces[0]
        if any(other != spaces[0] for other in spaces.values()):
            self.close()
            raise UserError(f"the copies of {env_id} have different observation or action spaces")

    def run(self, job: Job, arguments: dict[int, Any]) -> dict[int, tuple[Any, Any]]:
        """`job(env, argument)` for the envs with these numbers. An observation is valid until its env's next job."""
        if self._workers:
            machine.end_idle_threads()  # They would keep the workers from their cores.
        for _, pipe, share in self._workers:
            if own := {index: arguments[index] for index in share if index in arguments}:
                self._unanswered.append(pipe)
                with self._explaining_deaths():
                    pipe.send((job, own))
        try:
            results = {at: job(env, arguments[at]) for at, env in enumerate(self.local) if at in arguments}
        except Exception:
            with suppress(Exception):
                self._gather()
            raise
        for index, (observation, rest) in self._gather().items():
            results[index] = self._slots[index] if observation is _InSlot else observation, rest
        return results

    def _start(self, makers: Sequence[Callable[[], gym.Env]], plan: Plan) -> None:
        if plan.shares:
            context: Any = multiprocessing.get_context(plan.start_method)
            size = _slot_bytes(plan.observation_space)
            memory = context.RawArray("B", size * len(makers)) if size else None
            self._slots = [_slot(plan.observation_space, memory, index) for index in range(len(makers))]
            # An env that the user's program has registered must be known in a process that starts afresh too.
            spec = gym.registry.get(self._env_id)
        for share in plan.shares:
            pipe, workers_end = context.Pipe()
            order = CloudpickleWrapper(({index: makers[index] for index in share}, spec))  # type: ignore[arg-type]
            arguments = workers_end, pipe, order, memory, machine.flushes_denormals()
            process = context.Process(target=_work, args=arguments, name=f"Worker-{share.start}", daemon=True)
            with workers_end, _main_hidden(plan.is_automatic):
                process.start()
            self._workers.append((process, pipe, share))
            self._unanswered.append(pipe)
        self.local += plan.made
        for maker in makers[len(plan.made) : plan.local]:
            self.local.append(maker())

    def _gather(self) -> dict[int, Any]:
        results: dict[int, Any] = {}
        failures = []
        while self._unanswered:
            with self._explaining_deaths():
                failure, answers = self._unanswered[0].recv()
            del self._unanswered[0]
            failures += [failure] if failure else []
            results |= answers
        if failures:
            raise failures[0]
        return results

    @contextmanager
    def _explaining_deaths(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError) as error:
            for process, _, _ in self._workers:
                process.join(0.5 / len(self._workers))  # A pipe closes a moment before the exit code is known.
            code = next((process.exitcode for process, _, _ in self._workers if process.exitcode), 0)
            cause = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            raise UserError(f"a worker process of {self._env_id} {cause}; the last checkpoint is untouched") from error


def _close(workers: list[Any], unanswered: list[Any], local: list[gym.Env]) -> None:
    """An idle worker closes its envs. One that is in mid-step may never return, and ignores SIGTERM."""
    with ExitStack() as stack:
        for process, pipe, _ in workers:
            stack.callback(pipe.close)
            stack.callback(process.join)
            stack.callback(process.kill)
            if pipe not in unanswered:
                with suppress(OSError):
                    pipe.send(None)
                stack.callback(process.join, 10)
        for env in local:
            stack.callback(env.close)


@contextmanager
def _main_hidden(is_hidden: bool) -> Iterator[None]:
    """A process that starts afresh first runs the user's program again, which may not expect that unless it asked."""
    main = vars(sys.modules["__main__"])
    kept: dict[str, Any] = {name: main[name] for name in ("__file__", "__spec__") if is_hidden and name in main}
    main.update(dict.fromkeys(kept))
    try:
        yield
    finally:
        main.update(kept)


def _spaces(env: gym.Env) -> tuple[gym.Space, gym.Space]:
    return env.observation_space, env.action_space


# ---- Shared memory has a slot for each env's observation. A space of no fixed size, such as Text, takes the pipe. ----


class _InSlot:
    """Stands for an observation that is in its slot."""


def _part_bytes(part: Any) -> int:
    return math.ceil(math.prod(part.shape) * part.dtype.itemsize / 64) * 64  # Each part begins on a cache line.


def _slot_bytes(space: Any) -> int:
    parts = flatten(space).values()
    return sum(map(_part_bytes, parts)) if all(isinstance(part, _FIXED_SIZE) for part in parts) else 0


def _slot(space: Any, memory: Any, index: int) -> Any:
    """Arrays on the shared memory, nested as an observation is."""
    offset = index * _slot_bytes(space)

    def arrays(part: Any) -> Any:
        nonlocal offset
        if isinstance(part, gym.spaces.Dict):
            return {key: arrays(inner) for key, inner in part.items()}
        if isinstance(part, gym.spaces.Tuple):
            return tuple(map(arrays, part))
        offset += _part_bytes(part)
        return np.ndarray(part.shape, part.dtype, memory, offset - _part_bytes(part))

    return None if memory is None else arrays(space)


def _fill(slot: Any, observation: Any) -> None:
    if isinstance(slot, np.ndarray):
        slot[...] = observation
    else:
        for key in slot if isinstance(slot, dict) else range(len(slot)):
            _fill(slot[key], observation[key])


# ---- Within a worker ----


def _work(pipe: Any, parents_end: Any, order: Any, memory: Any, flushes_denormals: bool) -> None:
    # Terminals and schedulers signal the whole process group, and the last checkpoint needs the workers.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    parents_end.close()  # Otherwise the pipe would stay open after the parent's death.
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    torch.set_flush_denormal(flushes_denormals)  # An env must round as it would in the parent.
    makers, spec = order.fn
    envs: dict[int, gym.Env] = {}
    slots: dict[int, Any] = {}

    def build() -> dict[int, Any]:
        if spec is not None:
            gym.registry.setdefault(spec.id, spec)
        for index, maker in makers.items():
            envs[index] = stack.enter_context(maker())
            slots[index] = _slot(envs[index].observation_space, memory, index)
        return {index: _spaces(env) for index, env in envs.items()}

    def run(job: Job, arguments: dict[int, Any]) -> dict[int, Any]:
        results = {index: job(envs[index], argument) for index, argument in arguments.items()}
        for index, (observation, rest) in results.items():
            if observation is not None and memory is not None:
                _fill(slots[index], observation)
                results[index] = _InSlot, rest
        return results

    with ExitStack() as stack, suppress(EOFError, ConnectionError):
        _answer(pipe, build)
        while request := pipe.recv():
            _answer(pipe, run, *request)


def _answer(pipe: Any, work: Callable[..., Any], *arguments: Any) -> None:
    try:
        message = pickle.dumps((None, work(*arguments)))
    except Exception as error:
        details = f"in a worker process:\n{traceback.format_exc()}"
        if not isinstance(error, UserError):  # That one says all in its line.
            error.add_note(details)
        message = pickle.dumps((error if survives_pickling(error) else RuntimeError(details), {}))
    pipe.send_bytes(message)


def survives_pickling(value: Any) -> bool:
    if isinstance(value, int | float | str | np.generic):
        return True
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:  # An object's own __reduce__ can raise anything.
        return False
    return True
