"""Giving the same observations to each way of storing them, and choosing one."""

import time
from collections import Counter
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np

from rl_utils.clips._stacks import find_slide
from rl_utils.codec_table._sources import Steps
from rl_utils.compressed_array._pool import POOL_CODECS
from rl_utils.errors import UserError
from rl_utils.frames import NO_KEY, frame_store
from rl_utils.rows import RowStore

BATCH = 32
_ROUNDS, _BATCHES_IN_A_ROUND = 7, 10
_CHECKED = 200  # observations that are kept as they came, to compare with what each store gives back
_TOLERANCE = 1.25


class Result(NamedTuple):
    method: str
    size: float  # bytes a step
    add: float  # microseconds a step
    sample: float  # microseconds a batch


class _Pictures:
    """Pictures go into a frame store, as in the Atari scripts."""

    def __init__(self, example: np.ndarray, method: str, stack_axis: int | None) -> None:
        self.store = frame_store(example.shape, example.dtype, method, stack_axis)
        self._key = NO_KEY

    def add(self, observation: np.ndarray, starts: bool) -> int:
        self._key = self.store.add_observation(self._key, observation, starts)
        return self._key


class _Vectors:
    """Vectors go into a row store, as in DDPG."""

    def __init__(self, example: np.ndarray, method: str) -> None:
        self.store = RowStore(len(example), method)

    def add(self, observation: np.ndarray, starts: bool) -> int:
        self.store.append(observation)
        return self.store.end - 1


class Measurement(NamedTuple):
    example: np.ndarray
    steps: int
    stack_axis: int | None
    results: list[Result]


def measure(steps: Steps, methods: tuple[str, ...], limit: int) -> Measurement:
    """The observations are streamed: each goes to every store in turn, so that a slow moment hits all alike."""
    head = list(islice(steps, min(limit, 100)))
    if len(head) < 2:
        raise UserError("at least two observations are needed")
    example = head[0][0]
    slides = Counter(find_slide(before, after) for (before, _), (after, _) in pairwise(head))
    stack_axis = next((slide[0] for slide, _ in slides.most_common() if slide and slide[1] == 1), None)
    if example.ndim == 1:  # Pools are for pictures. If nothing else was asked for, the row store will say so.
        methods = tuple(method for method in methods if method not in POOL_CODECS) or methods

    def make(method: str) -> _Pictures | _Vectors:
        return _Vectors(example, method) if example.ndim == 1 else _Pictures(example, method, stack_axis)

    for method in methods:  # Numba compiles each kernel at its first call.
        trial = make(method)
        trial.store.read(np.array([trial.add(*step) for step in head[:3]]))

    stores = {method: make(method) for method in methods}
    keys: dict[str, list[int]] = {method: [] for method in methods}
    seconds = dict.fromkeys(methods, 0.0)
    originals = {}
    for number, (observation, starts) in enumerate(islice(chain(head, steps), limit)):
        if number < 10 or number % max(limit // _CHECKED, 1) == 0:
            originals[number] = observation.astype(np.float32 if observation.dtype == float else observation.dtype)
        for method, holder in stores.items():
            began = time.perf_counter()
            keys[method].append(holder.add(observation, starts))
            seconds[method] += time.perf_counter() - began

    all_keys = {method: np.array(found) for method, found in keys.items()}
    for method, holder in stores.items():
        for number, original in originals.items():
            found = holder.store.read(all_keys[method][[number]])[0]
            if not np.array_equal(found, original, equal_nan=True):
                raise UserError(f"{method} did not give observation {number} back as it was")

    count = len(keys[methods[0]])
    sample = _time_sampling(stores, all_keys, count)
    results = [Result(m, stores[m].store.nbytes / count, seconds[m] / count * 1e6, sample[m]) for m in stores]
    return Measurement(example, count, stack_axis, results)


def _time_sampling(
    stores: dict[str, _Pictures | _Vectors], keys: dict[str, np.ndarray], count: int
) -> dict[str, float]:
    """The median microseconds to read a batch of observations, each with the one after it."""
    rng = np.random.default_rng(0)
    times: dict[str, list[float]] = {method: [] for method in stores}
    for _ in range(_ROUNDS):
        batches = rng.integers(count - 1, size=(_BATCHES_IN_A_ROUND, BATCH))
        for method, holder in stores.items():
            began = time.perf_counter()
            for rows in batches:
                holder.store.read(keys[method][[rows, rows + 1]])
            times[method].append((time.perf_counter() - began) / len(batches) * 1e6)
    return {method: float(np.median(values)) for method, values in times.items()}


def pick(results: list[Result]) -> tuple[str, str]:
    """A method, and the reason. Sizes that are close matter less than the time that each update waits."""
    smallest = min(results, key=lambda result: result.size)
    close = [result for result in results if result.size <= _TOLERANCE * smallest.size]
    best = min(close, key=lambda result: result.sample)
    if best is smallest:
        reason = "it is the smallest, and no method within a quarter of its size samples faster"
    else:
        reason = (
            f"it takes {best.size / smallest.size - 1:.0%} more memory than the smallest, {smallest.method}, "
            f"and samples {smallest.sample / best.sample:.1f} times as fast"
        )
    return best.method, reason
