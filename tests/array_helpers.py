"""Images to store, and a naive count of the references in a pool."""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from rl_utils import compressed_array
from rl_utils.compressed_array._floats import FloatPool
from rl_utils.compressed_array._residuals.kernels import BASE, REFERENCE

CODECS = ("tiles", "residuals", "auto")
RL_UTILS = str(Path(compressed_array.__file__).parents[1])


def same(a, b):
    a, b = np.asarray(a), np.asarray(b)
    return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())


def shaded(count, size=32, seed=0):
    """Colour images (count, 3, size, size) of a lit ball that moves over a grainy slope. `seed` picks the scene."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:size, :size]
    grey = 90 + y + x // 2 + rng.integers(0, 12, (size, size))
    centres = rng.uniform(0, size, (count, 2, 1, 1))
    distance = np.hypot(y - centres[:, 0], x - centres[:, 1]) / (size / 8)
    lit = np.where(distance < 1, 220 - 60 * distance, grey)
    return (lit[:, None] + np.array([10, 0, -20])[:, None, None]).astype(np.uint8)


def drawn(count, size=32, seed=0):
    """Images of the same shape, of a block that jumps about a flat field."""
    images = np.full((count, 3, size, size), 40, np.uint8)
    for image, (y, x) in zip(images, np.random.default_rng(seed).integers(size - 4, size=(count, 2)), strict=True):
        image[:, y : y + 4, x : x + 4] = np.array([200, 100, 160])[:, None, None]
    return images


def tables(pool):
    if isinstance(pool, FloatPool):
        return [table for inner in pool._pools for table in tables(inner)]
    return pool._tiles._tiles, pool._tiles._groups, pool._residuals._table


def all_entries(table):
    return table.entries(np.arange(len(table)))


def entries_in_use(array):
    return sum(int((table.counts()[1:] >= 0).sum()) for table in tables(array._pool))


def assert_counts(pool, ids):
    """Every entry is counted as often as `ids` and other entries refer to it, and no other entry is kept."""
    if isinstance(pool, FloatPool):
        for kind, inner in enumerate(pool._pools):
            assert_counts(inner, ids[ids & 3 == kind] >> 2)
        return
    tiles, groups, residuals = (all_entries(table) for table in tables(pool))
    expected = Counter()

    def refer(kind, place):
        expected[kind, place] += place != 0
        if place and expected[kind, place] == 1 and kind == 1:
            for quarter in groups[place].tolist():
                refer(int(quarter > 0), abs(quarter))
        elif place and expected[kind, place] == 1 and kind == 2:
            refer(2, int(residuals[place, REFERENCE]))
            refer(2, int(residuals[place, BASE]))

    for id_ in np.ravel(ids).tolist():
        refer(1 if id_ >= 0 else 2, abs(id_))
    counts = [table.counts().tolist() for table in tables(pool)]
    found = {(kind, place): n for kind in range(3) for place, n in enumerate(counts[kind]) if place and n >= 0}
    assert found == dict(+expected) and len(tiles) == len(counts[0])
    owned = {place for place, data in enumerate(pool._residuals._data) if data}
    assert owned == {place for kind, place in found if kind == 2} >= set(pool._residuals._candidates)


@contextmanager
def full_disk_at(size):
    """Within the block, a write that makes a file longer than this raises an OSError."""
    resource = pytest.importorskip("resource")  # Windows has none.
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def fails_at_line(number, error, work, within=RL_UTILS):
    """Run `work`, and raise `error` when it gets to its `number`-th line `within` a path. Returns whether it did."""
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        if not frame.f_code.co_filename.startswith(within):
            return None
        lines += event == "line"
        if event == "line" and lines == number:
            raise error
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except error:
        return True
    finally:
        sys.settrace(before)
    return False
