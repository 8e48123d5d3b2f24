"""Which files a path stands for, and what the user is told about the rest."""

import errno
import gzip
import lzma
import os
import pickle
import shutil
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
from dataset_helpers import SAMPLES, assert_same, edited_hdf5, minari_copy, unzipped, whole
from helpers import DATA, PONG_DATA

from rl_utils import datasets
from rl_utils.datasets.__main__ import convert_file
from rl_utils.errors import UserError

LOGS = SAMPLES / "dopamine/dqn_replay_logs"
ARROW = SAMPLES / "minari/v0.5.4_arrow_stacked"


def length(*paths):
    return sum(map(len, datasets.read_all(paths)))


@pytest.mark.parametrize(("folder", "pattern"), [(LOGS, "*.gz"), (ARROW, "data/*"), (PONG_DATA.parent, "buffer*")])
def test_a_glob_over_one_dataset_counts_it_once(folder, pattern, capsys):
    expected = length(folder)
    capsys.readouterr()
    assert length(*sorted(folder.glob(pattern))) == expected
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("left out") and "the same" in line
    assert length(folder, next(folder.glob(pattern)), folder) == expected


def test_links_and_copies_count_once(capsys):
    shutil.copytree(SAMPLES / "minari/v0.5.4_stacked/data", "all/run/data")
    Path("all/latest").symlink_to("run")
    Path("all/run/up").symlink_to("..")
    shutil.copy(PONG_DATA, "all/pong.hdf5.gz")
    Path("all/newest.hdf5.gz").symlink_to("pong.hdf5.gz")
    convert_file(str(PONG_DATA), Path("all/so converted.clips"))
    assert [str(part.path) for part in datasets.read("all").parts] == ["all/pong.hdf5.gz", "all/run"]
    said = capsys.readouterr().err
    assert all(name in said for name in ("all/latest", "all/run/up", "all/newest.hdf5.gz"))
    assert "all/so converted.clips: the same rows as all/pong.hdf5.gz" in said


def test_data_that_differs_only_at_its_end_or_in_its_suffix_counts_twice(monkeypatch):
    monkeypatch.setattr(datasets._clips.repeats, "_HEAD_ROWS", 2)
    edited_hdf5(PONG_DATA, rew=lambda rewards: rewards + (np.arange(len(rewards)) == len(rewards) - 1))
    shutil.copy(PONG_DATA.with_name("buffer.pkl.gz"), "plain")
    assert length("plain") == 2 * 160


def test_nothing_beside_dopamine_or_minari_files_is_dropped_in_silence(capsys):
    shutil.copytree(LOGS, "all")
    shutil.copy(PONG_DATA, "all")
    shutil.copytree(ARROW / "data", "all/data")
    shutil.copytree(SAMPLES / "sb3/partial", "all/more", ignore=shutil.ignore_patterns("*.npz"))
    shutil.copy(SAMPLES / "other/d3rlpy_2.8.1.h5.gz", "all/more")
    Path("all/more/metadata.json").write_text("{}")
    Path("all/._buffer.hdf5").write_bytes(b"\0\5\x16\7")
    Path("all/gone").symlink_to("nowhere")
    expected = length(LOGS, PONG_DATA, ARROW, SAMPLES / "sb3/partial")
    capsys.readouterr()
    assert length("all") == expected
    left_out = dict(line.removeprefix("left out ").split(": ") for line in capsys.readouterr().err.splitlines())
    for paths, reason in {
        "all/._buffer.hdf5": "hidden",
        "all/expected.0.npz, all/expected.1.npz, all/expected.2.npz": "NumPy .npz",
        "all/gone": "broken link",
        "all/more/d3rlpy_2.8.1.h5.gz": "d3rlpy",
        "all/more/metadata.json": "text",
    }.items():
        assert reason in left_out.pop(paths)
    assert list(left_out) == ["warning"]  # about their padding


def test_checkpoints_come_in_the_order_of_their_numbers():
    for file in LOGS.glob("*.gz"):
        shutil.copy(file, file.name.replace(".0.", ".9.").replace(".1.", ".10.").replace(".2.", ".11."))
    assert_same(whole("."), whole(LOGS))


def written(name, content):
    Path(name).write_bytes(content)
    return name


def sb3_model():
    from stable_baselines3 import PPO

    PPO("MlpPolicy", "CartPole-v1").save("model.zip")
    return "model.zip"


def sb3_pickle(name):
    from stable_baselines3.common import buffers

    frames = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    space = gym.spaces.Dict({"image": frames}) if "Dict" in name else frames
    return written("buffer.pkl", pickle.dumps(getattr(buffers, name)(2, space, gym.spaces.Discrete(2), "cpu")))


def hdf5_with(*names):
    with h5py.File("data.hdf5", "w") as file:
        file.update(dict.fromkeys(names, np.zeros(3)))
    return "data.hdf5"


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: SAMPLES / "other/d3rlpy_2.8.1.h5.gz", "a d3rlpy dump"),
        (sb3_model, "a Stable-Baselines3 model"),
        (lambda: LOGS / "expected.0.npz", "a NumPy .npz archive"),
        (lambda: DATA / "formats/v1/il/checkpoint.zip", "a run's checkpoint"),
        (lambda: DATA / "formats/v1/il/il_offline.cleanrl_model", "a PyTorch model"),
        (lambda: sb3_pickle("RolloutBuffer"), "a pickled stable_baselines3.common.buffers.RolloutBuffer"),
        (lambda: hdf5_with("observations", "terminals"), "an HDF5 file that holds observations, terminals"),
        (lambda: shutil.copy(SAMPLES / "minari/v0.5.4_stacked/data/main_data.hdf5.gz", "."), "Minari's episodes"),
        (lambda: shutil.make_archive("packed", "zip", ARROW), "a ZIP archive"),
        (lambda: shutil.make_archive("packed", "gztar", ARROW), "a tar archive"),
        (lambda: written("buffer.xz", lzma.compress(b"data")), "an xz"),
    ],
)
def test_a_sound_file_is_told_what_it_is_and_what_we_read(make, kind):
    with pytest.raises(UserError, match=f"it is {kind}.*Tianshou, RL Unplugged, Minari") as refused:
        datasets.read(make())
    assert "damaged" not in str(refused.value)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-5000])
    return "plain"


def link_to_nothing():
    os.symlink("moved", "shard.hdf5")
    return "."


def unknown_hdf5_filter():
    path = edited_hdf5(PONG_DATA, rew=None)
    with h5py.File(path, "r+") as file:
        column = file.create_dataset("_meta/rew", (160,), "f8", compression=32001, allow_unknown_filter=True)
        column.id.write_direct_chunk((0,), b"blosc")
    return path


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: written("a.hdf5", b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda: written("a.hdf5.gz", gzip.compress(b"<!DOCTYPE html>")), "a web page"),
        (link_to_nothing, "is a link to moved, which does not exist"),
        (unknown_hdf5_filter, "a filter that h5py lacks"),
        (lambda: sb3_pickle("DictReplayBuffer"), "a Dict space"),
        (lambda: minari_copy("m", env_spec="{'id': 1}"), "metadata.json does not hold a JSON object"),
        (lambda: minari_copy("m", data_format="csv"), "m/data: its data format is 'csv'"),
        (lambda: cut_short(unzipped(ARROW) / "data/1/part-0.arrow"), "part-0.arrow is damaged"),
        (lambda: cut_short(unzipped(LOGS) / "$store$_observation_ckpt.1"), "ends before its last frame"),
    ],
)
def test_other_failures_give_their_cause(make, cause):
    with pytest.raises(UserError, match=cause):
        whole(make())


def test_a_refusal_by_the_system_is_not_damage(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "whatever the library adds")

    monkeypatch.setattr(shutil, "copyfileobj", full)
    with pytest.raises(UserError, match="cannot be read: No space left on device"):
        datasets.read(PONG_DATA)


def test_missing_episodes_are_reported(capsys):
    shutil.copytree(ARROW, "m", ignore=shutil.ignore_patterns("0"))
    assert length("m") == np.load(ARROW / "expected.npz")["episode_lengths"][1]
    assert "has 1 episodes, and its metadata lists 2" in capsys.readouterr().err
