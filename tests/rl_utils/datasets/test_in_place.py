"""Our own format: writing it from arrays, reading it in place, and converting to it."""

import multiprocessing
import os
import pickle
import shutil
import tracemalloc
import zlib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from dataset_helpers import SAMPLES, assert_same, packed, whole
from helpers import DATA, cql, dqn, refusal

from rl_utils import datasets
from rl_utils.datasets.__main__ import _main
from rl_utils.datasets._clips import blocks, convert, indexed, share, writing
from rl_utils.datasets._clips.file import ClipsFile
from rl_utils.datasets._dataset import spans
from rl_utils.datasets._readers.dopamine import Dopamine
from rl_utils.errors import UserError

DOPAMINE = SAMPLES / "dopamine" / "dqn_replay_logs"


def rows(count, seed=0):
    """Episodes of 50 rows with sliding stacks. Every second one is cut, and lacks its last successor."""
    rng, index = np.random.default_rng(seed), np.arange(count)
    frames = (rng.random((count + count // 50 * 3 + 4, 6, 7)) < 0.1).astype(np.uint8)
    obs, next_obs = (frames[(index + index // 50 * 3)[:, None] + np.arange(lead, lead + 2)] for lead in (0, 1))
    ended, cut = index % 100 == 49, index % 100 == 99
    next_obs[cut] = obs[cut]
    numbers = rng.integers(-2, 999, size=count), rng.normal(size=count).astype(np.float32)
    return datasets.Chunk(obs, *numbers, next_obs, ended, cut, ~cut, index % 50 == 0)


def write(path, chunk, piece=77, **options):
    with datasets.Writer(path, **options) as writer:
        for start in range(0, len(chunk.actions), piece):
            writer.add(*(field[start : start + piece] for field in chunk[:-1]))
    return datasets.read(path)


@pytest.mark.parametrize("compression", ["zstd-3", "none", "tiles", "lz4-block/1"])
def test_what_is_written_is_read_in_order_and_at_random(compression):
    expected = rows(700)
    data = write("a.clips", expected, compression=compression)
    assert_same(whole(data), expected)
    picked = np.random.default_rng(0).integers(700, size=300)
    assert_same(data.take(picked, datasets.Chunk._fields).values(), (field[picked] for field in expected))
    assert data.action_range == (expected.actions.min(), expected.actions.max())
    assert all(np.array_equal(data.column(name), getattr(expected, name)) for name in expected._fields[4:])


@pytest.mark.parametrize(("depth", "noise"), [(1, 0.01), (2, 0.9), (4, 0.02), (4, 0.2)])
def test_coding_a_chunk_at_once_gives_the_blocks_of_coding_it_row_by_row(depth, noise):
    rng = np.random.default_rng(0)
    frames = np.cumsum(rng.random((404, 30, 31)) < noise, axis=0).astype(np.uint8)
    obs, next_obs = (frames[np.arange(400)[:, None] + np.arange(depth) + lead] for lead in (0, 1))
    obs[rng.integers(400, size=4), 0, 0, 0] += 1  # These rows do not go on from the one before, and do slide.
    next_obs[rng.integers(400, size=4), 0, -1, -1] += 1  # These do not slide.
    chunk = rows(400)._replace(observations=obs, next_observations=next_obs)
    quick, slow = (blocks.BlockMaker(writing.new_coding(obs.shape[1:], "delta")) for _ in range(2))
    for start in range(0, 400, 150):
        quick.add_chunk(datasets.Chunk._make(field[start : start + 150] for field in chunk))
    for row in blocks.rows_of(chunk):
        slow.add(*row)
    assert quick.state_dict() == slow.state_dict() and len(slow.blocks) > 12


def test_a_replay_buffer_becomes_a_dataset():
    expected = rows(120)
    rb = dqn.CompressedReplayBuffer(200, gym.spaces.Box(0, 255, (2, 6, 7), np.uint8), gym.spaces.Discrete(9))
    for obs, action, reward, next_obs, ended, *_ in zip(*expected, strict=True):
        rb.add([obs], [next_obs], [action], [reward], [ended])
    with datasets.Writer("a.clips") as writer:
        batch = rb.get(range(len(rb)))
        writer.add(batch.observations, batch.actions, batch.rewards, batch.next_observations, batch.dones)
    found = whole("a.clips")
    assert_same((*found[:5], found.episode_starts), (*expected[:5], expected.episode_starts))


def test_the_writer_takes_frames_last_and_scaled_floats():
    frames = np.random.default_rng(0).integers(256, size=(2, 3, 4, 84, 84), dtype=np.uint8)
    with datasets.Writer("a.clips") as writer:
        writer.add(np.moveaxis(frames[0], 1, -1), [1, 2, 3], [0, 0, 0], torch.tensor(frames[1] / 255), [0, 0, 1])
    found = whole("a.clips")
    assert_same((found.observations, found.next_observations), frames)
    assert found.episode_starts.all()


def test_a_writer_that_fails_leaves_no_file_and_never_overwrites():
    good = rows(9)
    for bad, cause in [
        (good._replace(rewards=good.rewards[:5]), "one action, reward and end each"),
        (good._replace(actions=good.actions + 0.5), "whole numbers"),
        (good._replace(actions=good.actions + 2**40), "more than a dataset holds"),
        (good._replace(observations=good.observations[:, :1], next_observations=good.observations[:, :1]), "shape"),
    ]:
        with pytest.raises(UserError, match=cause), datasets.Writer("a.clips") as writer:
            writer.add(*good[:-1])
            writer.add(*bad[:-1])
    with pytest.raises(UserError, match="at least one"), datasets.Writer("a.clips"):
        pass
    assert os.listdir() == []
    write("a.clips", good)
    with pytest.raises(UserError, match="already exists"):
        datasets.Writer("a.clips")


@pytest.mark.parametrize("fraction", [0.0001, 0.013, 0.3, 0.97, 1])
def test_a_fraction_on_disk_is_the_fraction_in_memory(fraction, monkeypatch):
    monkeypatch.setattr(share, "_RUN_ROWS", 70)
    expected = rows(1000)._replace(actions=np.arange(1000))
    data = write("a.clips", expected)
    loaded = packed(data, "tiles")
    view, copy = packed(data, fraction=fraction), packed(loaded, "none", fraction)
    assert isinstance(view, ClipsFile)
    assert view.fingerprint == copy.fingerprint
    found, count = whole(view), max(round(1000 * fraction), 1)
    runs = [range(count * run // 15, count * (run + 1) // 15) for run in range(15)]
    kept = [row + (1000 - count) * number // 15 for number, run in enumerate(runs) for row in run]
    assert_same(found[:-1], (field[kept] for field in expected[:-1]))
    assert_same(found, whole(copy))
    assert_same(found, whole(pickle.loads(pickle.dumps(view))))
    assert all(np.array_equal(view.column(name), getattr(found, name)) for name in found._fields[4:])


def test_training_holds_only_an_index_and_a_fraction_reads_only_its_blocks(monkeypatch):
    noise = np.random.default_rng(0).integers(256, size=(3001, 1, 40, 40), dtype=np.uint8)
    with datasets.Writer("a.clips") as writer:
        writer.add(noise[:-1], np.zeros(3000), np.zeros(3000), noise[1:], np.arange(3000) % 500 == 499)
    cql.CompressedDataset([datasets.read("a.clips")]).sample(1)  # This loads the kernels.
    tracemalloc.start()
    batch = cql.CompressedDataset([datasets.read("a.clips")]).sample(8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(batch.observations, noise[batch.indices]) and peak < noise.nbytes / 5
    data, sizes, read = datasets.read("a.clips"), [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, start: sizes.append(size) or read(file, size, start))
    assert len(packed(data, "tiles", 0.01)) == 30 and 0 < sum(sizes) < noise.nbytes / 20


@pytest.mark.parametrize("fraction", [1, 0.5])
@pytest.mark.parametrize("path", ["a.clips", DATA / "formats/v4/pong.clips"], ids=["version 4", "version 3"])
def test_a_checkpoint_of_a_file_takes_no_pass_over_its_rows(path, fraction, monkeypatch):
    write("a.clips", rows(3000))
    counts, take = [], ClipsFile.take
    monkeypatch.setattr(
        ClipsFile, "take", lambda data, rows, names: counts.append(len(rows)) or take(data, rows, names)
    )
    saved = datasets.PackedSet([datasets.read(path)], "auto", fraction).state_dict()
    datasets.PackedSet([datasets.read(path)], "auto", fraction).load_state_dict(saved)
    assert sum(counts) <= 40


@pytest.mark.parametrize("count", [99, 300, 731])
def test_the_index_has_the_checksum_that_a_pass_over_the_rows_gives(count, monkeypatch):
    for module in (indexed, writing):
        monkeypatch.setattr(module, "ROWS_AT_ONCE", 100)
    monkeypatch.setattr(writing, "_BLOCKS_AT_ONCE", 9)
    expected = rows(count)
    columns = [getattr(expected, name) for name in indexed.COLUMNS]
    pieces = [column[start : start + 100].tobytes() for start in range(0, count, 100) for column in columns]
    data = write("a.clips", expected)
    assert data.checksums["numbers"] == zlib.crc32(b"".join(pieces))
    assert packed(data, "tiles").checksums["numbers"] == data.checksums["numbers"]


def test_any_flipped_byte_or_cut_gives_the_right_rows_or_names_the_file():
    expected = rows(150)
    write("good.clips", expected)
    good, refused = Path("good.clips").read_bytes(), 0
    flipped = [good[:at] + bytes([good[at] ^ 16]) + good[at + 1 :] for at in range(0, len(good), 23)]
    for content in flipped + [good[:length] for length in range(0, len(good), 301)]:
        Path("bad.clips").write_bytes(content)
        try:
            assert_same(whole("bad.clips"), expected)
        except UserError as error:
            assert "bad.clips" in str(error) and "\n" not in str(error)
            refused += 1
    assert refused > len(flipped) * 0.7


def test_a_file_that_changes_while_it_is_open_is_named():
    data, other = write("a.clips", rows(3000)), write("b.clips", rows(3000, seed=1))
    pickled = pickle.dumps(data)
    os.truncate("a.clips", 100)
    with pytest.raises(UserError, match=r"a\.clips is damaged, or was changed or shortened"):
        data.take(np.array([2999]), ["observations"])
    shutil.copyfile(other.path, "a.clips")
    with pytest.raises(UserError, match=r"a\.clips is damaged"):
        data.take(np.array([0]), ["actions"])
    with pytest.raises(UserError, match=r"a\.clips has changed"):
        pickle.loads(pickled)


def test_a_pickle_holds_only_the_path(monkeypatch):
    expected = rows(3000)
    pickled = pickle.dumps(write("a.clips", expected))
    monkeypatch.chdir("..")
    assert len(pickled) < 1000
    assert_same(whole(pickle.loads(pickled)), expected)


def test_forked_workers_read_one_open_file_together():
    expected = rows(3000)
    data = write("a.clips", expected)

    def check(seed):
        for picked in np.random.default_rng(seed).integers(3000, size=(200, 8)):
            assert np.array_equal(data.take(picked, ["actions"])["actions"], expected.actions[picked])

    workers = [multiprocessing.get_context("fork").Process(target=check, args=[seed]) for seed in range(2)]
    for action in ("start", "join"):
        for worker in workers:
            getattr(worker, action)()
    assert [worker.exitcode for worker in workers] == [0, 0]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_convert_upgrades_an_old_file_and_a_run_on_it_still_knows_its_data(version):
    old = datasets.read(DATA / "formats" / version / "pong.clips")
    _main(["convert", str(old.path), "new.clips"])
    new = datasets.read("new.clips")
    assert isinstance(new, ClipsFile)
    assert (new.origin, new.fingerprint) == (old.origin, old.fingerprint)
    assert_same(whole(new), whole(old))


def test_convert_joins_files_with_their_own_references_and_goes_on_after_an_interruption(monkeypatch, capsys):
    parts = [rows(120 + seed, seed) for seed in range(4)]
    for number, part in enumerate(parts):
        write(f"in/{number}.clips", part, compression="zstd-3" if number == 1 else "gzip1")
    saved, save = [], convert._save

    def stop_at_the_third(job):
        saved.append(job[0].path.name)
        if len(saved) == 3:
            raise UserError("the disk is full")
        save(job)

    monkeypatch.setattr(convert, "_save", stop_at_the_third)
    refusal(capsys, _main, ["convert", "in", "all.clips"])
    assert not Path("all.clips").exists()
    _main(["convert", "in", "all.clips"])
    assert saved == ["0.clips", "2.clips", "3.clips", "3.clips"] and sorted(os.listdir()) == ["all.clips", "in"]
    expected = list(map(np.concatenate, zip(*parts, strict=True)))
    assert_same(whole("all.clips"), expected)
    assert_same(
        whole(packed(datasets.read("all.clips"), fraction=0.999)),
        whole(packed(packed(datasets.read("all.clips"), "tiles"), "none", 0.999)),
    )


@pytest.mark.slow
def test_dopamines_checkpoints_are_converted_side_by_side():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(convert, "_ROWS_FOR_A_PROCESS", 1)
        monkeypatch.setattr(convert, "usable_cores", lambda: 2)
        monkeypatch.setattr(writing.BlockWriter, "add_chunks", None)  # Only other processes can code rows now.
        _main(["convert", str(DOPAMINE), "all.clips"])
    assert_same(whole("all.clips"), whole(DOPAMINE))


@pytest.mark.parametrize("sample", ["dqn_replay_logs", "v4.0.9_wrapped"])
@pytest.mark.parametrize("span", [1, 7, 256])
def test_dopamines_overlapping_stacks_give_the_blocks_of_its_plain_chunks(sample, span, monkeypatch):
    monkeypatch.setattr(spans, "__defaults__", (span,))
    for part in datasets.read(SAMPLES / "dopamine" / sample).parts:
        quick, plain = (blocks.BlockMaker(writing.new_coding((4, 84, 84), "zstd-3")) for _ in range(2))
        for chunk in part.sliding_chunks():
            quick.add_chunk(chunk)
        for row in blocks.rows_of(whole(part)):
            plain.add(*row)
        assert quick.state_dict() == plain.state_dict()


def test_checkpoints_with_other_actions_are_told_apart_without_their_frames(monkeypatch):
    monkeypatch.setattr(Dopamine, "_windows", None)
    assert len(datasets.read_all([DOPAMINE / "add_count_ckpt.0.gz", SAMPLES / "dopamine/v4.0.9_wrapped"])) == 2


def test_a_worker_that_converts_makes_no_progress_bar(monkeypatch):
    """Its lock would be reported as leaked, in a warning at the end of a sound conversion."""
    monkeypatch.setattr(convert, "tqdm", None)
    part = datasets.read(DOPAMINE).parts[0]
    convert._save((part, Path("part.clips"), part.origin))
    assert_same(whole("part.clips"), whole(part))
