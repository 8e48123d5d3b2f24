"""Interrupts, failed allocations and threads. As in SQLite's tests, a write is made to fail at each point in turn."""

import errno
import itertools
import mmap
import signal
import sys
import threading
from functools import partial

import numpy as np
import pytest
from array_helpers import CODECS, assert_counts, drawn, fails_at_line, same, shaded

from rl_utils.compressed_array import CompressedArray, _pixels
from rl_utils.compressed_array.compiling import kernel

OLD = np.stack([shaded(2, 24)[0], drawn(1, 24)[0], shaded(2, 24)[1], drawn(1, 24)[0]])
NEW = np.stack([drawn(1, 24, seed=1)[0], *shaded(2, 24, seed=1), OLD[0]])
WRITES = {
    "one row": (0, NEW[1]),
    "a slice": (slice(1, 3), NEW[:2]),
    "a row twice": ([2, 1, 2], NEW[1:]),
    "a mask": (np.array([True, False, False, True]), NEW[0]),
    "broadcast": (..., NEW[1, 0]),
    "pixels": ((slice(2), 1, slice(3, 6)), 7),
}


def assert_recovers(array, beside, expected_old, expected_new):
    """The array is all old or all new, the one beside it is whole, and both stay so through another write."""
    now = np.array(array)
    assert same(now, expected_old) or same(now, expected_new)
    array[3] = now[3] = NEW[2]
    assert same(array, now) and same(beside, OLD[::-1])
    assert_counts(array._pool, np.concatenate([array._ids, beside._ids]))


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["tiles", "auto"])  # With these images, auto uses both pools.
@pytest.mark.parametrize("name", [*WRITES, "load", "a shared array"])
def test_a_write_that_fails_at_any_line_leaves_old_or_new_images(name, codec, monkeypatch):
    monkeypatch.setattr(_pixels, "_BLOCK_BYTES", 24 * 24 * 50)  # so that one frame is edited in two blocks
    state, expected = CompressedArray.from_array(NEW, codec=codec).state_dict(), OLD.copy()
    index, value = WRITES.get(name, (..., NEW if name == "load" else OLD[::-1]))
    expected[index] = value
    for line in itertools.count(0):  # There is no line 0, so the first round compiles.
        array = CompressedArray.from_array(OLD, codec=codec)
        beside = CompressedArray.from_array(OLD[::-1], share=array)
        CompressedArray.from_array(NEW[:1], share=array)  # The write has a deleted array to clear away, too.
        write = partial(array.__setitem__, index, beside if name == "a shared array" else value)
        error = KeyboardInterrupt if line % 2 else MemoryError
        failed = fails_at_line(line, error, partial(array.load_state_dict, state) if name == "load" else write)
        assert failed or same(array, expected)
        assert_recovers(array, beside, OLD, expected)
        if line and not failed:
            break
    assert line > 50


@pytest.mark.slow
def test_a_recovery_may_fail_too():
    for line in itertools.count(1):
        array = CompressedArray.from_array(OLD)
        beside = CompressedArray.from_array(OLD[::-1], share=array)
        array._family._unfinished = True
        array._pool.add(NEW[:2].reshape(-1, 24, 24), 3)  # what an interrupted write leaves behind
        failed = fails_at_line(line, KeyboardInterrupt, partial(array.__setitem__, 0, OLD[0]))
        assert_recovers(array, beside, OLD, OLD)
        if not failed:
            break


def test_a_table_that_cannot_grow_is_a_memory_error(monkeypatch):
    frames = np.random.default_rng(0).integers(256, size=(300, 84, 84), dtype=np.uint8)
    array = CompressedArray(frames.shape, codec="tiles")

    def no_memory(*arguments, **options):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(mmap, "mmap", no_memory)
        for row, frame in enumerate(frames):
            array[row] = frame
    assert row > 100 and same(array[:row], frames[:row]) and not array[row].any()
    array[row:] = frames[row:]
    assert same(array, frames)
    assert_counts(array._pool, array._ids)


@pytest.mark.parametrize("codec", CODECS)
def test_frames_outlive_their_slot_while_a_reader_has_them(codec):
    array = CompressedArray.from_array(OLD, codec=codec)
    being_read = array._family.snapshot(lambda: array._ids)
    for seed in range(1, 4):
        array[:] = shaded(4, 24, seed=seed)
    assert same(array._pool.read(being_read).reshape(OLD.shape), OLD)
    del being_read
    array[0] = 0
    assert_counts(array._pool, array._ids)


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["tiles", "auto"])
def test_rows_read_as_old_or_new_beside_a_writer(codec):
    versions = np.concatenate((shaded(200), drawn(40)))
    known = {image.tobytes() for image in versions}
    array, done, wrong, reads = CompressedArray.from_array(versions[:200], codec=codec), threading.Event(), [], []

    def read(index):
        while not done.is_set():
            rows = array[index]
            reads.append(index)
            if not same(rows[:100], versions[:100]) or any(row.tobytes() not in known for row in rows):
                wrong.append(index)

    readers = [threading.Thread(target=read, args=(index,)) for index in (slice(None), np.arange(200))]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for reader in readers:
            reader.start()
        rng = np.random.default_rng(0)
        while len(reads) < 150 and all(reader.is_alive() for reader in readers):
            array[rng.integers(100, 200, 20)] = versions[rng.integers(100, 240, 20)]
    finally:
        done.set()
        sys.setswitchinterval(interval)
    for reader in readers:
        reader.join()
    assert len(reads) >= 150 and wrong == []


def test_a_signal_waits_until_numba_has_compiled_a_kernel(monkeypatch):
    def double(number):
        return 2 * number

    dispatcher, compiled = kernel(double), []
    compile_for = dispatcher.compile

    def interrupted(types):
        signal.raise_signal(signal.SIGTERM)
        compiled.append(compile_for(types))
        return compiled[-1]

    monkeypatch.setattr(dispatcher, "compile", interrupted)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        dispatcher(1)
    assert compiled and dispatcher(2) == 4 and signal.signal(signal.SIGTERM, before) is signal.default_int_handler
