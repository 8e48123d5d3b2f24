"""The residual pool, and the choice between it and tiles."""

import pickle
import threading
import zlib

import numpy as np
import pytest
import zstandard
from array_helpers import all_entries, assert_counts, drawn, entries_in_use, same, shaded
from helpers import DATA, dqn
from make_format_samples import mixed_pictures

from rl_utils import checkpoint, compressed_array
from rl_utils.compressed_array import CompressedArray, _pool
from rl_utils.compressed_array._kernels import threads as threads_module
from rl_utils.compressed_array._residuals import huffman
from rl_utils.compressed_array._residuals import pool as residual_pool
from rl_utils.compressed_array._residuals.kernels import BASE, IS_REFERENCE
from rl_utils.compressed_array._tiles import choice


def zstd_bytes(images):
    return sum(len(zstandard.compress(image.tobytes(), 3)) for image in images)


def share_in_tiles(array, rows=slice(None)):
    return (array._ids[rows] >= 0).mean()


def test_the_huffman_codes_are_complete_and_never_change():
    encoding, decoding = huffman.tables()
    assert (2.0 ** -(encoding & 255)).sum(axis=1).tolist() == [1] * len(encoding)
    for code, words in zip(decoding, encoding, strict=True):
        assert (code[words >> 8] >> 8).tolist() == list(range(256))
    assert zlib.crc32(encoding.astype("<i4").tobytes()) == 2171307043  # Saved frames depend on every bit.


def naive_decode(code, height, width, reference):
    """One layer, a bit and a pixel at a time, as docs/formats.md describes it."""
    data = iter(code)

    def number():
        byte = next(data)
        return byte if byte < 128 else byte - 128 + 128 * number()

    def stream():
        if (count := number()) == 0:
            return []
        words = {f"{e >> 8:0{e & 255}b}"[::-1]: s for s, e in enumerate(huffman.tables()[0][number()].tolist())}
        symbols, length = [], (count + 15) // 16 * 4
        for lane, size in enumerate([number() for _ in range(4)]):
            word = ""
            for bit in "".join(f"{next(data):08b}"[::-1] for _ in range(size)):
                word += bit
                if word in words and len(symbols) < min((lane + 1) * length, count):
                    symbols.append(words[word])
                    word = ""
        return symbols

    filters, masks, values = np.bitwise_xor.accumulate(stream()), iter(stream()), iter(stream())
    pixels = np.zeros((height + 1, width), int)
    for row, kind in enumerate(filters.tolist(), start=1):
        row_masks = [0 if kind & 8 else next(masks) for _ in range(0, width, 8)]
        left_over = [next(values) if row_masks[x // 8] >> x % 8 & 1 else 0 for x in range(width)]
        against = reference[:, :width].astype(int) * (kind & 1)
        above = (pixels[row - 1] - against[row - 1]) * (kind >> 1 & 1)
        pixels[row] = (np.cumsum(left_over) if kind & 4 else left_over) + above + against[row]
    return (pixels[1:] % 256).astype(np.uint8), set(filters.tolist())


def test_the_stored_bytes_are_what_the_manual_says():
    images = (
        shaded(30, 37)
        + (np.arange(37, dtype=np.uint8) ** 2)[:, None] * np.arange(30, dtype=np.uint8)[:, None, None, None]
    )
    images[::3, :, 20:] = np.arange(17 * 37).reshape(17, 37) % 251
    state, seen = CompressedArray.from_array(images, codec="residuals").state_dict()["residuals"], set()

    def frame(place):
        sheet = state["data"][state["references"][place]] or bytes(38 * 40)
        pixels, filters = naive_decode(
            state["data"][place], 37, 37, np.frombuffer(sheet[: 38 * 40], "u1").reshape(38, 40)
        )
        seen.update(filters)
        return pixels + frame(state["bases"][place]) if state["bases"][place] else pixels

    assert same(np.reshape([frame(place) for place in state["places"]], images.shape), images)
    assert all(any(kind & bit for kind in seen) for bit in (1, 2, 4, 8)) and state["bases"].any()


@pytest.mark.parametrize("layout", ["(9, h, w)", "(h, w, 9)", "(3, h, w, 3)", "(3, 3, h, w)"])
def test_stacks_in_any_layout_cost_one_image_a_step(layout):
    images = shaded(103, 48)
    stacks = np.stack([images[step : step + 3] for step in range(101)])
    stacks = {
        "(9, h, w)": stacks.reshape(101, 9, 48, 48),
        "(h, w, 9)": np.moveaxis(stacks.reshape(101, 9, 48, 48), 1, -1),
        "(3, h, w, 3)": np.moveaxis(stacks, 2, -1),
        "(3, 3, h, w)": stacks,
    }[layout]
    first = CompressedArray((100, *stacks.shape[1:]))
    second = CompressedArray(first.shape, share=first)
    for step in range(100):
        first[step], second[step] = stacks[step], stacks[step + 1]
    assert same(first, stacks[:-1]) and same(second, stacks[1:])
    assert entries_in_use(first) == entries_in_use(CompressedArray.from_array(images))
    assert first.nbytes + second.nbytes < zstd_bytes(images) / 4
    entries = first._pool._residuals._table.entries(np.unique(-first._ids))
    assert (entries[:, BASE] > 0).mean() == pytest.approx(2 / 3)  # Red and blue lean on green.


@pytest.mark.parametrize("kind", ["sensor noise", "float32 depth", "uint16 depth"])
def test_cameras_take_less_than_zstd(kind):
    images, rng = shaded(200, 64), np.random.default_rng(0)
    depth = 3 + np.sqrt(images[:, 1].astype(np.float32))
    images = {
        "sensor noise": np.rint(images + rng.normal(size=images.shape)).astype(np.uint8),
        "float32 depth": depth,
        "uint16 depth": (1000 * depth).astype(np.uint16),
    }[kind]
    array = CompressedArray.from_array(images)
    assert same(array, images) and array.nbytes < zstd_bytes(images)


def test_noise_takes_hardly_more_than_its_size():
    noise = np.random.default_rng(0).integers(256, size=(300, 3, 84, 84), dtype=np.uint8)
    assert CompressedArray.from_array(noise).nbytes < 1.03 * noise.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("game", ["MsPacman", "UpNDown", "YarsRevenge"])
def test_auto_leaves_atari_in_tiles(game):
    env = dqn.make_env(f"{game}NoFrameskip-v4")
    env.reset(seed=0)
    frames = np.stack([env.step(step // 7 % env.action_space.n)[0][-1] for step in range(300)])
    for images in (frames, frames / np.float32(255)):
        assert share_in_tiles(CompressedArray.from_array(images)) == 1


def test_auto_follows_images_that_change_and_a_codec_is_obeyed():
    images = np.concatenate((drawn(30), shaded(30), drawn(30, seed=1)))
    arrays = {codec: CompressedArray.from_array(images, codec=codec) for codec in ("auto", "tiles", "residuals")}
    assert [share_in_tiles(arrays["auto"], slice(start, start + 30)) for start in (0, 30, 60)] == [1, 0, 1]
    assert [share_in_tiles(arrays[codec]) for codec in ("tiles", "residuals")] == [1, 0]
    assert all(same(array, images) for array in arrays.values())


def test_auto_gives_up_tiles_for_a_while_if_flat_images_never_repeat(monkeypatch):
    monkeypatch.setattr(choice, "_FRAMES_WITHOUT_TILES", 500)
    blocks = np.random.default_rng(0).integers(256, size=(1000, 8, 8), dtype=np.uint8)
    array = CompressedArray.from_array(blocks.repeat(5, 1).repeat(5, 2))
    assert [share_in_tiles(array, rows) for rows in np.s_[:256, 256:750, 800:]] == [1, 0, 1]


@pytest.mark.slow
def test_a_ring_stays_flat_and_frees_the_references_of_a_scene_that_is_gone():
    array, sizes, references = CompressedArray((300, 3, 32, 32)), [], []
    for scene in (0, 1):
        images = shaded(1500, seed=scene) + np.random.default_rng(scene).integers(99, size=(3, 32, 32), dtype=np.uint8)
        for lap in images.reshape(5, 300, 3, 32, 32):
            for row, image in enumerate(lap):
                array[row] = image
            sizes.append(array.nbytes)
        pool = array._pool._residuals
        places = np.flatnonzero(all_entries(pool._table)[:, IS_REFERENCE] & (pool._table.counts() > 0))
        references.append({pool._data[place] for place in places})
    assert same(array, lap) and max(sizes[2:5] + sizes[7:]) < 1.15 * sizes[1]
    assert references[0] and not references[0] & references[1]
    assert_counts(array._pool, array._ids)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("codec", ["tiles", "auto"])
def test_a_large_read_is_shared_among_threads_unless_that_is_turned_off(codec, channels_last, monkeypatch):
    images = np.concatenate((shaded(60), drawn(20)))
    images = np.moveaxis(images, 1, -1) if channels_last else images
    array, rows = CompressedArray.from_array(images, codec=codec), np.random.default_rng(0).integers(80, size=(9, 30))
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(start(thread)))
    monkeypatch.setattr(_pool, "_PIECE_BYTES", 20_000)
    monkeypatch.setattr(_pool, "_BYTES_FOR_A_THREAD", {"tiles": 100_000, "residuals": 100_000})
    before = compressed_array.get_num_threads()
    try:
        for threads in (3, 1):
            compressed_array.set_num_threads(threads)
            assert same(array[rows], images[rows]) and same(array[rows[0, :9]], images[rows[0, :9]])
            assert len(started) == 2
    finally:
        compressed_array.set_num_threads(before)


def test_a_state_goes_through_a_checkpoint_into_an_array_of_any_codec():
    images = np.concatenate((shaded(9), drawn(3)))
    checkpoint.save("array.zip", CompressedArray.from_array(images).state_dict())
    with pytest.warns(UserWarning, match="vectors"):
        wide = CompressedArray((1, 32, 16), np.uint16)  # Its pool lays out frames for pixels of two bytes.
    for options in ({"codec": "tiles"}, {"codec": "residuals"}, {"share": wide}):
        array = CompressedArray(images.shape, **options)
        array.load_state_dict(checkpoint.load("array.zip"))
        assert same(array, images)
        assert_counts(array._pool, array._ids)


def test_the_stored_sample_of_this_format_opens():
    saved, (colour, depth) = pickle.loads((DATA / "formats" / "frames_v2.pkl").read_bytes()), mixed_pictures()
    loaded = CompressedArray(depth.shape, depth.dtype)
    loaded.load_state_dict(saved["depth"])
    assert same(saved["colour"], colour) and same(loaded, depth) and same(saved["store"].read(saved["keys"]), colour)
    assert saved["depth"]["version"] == 2 and 0 < share_in_tiles(saved["colour"]) < 0.5


def signed(state, **changes):
    """With a checksum that matches, so that only the other checks stand in the way."""
    residuals = state["residuals"] | changes
    return state | {"residuals": residuals | {"checksum": residual_pool._checksum(residuals)}}


def test_a_damaged_state_is_refused_and_changes_nothing():
    images = np.concatenate((shaded(9), drawn(3)))
    array = CompressedArray.from_array(images)
    state = array.state_dict()
    own = state["residuals"]
    array.load_state_dict(signed(state))
    damaged = [{key: value for key, value in state.items() if key != name} for name in state]
    damaged += [state | {"residuals": {key: value for key, value in own.items() if key != name}} for name in own]
    damaged += [state | {"is_residual": state["is_residual"][::-1]}]
    damaged += [state | {"residuals": own | {"data": [data[::-1] for data in own["data"]]}}]
    for name in ("places", "references", "bases"):
        damaged += [signed(state, **{name: np.full_like(own[name], value)}) for value in (-1, 1, 2**31 - 1)]
        damaged += [signed(state, **{name: own[name][:-1]})]
    damaged += [signed(state, data=[data[:size] for data in own["data"]]) for size in (3, 100)]
    damaged += [signed(state, is_reference=~own["is_reference"])] + [signed(state, itemsize=n) for n in (0, 3, -1)]
    for bad in damaged:
        with pytest.raises(ValueError, match="saved"):
            array.load_state_dict(bad)
    array[0] = images[0]
    assert same(array, images)
    assert_counts(array._pool, array._ids)


def test_nonsense_with_a_good_checksum_cannot_harm_other_frames():
    rng, beside = np.random.default_rng(0), CompressedArray.from_array(shaded(9, seed=1))
    array = CompressedArray.from_array(shaded(9), share=beside)
    state = array.state_dict()
    for _ in range(200):
        nonsense = [rng.bytes(rng.integers(8, 300)) if rng.random() < 0.9 else b"\xff" * 40 for _ in range(99)]
        pairs = zip(state["residuals"]["data"], state["residuals"]["is_reference"], nonsense, strict=False)
        array.load_state_dict(signed(state, data=[data if keep else other for data, keep, other in pairs]))
        assert array[:].shape == array.shape
    assert same(pickle.loads(pickle.dumps(beside)), shaded(9, seed=1))


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_large_write_gives_the_same_ids_and_bytes_on_any_number_of_threads(channels_last, monkeypatch):
    images = shaded(120, 64).reshape(3, 40, 3, 64, 64)
    images[1, 5] = images[1, 30] = images[0, 7]  # Some come twice in one write, and were here before.
    images[2, 9] = images[2, 8]
    images = np.ascontiguousarray(np.moveaxis(images, 2, -1)) if channels_last else images
    states = []
    for threads in (1, 3):
        monkeypatch.setattr(threads_module, "_threads", threads)
        array = CompressedArray(images.shape, codec="residuals")
        for step, batch in enumerate(images):
            array[step] = batch
        assert same(array, images) and len(np.unique(array._ids)) == 3 * 117 and array.nbytes < images.nbytes / 2
        states.append((array._ids.tolist(), array.state_dict()["residuals"]["data"]))
    assert states[0] == states[1]


def test_the_stored_sample_with_floats_and_clips_opens():
    saved, (colour, _) = pickle.loads((DATA / "formats" / "frames_v4.pkl").read_bytes()), mixed_pictures()
    assert same(saved["colour"], colour) and same(saved["clips"], colour)
    assert same(saved["floats"], colour / np.float32(255))
    assert [saved[name].state_dict()["version"] for name in ("colour", "floats", "clips")] == [2, 3, 4]
