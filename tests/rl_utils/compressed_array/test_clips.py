"""Clips as a pool of the array, and the writes that find what they share with the last ones."""

import contextlib
import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from array_helpers import CODECS, fails_at_line, same
from helpers import FAMILIES
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_utils.compressed_array import CompressedArray, codec_name, read_together, spans
from rl_utils.compressed_array._clips import pool as clip_pool

EDITS = st.lists(st.tuples(st.integers(0, 10_000), st.sampled_from([0, 1, 127, 128, 255]) | st.integers(0, 255)))
LAYOUTS = {
    "gray": lambda frames: frames[..., 0],
    "gray, channels last": lambda frames: np.moveaxis(frames[..., 0], 0, -1),
    "colour": lambda frames: np.concatenate(np.moveaxis(frames, -1, 1)),
    "colour, channels last": lambda frames: np.concatenate(frames, -1),
    "colour, stacked on an axis of its own": lambda frames: frames,
    "one frame": lambda frames: frames[-1, ..., 0],
    "floats": lambda frames: frames[..., 0] / np.float32(255),
}


def play(layout, seed=0, noise=0.02):
    """(obs, next_obs) of an env whose first screen is noise, and of which a few pixels change at each step."""
    rng = np.random.default_rng(seed)
    frames = np.repeat(np.random.default_rng(0).integers(0, 256, (1, 41, 39, 3), np.uint8), 4, axis=0)
    while True:
        new = np.where(rng.random((1, 41, 39, 1)) < noise, rng.integers(0, 256, (1, 41, 39, 3), np.uint8), frames[-1])
        before, frames = frames, np.concatenate((frames[1:], new))
        yield LAYOUTS[layout](before), LAYOUTS[layout](frames)
        if rng.random() < 0.01:  # a reset
            frames = np.repeat(frames[:1], 4, axis=0)


class Ring:
    """Two sharing arrays, written as DQN's buffer writes them, and a plain copy."""

    def __init__(self, codec, layout="gray", capacity=100, n_envs=1, **options):
        envs = [play(layout, seed, **options) for seed in range(n_envs)]
        self.steps = [np.stack([next(env) for env in envs], axis=1) for _ in range(400 // n_envs + 40)]
        self.plain = np.zeros((2, capacity, *self.steps[0].shape[1:]), self.steps[0].dtype)
        self.obs = CompressedArray(self.plain.shape[1:], self.plain.dtype, codec=codec)
        self.next_obs = CompressedArray(self.obs.shape, self.plain.dtype, share=self.obs)
        self.added = 0

    def add(self, count=None):
        for step in self.steps[self.added :][:count]:
            row = self.added % len(self.obs)
            self.obs[row], self.next_obs[row] = self.plain[:, row] = step
            self.added += 1
        return self

    def is_exact(self):
        return same(read_together((self.obs, slice(None)), (self.next_obs, slice(None))), self.plain)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("capacity", [1, 90])
@pytest.mark.parametrize("codec", ["auto", "zstd-3", "none"])
def test_a_ring_gives_what_a_plain_one_does(layout, capacity, codec):
    assert Ring(codec, layout, capacity).add(200).is_exact()


@pytest.mark.parametrize("codec", FAMILIES)
def test_every_codec_with_three_threads_reading(codec):
    ring = Ring(codec, capacity=40, n_envs=2).add(60)
    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(lambda _: ring.is_exact(), range(9)))
    assert ring.obs.codec == codec_name(codec)


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name not in ("one frame", "floats")])
@pytest.mark.parametrize("n_envs", [1, 7])
def test_each_frame_is_kept_once_whatever_the_layout(layout, n_envs):
    ring = Ring("none", layout, capacity=80, n_envs=n_envs).add(80)
    planes = np.moveaxis(ring.plain, ring.obs.frame_axes, (-2, -1)).reshape(-1, 41 * 39)
    distinct = len({plane.tobytes() for plane in planes})
    assert distinct <= len(ring.obs._pool._clips) < 1.15 * distinct


def test_clips_are_far_smaller_than_frames_coded_alone_and_a_ring_stops_growing():
    ring = Ring("zstd-3", capacity=100, noise=0.002)
    pool, sizes = ring.obs._pool, []
    for _ in range(4):
        ring.add(100)
        sizes.append(pool._closed_bytes)
    assert max(sizes) < 100 * 41 * 39 / 8  # Noise does not compress, so frames alone would take eight times this.
    ring.obs.clear()
    ring.next_obs.clear()
    assert pool._closed_bytes == 0 and not pool._open and not pool._counts.any()


@pytest.mark.parametrize("codec", ["zstd-3", "none", "tiles"])
@pytest.mark.parametrize("way", [copy.deepcopy, lambda ring: pickle.loads(pickle.dumps(ring))])
def test_a_copy_is_a_snapshot_that_goes_on(codec, way):
    ring = Ring(codec).add(150)
    other = way(ring)
    assert ring.add(150).is_exact() and other.is_exact() and other.add(70).is_exact()


@pytest.mark.parametrize(("saved", "own"), list(itertools.permutations(["zstd-3", "gzip1", "none", "auto"], 2)))
def test_a_state_loads_under_another_codec(saved, own):
    ring, other = Ring(saved, capacity=30).add(50), Ring(own, capacity=30).add(9)
    other.obs.load_state_dict(ring.obs.state_dict())
    assert same(other.obs, ring.plain[0]) and same(other.next_obs, other.plain[1])


def test_a_snapshot_makes_no_second_copy_of_closed_clips():
    array = Ring("zstd-3").add(90).obs
    first, second = (array.state_dict()["clips"][1] for _ in range(2))
    assert first and first is second


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["zstd-3", "none"])
def test_a_write_that_is_interrupted_at_any_line_spoils_nothing(codec):
    original = Ring(codec, capacity=5).add(31)  # The next frames fill a clip, and free another.
    for line in itertools.count(1):
        ring = copy.deepcopy(original).add(1)
        row, (_, new) = ring.added % 5, ring.steps[ring.added]
        if not fails_at_line(line, KeyboardInterrupt, lambda: ring.next_obs.__setitem__(row, new)):  # noqa: B023
            break
        if same(ring.next_obs[row], new):
            ring.plain[1, row] = new
        assert ring.is_exact() and ring.add(7).is_exact(), line
    assert line > 20


def mutate(data, edits, cut):
    data = bytearray(data)
    for position, value in edits:
        data[position % len(data)] = value
    return bytes(data[: len(data) - cut])


def one_clip(codec):
    rng, array = np.random.default_rng(0), CompressedArray((8, 2, 5, 9), np.uint8, frame_axes=(2, 3), codec=codec)
    frames = rng.integers(0, 256, (9, 5, 9), np.uint8) * (rng.random((9, 5, 9)) < 0.2)
    for row in range(8):
        array[row] = frames[row : row + 2]
    return array


def test_span_format_worked_by_hand():
    new = bytearray(300)
    new[2:4], new[200] = b"ab", 7
    out = np.zeros(spans.worst_case(300), np.uint8)
    size = spans.encode(bytes(300), bytes(new), 0, 300, out)
    assert out[:size].tobytes() == b"\x02\x02ab" + b"\x01\xc4\x01\x07" + b"\x00"  # a skip of 196 takes two bytes


@given(size=st.integers(1, 70), gap=st.integers(1, 20))
def test_the_encoder_stays_within_its_worst_case(size, gap):
    frame = bytes(int(i % gap == 0) for i in range(size))
    assert spans.encode(bytes(size), frame, 0, size, np.zeros(1000, np.uint8)) <= spans.worst_case(size)


@pytest.mark.slow
@settings(max_examples=400)
@given(edits=EDITS, cut=st.integers(0, 30), places=st.lists(st.integers(0, 9), min_size=1, max_size=4))
def test_the_decoder_stays_in_bounds_on_mutated_clips(edits, cut, places):
    """The kernels run as plain Python, with a memcpy that checks its bounds. The compiled ones must then agree."""

    def checked_copy(target, to, source, origin, count):
        assert count >= 0 and 0 <= to <= target.size - count and 0 <= origin <= source.size - count
        target.reshape(-1)[to : to + count] = source.reshape(-1)[origin : origin + count]

    def checked_short_copy(target, to, source, origin, count):
        """It touches a whole lane on both sides, however few bytes it changes."""
        assert count <= spans.LANE and to + spans.LANE <= target.size and origin + spans.LANE <= source.size
        checked_copy(target, to, source, origin, count)

    def checked_word(source, at):
        assert 0 <= at <= source.size - 8
        return source[at : at + 8].view(np.int64)[0]

    state = one_clip("delta").state_dict()
    clip, keys = mutate(state["clips"][1], edits, cut), np.array(places, np.int32)
    arguments = clip, np.array([len(clip)]), state["references"], np.array([0]), keys, 5, keys.argsort()
    slow, fast = np.zeros((2, len(keys) * 45), np.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spans, "_copy_bytes", checked_copy)
        patch.setattr(spans, "_copy_short", checked_short_copy)
        patch.setattr(spans, "_word_at", checked_word)
        for name in ("_get_number", "_decode_frame"):
            patch.setattr(spans, name, getattr(spans, name).py_func)
        whole = spans._decode.py_func(*arguments, slow)
    assert spans._decode(*arguments, fast) == whole
    assert np.array_equal(slow, fast)


@pytest.mark.parametrize("codec", FAMILIES)
@given(edits=EDITS, cut=st.integers(0, 30))
def test_a_mutated_clip_with_a_right_checksum_is_refused_or_has_the_right_shape(codec, edits, cut):
    array = one_clip(codec)
    state = array.state_dict()
    state["clips"][1] = mutate(state["clips"][1], edits, cut)
    with contextlib.suppress(ValueError):
        array.load_state_dict(state | {"checksum": clip_pool._checksum(state)})
        assert array[:].shape == (8, 2, 5, 9)


@pytest.mark.parametrize("key", ["references", "ids", "clips"])
def test_a_damaged_state_changes_nothing(key):
    array = one_clip("delta")
    state, before = array.state_dict(), array[:]
    damaged = {"references": np.zeros((1, 44), np.uint8), "ids": state["ids"][::-1].copy(), "clips": [b"", b"x"]}
    with pytest.raises(ValueError, match="damaged"):
        array.load_state_dict(state | {key: damaged[key]})
    assert same(array, before)


def test_noise_cannot_pile_up_references():
    rng, array = np.random.default_rng(0), CompressedArray((1000, 1, 30, 30), np.uint8, codec="delta")
    for row in range(1000):
        array[row] = rng.integers(0, 256, (30, 30), np.uint8)
    assert len(array.state_dict()["references"]) <= 10


def test_names():
    assert [codec_name(name) for name in (" Tiles", "zstd", "lz4-frame5")] == ["tiles", "zstd3", "lz4-frame/5"]
    assert set(map(codec_name, CODECS)) == set(CODECS)
    with pytest.raises(ValueError, match=r"'tile'; choose from auto, tiles, residuals, none, delta, zstd"):
        CompressedArray((1, 9, 9), np.uint8, codec="tile")


def test_rows_that_follow_no_other_are_compressed_too():
    stacks = np.zeros((600, 4, 48, 48), np.uint8)
    rows, places = np.indices(stacks.shape[:2])
    stacks[rows, places, rows // 48 + 16 * (places // 2), rows % 48] = 1 + places  # No frame comes twice.
    array = CompressedArray(stacks.shape, codec="zstd-3")
    for row, stack in enumerate(stacks):
        array[row] = stack
    assert same(array[:], stacks) and array.nbytes < 600 * 48 * 48 / 4


def laps_of_many_envs(envs, moving=True, resets=0.0):
    """For each of three laps of a ring: the frames stored for each env's step, and the bytes in use at its end."""
    rng, each, rows = np.random.default_rng(0), np.arange(envs), 10
    levels = np.zeros((envs, 16, 16), np.uint8)
    levels[:, :8] = rng.integers(256, size=(envs, 8, 16))

    def frames():
        images = levels.copy()
        images[each, 8 + rng.integers(8, size=envs), rng.integers(16, size=envs)] = rng.integers(256) * moving
        return images

    plain = np.zeros((2, rows, envs, 4, 16, 16), np.uint8)
    obs = CompressedArray(plain.shape[1:], codec="zstd-3")
    next_obs = CompressedArray(obs.shape, share=obs)
    stacks, sizes = np.stack([frames() for _ in range(4)], axis=1), []
    for _ in range(3):
        added = obs._pool._added
        for row in range(rows):
            obs[row] = plain[0, row] = stacks
            next_obs[row] = plain[1, row] = stacks = np.concatenate((stacks[:, 1:], frames()[:, None]), axis=1)
            stacks = np.where(rng.random((envs, 1, 1, 1)) < resets, frames()[:, None], stacks)
        assert same([obs, next_obs], plain)
        sizes.append(((obs._pool._added - added) / (rows * envs), obs.nbytes + next_obs.nbytes))
    return sizes


@pytest.mark.parametrize(("envs", "resets"), [(512, 0), (700, 0.02), pytest.param(4096, 0, marks=pytest.mark.slow)])
def test_many_envs_store_one_frame_a_step_after_the_ring_wraps(envs, resets):
    (_, first_bytes), _, (frames_a_step, last_bytes) = laps_of_many_envs(envs, resets=resets)
    assert frames_a_step < 1.05
    assert last_bytes < 1.25 * first_bytes


def test_a_still_screen_is_not_stored_again_when_its_first_row_is_overwritten():
    assert laps_of_many_envs(3, moving=False)[-1][0] == 0
