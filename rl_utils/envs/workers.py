"""Spreading envs over processes. Each holds several, and hands their observations back through shared memory.

Only where an env lives changes, never what it is asked or in which order. No env is made or stepped just to try it.
"""

import multiprocessing
import multiprocessing.util
import os
import pickle
import random
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import CloudpickleWrapper, concatenate, create_empty_array

from rl_utils.envs import _sharing, _slots, rendering, stopping
from rl_utils.envs._sharing import Maker
from rl_utils.errors import UserError, notice
from rl_utils.hardware import machine

Job = Callable[[Any, Any], tuple[Any, Any]]  # job(env, argument) gives an observation or None, and anything else

_SECONDS_TO_CLOSE = 10  # for an idle worker to close its envs
_SECONDS_IF_BUSY = 2  # the same for one that is in mid-step, and may never return

_warned_modules: set[str] = set()  # Once is enough, though each evaluation starts workers.


def batch(space: gym.Space, observations: Sequence[Any]) -> Any:
    """One observation of each env as a fresh array with a row for each, or as dicts and tuples of such arrays."""
    if isinstance(space, gym.spaces.Box):
        return np.array(observations, space.dtype)
    if isinstance(space, gym.spaces.Dict):
        parts = space.spaces.items()
        return {key: batch(part, [observation[key] for observation in observations]) for key, part in parts}
    out: Any = create_empty_array(space, len(observations))
    return concatenate(space, observations, out)


class _Worker(NamedTuple):
    process: Any
    pipe: Any
    share: range  # the numbers of its envs


class _Order(NamedTuple):
    """What a worker is told as it starts."""

    makers: dict[int, Maker]
    spec: Any  # An env that the user's program has registered must be known in a process that starts afresh too.
    seed: list[int]
    flushes_denormals: bool
    gpu: int | None  # to render on


class _InSlot:
    """Stands for an observation that is in its slot of the shared memory."""


class Workers:
    """One env for each of the `makers`. The first ones stay in this process, unless `asynchronous` is True.

    asynchronous: how many processes share the envs, this one included. False is 1, and True gives each env its own.
        None takes the cores that this process may use for an env that we know, and is 1 for any other.
    keeps_first: env 0 stays here in any case, as `self.local[0]`.
    seed: with a worker's place among the envs, it seeds that worker's `random`, `np.random` and torch.
    """

    def __init__(
        self,
        makers: Sequence[Maker],
        env_id: str,
        asynchronous: bool | int | None,
        keeps_first: bool = False,
        seed: Sequence[int] = (),
    ) -> None:
        self._makers, self._env_id, self._seed = makers, env_id, seed
        self._workers: list[_Worker] = []
        self._unanswered: list[Any] = []  # pipes
        self.local: list[Any] = []
        # This also runs at exit, before multiprocessing would wait for ever for the workers.
        self.close = multiprocessing.util.Finalize(self, _close, (self._workers, self._unanswered, self.local), None, 0)
        try:
            spaces = self._start_unasked() if asynchronous is None else self._start_as_asked(asynchronous, keeps_first)
            self.observation_space, self.action_space = spaces[0]
            if any(other != spaces[0] for other in spaces.values()):
                raise UserError(f"the copies of {env_id} have different observation or action spaces")
            self._share_memory()
        except BaseException:
            self.close()
            raise

    def run(self, job: Job, arguments: dict[int, Any]) -> dict[int, tuple[Any, Any]]:
        """`job(env, argument)` for the envs with these numbers. An observation is valid until its env's next job."""
        stopping.envs_busy_since = time.monotonic()
        try:
            return self._run(job, arguments)
        finally:
            stopping.envs_busy_since = None

    def _run(self, job: Job, arguments: dict[int, Any]) -> dict[int, tuple[Any, Any]]:
        if self._workers:
            machine.end_idle_threads()  # They would keep the workers from their cores.
        for worker in self._workers:
            if own := {index: arguments[index] for index in worker.share if index in arguments}:
                self._ask(worker, "run", job, own)
        try:
            results = {at: job(env, arguments[at]) for at, env in enumerate(self.local) if at in arguments}
        except Exception:
            with suppress(Exception):
                self._gather()
            raise
        for index, (observation, rest) in self._gather().items():
            results[index] = self._slots[index] if observation is _InSlot else observation, rest
        return results

    # ---- Starting. Each way returns the observation space and the action space of each env, by its number. ----

    def _start_unasked(self) -> dict[int, Any]:
        """Env 0 is made first, and tells what kind of env this is."""
        count = len(self._makers)
        may_start_children = not multiprocessing.current_process().daemon
        processes = min(machine.usable_cores(), count) if may_start_children else 1
        if processes == 1:
            return self._make_local(count)
        first_maker = self._makers[0]
        state_before = _sharing.state_of(first_maker)
        self._make_local(1)
        # A maker that counts its calls, say to hand out levels, would begin its count anew in each worker.
        if _sharing.is_known(self.local[0]) and state_before and state_before == _sharing.state_of(first_maker):
            own_share, *shares = _sharing.shares(count, processes)
            try:
                with _sharing.sent_with_variables(first_maker):
                    self._start_workers(shares, runs_main=False)
                return self._make_local(len(own_share)) | self._gather()
            except Exception:  # Nobody asked for workers, so an env that cannot be made in one is made here.
                _end_workers(self._workers, self._unanswered)
        return self._make_local(count)

    def _start_as_asked(self, asynchronous: bool | int, keeps_first: bool) -> dict[int, Any]:
        count = len(self._makers)
        processes = count if asynchronous is True else asynchronous or 1
        if processes < 1:
            raise UserError(f"{self._env_id} cannot be shared among {processes} processes")
        shares = _sharing.shares(count, min(processes, count))
        own_share = range(0) if asynchronous is True and not keeps_first else shares.pop(0)
        # Where Python does not fork, a program expects each child to import it again. Elsewhere it need not.
        expects_fork = _sharing.forks_by_default()
        misses_fork = expects_fork and bool(shares) and not _sharing.can_fork()
        self._start_workers(shares, runs_main=not expects_fork)
        spaces = self._make_local(len(own_share)) | self._gather()
        if misses_fork:
            _, modules = self.run(_users_modules, {count - 1: None})[count - 1]
            for module in modules:
                _warn_of_fresh_import(module)
        return spaces

    def _make_local(self, count: int) -> dict[int, Any]:
        for maker in self._makers[len(self.local) : count]:
            self.local.append(_make(maker))
        return {index: _spaces(env) for index, env in enumerate(self.local)}

    def _start_workers(self, shares: list[range], runs_main: bool) -> None:
        if not shares:
            return
        # A fork server is never used. It would die of a SIGTERM to the whole job, and its workers would count as dead.
        forks = _sharing.can_fork()
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        for share in shares:
            order = _Order(
                makers={index: self._makers[index] for index in share},
                spec=gym.registry.get(self._env_id),
                seed=[share.start, *self._seed],
                flushes_denormals=machine.flushes_denormals(),
                gpu=rendering.gpu,
            )
            pipe, workers_end = context.Pipe()
            arguments = workers_end, pipe, CloudpickleWrapper(order)  # type: ignore[arg-type]
            # It is no daemon, since a daemon may start no children.
            process = context.Process(target=_work, args=arguments, name=f"Worker-{share.start}", daemon=False)
            with workers_end, _main_hidden(not (forks or runs_main)):
                process.start()
            self._workers.append(_Worker(process, pipe, share))
            self._unanswered.append(pipe)

    def _share_memory(self) -> None:
        size = _slots.slot_bytes(self.observation_space) * len(self._makers)
        if self._workers and size:
            with _slots.shared_file(size) as path:
                self._slots = _slots.map_slots(path, self.observation_space)
                for worker in self._workers:
                    self._ask(worker, "map_slots", path, self.observation_space)
                self._gather()

    # ---- Talking to the workers ----

    def _ask(self, worker: _Worker, method: str, *arguments: Any) -> None:
        """Have the worker call this method of its `_Share`. `_gather` collects the answers."""
        self._unanswered.append(worker.pipe)
        with self._explaining_deaths():
            worker.pipe.send((method, *arguments))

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
            for worker in self._workers:
                worker.process.join(0.5 / len(self._workers))  # A pipe closes a moment before the exit code is known.
            code = next((worker.process.exitcode for worker in self._workers if worker.process.exitcode), 0)
            cause = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            raise UserError(f"a worker process of {self._env_id} {cause}; the last checkpoint is untouched") from error


def _make(maker: Maker) -> gym.Env:
    env = maker()
    rendering.isolate(env)
    return env


def _spaces(env: gym.Env) -> tuple[gym.Space, gym.Space]:
    return env.observation_space, env.action_space


def _users_modules(env: gym.Env, _: None) -> tuple[None, list[str]]:
    return None, _sharing.users_modules(env)


def _warn_of_fresh_import(module: str) -> None:
    if module in _warned_modules:
        return
    _warned_modules.add(module)
    notice(
        f"warning: this process has started CUDA or a renderer, so it cannot fork its workers. They import {module} "
        "afresh, without any setting that your program made in it; --no-async-envs avoids that"
    )


@contextmanager
def _main_hidden(is_hidden: bool) -> Iterator[None]:
    """A process that starts afresh first runs the user's program again, unless it cannot tell where that is."""
    main = vars(sys.modules["__main__"])
    kept: dict[str, Any] = {name: main[name] for name in ("__file__", "__spec__") if is_hidden and name in main}
    main.update(dict.fromkeys(kept))
    try:
        yield
    finally:
        main.update(kept)


def _close(workers: list[_Worker], unanswered: list[Any], local: list[gym.Env]) -> None:
    with ExitStack() as stack:
        for env in local:
            stack.callback(rendering.close, env)
        _end_workers(workers, unanswered)


def _end_workers(workers: list[_Worker], unanswered: list[Any]) -> None:
    """Each worker gets some time to close its envs. Then it is killed, and what it has started is ended too."""
    pids = [worker.process.pid for worker in workers]
    family = stopping.family_of(pids)  # A child with a session of its own can be found only while its parent lives.
    began = time.monotonic()
    try:
        for worker in workers:
            with suppress(OSError):
                worker.pipe.send(None)
        for worker in workers:
            seconds = _SECONDS_IF_BUSY if worker.pipe in unanswered else _SECONDS_TO_CLOSE
            worker.process.join(max(began + seconds - time.monotonic(), 0))
    finally:
        for worker in workers:
            worker.process.kill()
            worker.process.join()
            worker.pipe.close()
        stopping.end(family | stopping.family_of(pids))
        workers.clear()
        unanswered.clear()


# ---- Within a worker ----


class _Share:
    """A worker's envs. Each method answers one request, with a result for each env."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._envs: dict[int, gym.Env] = {}
        self._slots: list[Any] = []

    def make(self, order: _Order) -> dict[int, Any]:
        if order.spec is not None:
            gym.registry.setdefault(order.spec.id, order.spec)
        for index, maker in order.makers.items():
            self._envs[index] = _make(maker)
            self._cleanup.callback(rendering.close, self._envs[index])
        return {index: _spaces(env) for index, env in self._envs.items()}

    def map_slots(self, path: Path, space: gym.Space) -> dict[int, Any]:
        self._slots = _slots.map_slots(path, space)
        return {}

    def run(self, job: Job, arguments: dict[int, Any]) -> dict[int, Any]:
        results = {index: job(self._envs[index], argument) for index, argument in arguments.items()}
        for index, (observation, rest) in results.items():
            if observation is not None and self._slots:
                _slots.fill(self._slots[index], observation)
                results[index] = _InSlot, rest
        return results


def _work(pipe: Any, parents_end: Any, wrapped_order: Any) -> None:
    # Schedulers signal every process of a job, and the last checkpoint needs the workers. So they do nothing on a
    # signal. SIG_IGN would not do, since each program that an env starts would inherit it.
    with stopping.catching(stopping.STOP_SIGNALS, lambda number, frame: None):
        stopping.lead_a_family()
        threading.Thread(target=_die_with_parent, args=(os.getppid(),), daemon=True).start()
        # The death of either process must close the pipe, so each end may be open in one process only.
        parents_end.close()
        if hasattr(os, "register_at_fork"):
            os.set_inheritable(pipe.fileno(), False)
            os.register_at_fork(after_in_child=pipe.close)
        order: _Order = wrapped_order.fn
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        torch.set_flush_denormal(order.flushes_denormals)  # An env must round as it would in the parent.
        rendering.gpu = order.gpu
        _seed_global_generators(order.seed)
        with ExitStack() as cleanup:
            cleanup.callback(_end_children)
            share = _Share(cleanup)
            with suppress(EOFError, ConnectionError):
                _answer(pipe, share.make, order)
                while request := pipe.recv():
                    method, *arguments = request
                    _answer(pipe, getattr(share, method), *arguments)


def _seed_global_generators(seed: list[int]) -> None:
    """Forked workers inherit one state, so their envs would all draw the same numbers."""
    python_seed, numpy_seed, torch_seed = np.random.SeedSequence(seed).generate_state(3).tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    torch.manual_seed(torch_seed)


def _end_children() -> None:
    stopping.end(stopping.family_of([os.getpid()]))


def _die_with_parent(parent_id: int) -> None:
    """A run that is killed closes nothing. An idle worker then finds its pipe closed, but one that hangs does not."""
    parent: Any = multiprocessing.parent_process()
    while os.getppid() == parent_id and parent.is_alive():
        time.sleep(0.5)
    time.sleep(_SECONDS_IF_BUSY)
    _end_children()
    os._exit(1)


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
