"""CompressedArray against an ndarray: indexing, sharing and saving."""

import copy
import gc
import os
import pickle

import numpy as np
import pytest
from array_helpers import CODECS, drawn, entries_in_use, same, shaded

from rl_utils.compressed_array import CompressedArray
from rl_utils.compressed_array._kernels import table as table_module

pytestmark = pytest.mark.filterwarnings("ignore:.*keep them in an ndarray")

SHAPES = [
    ((6, 2, 4, 20, 20), np.uint8, None),
    ((6, 2, 9, 17, 3), np.uint8, None),
    ((5, 3, 13, 11, 4), np.int16, None),
    ((4, 3, 24, 35), np.uint8, None),
    ((3, 30, 30, 18), np.float16, None),
    ((7, 33, 9), np.float32, None),
    ((7, 2, 11), np.float64, None),  # vectors of two envs: there is no real image
    ((5, 2, 3, 5), np.bool_, None),
    ((5, 2, 1, 1), np.dtype(">u2"), None),
    ((4, 9, 3, 10, 2), np.uint8, (1, 3)),
    ((4, 9, 10, 2, 3), np.complex64, (2, 1)),
]


def images(rng, shape, dtype):
    """Noise, with NaNs among floats; or sparse specks, whose tiles repeat; or one value."""
    kind, dtype = rng.integers(3), np.dtype(dtype)
    if kind == 0 and dtype.kind != "b":
        return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)
    return np.asarray(rng.random(shape) < 0.01 if kind < 2 else np.full(shape, rng.integers(3))).astype(dtype)


def random_index(rng, shape, first_image_axis):
    """Half of these leave the images whole. Some are out of bounds or do not broadcast, on purpose."""
    cuts, length, parts, axis = rng.random() < 0.5, rng.integers(5), [], 0
    while axis < len(shape):
        size, kind = shape[axis], rng.integers(11)
        if kind < 2 or (axis >= first_image_axis and not cuts):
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


def compare_with_numpy(shape, dtype, frame_axes, codec, steps):
    rng = np.random.default_rng(len(shape) + shape[-1])
    first = CompressedArray(shape, dtype, frame_axes=frame_axes, codec=codec)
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
        value = images(rng, sizes[rng.integers(len(sizes) + 1) if rng.random() < 0.3 else 0 :], dtype)
        array[index] = plain[index] = value
        assert all(same(*pair) for pair in pairs), index
    del pairs, array
    first.load_state_dict(CompressedArray(shape, dtype, frame_axes=frame_axes).state_dict())
    assert entries_in_use(first) == 0  # Every reference that was taken has been given up.


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(("shape", "dtype", "frame_axes"), SHAPES)
def test_any_index_reads_and_writes_as_in_numpy(shape, dtype, frame_axes, codec):
    compare_with_numpy(shape, dtype, frame_axes, codec, steps=150)


@pytest.mark.parametrize("codec", ["tiles", "residuals"])
def test_a_hash_that_always_collides_changes_no_frame(codec, monkeypatch):
    monkeypatch.setattr(table_module, "_HASH_MULTIPLIER", 0)
    array = CompressedArray((3, 20, 20), codec=codec)
    array[:] = np.random.default_rng(0).integers(256, size=array.shape)
    table = array._pool._tiles._tiles if codec == "tiles" else array._pool._residuals._table
    assert longest_chain(table) == len(table) - 1 >= 3
    compare_with_numpy(*SHAPES[0], codec, steps=100)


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
        ({"shape": (100, 11)}, "no image"),
        ({"shape": 100}, "no image"),
        ({"shape": (4, 0, 9)}, "empty"),
        ({"dtype": object}, "numbers"),
        ({"frame_axes": (0, 1)}, "other than the first"),
        ({"frame_axes": (2, -1)}, "two axes"),
        ({"frame_axes": (1, 3)}, "two axes"),
        ({"codec": "zip"}, "choose from auto, tiles, residuals, none"),
        ({"codec": "residuals", "share": CompressedArray((4, 9, 9), codec="tiles")}, "whose codec is 'tiles'"),
        ({"share": CompressedArray((4, 9, 10))}, "differ in size"),
    ],
)
def test_what_cannot_work_is_refused_at_once(arguments, message):
    with pytest.raises(ValueError, match=message):
        CompressedArray(**{"shape": (4, 9, 9), **arguments})


@pytest.mark.parametrize(("codec", "limit"), [("tiles", 1.6), ("auto", 1.06)])
@pytest.mark.parametrize("layout", [(4, 84, 84), (84, 84, 4), (12, 84, 84), (84, 84, 12), (4, 84, 84, 3)])
def test_each_frame_of_noise_is_stored_once_in_any_layout(layout, codec, limit):
    colours = np.prod(layout) // (4 * 84 * 84)
    frames = np.random.default_rng(0).integers(256, size=(34, colours, 84, 84), dtype=np.uint8)
    observations = CompressedArray((30, 1, *layout), codec=codec)
    next_observations = CompressedArray(observations.shape, share=observations)
    for array, start in ((observations, 0), (next_observations, 1)):
        for step in range(30):
            stack = frames[start + step :][:4]
            stack = stack if len(layout) == 4 else stack.reshape(-1, 84, 84)
            array[step] = stack if layout[-1] == 84 else np.moveaxis(stack, -3, -1)
    assert frames.nbytes < observations.nbytes + next_observations.nbytes < limit * frames.nbytes


def test_a_huge_array_costs_only_its_ids():
    array = CompressedArray((1_000_000, 1, 4, 84, 84))
    array[:] = np.eye(84)
    assert array.nbytes < 16_100_000 and same(array[-1, 0, 3], np.eye(84, dtype=np.uint8))
    assert (len(array), array.ndim, array.dtype) == (1_000_000, 5, np.uint8)


def longest_chain(table):
    links, buckets = table._column(1), table._column(2)
    places, length = buckets[buckets > 0], 0
    while len(places):
        places, length = links[places], length + 1
        places = places[places > 0]
    return length


def test_tables_grow_past_a_block_with_short_chains():
    frames = np.random.default_rng(0).integers(256, size=(600, 84, 84), dtype=np.uint8)
    array = CompressedArray.from_array(frames, codec="tiles")
    table, size = array._pool._tiles._tiles, array.nbytes
    assert len(table) > 2 * table_module.BLOCK and longest_chain(table) < 16 and same(array, frames)
    array[:] = frames[::-1]
    assert array.nbytes == size and same(array, frames[::-1])


def test_memory_and_lookups_are_flat_from_the_second_lap_to_the_tenth():
    rng, array, laps = np.random.default_rng(0), CompressedArray((200, 24, 24), codec="tiles"), []
    for _ in range(10):
        for row in range(200):
            array[row] = rng.integers(256, size=(24, 24))
        laps.append((array.nbytes, longest_chain(array._pool._tiles._tiles)))
    assert laps[-1][0] == laps[1][0] and max(chain for _, chain in laps) < 14


def test_a_deleted_array_gives_its_frames_back():
    kept = CompressedArray((4, 16, 16), codec="tiles")
    other = CompressedArray(kept.shape, share=kept)
    other[:] = np.random.default_rng(0).integers(256, size=kept.shape)
    del other
    gc.collect()
    kept[0] = 1
    assert entries_in_use(kept) == 4  # one tile, a full and a half group of it, and the frame


@pytest.fixture(params=CODECS)
def sharing_pair(request):
    def make(seed=0):
        frames = np.concatenate((shaded(21, seed=seed), drawn(20, seed=seed)))
        first = CompressedArray.from_array(frames[:-1], codec=request.param)
        return first, CompressedArray.from_array(frames[1:], share=first), frames

    return make


def through_state_dicts(pair):
    states = pickle.loads(pickle.dumps([array.state_dict() for array in pair]))
    first = CompressedArray.from_array(shaded(40, seed=1), codec=pair[0].codec)
    loaded = first, first.copy()
    for array, state in zip(loaded, states, strict=True):
        array.load_state_dict(state)
    return loaded


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_state_dicts])
def test_arrays_that_share_go_on_sharing(duplicate, sharing_pair):
    *pair, frames = sharing_pair()
    first, second = duplicate(pair)
    assert entries_in_use(first) == entries_in_use(pair[0]) and first._pool is second._pool is not pair[0]._pool
    assert first.codec == pair[0].codec
    pair[0][:] = 0
    assert same(first, frames[:-1]) and same(second, frames[1:])
    first[:] = 0
    assert same(second, frames[1:])
    second[:] = 0
    assert entries_in_use(first) == (first.codec == "residuals")  # Only tiles have zeros for free.


def test_a_shared_pool_is_saved_and_counted_once(sharing_pair):
    first, second, frames = sharing_pair()
    for saved in ([first, second], [first.state_dict(), second.state_dict()]):
        assert len(pickle.dumps(saved)) < 1.25 * len(pickle.dumps(first))
    assert second.nbytes == 40 * 3 * 4 < first.nbytes / 10
    alone = pickle.loads(pickle.dumps(second))
    assert same(alone, frames[1:]) and alone.nbytes > first.nbytes / 2


@pytest.mark.parametrize("codec", CODECS)
def test_one_of_many_arrays_saves_only_its_own_frames(codec):
    frames = np.concatenate((drawn(100), shaded(100))).reshape(50, 4, 3, 32, 32)
    first = CompressedArray.from_array(frames[0], codec=codec)
    episodes = [first] + [CompressedArray.from_array(episode, share=first) for episode in frames[1:]]
    assert max(len(pickle.dumps(episode)) for episode in episodes) < first.nbytes / 4
    loaded = pickle.loads(pickle.dumps(episodes))
    assert same(loaded, frames) and entries_in_use(loaded[0]) == entries_in_use(first)


def test_a_state_dict_is_a_snapshot_and_loading_it_leaves_other_arrays_alone(sharing_pair):
    first, second, frames = sharing_pair()
    state = first.state_dict()
    first[:], second[:] = frames[1:] // 2, frames[1:] // 3
    later = second.state_dict()
    first.load_state_dict(state)
    assert same(first, frames[:-1]) and same(second, frames[1:] // 3)
    first.load_state_dict(later)
    assert same(first, second)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_has_its_own_copy(sharing_pair):
    first, second, frames = sharing_pair()
    if (child := os.fork()) == 0:
        status = 1
        try:
            first[:], second[:20] = frames[1:] // 2, 0
            status = int(not (same(first, frames[1:] // 2) and same(second[20:], frames[21:])))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0 and same(first, frames[:-1]) and same(second, frames[1:])
