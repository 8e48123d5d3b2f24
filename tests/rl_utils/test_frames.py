import copy
import itertools
import pickle
import threading
from functools import partial

import numpy as np
import pytest
from array_helpers import CODECS, assert_counts, fails_at_line
from helpers import FAMILIES

from rl_utils import checkpoint
from rl_utils.errors import UserError
from rl_utils.frames import _UNUSED, NO_KEY, TileStore, check_compression, frame_store
from rl_utils.rows import RowStore

LAYOUTS = {
    "gray": lambda frames: frames[..., 0],
    "gray, channels last": lambda frames: np.moveaxis(frames[..., 0], 0, -1),
    "colour": lambda frames: np.concatenate(np.moveaxis(frames, -1, 1)),
    "colour, channels last": lambda frames: np.concatenate(frames, -1),
    "colour, stacked on an axis of its own": lambda frames: frames,
    "one frame": lambda frames: frames[-1, ..., 0],
    "vector": lambda frames: frames[-1, 0, :, 0].astype(np.float32),
}


def episodes(layout, steps, seed=0, noise=0.02):
    """(obs, next_obs, done), with resets that sometimes repeat the final observation."""
    rng = np.random.default_rng(seed)
    frames = rng.integers(0, 256, (4, 21, 19, 3), np.uint8)
    for _ in range(steps):
        new = np.where(rng.random((1, 21, 19, 1)) < noise, rng.integers(0, 256, (1, 21, 19, 3), np.uint8), frames[-1])
        before, frames, done = frames, np.concatenate((frames[1:], new)), rng.random() < 0.02
        yield LAYOUTS[layout](before), LAYOUTS[layout](frames), done
        if rng.random() < (0.5 if done else 0.02):
            frames = np.roll(frames, 1, axis=1)


class Ring:
    """Uses a store as DQN's buffer does, and keeps a plain copy."""

    def __init__(self, store, capacity):
        self.store, self.capacity, self.key = store, capacity, NO_KEY
        self.keys, self.plain, self.follows = [], [], []

    def add(self, obs, next_obs, done):
        store, key = self.store, self.key
        self.follows.append(store.ends_with(key, obs))
        if not self.follows[-1] or store.is_full(key):
            store.close(key)
            key = store.start(obs)
        self.key = store.append(key, next_obs)
        if done:
            store.close(self.key)
        self.keys.append((key, self.key))
        self.plain.append((obs, next_obs))
        if len(self.keys) > self.capacity:
            store.release(self.keys.pop(0)[0])
            self.plain.pop(0)

    def is_exact(self):
        return np.array_equal(self.store.read(self.keys), self.plain)


def filled(compression, layout="gray", steps=150, capacity=100, **options):
    obs = next(episodes(layout, 1))[0]
    ring = Ring(frame_store(obs.shape, obs.dtype, compression), capacity)
    for step in episodes(layout, steps, **options):
        ring.add(*step)
    return ring


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("capacity", [1, 90])
@pytest.mark.parametrize("codec", CODECS)
def test_pools_give_what_clips_give(layout, capacity, codec):
    tiles, clips = (filled(name, layout, 400, capacity) for name in (codec, "zstd-3"))
    assert tiles.is_exact() and clips.is_exact()
    assert tiles.follows == clips.follows and 0 < sum(tiles.follows) < 400
    batch = tiles.store.read_for("cpu", tiles.keys)
    assert isinstance(batch, np.ndarray) and batch.flags.c_contiguous and batch.flags.writeable
    assert tiles.store.read([]).shape == (0, *tiles.store.shape)


@pytest.mark.parametrize("compression", [*CODECS, "zstd-3", "none"])
@pytest.mark.parametrize("way", ["pickle", "deepcopy", "checkpoint"])
def test_a_saved_store_is_a_snapshot_that_goes_on(compression, way):
    ring, steps = filled(compression), list(episodes("gray", 300))[150:]
    other = pickle.loads(pickle.dumps(ring)) if way == "pickle" else copy.deepcopy(ring)
    state = ring.store.state_dict()
    for step in steps:
        ring.add(*step)
    if way == "checkpoint":
        checkpoint.save("store.zip", state)
        other.store = filled(compression, steps=30, seed=1).store
        other.store.load_state_dict(checkpoint.load("store.zip"))
    assert other.is_exact()
    for step in steps:
        other.add(*step)
    assert other.is_exact() and (other.keys, other.follows) == (ring.keys, ring.follows)


def test_a_snapshot_of_clips_makes_no_second_copy():
    store = filled("zstd-3").store
    first, second = store.state_dict()["clips"], store.state_dict()["clips"]
    assert any(first) and all(a is b for a, b in zip(first, second, strict=True))


def test_released_and_cleared_tiles_are_reused():
    ring = filled("tiles", steps=400, noise=1)
    size = ring.store.nbytes
    for step in episodes("gray", 2000, seed=1, noise=1):
        ring.add(*step)
    for seed in range(5):
        ring.store.clear()
        ring = Ring(ring.store, 100)
        for step in episodes("gray", 100, seed=seed, noise=1):
            ring.add(*step)
    assert ring.is_exact() and ring.store.nbytes < 1.2 * size


@pytest.mark.parametrize("key", [NO_KEY, -40, 2, 64, 2**40])
def test_keys_outside_a_tile_store_are_refused(key):
    store = TileStore((4, 9, 9), np.uint8)
    store.append(store.start(np.ones((4, 9, 9))), np.ones((4, 9, 9)))
    with pytest.raises(UserError, match="not in the store"):
        store.read([0, key])


def test_a_damaged_or_foreign_state_changes_nothing():
    ring = filled("tiles")
    state = ring.store.state_dict()
    turned = state["frames"] | {"ids": state["frames"]["ids"][::-1]}
    changes = {"lengths": state["lengths"] + 1}, {"open": [99]}, {"free": np.arange(3)}, {"frames": turned}
    for change in changes:
        with pytest.raises(UserError, match="damaged"):
            ring.store.load_state_dict(state | change)
    with pytest.raises(UserError, match=r"zstd.*tiles"):
        ring.store.load_state_dict(filled("zstd-3").store.state_dict())
    with pytest.raises(UserError, match=r"tiles.*zstd"):
        filled("zstd-3").store.load_state_dict(state)
    assert ring.is_exact()


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["tiles", "residuals"])
@pytest.mark.parametrize("change", ["start", "append", "release", "clear", "load"])
def test_a_store_that_is_interrupted_at_any_line_keeps_its_frames(codec, change):
    original, other = filled(codec, steps=16, capacity=99), filled(codec, steps=3, seed=1)
    later, state = list(episodes("gray", 5, seed=2)), other.store.state_dict()
    lone = original.store.start(later[0][0])  # a clip that goes with its first release
    original.store.append(lone, later[0][1])
    for line in itertools.count(1):
        ring = copy.deepcopy(original)
        store = ring.store
        changes = {
            "start": partial(store.start, later[1][0]),
            "append": partial(store.append, ring.key, later[1][0]),
            "release": partial(store.release, lone),
            "clear": store.clear,
            "load": partial(store.load_state_dict, state),
        }
        if not fails_at_line(line, KeyboardInterrupt, changes[change]):
            break
        if change == "clear" and not store._holds:
            ring = Ring(store, 99)
        elif change == "load" and store._holds == other.store._holds:
            ring = copy.deepcopy(other)
            ring.store = store
        for step in later:
            ring.add(*step)
        assert ring.is_exact() and copy.deepcopy(ring).is_exact(), line
        assert_counts(store._pool, store._ids[store._ids != _UNUSED])
    assert line > 10


def test_names():
    assert [check_compression(name) for name in (" Tiles", "zstd", "lz4-frame5")] == ["tiles", "zstd3", "lz4-frame/5"]
    with pytest.raises(
        UserError, match=r"unknown compression 'tile'; choose from tiles, residuals, auto, none, delta, zstd"
    ):
        check_compression("tile")


def in_threads(work, count=3):
    results = []
    threads = [threading.Thread(target=lambda: results.append(work())) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


@pytest.mark.parametrize("compression", [*CODECS, *FAMILIES])
def test_threads_read_together(compression):
    ring, repeats = filled(compression, noise=0.3), 100 if compression.startswith("zstd") else 5
    plain = np.array(ring.plain)
    assert in_threads(lambda: all((ring.store.read(ring.keys) == plain).all() for _ in range(repeats))) == [True] * 3


@pytest.mark.slow
def test_threads_read_rows_together():
    rows, store = np.random.default_rng(0).integers(0, 9, (5000, 17)).astype(np.float32), RowStore(17, "zstd3")
    store.append(rows)
    picked = np.arange(0, 5000, 100)
    assert in_threads(lambda: all((store.read(picked) == rows[picked]).all() for _ in range(100))) == [True] * 3
