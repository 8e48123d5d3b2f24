"""What code that was written for an ndarray does with the array, beyond indexing it."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
from array_helpers import entries_in_use, fails_at_line, same, shaded

from rl_utils.compressed_array import CompressedArray, _array
from rl_utils.compressed_array._pool import Pool

PLAIN = shaded(12, 16).reshape(6, 2, 3, 16, 16)[..., :12, :]


@pytest.fixture
def decoded(monkeypatch):
    """The number of frames in each read from now on."""
    sizes = []
    for name in ("read", "read_channels_last"):

        def spy(pool, ids, *arguments, read=getattr(Pool, name), **options):  # noqa: B008
            sizes.append(ids.size)
            return read(pool, ids, *arguments, **options)

        monkeypatch.setattr(Pool, name, spy)
    return sizes


@pytest.mark.parametrize(
    "statement",
    [
        "a[torch.tensor(1)][0] = 7",
        "a[torch.tensor(1), 0, 0, :3][0] = 7",
        "a[1, 0, 0, 0, 0, ...][()] = 7",
        "np.asarray(a)[1] = 7",
        "np.asarray(a, np.uint8)[1] = 7",
        "np.ascontiguousarray(a)[1] = 7",
        "np.reshape(a, (6, -1))[1] = 7",
        "np.swapaxes(a, -1, -2)[1] = 7",
        "np.transpose(a)[1] = 7",
        "np.ravel(a)[1] = 7",
        "np.expand_dims(a, 0)[0] = 7",
        "a[1] += 1",
        "np.copyto(a[1], 7)",
        "next(iter(a))[0] = 7",
    ],
)
def test_a_write_to_a_decoded_copy_raises(statement):
    array = CompressedArray.from_array(PLAIN)
    with pytest.raises(ValueError, match="read-only"):
        exec(statement, {"a": array, "np": np, "torch": torch})
    assert same(array, PLAIN)


def test_what_numpy_would_copy_is_writable():
    array = CompressedArray.from_array(PLAIN)
    copies = np.array(array), np.asarray(array, float), array[np.array(1)], array.take(1, axis=0), array[[1]]
    assert all(part.flags.writeable for part in copies)


def test_comparisons_are_numpys():
    array, plain = CompressedArray.from_array(PLAIN), PLAIN.copy()
    assert same(array == 100, plain == 100) and same(plain[0] != array, plain[0] != plain)
    assert (array == copy.deepcopy(array)).all() and not (array != array.copy()).any() and array in {array}
    array[array != 100] = plain[plain != 100] = 1
    assert same(array, plain)


def random_step(rng, shape, axes):
    """A transposition, reshape or slice that keeps the images whole, for the array and for an ndarray."""
    rows, columns = (axis + len(shape) for axis in axes)
    kind = rng.integers(3)
    if kind == 0:
        order = rng.permutation([axis for axis in range(len(shape)) if axis not in (rows, columns)]).tolist()
        order[(at := rng.integers(1, len(order) + 1)) : at] = rows, columns
        return (lambda a: np.transpose(a, order),) * 2
    if kind == 1:
        count = np.prod(shape[:rows])
        lead = [(-1,), (1, -1), (rng.choice([n for n in range(1, count + 1) if count % n == 0]), -1)][rng.integers(3)]
        return (lambda a: np.reshape(a, (*lead, *shape[rows:])),) * 2
    index = slice(rng.integers(shape[0]) // 2, None, rng.choice([1, 1, 2])) if rng.random() < 0.8 else np.s_[::-1]
    return (lambda a: a.lazy[index]), (lambda a: a[index])


@pytest.mark.parametrize("seed", range(30))
def test_views_decode_nothing_and_take_writes_just_where_numpys_do(seed, decoded):
    rng, plain = np.random.default_rng(seed), PLAIN.copy()
    array = CompressedArray.from_array(plain)
    view, plain_view = array, plain
    for _ in range(4):
        ours, theirs = random_step(rng, view.shape, view.frame_axes)
        view, plain_view = ours(view), theirs(plain_view)
    assert isinstance(view, CompressedArray) and decoded == []
    view[0] = plain_view[0] = rng.integers(256, size=view.shape[1:])
    array[1::2, 0] = plain[1::2, 0] = 5
    assert same(view, plain_view) and same(array, plain) and same(pickle.loads(pickle.dumps(view)), plain_view)


def test_a_view_keeps_the_frames_of_an_array_that_is_gone():
    view = CompressedArray.from_array(PLAIN).swapaxes(0, 1).lazy[1]
    view[0] = 1
    assert same(view[1:], PLAIN[1:, 1]) and view.nbytes > 1000


@pytest.mark.parametrize("index", [[1, 2], (0, 0, 0), (..., slice(2))])
def test_a_lazy_slice_that_cannot_be_a_view_is_refused(index):
    with pytest.raises(IndexError, match="whole images"):
        CompressedArray.from_array(PLAIN).lazy[index]


@pytest.mark.parametrize("mode", ["raise", "wrap", "clip"])
@pytest.mark.parametrize("axis", [0, 1, -3, -1, None])
def test_take_is_numpys(axis, mode):
    array = CompressedArray.from_array(PLAIN)
    for indices in (1, [], [[1, -1], [0, 0]], np.array([True, False]), *[[10**6, -7]] * (mode != "raise")):
        assert same(np.take(array, indices, axis, mode=mode), np.take(PLAIN, indices, axis, mode=mode))
    out = np.empty_like(np.take(PLAIN, [1], axis))
    assert np.take(array, [1], axis, out) is out and same(out, np.take(PLAIN, [1], axis))
    with pytest.raises(IndexError):
        np.take(array, [10**6], axis)


def test_take_decodes_only_what_it_takes(decoded):
    np.take(np.reshape(CompressedArray.from_array(PLAIN), (-1, 3, 12, 16)), [3, 7], axis=0)
    assert decoded == [2 * 3]


@pytest.mark.parametrize(
    "statement",
    ["a[:]", "a[np.arange(6)]", "np.asarray(a)", "a == 0", "a[..., 1:]", "a.reshape(-1)", "np.sum(a)", "a.tensor(...)"],
)
def test_a_large_decode_warns_first_with_the_way_around_it(statement, decoded, monkeypatch):
    array = CompressedArray.from_array(PLAIN)
    monkeypatch.setattr(_array, "_WARN_BYTES", PLAIN.nbytes // 2)
    with warnings.catch_warnings(action="error"):
        with pytest.raises(UserWarning, match=r"decodes \d+ MB .* a\[rows\].*a\.lazy"):
            exec(statement, {"a": array, "np": np})
        assert decoded == [] and same(array[:3], PLAIN[:3])


def test_the_warning_gives_the_size():
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="decodes 282 MB"):
        CompressedArray((10_000, 4, 84, 84))[:]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 17), "f4"), ((8, 17), "f8"), ((1, 128), "u1"), ((64, 17), "f4"), ((16, 376), "f8"), ((64, 64), "f4")],
)
def test_vectors_warn_or_take_no_more_than_numpys_memory(shape, dtype):
    states = np.random.default_rng(0).normal(size=(300, *shape)).astype(dtype)
    with warnings.catch_warnings(record=True, action="always") as said:
        array = CompressedArray.from_array(states)
    assert same(array, states) and (array.nbytes <= states.nbytes or "vectors" in str(said[0].message))


def test_images_get_no_warning():
    with warnings.catch_warnings(action="error"):
        for shape, dtype in [((9, 7, 7, 3), "u1"), ((9, 1, 64, 64), "f4"), ((9, 84, 84), "u2")]:
            assert CompressedArray(shape, dtype).itemsize == np.dtype(dtype).itemsize


@pytest.mark.filterwarnings("ignore:.*has images of only")
def test_copy_fill_and_astype(monkeypatch):
    monkeypatch.setattr(_array, "_PIECE_BYTES", 2500)
    array = CompressedArray.from_array(PLAIN)
    before, copies, floats = entries_in_use(array), (array.copy(), copy.copy(array)), array.astype(np.float32)
    assert entries_in_use(array) == before and array.astype(np.uint8, copy=False) is array
    array.fill(3)
    assert same(array, np.full_like(PLAIN, 3)) and all(same(other, PLAIN) for other in copies)
    assert isinstance(floats, CompressedArray) and same(floats, PLAIN.astype(np.float32))
    with pytest.raises(ValueError):
        array.fill([1] * 16)


def test_an_ndarray_in_the_wrong_place_is_told_of_from_array():
    for arguments in ({"shape": PLAIN}, {"shape": PLAIN.shape, "share": PLAIN}):
        with pytest.raises(TypeError, match="from_array"):
            CompressedArray(**arguments)
    assert CompressedArray(np.array(PLAIN.shape)).shape == PLAIN.shape


def test_a_write_runs_the_same_lines_beside_a_thousand_arrays_as_beside_none():
    def lines_in_a_write(count):
        first = CompressedArray((2, 16, 16))
        arrays = [first] + [CompressedArray(first.shape, share=first) for _ in range(count)]
        arrays[-1][0] = 1
        lines = range(10, 10_000, 10)
        return next(n for n in lines if not (first.fill(0) or fails_at_line(n, KeyError, lambda: first.fill(1))))

    assert lines_in_a_write(1000) == lines_in_a_write(0)


@pytest.mark.parametrize(
    "shape",
    [(9, 256, 12288), (9, 1, 7056), (9, 4096, 4096), (9, 4096, 784), (9, 16, 784), (9, 8, 4, 7056), (9, 64, 4096, 3)],
)
def test_flattened_images_are_refused_with_what_to_pass(shape):
    with pytest.raises(ValueError, match=r"flattened images.*own axes.*frame_axes=\(-"):
        CompressedArray(shape)


@pytest.mark.parametrize(
    "shape",
    [
        (9, 1080, 1920),
        (9, 375, 1242),
        (9, 768, 1024),
        (9, 2160, 3840, 3),
        (9, 3, 128, 512),
        (9, 1, 64, 2048),
        (9, 480, 640, 3),
    ],
)
def test_large_and_wide_images_are_not_taken_for_flattened_ones(shape):
    assert CompressedArray(shape).shape == shape


def test_any_shape_is_taken_once_its_axes_are_named():
    array = CompressedArray((2, 8, 4096), frame_axes=(-2, -1))
    array[1] = 7
    assert same(array.astype(np.int8), array[:].astype(np.int8))
