from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import FAMILIES

from rl_utils.rows import RowStore


@pytest.mark.parametrize("compression", FAMILIES)
def test_rows_come_back_bit_for_bit(compression):
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 2**32, (700, 37), np.uint32) * (rng.random((700, 37)) < 0.5)  # with NaNs of every kind
    store = RowStore(37, compression)
    for numbers in np.array_split(np.arange(700), 30):
        store[numbers] = rows[numbers].view(np.float32)
    before = store.nbytes
    store.drop_before(300)
    copy = RowStore(37, compression)
    copy.load_state_dict(store.state_dict())
    assert copy.end == 700 and copy.nbytes < before
    assert np.array_equal(copy[np.arange(699, 299, -1)].view(np.uint32), rows[:299:-1])
    for number in (0, 700):
        with pytest.raises(IndexError):
            copy[[number]]
    with pytest.raises(IndexError):
        copy[699] = rows[0]


def test_threads_read_rows_together():
    rows, store = np.random.default_rng(0).integers(0, 9, (5000, 17)).astype(np.float32), RowStore(17, "zstd3")
    store.append(rows)
    picked = np.arange(0, 5000, 100)
    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(lambda _: (store[picked] == rows[picked]).all(), range(100)))
