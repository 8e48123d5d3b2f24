"""Several arrays saved in one piece, with their ids in pieces."""

import pickle
import tracemalloc
import zlib

import numpy as np
import pytest
import torch
from array_helpers import assert_counts, drawn, same, shaded
from helpers import DATA
from make_format_samples import long_ring

from rl_utils import checkpoint
from rl_utils.compressed_array import CompressedArray, CompressedTensor, _saving, load_together, save_together
from rl_utils.compressed_array._residuals import pool as residual_pool

IMAGES = np.concatenate((shaded(7), drawn(7)))


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(_saving, "_FEW_IDS", 0)
    monkeypatch.setattr(_saving, "_PIECE_IDS", 13)


def sharing(first, second, codec="auto"):
    arrays = {"first": CompressedArray.from_array(first, codec=codec)}
    return arrays | {"second": CompressedArray.from_array(second, share=arrays["first"])}


@pytest.mark.parametrize(
    ("saved", "own"), [("auto", "auto"), ("zstd-3", "zstd-3"), ("none", "auto"), ("auto", "delta")]
)
@pytest.mark.parametrize("images", [IMAGES, np.moveaxis(IMAGES, 1, -1) / np.float32(255)], ids=["uint8", "floats"])
@pytest.mark.parametrize("rows", [0, 5])
def test_arrays_come_back_through_a_checkpoint(saved, own, images, rows, small_pieces):
    checkpoint.save("checkpoint.zip", {"images": save_together(sharing(images[:rows], images[::-1], saved))})
    state = checkpoint.load("checkpoint.zip")["images"]
    assert state[0]["frames"]["version"] == 5
    arrays = sharing(images // 2, images // 3, own)
    load_together(arrays, state)
    assert same(arrays["first"], np.concatenate((images[:rows], np.zeros_like(images[rows:]))))
    assert same(arrays["second"], images[::-1])
    if own == "auto":  # Nothing is left of the old images, or of the loading.
        assert_counts(arrays["first"]._pool, np.concatenate([array._ids for array in arrays.values()]))


def test_a_tensor_goes_through_torch_save(small_pieces):
    plain = torch.from_numpy(IMAGES)
    torch.save(CompressedTensor(plain.shape, plain.dtype).copy_(plain), "tensor.pt")
    assert torch.equal(torch.load("tensor.pt", weights_only=True), plain)


def test_damaged_pieces_are_refused_and_change_nothing(small_pieces):
    (group,) = save_together(sharing(IMAGES, IMAGES[::-1]))
    frames, arrays = group["frames"], sharing(IMAGES // 2, IMAGES // 3)
    pieces = frames["pieces"]
    changes = [{"pieces": pieces[::-1]}, {"count": frames["count"] + 1}, {"count": 1}, {"listed": None}]
    too_far, part_of_a_row = (zlib.compress(np.array(steps, "<i4").tobytes()) for steps in ([9999] * 6, [0] * 5))
    for wrong in (pieces[:-1], pieces * 2, *([*pieces[:-1], last] for last in (too_far, part_of_a_row, b"?"))):
        changes.append({"pieces": wrong, "checksum": _saving._checksum(wrong)})
    for change in changes:
        with pytest.raises(ValueError, match="damaged"):
            load_together(arrays, [group | {"frames": frames | change}])
    assert same(list(arrays.values()), [IMAGES // 2, IMAGES // 3])


def test_the_stored_sample_opens():
    saved = pickle.loads((DATA / "formats" / "frames_v6.pkl").read_bytes())["ring"]
    assert saved[0]["frames"]["version"] == 5
    ring = CompressedArray(long_ring().shape)
    load_together({"ring": ring}, saved)
    assert same(ring, long_ring())


@pytest.mark.parametrize("codec", ["auto", "zstd-3"])
def test_saving_and_loading_make_no_copy_of_the_ids(codec):
    few = CompressedArray.from_array(drawn(100).reshape(-1, 4, 32, 32), codec=codec)
    saved, loaded = few.select(np.arange(500_000) % len(few)), CompressedArray((500_000, 4, 32, 32), codec=codec)
    load_together({"few": few}, save_together({"few": few}))  # Numba loads its kernels.
    tracemalloc.start()
    load_together({"images": loaded}, save_together({"images": saved}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < saved.id_nbytes / 2
    assert same(loaded[::9973], saved[::9973])


def test_a_large_column_is_written_without_a_copy():
    column = np.arange(2**20).reshape(-1, 2)
    tracemalloc.start()
    checkpoint.save("checkpoint.zip", {"column": column})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < column.nbytes / 4
    assert same(checkpoint.load("checkpoint.zip")["column"], column)


def test_residuals_are_saved_and_restored_alike_in_pieces_of_any_size(monkeypatch):
    images = shaded(60)
    array = CompressedArray.from_array(shaded(60, seed=1), codec="residuals")
    array[:] = images  # So the table has free places.
    whole = array.state_dict()
    monkeypatch.setattr(residual_pool, "_PIECE_ENTRIES", 7)
    assert array.state_dict()["residuals"]["checksum"] == whole["residuals"]["checksum"]
    loaded = CompressedArray(images.shape, codec="residuals")
    loaded.load_state_dict(whole)
    assert same(loaded, images)
    assert_counts(loaded._pool, loaded._ids)
