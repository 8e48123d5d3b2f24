"""CompressedArray against an ndarray. This file needs only NumPy, numba and pytest, so it runs on old versions too."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest

from rl_utils import compressed_array
from rl_utils.compressed_array import CompressedArray

SHAPES = [
    ((6, 2, 4, 20, 20), np.uint8, None),
    ((6, 2, 9, 17, 3), np.uint8, None),
    ((5, 3, 13, 11, 4), np.int16, None),
    ((7, 33, 9), np.float32, None),
    ((7, 2, 11), np.float64, None),  # vectors of two envs: there is no real picture
    ((5, 2, 3, 5), np.bool_, None),
    ((5, 2, 1, 1), np.dtype(">u2"), None),
    ((4, 9, 3, 10, 2), np.uint8, (1, 3)),
    ((4, 9, 10, 2, 3), np.complex64, (2, 1)),
]


def pictures(rng, shape, dtype):
    """Noise, with NaNs among floats; or sparse specks, whose tiles repeat; or one value."""
    kind, dtype = rng.integers(3), np.dtype(dtype)
    if kind == 0 and dtype.kind != "b":
        return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)
    return np.asarray(rng.random(shape) < 0.01 if kind < 2 else np.full(shape, rng.integers(3))).astype(dtype)


def random_index(rng, shape, first_picture_axis):
    """Half of these leave the pictures whole. Some are out of bounds or do not broadcast, on purpose."""
    cuts, length, parts, axis = rng.random() < 0.5, rng.integers(5), [], 0
    while axis < len(shape):
        size, kind = shape[axis], rng.integers(11)
        if kind < 2 or (axis >= first_picture_axis and not cuts):
            parts.append(slice(None))
        elif kind < 4:
            parts.append(rng.choice([int, np.int64, np.array])(rng.integers(-size, size + (rng.random() < 0.1))))
        elif kind < 6:
            start, stop = rng.integers(-size - 1, size + 2, 2)
            parts.append(slice(rng.choice([start, None]), rng.choice([stop, None]), rng.choice([None, 2, -1])))
        elif kind < 8:
            rows = rng.integers(-size, size, [(length,), (3, 1), (2, length)][rng.integers(3)])
            parts.append(rows.tolist() if rng.random() < 0.3 else rows)
        elif kind < 10:
            parts.append(rng.random(shape[axis : axis + rng.integers(1, 3)]) < 0.5)
            axis += parts[-1].ndim - 1
        else:
            parts.append([None, None, True, False][rng.integers(4)])
            axis -= 1
        axis += 1
    start, stop = sorted(rng.integers(len(parts) + 1, size=2))
    parts = [parts, parts[:start], [*parts[:start], ..., *parts[stop:]]][rng.integers(3)]
    return parts[0] if len(parts) == 1 else tuple(parts)


def same(a, b):
    a, b = np.asarray(a), np.asarray(b)
    return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())


def entries_in_use(array):
    return sum(int((table.counts > 0).sum()) for table in (array._pool._tiles, array._pool._groups))


def compare_with_numpy(shape, dtype, frame_axes, steps):
    rng = np.random.default_rng(len(shape) + shape[-1])
    first = CompressedArray(shape, dtype, frame_axes=frame_axes)
    pairs = [(array, np.zeros(shape, dtype)) for array in (first, CompressedArray(shape, dtype, share=first))]
    for _ in range(steps):
        (array, plain), index = pairs[rng.integers(2)], random_index(rng, shape, len(shape) + first.frame_axes[0])
        try:
            expected = plain[index]
        except IndexError:
            with pytest.raises(IndexError):
                array[index]
            with pytest.raises(IndexError):
                array[index] = 1
            continue
        assert same(array[index], expected), index
        sizes = [1 if rng.random() < 0.15 else size for size in expected.shape]
        value = pictures(rng, sizes[rng.integers(len(sizes) + 1) if rng.random() < 0.3 else 0 :], dtype)
        array[index] = plain[index] = value
        assert all(same(*pair) for pair in pairs), index
    for array, _ in pairs:
        array[...] = 0
    assert entries_in_use(first) == 0  # Every reference that was taken has been given up.


@pytest.mark.parametrize(("shape", "dtype", "frame_axes"), SHAPES)
def test_any_index_reads_and_writes_as_in_numpy(shape, dtype, frame_axes):
    compare_with_numpy(shape, dtype, frame_axes, steps=400)


def test_a_hash_that_always_collides_changes_no_frame(monkeypatch):
    monkeypatch.setattr(compressed_array, "_HASH_MULTIPLIER", 0)
    array = CompressedArray((3, 20, 20))
    array[:] = np.random.default_rng(0).integers(256, size=array.shape)
    assert np.count_nonzero(array._pool._tiles.buckets) == 1
    compare_with_numpy(*SHAPES[0], steps=200)


def test_slices_between_indexed_axes_move_them_first():
    plain = np.random.default_rng(0).integers(256, size=(5, 2, 9, 9, 2), dtype=np.uint8)
    array, envs = CompressedArray(plain.shape), np.array([1, 0, 1])
    array[:] = plain
    assert array[:, envs, :, :, envs].shape == (3, 5, 9, 9)
    assert same(array[:, envs, :, :, envs], plain[:, envs, :, :, envs])


def test_values_are_cast_as_in_numpy():
    array, plain = CompressedArray((4, 9, 9)), np.zeros((4, 9, 9), np.uint8)
    for row, value in enumerate([np.full((1, 1, 9, 9), 3.7), np.full(9, 300), [[True]] * 9, np.eye(9)[::-1]]):
        array[row] = plain[row] = value
    array[1:] = array[:-1]
    plain[1:] = plain[:-1]
    array[[0, 0]] += 2
    plain[[0, 0]] += 2
    assert same(array, plain) and same(list(array), plain)


@pytest.mark.parametrize("index", [1, [1, 2], (1, slice(3))])
@pytest.mark.parametrize("value", [np.ones((9, 8)), np.ones((3, 9, 9)), "text", None])
def test_a_refused_write_changes_nothing(index, value):
    array = CompressedArray((4, 9, 9))
    array[:] = 7
    before = entries_in_use(array)
    with pytest.raises((ValueError, TypeError)):
        array[index] = value
    assert (array[:] == 7).all() and entries_in_use(array) == before


def test_a_write_to_what_would_be_a_view_is_not_lost_in_silence():
    array = CompressedArray((4, 2, 9, 9))
    for view in (array[1], array[:2], array[0, 0, :3]):
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 1
    assert array[[1, 2]].flags.writeable


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (100, 11)}, "no picture"),
        ({"shape": 100}, "no picture"),
        ({"shape": (4, 0, 9)}, "empty"),
        ({"dtype": object}, "numbers"),
        ({"frame_axes": (0, 1)}, "other than the first"),
        ({"frame_axes": (2, -1)}, "two axes"),
        ({"frame_axes": (1, 3)}, "two axes"),
        ({"share": CompressedArray((4, 9, 10))}, "differ in size"),
    ],
)
def test_what_cannot_work_is_refused_at_once(arguments, message):
    with pytest.raises(ValueError, match=message):
        CompressedArray(**{"shape": (4, 9, 9), **arguments})


@pytest.mark.parametrize("layout", [(4, 84, 84), (84, 84, 4), (12, 84, 84), (84, 84, 12), (4, 84, 84, 3)])
def test_each_frame_of_noise_is_stored_once_in_any_layout(layout):
    colours = np.prod(layout) // (4 * 84 * 84)
    frames = np.random.default_rng(0).integers(256, size=(34, colours, 84, 84), dtype=np.uint8)
    observations = CompressedArray((30, 1, *layout))
    next_observations = CompressedArray(observations.shape, share=observations)
    for array, start in ((observations, 0), (next_observations, 1)):
        for step in range(30):
            stack = frames[start + step :][:4]
            stack = stack if len(layout) == 4 else stack.reshape(-1, 84, 84)
            array[step] = stack if layout[-1] == 84 else np.moveaxis(stack, -3, -1)
    assert frames.nbytes < observations.nbytes + next_observations.nbytes < 1.6 * frames.nbytes


def test_a_huge_array_costs_only_its_ids():
    array = CompressedArray((1_000_000, 1, 4, 84, 84))
    array[:] = np.eye(84)
    assert array.nbytes < 16_100_000 and same(array[-1, 0, 3], np.eye(84, dtype=np.uint8))
    assert (len(array), array.ndim, array.dtype) == (1_000_000, 5, np.uint8)


def longest_chain(table):
    places, length = table.buckets[table.buckets > 0], 0
    while len(places):
        places, length = table.links[places], length + 1
        places = places[places > 0]
    return length


def test_memory_and_lookups_are_flat_from_the_second_lap_to_the_tenth():
    rng, array, laps = np.random.default_rng(0), CompressedArray((200, 24, 24)), []
    for _ in range(10):
        for row in range(200):
            array[row] = rng.integers(256, size=(24, 24))
        laps.append((array.nbytes, longest_chain(array._pool._tiles)))
    assert laps[-1][0] == laps[1][0] and max(chain for _, chain in laps) < 14


def test_a_deleted_array_gives_its_frames_back():
    kept = CompressedArray((4, 16, 16))
    other = CompressedArray(kept.shape, share=kept)
    other[:] = np.random.default_rng(0).integers(256, size=kept.shape)
    del other
    gc.collect()
    kept[0] = 1
    assert entries_in_use(kept) == 4  # one tile, a full and a half group of it, and the frame


def sharing_pair(seed=0):
    frames = np.random.default_rng(seed).integers(256, size=(41, 24, 24), dtype=np.uint8)
    first = CompressedArray((40, 24, 24))
    second = CompressedArray(first.shape, share=first)
    first[:], second[:] = frames[:-1], frames[1:]
    return first, second, frames


def through_state_dicts(pair):
    states, loaded = pickle.loads(pickle.dumps([array.state_dict() for array in pair])), sharing_pair(seed=1)[:2]
    for array, state in zip(loaded, states, strict=True):
        array.load_state_dict(state)
    return loaded


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_state_dicts])
def test_arrays_that_share_go_on_sharing(duplicate):
    *pair, frames = sharing_pair()
    first, second = duplicate(pair)
    assert entries_in_use(first) == entries_in_use(pair[0]) and first._pool is second._pool is not pair[0]._pool
    pair[0][:] = 0
    assert same(first, frames[:-1]) and same(second, frames[1:])
    first[:] = 0
    assert same(second, frames[1:])
    second[:] = 0
    assert entries_in_use(first) == 0


def test_a_shared_pool_is_saved_and_counted_once():
    first, second, frames = sharing_pair()
    for saved in ([first, second], [first.state_dict(), second.state_dict()]):
        assert len(pickle.dumps(saved)) < 1.3 * frames.nbytes
    assert second.nbytes == 40 * 4 < frames.nbytes < first.nbytes
    alone = pickle.loads(pickle.dumps(second))
    assert same(alone, frames[1:]) and alone.nbytes > frames.nbytes


def test_a_state_dict_is_a_snapshot_and_loading_it_leaves_other_arrays_alone():
    first, second, frames = sharing_pair()
    state = first.state_dict()
    first[:], second[:] = frames[1:] // 2, frames[1:] // 3
    later = second.state_dict()
    first.load_state_dict(state)
    assert same(first, frames[:-1]) and same(second, frames[1:] // 3)
    first.load_state_dict(later)
    assert same(first, second)


def signed(state):
    """With a checksum that matches, so that only the check of the ids stands in the way."""
    return state | {"checksum": zlib.crc32(b"".join(state[name].tobytes() for name in ("ids", "tiles", "groups")))}


def test_a_damaged_state_is_refused_and_changes_nothing():
    array, _, frames = sharing_pair()
    state, before = array.state_dict(), entries_in_use(array)
    array.load_state_dict(signed(state))
    damaged = [state | {name: state[name] ^ 1} for name in ("ids", "tiles", "groups")]
    damaged += [{key: value for key, value in state.items() if key != name} for name in state]
    damaged += [signed(state | {name: state[name][:-20]}) for name in ("ids", "tiles", "groups")]
    damaged += [signed(state | {name: np.full_like(state[name], value)})
                for name in ("ids", "groups") for value in (-1, 2**31 - 1, -(2**31))]  # fmt: skip
    damaged += [signed(state | {"groups": np.ones_like(state["groups"])}), state | {"version": 2}]
    damaged += [signed(state | {"tiles": state["tiles"][:, :4]}), CompressedArray((40, 24, 25)).state_dict()]
    for bad in damaged:
        with pytest.raises(ValueError, match="saved"):
            array.load_state_dict(bad)
    assert same(array, frames[:-1]) and entries_in_use(array) == before


def test_a_writer_without_a_lock_cannot_crash_readers():
    rng, array, done, shapes = np.random.default_rng(0), CompressedArray((3000, 40, 40)), threading.Event(), []
    frames = rng.integers(256, size=(3100, 40, 40), dtype=np.uint8)

    def read():
        seen = {array[::20].shape}
        while not done.is_set():
            seen.add(array[::20].shape)
        shapes.append(seen)

    reader = threading.Thread(target=read)
    reader.start()
    for lap in (0, 100):
        for start in range(0, 3000, 50):
            array[np.arange(start, start + 50)] = frames[lap + start :][:50]
    done.set()
    reader.join()
    assert shapes == [{(150, 40, 40)}] and same(array, frames[100:])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_has_its_own_copy():
    first, second, frames = sharing_pair()
    if (child := os.fork()) == 0:
        status = 1
        try:
            first[:], second[:20] = frames[1:] // 2, 0
            status = int(not (same(first, frames[1:] // 2) and same(second[20:], frames[21:])))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0 and same(first, frames[:-1]) and same(second, frames[1:])


@pytest.mark.slow
def test_the_file_works_alone(tmp_path):
    (tmp_path / "compressed_array.py").write_bytes(Path(compressed_array.__file__).read_bytes())
    program = """
import pickle, sys
from compressed_array import CompressedArray
array = CompressedArray((9, 84, 84))
array[3] = 2
print(pickle.loads(pickle.dumps(array))[:].sum(), {"torch", "rl_utils"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.split() == [str(2 * 84 * 84), "set()"], result.stderr
