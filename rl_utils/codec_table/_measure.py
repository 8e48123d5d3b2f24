"""Giving the same observations to each way of storing them, and choosing one."""

import time
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from rl_utils.codec_table._sources import Steps
from rl_utils.codecs import as_user_error
from rl_utils.compressed_array import POOL_CODECS, CompressedArray
from rl_utils.errors import UserError
from rl_utils.rows import RowStore
from rl_utils.transitions import picture_layout

BATCH = 32
_ROUNDS, _BATCHES_IN_A_ROUND = 7, 10
_CHECKED = 200  # observations that are kept as they came, to compare with what each store gives back
_TOLERANCE = 1.25


class Result(NamedTuple):
    method: str
    size: float  # bytes a step
    add: float  # microseconds a step
    sample: float  # microseconds a batch


class Measurement(NamedTuple):
    example: np.ndarray
    steps: int
    stack_axis: int | None
    results: list[Result]


def _stack_axis(observations: list[np.ndarray]) -> int | None:
    """The axis along which most observations are the one before, moved on by a frame."""
    for axis in (0, -1) if observations[0].ndim > 2 else ():
        stacks = [np.moveaxis(observation, axis, 0) for observation in observations]
        slides = [len(after) > 1 and np.array_equal(before[1:], after[:-1]) for before, after in pairwise(stacks)]
        if np.mean(slides) > 0.5:
            return axis
    return None


def measure(steps: Steps, methods: tuple[str, ...], limit: int) -> Measurement:
    """The observations are streamed: each goes to every store in turn, so that a slow moment hits all alike."""
    observations = (observation for observation, _ in islice(steps, limit))
    head = list(islice(observations, 100))
    if len(head) < 2:
        raise UserError("at least two observations are needed")
    example, stack_axis = head[0], _stack_axis(head)
    if example.ndim == 1:  # Pools are for images. If nothing else was asked for, the row store will say so.
        methods = tuple(method for method in methods if method not in POOL_CODECS) or methods

    def make(method: str) -> Any:
        """The store that the scripts would use."""
        if example.ndim == 1:
            return RowStore(len(example), method)
        shape, dtype, axes = picture_layout(example, stack_axis)
        with as_user_error():
            return CompressedArray((limit, *shape), dtype, frame_axes=axes, codec=method)

    for method in methods:  # Numba compiles each kernel at its first call.
        trial = make(method)
        for number, observation in enumerate(head[:3]):
            trial[number] = observation
        trial[np.arange(2)]

    stores = {method: make(method) for method in methods}
    seconds = dict.fromkeys(methods, 0.0)
    originals, count = {}, 0
    for observation in chain(head, observations):
        observation = observation.astype(np.float32 if observation.dtype == float else observation.dtype)
        if count < 10 or count % max(limit // _CHECKED, 1) == 0:
            originals[count] = observation
        for method, store in stores.items():
            began = time.perf_counter()
            store[count] = observation
            seconds[method] += time.perf_counter() - began
        count += 1

    for method, store in stores.items():
        for number, original in originals.items():
            if not np.array_equal(store[number], original, equal_nan=True):
                raise UserError(f"{method} did not give observation {number} back as it was")

    sample = _time_sampling(stores, count)
    results = []
    for method, store in stores.items():
        unused_ids = store.id_nbytes * (limit - count) / limit if isinstance(store, CompressedArray) else 0
        results.append(
            Result(method, (store.nbytes - unused_ids) / count, seconds[method] / count * 1e6, sample[method])
        )
    return Measurement(example, count, stack_axis, results)


def _time_sampling(stores: dict[str, Any], count: int) -> dict[str, float]:
    """The median microseconds to read a batch of observations, each with the one after it."""
    rng = np.random.default_rng(0)
    times: dict[str, list[float]] = {method: [] for method in stores}
    for _ in range(_ROUNDS):
        batches = rng.integers(count - 1, size=(_BATCHES_IN_A_ROUND, BATCH))
        for method, store in stores.items():
            began = time.perf_counter()
            for rows in batches:
                store[np.stack([rows, rows + 1])]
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
