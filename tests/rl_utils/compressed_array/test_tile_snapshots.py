"""Snapshots of tiles, which share their entries with the tables until the next new frame."""

import copy
import itertools
import pickle
import threading
import tracemalloc
import weakref
import zlib

import numpy as np
import pytest
from array_helpers import assert_counts, drawn, entries_in_use, fails_at_line, same, shaded
from helpers import DATA
from make_format_samples import wrapped_tiles

from rl_utils.compressed_array import CompressedArray
from rl_utils.compressed_array._kernels.table import BLOCK


def noise(count, seed=0):
    """Each of these frames has 154 tiles of its own, so 213 frames fill a block."""
    return np.random.default_rng(seed).integers(256, size=(count, 84, 84), dtype=np.uint8)


def empty_like(frames):
    return CompressedArray(frames.shape, codec="tiles")


def loaded_from(state, frames):
    array = empty_like(frames)
    array.load_state_dict(state)
    return array


def test_saving_and_loading_share_the_entries_and_make_no_second_copy():
    frames = noise(2200)
    array = CompressedArray.from_array(frames, codec="tiles")
    loaded_from(array.state_dict(), frames)  # Numba loads its kernels.
    tracemalloc.start()
    array[0] = 1  # The entries move to memory that tracemalloc sees.
    before = tracemalloc.get_traced_memory()[0]
    tracemalloc.reset_peak()
    loaded = loaded_from(array.state_dict(), frames)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert before > 0.7 * array.nbytes
    assert peak - before < 0.1 * array.nbytes
    assert same(loaded, array)


def test_the_saved_array_its_snapshot_and_the_loaded_array_go_their_own_ways():
    frames, others = noise(500), noise(500, seed=1)
    array = CompressedArray.from_array(others, codec="tiles")
    array[:] = frames  # The table now has free places, which hold stale entries.
    state = array.state_dict()
    kept = copy.deepcopy(state)
    loaded = loaded_from(state, frames)
    assert loaded.nbytes <= array.nbytes
    assert_counts(loaded._pool, loaded._ids)

    size = loaded._pool.nbytes
    for row in range(500):
        array[row] = others[row] // 2
        loaded[row] = others[row] // 3
    assert same(array, others // 2)
    assert same(loaded, others // 3)
    assert loaded._pool.nbytes == size  # The free places were used again.
    assert_counts(loaded._pool, loaded._ids)
    assert same(loaded_from(state, frames), frames)
    assert state["tiles"] == kept["tiles"]


def test_a_loaded_table_finds_the_frames_that_it_has():
    frames = noise(500)
    loaded = loaded_from(CompressedArray.from_array(frames, codec="tiles").state_dict(), frames)
    before = entries_in_use(loaded)
    twin = CompressedArray.from_array(frames[::-1], share=loaded)
    assert entries_in_use(twin) == before


def test_frames_still_go_into_tiles_after_a_large_snapshot_is_loaded():
    """The restored entries must not count as the cost of the next few frames."""
    places = np.random.default_rng(0).integers(80, size=(6000, 5, 2))
    frames = np.zeros((6000, 84, 84), np.uint8)
    for frame, sprites in zip(frames, places, strict=True):
        for y, x in sprites:
            frame[y : y + 4, x : x + 4] = 200
    array = CompressedArray.from_array(frames[:5000], codec="auto")
    for target in (CompressedArray(array.shape), CompressedArray.from_array(frames[5000:5001].repeat(5000, 0))):
        target.load_state_dict(array.state_dict())
        for row in range(1000):
            target[row] = frames[5000 + row]
        assert target._ids.min() > 0


def test_memory_that_entries_left_lives_just_as_long_as_a_reader_needs_it():
    array = CompressedArray.from_array(noise(3), codec="tiles")
    table = array._pool._tiles._tiles
    reader = table.for_readers
    left = []
    for value in (1, 2):
        left.append(weakref.ref(table._entries_of(0)))
        array.state_dict()
        array[0] = value
    assert all(memory() is not None for memory in left)
    del reader
    assert all(memory() is None for memory in left)


def test_a_thread_reads_whole_frames_while_another_saves_and_writes():
    frames = noise(450)
    array = CompressedArray.from_array(frames, codec="tiles")
    done, results = threading.Event(), []

    def read():
        while not done.is_set():
            results.append(same(array[1:], frames[1:]))

    reader = threading.Thread(target=read)
    reader.start()
    for seed in range(1, 60):
        array.state_dict()
        array[0] = noise(1, seed)[0]
    done.set()
    reader.join()
    assert results and all(results)


def test_an_interrupt_at_any_line_of_saving_loading_or_the_next_write_loses_nothing():
    frames, new = shaded(6), shaded(1, seed=1)[0]
    for line in itertools.count(1):
        array, loaded = CompressedArray.from_array(frames, codec="tiles"), empty_like(frames)

        def work(array=array, loaded=loaded):
            loaded.load_state_dict(array.state_dict())
            array[0] = new
            loaded[0] = new

        was_interrupted = fails_at_line(line, KeyboardInterrupt, work)
        assert same(array[1:], frames[1:])
        assert same(loaded[1:], frames[1:]) or not np.asarray(loaded).any()
        for each in (array, loaded):
            each.state_dict()
            each[:] = frames[::-1] // 2
            assert same(each, frames[::-1] // 2)
            assert_counts(each._pool, each._ids)
        if not was_interrupted:
            break
    assert line > 100


def resaved(version, state, **parts):
    """A state with other arrays in it, and a checksum that matches. So only the check of the ids stands in the way."""
    parts = as_arrays(state) | parts
    crc = zlib.crc32(b"".join(part.tobytes() for part in parts.values()))
    if version == 7:
        parts |= {name: [parts[name].tobytes()] for name in ("tiles", "groups")}
    return state | parts | {"version": version, "checksum": crc}


def as_arrays(state):
    tiles, groups = (np.frombuffer(b"".join(state[name]), np.int32) for name in ("tiles", "groups"))
    return {"ids": state["ids"], "tiles": tiles.reshape(-1, 12), "groups": groups.reshape(-1, 4)}


@pytest.mark.parametrize("is_empty", [False, True])
@pytest.mark.parametrize("version", [1, 7])
def test_a_damaged_state_is_refused_and_changes_nothing(version, is_empty):
    frames = shaded(40)
    state = CompressedArray.from_array(frames, codec="tiles").state_dict()
    assert len(state["tiles"][0]) < 48 * BLOCK
    parts, whole = as_arrays(state), resaved(version, state)
    assert same(loaded_from(whole, frames), frames)

    def with_rows(name, rows, value):
        changed = parts[name].copy()
        changed[rows] = value
        return resaved(version, state, **{name: changed})

    damaged = [with_rows(name, -1, 1) | {"checksum": whole["checksum"]} for name in parts]
    damaged += [{key: value for key, value in whole.items() if key != name} for name in whole]
    damaged += [resaved(version, state, **{name: part[:-20]}) for name, part in parts.items()]
    for name, value in itertools.product(("ids", "groups"), (-1, 2**31 - 1, -(2**31))):
        damaged.append(with_rows(name, slice(1, None), value))
    damaged += [with_rows("tiles", 0, 1), with_rows("groups", 0, 1)]  # Entry 0 stands for zeros.
    damaged.append(with_rows("groups", slice(1, None), 1))  # Group 1 holds itself.
    damaged.append(resaved(version, state, tiles=parts["tiles"][:, :4]))
    damaged += [whole | {"version": other} for other in (2, 3, 8 - version, 8)]
    damaged.append(state | {"tiles": [bytearray(state["tiles"][0])]})
    damaged.append(state | {"tiles": [state["tiles"][0][:48], state["tiles"][0][48:]]})
    damaged.append(CompressedArray((40, 24, 25)).state_dict())

    content = np.zeros_like(frames) if is_empty else drawn(40)
    array = CompressedArray.from_array(content, codec="tiles")
    before = entries_in_use(array)
    for bad in damaged:
        with pytest.raises(ValueError, match="saved"):
            array.load_state_dict(bad)
    assert same(array, content)
    assert entries_in_use(array) == before


def test_the_stored_sample_opens():
    state = pickle.loads((DATA / "formats" / "frames_v7.pkl").read_bytes())
    frames = np.asarray(wrapped_tiles())
    assert state["version"] == 7
    assert same(loaded_from(state, frames), frames)
