"""The commonest write, `a[i] = stacks` into tiles, as a single kernel. Python's calls would take as long as its work.

It takes the steps of `Family.write`, with the same kernels. Whatever is unusual it leaves to that method.
"""

from typing import Any

import numpy as np

from ._choice import look
from ._recent import forget, match, resolve
from ._tile_kernels import encode, retain
from .compiling import kernel


@kernel
def write_tiles(frames: np.ndarray, target: np.ndarray, recent: Any, pool: Any) -> bool:
    """Store the frames, and put their ids into the flat `target`. If it returns False, the array is as it was."""
    tracks, table, forgotten = recent
    tiles, groups, homes, corners, scratch, frames_written, sampled = pool
    size = len(frames)
    if size >= len(tracks) * tracks.shape[1] or target.min() < 0 or table[:-1, : tracks.shape[1]].min() < 0:
        return False  # There are too few tracks, or residuals take part.

    fresh, found, ids = np.empty_like(frames), np.empty((2, size), np.int64), np.empty((2, size), np.int32)
    n_new, _ = match(frames, tracks, table, forgotten, fresh, found)
    new_ids, stored = np.empty(n_new, np.int32), 0
    if n_new and (len(sampled) == 0 or look(fresh[:n_new], sampled, np.empty(n_new, np.bool_)) == n_new):
        like = found[1, 0] if found[1, 0] < 2**31 else 0
        stored = encode(tiles, groups, homes, corners, scratch, frames_written, fresh[:n_new], like, new_ids)
    if stored < n_new:  # Some belong in residuals, or the tables must grow first.
        retain(tiles, groups, new_ids[:stored], -1)
        table[:-1, : tracks.shape[1]], table[:-1, -2] = 0, -1
        return False

    resolve(found, new_ids, table, ids)
    retain(tiles, groups, ids[1], 1)
    old = target.copy()
    target[:] = ids[0]
    if forget(old, table):
        retain(tiles, groups, old, -1)
    return True
