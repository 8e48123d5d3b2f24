import contextlib

import numpy as np
import pytest
import torch
from helpers import FAMILIES
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_utils._kernels import spans
from rl_utils.clips import ClipStore
from rl_utils.errors import UserError
from rl_utils.hardware import scale_pixels
from rl_utils.rows import RowStore

EDITS = st.lists(st.tuples(st.integers(0, 10_000), st.sampled_from([0, 1, 127, 128, 255]) | st.integers(0, 255)))


def mutate(data, edits, cut):
    data = bytearray(data)
    for position, value in edits:
        data[position % len(data)] = value
    return bytes(data[: len(data) - cut])


def one_clip(compression):
    rng, store = np.random.default_rng(0), ClipStore((2, 5, 9), np.uint8, compression)
    frames = rng.integers(0, 256, (9, 5, 9), np.uint8) * (rng.random((9, 5, 9)) < 0.1)
    keys = [store.start(frames[:2])]
    keys += [store.append(keys[0], frames[i : i + 2]) for i in range(1, 8)]
    store.close(keys[0])
    return store, keys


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
@given(edits=EDITS, cut=st.integers(0, 30), offsets=st.lists(st.integers(0, 9), min_size=1, max_size=4))
def test_the_decoder_stays_in_bounds_on_mutated_clips(edits, cut, offsets):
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

    state = one_clip("delta")[0].state_dict()
    clip, keys = mutate(state["clips"][0], edits, cut), np.array(offsets)
    arguments = clip, np.array([len(clip)]), state["references"], np.array([0]), keys, keys.argsort()
    slow, fast = np.zeros((2, len(keys), 2, 45), np.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spans, "copy_bytes", checked_copy)
        patch.setattr(spans, "copy_short", checked_short_copy)
        patch.setattr(spans, "word_at", checked_word)
        for name in ("_get_number", "_decode_frame"):
            patch.setattr(spans, name, getattr(spans, name).py_func)
        whole = spans.decode.py_func(*arguments, slow)
    assert spans.decode(*arguments, fast) == whole
    assert np.array_equal(slow, fast)


@pytest.mark.parametrize("compression", FAMILIES)
@given(edits=EDITS, cut=st.integers(0, 30))
def test_a_mutated_clip_is_refused_or_has_the_right_shape(compression, edits, cut):
    store, keys = one_clip(compression)
    state = store.state_dict()
    store.load_state_dict(state | {"clips": [mutate(state["clips"][0], edits, cut)]})
    with contextlib.suppress(UserError):
        assert store.read(keys).shape == (8, 2, 5, 9)


@pytest.mark.parametrize("change", [{"references": np.zeros((1, 44), np.uint8)}, {"open": {0: (b"\0", b"x", 0, 9)}}])
def test_sizes_that_the_kernels_rely_on_are_checked(change):
    store, _ = one_clip("delta")
    with pytest.raises(UserError, match="damaged"):
        store.load_state_dict(store.state_dict() | change)


@pytest.mark.parametrize("compression", ["none", "delta", "zstd-3"])
@pytest.mark.parametrize("key", [-1, 8, 1 << 32])
def test_keys_outside_the_store_are_refused(compression, key):
    with pytest.raises(UserError):
        one_clip(compression)[0].read([key])


def test_a_new_screen_becomes_a_reference_but_noise_cannot_pile_them_up():
    rng, store = np.random.default_rng(0), ClipStore((1000,), np.uint8, "delta")
    first, second = rng.integers(0, 256, (2, 1000), np.uint8)
    for screen in [first] * 10 + [second] * 100:
        store.close(store.start(screen))
    assert store.nbytes < 12_000  # and not 100 kB
    for _ in range(1000):
        store.start(rng.integers(0, 256, 1000, np.uint8))
    assert len(store.state_dict()["references"]) <= 10


@pytest.mark.parametrize("compression", FAMILIES)
def test_rows_come_back_bit_for_bit(compression):
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 2**32, (700, 37), np.uint32) * (rng.random((700, 37)) < 0.5)  # with NaNs of every kind
    store = RowStore(37, compression)
    for part in np.array_split(rows.view(np.float32), 30):
        store.append(part)
    before = store.nbytes
    store.drop_before(300)
    copy = RowStore(37, compression)
    copy.load_state_dict(store.state_dict())
    assert copy.end == 700 and copy.nbytes < before
    assert np.array_equal(copy.read(np.arange(699, 299, -1)).view(np.uint32), rows[:299:-1])
    for number in (0, 700):
        with pytest.raises(IndexError):
            copy.read([number])


@pytest.mark.parametrize("channels", [1, 4])
def test_scale_pixels_is_a_division(channels):
    frames = torch.randint(0, 256, (3, channels, 37, 41), dtype=torch.uint8)
    for view in (frames, frames[::2, :, 1:]):
        assert scale_pixels(view).equal(view.float() / 255)


@pytest.mark.parametrize(
    ("planes", "axis", "stack_axis", "message"),
    [
        (1, 0, 0, None),
        (1, -1, -1, None),
        (4, 0, 0, None),  # Nothing is shared, so nothing is stored twice.
        (1, -1, 0, "(40, 40, 4), and store each frame 4 times: give the buffer stack_axis=-1, or use --compression"),
        (1, 0, None, "(4, 40, 40), and store each frame 4 times: give the buffer stack_axis=0, or use --compression"),
        (3, 0, 0, "(12, 40, 40), and store each frame 4 times: use --compression auto"),
        (3, -1, -1, "(40, 40, 12), and store each frame 4 times: use --compression auto"),
    ],
)
def test_a_stack_that_clips_cannot_find_is_reported_once(planes, axis, stack_axis, message, capsys):
    noise = np.random.default_rng(0).integers(256, size=(400, 40, 40), dtype=np.uint8)
    stacks = [np.moveaxis(noise[step * planes :][: 12 if planes == 3 else 4], 0, axis) for step in range(80)]
    store, keys = ClipStore(stacks[0].shape, np.uint8, "delta", stack_axis), [-1]
    for stack in stacks:
        keys.append(store.start(stack) if store.is_full(keys[-1]) else store.append(keys[-1], stack))
    lines = capsys.readouterr().err.splitlines()
    assert np.array_equal(store.read(keys[1:]), stacks)
    assert lines == [] if message is None else len(lines) == 1 and message in lines[0]
