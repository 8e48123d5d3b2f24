import gzip
import os
import pickle
import shutil
import sys
from pathlib import Path

import cv2
import gymnasium as gym
import h5py
import numpy as np
import pytest
from dataset_helpers import SAMPLES, assert_chained, assert_expected, assert_same, edited_hdf5, packed, unzipped, whole
from helpers import PONG, PONG_DATA, python, refusal

from rl_utils import datasets
from rl_utils.datasets import _dataset
from rl_utils.datasets.__main__ import _main as command
from rl_utils.datasets._readers import minari_storage
from rl_utils.errors import UserError


def cases(pattern):
    paths = sorted(SAMPLES.glob(pattern))
    return pytest.mark.parametrize("path", paths, ids=[str(path.relative_to(SAMPLES)) for path in paths])


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that the samples have many chunk boundaries."""
    monkeypatch.setattr(_dataset.spans, "__defaults__", (37,))
    monkeypatch.setattr(minari_storage, "CHUNK_ROWS", 37)


@cases("tianshou/*/buffer.*")
def test_tianshou(path):
    rows, expected = whole(path), np.load(path.with_name("expected.npz"))
    assert_expected(rows, expected)
    assert np.array_equal(rows.terminations | rows.truncations, expected["done"])
    assert np.array_equal(rows.terminations, expected.get("terminated", expected["done"]))
    assert_chained(rows)
    assert rows.has_next.all() if "full_stacks" in str(path) else not rows.has_next[expected["done"]].any()


def test_tianshou_frames_scaled_to_one():
    assert_same(whole(edited_hdf5(PONG_DATA, obs=lambda frames: np.float32(frames / 255))), whole(PONG_DATA))


@cases("sb3/*/*.pkl.gz")
def test_sb3(path):
    rows, expected = whole(path), np.load(path.with_name("expected.npz"))
    assert_expected(rows, expected)
    assert_same((rows.terminations, rows.terminations | rows.truncations), (expected["terminated"], expected["done"]))
    assert_chained(rows)
    assert np.array_equal(rows.has_next, ~rows.terminations | ("optimize" not in str(path)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    "method", ["none", "rle", "rle-old", "gzip1", "igzip0", "lz4-frame/1", "lz4-block/1", "zstd-3"]
)
def test_every_codec_of_sb3_extra_buffers(method, protocol):
    from sb3_extra_buffers.compressed import CompressedReplayBuffer

    source, shapes = whole(PONG_DATA), (gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(6))
    rb = CompressedReplayBuffer(9, *shapes, "cpu", compression_method=method)
    for i in range(5):
        obs, actions, rewards, next_obs, dones = (field[i : i + 1] for field in source[:5])
        rb.add(obs, next_obs, actions, rewards, dones, [{}])
    Path("buffer").write_bytes(pickle.dumps(rb, protocol))
    assert_same(whole("buffer")[:5], (field[:5] for field in source[:5]))


@cases("rl_unplugged/*/*.gz")
def test_rl_unplugged(path, capsys):
    rows, expected = whole(path), np.load(path.with_name("expected.npz"))
    real = slice(int(expected["real_rows"]))
    assert_expected(rows, expected, real)
    assert np.array_equal(rows.terminations, expected["done"][real])
    assert np.array_equal(rows.next_observations[:, :3], rows.observations[:, 1:]) and rows.episode_starts.all()
    assert ("dropped the last 35 rows" in capsys.readouterr().err) == ("unfilled" in str(path))


@cases("dopamine/*")
def test_dopamine(path):
    for part, reference in zip(datasets.read(path).parts, sorted(path.glob("expected*")), strict=True):
        rows, expected = whole(part), np.load(reference)
        real = expected["obs"][:, -1].any(axis=(1, 2))
        assert_expected(rows, expected, real)
        assert np.array_equal(rows.terminations, expected["done"][real])
        assert np.array_equal(rows.has_next, ~rows.terminations)
        assert rows.truncations.sum() == ("4.0.9" in path.name)
        assert_chained(rows)


def test_dopamine_logs_in_their_published_folders_name_the_game():
    shutil.copytree(SAMPLES / "dopamine/dqn_replay_logs", "Pong/1/replay_logs")
    origin = datasets.read("Pong").origin
    assert (origin.env_id, origin.sticky_actions, origin.padding, origin.clipped_rewards) == (PONG, 0.25, "zero", True)


@cases("minari/*")
def test_minari(path):
    dataset = datasets.read(path)
    rows = whole(dataset)
    assert_chained(rows)
    assert rows.has_next.all() and dataset.origin.frame_skip == 4 and dataset.origin.sticky_actions == 0
    assert (dataset.origin.env_id, dataset.origin.max_pooled) == (
        ("ALE/Pong-v5", False) if "rgb" in path.name else (PONG, True)
    )
    expected = np.load(path / "expected.npz")
    frames = expected["obs"]
    if "rgb" in path.name:
        frames = [
            cv2.cvtColor(cv2.resize(f, (84, 84), interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2GRAY) for f in frames
        ]
    ours = rows.observations if "stacked" in path.name else rows.observations[:, -1]
    assert np.abs(ours - np.array(frames, int)).max() <= ("jpeg" in path.name)  # decoders may round differently
    assert_same((*rows[1:3], *rows[4:6]), (expected[k] for k in ("actions", "rewards", "terminated", "truncated")))
    assert (
        np.diff([*np.flatnonzero(rows.episode_starts), len(dataset)]).tolist() == expected["episode_lengths"].tolist()
    )
    assert (rows.observations[rows.episode_starts] == rows.observations[rows.episode_starts, :1]).all()


def test_minari_by_id(monkeypatch):
    shutil.copytree(SAMPLES / "minari/v0.5.4_stacked", "root/atari/pong/expert-v0")
    monkeypatch.setenv("MINARI_DATASETS_PATH", "root")
    assert len(datasets.read("atari/pong/expert-v0")) == 180


ONE_OF_EACH = [
    PONG_DATA,
    PONG_DATA.with_name("buffer.pkl.gz"),
    SAMPLES / "sb3/wrapped/replay_buffer.pkl.gz",
    SAMPLES / "rl_unplugged/unfilled_tail",
    SAMPLES / "dopamine/v4.0.9_wrapped",
    SAMPLES / "minari/v0.5.3_gray_jpeg",
    SAMPLES / "minari/v0.5.4_arrow_stacked",
]


@pytest.mark.parametrize("path", ONE_OF_EACH, ids=lambda path: path.name)
def test_unzipping_and_converting_lose_nothing(path):
    plain = unzipped(path)
    plain = plain.rename(plain.with_name("no suffix to go by"))
    command(["convert", str(plain), "out/data"])
    Path("zipped").write_bytes(gzip.compress(Path("out/data").read_bytes()))
    for other in (plain, "out", "zipped"):
        assert_same(whole(other), whole(path))
        assert datasets.read(other).origin == datasets.read(path).origin
    for compression in ("none", "delta", "lz4-block"):
        assert_same(whole(packed(datasets.read("out/data"), compression)), whole(path))


@pytest.mark.slow
def test_reading_imports_no_writer():
    code = (
        "import sys; from rl_utils import datasets; [list(datasets.read(p)) for p in sys.argv[1:]]; print(*sys.modules)"
    )
    modules = python("-c", code, *ONE_OF_EACH, SAMPLES / "sb3/extra_buffers_zstd").stdout.split()
    assert "h5py" in modules and not {"stable_baselines3", "sb3_extra_buffers", "tianshou", "minari", "ray"} & set(
        modules
    )


def test_a_folder_reads_each_shard_once():
    assert len(datasets.read(SAMPLES / "rl_unplugged")) == 150 + 125
    assert len(datasets.read(PONG_DATA.parent)) == 160  # the HDF5 file and the pickle are one buffer


def test_a_fraction_is_spread_evenly(monkeypatch):
    monkeypatch.setattr(datasets._clips.share, "_RUN_ROWS", 40)
    rows, share = whole(PONG_DATA), whole(packed(datasets.read(PONG_DATA), fraction=0.25))
    kept = np.arange(160) % 40 < 10
    assert_same(share[:7], (field[kept] for field in rows[:7]))
    assert np.array_equal(share.episode_starts, np.diff(np.cumsum(rows.episode_starts)[kept], prepend=0) > 0)


def test_info(capsys):
    path = SAMPLES / "minari/v0.5.4_stacked"
    command(["info", str(path)])
    lines = {k: v.strip() for k, v in (line.split(": ", 1) for line in capsys.readouterr().out.splitlines())}
    assert (lines["format"], lines["transitions"], lines["env_id"]) == ("minari", "180", PONG)
    assert lines["episodes"].startswith("4,") and lines["uncompressed"] == "10.2MB"
    assert lines["scores"].startswith(f"mean {np.load(path / 'expected.npz')['rewards'].sum() / 4:.2f}")


def written(content):
    Path("data").write_bytes(content)
    return "data"


def own_file_with_a_flipped_bit():
    command(["convert", str(PONG_DATA), "good"])
    data = bytearray(Path("good").read_bytes())
    data[500] ^= 4
    return written(data)


def dopamine_without(name):
    shutil.copytree(SAMPLES / "dopamine/v4.0.9_wrapped", "logs", ignore=shutil.ignore_patterns(f"*{name}*"))
    return "logs"


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: "nowhere", "there is no file, folder or local Minari dataset 'nowhere'"),
        (lambda: ".", "holds no dataset"),
        (lambda: written(b""), "is empty"),
        (lambda: written(b"a,b\n1,2\n"), "no known format"),
        (lambda: written(pickle.dumps({"obs": [1]})), "no known format"),
        (lambda: written(pickle.dumps(Trap())), "mkdir, which is not on the allow-list"),
        (lambda: written(PONG_DATA.read_bytes()[:9000]), "is damaged"),
        (lambda: written(gzip.decompress(PONG_DATA.read_bytes())[:90_000]), "is damaged"),
        (lambda: written(gzip.decompress(PONG_DATA.with_name("buffer.pkl.gz").read_bytes())[:-99]), "is damaged"),
        (own_file_with_a_flipped_bit, "is damaged"),
        (lambda: edited_hdf5(PONG_DATA, act=None), "lacks a key"),
        (lambda: edited_hdf5(PONG_DATA, act=lambda actions: actions + 0.5), "not whole numbers"),
        (lambda: edited_hdf5(PONG_DATA, obs=lambda frames: frames[:, :42, :42]), "shape (42, 42)"),
        (lambda: dopamine_without("reward"), "lacks its $store$_reward file"),
    ],
)
def test_bad_data_gets_one_line(make, cause, capsys):
    assert cause in refusal(capsys, command, ["convert", str(make()), "out"])
    assert not Path("out").exists() and not Path("sprung").exists()


def test_a_damaged_shard_in_a_folder_is_not_skipped():
    shutil.copy(PONG_DATA, "a.hdf5.gz")
    Path("b.hdf5").write_bytes(b"oops")
    with pytest.raises(UserError, match=r"b\.hdf5"):
        datasets.read(".")


def test_convert_never_overwrites(capsys):
    assert "already exists" in refusal(capsys, command, ["convert", str(PONG_DATA), written(b"precious")])
    assert Path("data").read_bytes() == b"precious"


def test_without_h5py_the_error_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert 'pip install "cleanrl-compressed[datasets]"' in refusal(capsys, command, ["info", str(PONG_DATA)])


def test_an_hdf5_file_that_is_open_already_is_read():
    Path("buffer.hdf5").write_bytes(gzip.decompress(PONG_DATA.read_bytes()))
    with h5py.File("buffer.hdf5", "r"):
        assert_same(whole(datasets.read("buffer.hdf5")), whole(datasets.read(PONG_DATA)))
