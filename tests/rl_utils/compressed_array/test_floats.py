"""Images of floats with few distinct values."""

import pickle

import numpy as np
import pytest
import zstandard
from array_helpers import CODECS, assert_counts, drawn, same, shaded
from helpers import DATA
from make_format_samples import centred_images

from rl_utils.compressed_array import CompressedArray, _floats

pytestmark = pytest.mark.filterwarnings("ignore:.*vectors")


def row_by_row(images, **options):
    array = CompressedArray(images.shape, images.dtype, **options)
    for row, image in enumerate(images):
        array[row] = image
    assert same(array, images)
    return array


def depths(count, seed=0):
    """A sensor that backs away from a wall, and so keeps finding new depths. It measures disparity in whole steps."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:60, :80]
    metres = 0.6 + x / 300 + y / 200 + np.arange(count)[:, None, None] / 100
    return (np.round(350_000 / np.round(350 / metres + rng.normal(0, 0.35, metres.shape))) / 1000).astype(np.float32)


@pytest.mark.parametrize("make", [shaded, drawn])
@pytest.mark.parametrize(
    "scale", [lambda x: x, lambda x: x / 255, lambda x: x * np.float32(1 / 255), lambda x: x / 127.5 - 1]
)
def test_scaled_images_take_about_their_size_as_uint8(make, scale):
    images = make(300, 84)
    assert row_by_row(scale(images.astype(np.float32))).nbytes < 1.25 * row_by_row(images).nbytes


def test_a_sensors_depth_takes_less_than_zstd():
    images = depths(300)
    assert row_by_row(images).nbytes < sum(len(zstandard.compress(image.tobytes(), 3)) for image in images)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f4"])
def test_every_bit_comes_back_when_values_turn_up_late_or_are_too_many(dtype, codec, monkeypatch):
    monkeypatch.setattr(_floats, "_MOST_VALUES", 450)
    rng, images = np.random.default_rng(0), depths(90).astype(dtype)
    images[3], images[4], images[5] = 0, rng.integers(256, size=(60, 80)), rng.normal(size=(60, 80))
    images[40, 0, :4] = np.nan, -0.0, np.inf, -np.nan
    images.view(np.uint8)[41, 0, : 2 * images.itemsize] = 255  # another NaN
    array = row_by_row(images, codec=codec)
    assert same(pickle.loads(pickle.dumps(array)), images)
    assert array.rows_with_nan().nonzero()[0].tolist() == [40, 41]
    array[40], array[7] = images[7], images[40]
    assert array.rows_with_nan().nonzero()[0].tolist() == [7, 41]

    # These two have other numbers for the same values, or none.
    for neighbour in (depths(9, seed=1)[::-1].astype(dtype) * 2, np.ones_like(images[:2]).view(np.uint8)):
        beside = CompressedArray.from_array(neighbour.astype(dtype) if neighbour.itemsize > 1 else neighbour)
        loaded = CompressedArray(images.shape, dtype, share=beside)
        loaded.load_state_dict(array.state_dict())
        assert same(loaded, array) and np.array_equal(beside, neighbour)
        assert_counts(loaded._pool, np.concatenate([loaded._ids, beside._ids]))


def test_damaged_numbers_are_refused():
    array = row_by_row(depths(3))
    state = array.state_dict()
    for change in ({"tables": [table + 1 for table in state["tables"]]}, {"kinds": state["kinds"] * 0}, {"pools": 1}):
        with pytest.raises(ValueError, match="damaged"):
            array.load_state_dict(state | change)
    assert same(array, depths(3))


def noisy(count, size):
    """Its darkest pixel differs from image to image."""
    return shaded(count, size) + np.random.default_rng(0).integers(3, size=(count, 3, size, size), dtype=np.uint8)


CENTRINGS = {
    "each channel's mean": lambda x: x / 255 - (x / 255).mean(axis=(2, 3), keepdims=True),
    "the image's mean, on a GPU": lambda x: (y := x * x.dtype.type(1 / 255)) - y.mean(axis=(1, 2, 3), keepdims=True),
    "unscaled": lambda x: x - x.mean(axis=(2, 3), keepdims=True),
}


@pytest.mark.parametrize("make", [shaded, drawn, noisy])
@pytest.mark.parametrize("name", CENTRINGS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_images_less_their_own_mean_take_under_three_times_their_size_as_uint8(make, name, dtype):
    images = make(150, 64)
    images[np.arange(150), :, 0, np.arange(150) % 64] += np.arange(150, dtype=np.uint8)[:, None] // 8  # so means differ
    assert row_by_row(CENTRINGS[name](images.astype(dtype))).nbytes < 3 * row_by_row(images).nbytes


@pytest.mark.parametrize("codec", CODECS)
def test_every_bit_comes_back_from_images_that_are_almost_centred(codec):
    images = CENTRINGS["each channel's mean"](np.concatenate((shaded(6), drawn(6))).astype(np.float32))
    images[1, 0, 3, 3] = np.nextafter(images[1, 0, 3, 3], 1)
    images[2, :, 0, 0] = np.nan, np.inf, 2
    images[7] = drawn(1)[0] / np.float32(255) - np.float32(40) / np.float32(255)
    images[7, 0, 0, 0] = -0.0
    images[8] = 1e-42
    array = row_by_row(np.moveaxis(images, 1, -1).copy(), codec=codec)
    assert array.state_dict()["version"] == 6
    assert same(pickle.loads(pickle.dumps(array)), array)
    for other in ("auto", "zstd-3"):
        loaded = CompressedArray(array.shape, array.dtype, codec=other)
        loaded.load_state_dict(array.state_dict())
        assert same(loaded, array)
    array[:6] = array[6:]
    assert_counts(array._pool, array._ids)


def test_one_offset_for_all_images_stays_in_a_table():
    assert row_by_row(shaded(9) / np.float32(255) - np.float32(0.25)).state_dict()["version"] == 3


def test_the_stored_sample_of_centred_images_opens():
    saved = pickle.loads((DATA / "formats" / "frames_v6.pkl").read_bytes())["centred"]
    assert np.allclose(saved, centred_images(), rtol=0, atol=1e-6)  # Another NumPy may round the mean differently.
