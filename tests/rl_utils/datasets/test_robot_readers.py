"""What each robot format means by its rows: which action goes with an observation, what ends a task, what depth is."""

import json
import pickle
from pathlib import Path

import av
import h5py
import numpy as np
import pytest
from helpers import refusal
from robot_samples import whole, write_lerobot, write_robomimic

from rl_utils import datasets
from rl_utils.datasets.__main__ import _main
from rl_utils.errors import UserError

CAMERA = "observation.images.top"
DEPTH = {"is_depth_map": True, "video.depth_min": 0.5, "video.depth_max": 6.5, "video.shift": 1.5}


def write_video(path, images, pixel_format, stored_as, settings=""):
    with av.open(str(path), "w") as video:
        stream = video.add_stream("hevc", 10, options={"g": "2", "x265-params": f"log-level=none:pools=1{settings}"})
        (stream.height, stream.width), stream.pix_fmt = images.shape[1:3], stored_as
        for image in images:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(image, format=pixel_format)))
        video.mux(stream.encode())


def write_demos(rewards, dones, **attributes):
    """A robomimic file in which the hand moves by the action, and row t has its position after action t."""
    with h5py.File("a.hdf5", "w") as file:
        file.create_group("data").attrs.update(attributes)
        for number, (reward, done) in enumerate(zip(rewards, dones, strict=True)):
            actions = np.arange(1.0, len(done) + 1)[:, None]
            for name, rows in {
                "actions": actions,
                "obs/hand": actions.cumsum(0),
                "rewards": reward,
                "dones": done,
            }.items():
                file[f"data/demo_{number}/{name}"] = rows
    return "a.hdf5"


def test_a_libero_action_leads_from_the_row_before_to_its_own():
    path = write_demos([[0, 0, 0, 1]] * 2, [[0, 0, 0, 1]] * 2, bddl_file_name="task.bddl")
    data = whole(path)
    assert len(datasets.read(path)) == 6
    assert data.actions.ravel().tolist() == [2, 3, 4] * 2
    assert np.array_equal(data.next_observations["hand"] - data.observations["hand"], data.actions)
    assert data.rewards.tolist() == data.terminations.tolist() == [0, 0, 1] * 2


def test_a_run_that_began_on_liberos_late_actions_goes_on_with_the_right_ones(capsys):
    late = datasets.Demonstrations([write_demos([[0, 0, 1]], [[0, 0, 1]])]).state_dict()
    demos = datasets.Demonstrations([write_demos([[0, 0, 1]], [[0, 0, 1]], bddl_file_name="task.bddl")])
    with pytest.raises(UserError, match="not the data"):
        demos.load_state_dict(late)
    del late["version"]
    demos.load_state_dict(late)
    assert "corrected steps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rewards", "dones", "expected"),
    [
        ([[0, 0, 1], [0, 0, 0]], [[0, 0, 1], [0, 0, 1]], [0, 0, 1, 0, 0, 0]),  # The second only stopped.
        ([[0.1, 1, 1], [0.1, 0.2, 0.3]], [[0, 1, 1], [0, 0, 1]], [0, 1, 1, 0, 0, 0]),
        ([[0.1, 0.2, 1], [0.1, 0.2, 0.3]], [[0, 0, 1], [0, 0, 0]], [0, 0, 1, 0, 0, 0]),  # Only success is marked.
    ],
)
def test_the_end_of_a_robomimic_demo_is_no_termination(rewards, dones, expected):
    data = whole(write_demos(rewards, dones))
    assert data.terminations.tolist() == expected
    assert data.truncations.tolist() == [0, 0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"next.done": [0, 1, 1] * 2, "next.success": [0, 0, 0, 0, 0, 1]}, [0, 0, 0, 0, 0, 1]),
        ({"next.done": [0, 0, 1] * 2, "next.truncated": [0, 0, 1, 0, 0, 0]}, [0, 0, 0, 0, 0, 1]),
        ({"next.done": [0, 0, 1] * 2, "next.reward": [0, 0, 0, 0, 0, 1]}, [0, 0, 0, 0, 0, 1]),
        ({"next.done": [0, 0, 1] * 2, "next.reward": [1, 2, 3, 4, 5, 6]}, [0] * 6),
        ({"next.done": [0, 0, 1] * 2}, [0] * 6),
        ({"next.done": [0, 0, 0, 0, 0, 1]}, [0, 0, 0, 0, 0, 1]),
    ],
)
def test_a_lerobot_time_limit_is_no_termination(columns, expected):
    data = whole(write_lerobot("robot", [3, 3], columns))
    assert data.terminations.tolist() == expected
    assert (data.terminations | data.truncations).tolist() == [0, 0, 1] * 2


def test_every_episode_of_one_hevc_stream_starts_at_its_own_frame():
    folder = write_lerobot("robot", [1] * 12 + [4], videos={CAMERA: {}})
    shades = 15 * np.arange(16, dtype=np.uint8)
    write_video(folder / f"{CAMERA}.mp4", np.tile(shades[:, None, None, None], (64, 64, 3)), "rgb24", "yuv420p")
    assert whole(folder).observations[CAMERA].mean(axis=(1, 2, 3)) == pytest.approx(shades, abs=4)


@pytest.mark.parametrize(
    ("about", "expected"),
    [
        (DEPTH | {"video.use_log": False}, [0.5, 2.5, 6.5]),
        (DEPTH | {"video.use_log": True}, [0.5, 2 * 4 ** (1 / 3) - 1.5, 6.5]),
        ({}, [0, 1365, 4095]),  # Nothing says what the codes mean, so they stay codes.
        (DEPTH, "lacks the 'video.use_log'"),
    ],
)
def test_a_depth_video_gives_metres(about, expected):
    folder = write_lerobot("robot", [2], videos={CAMERA: about})
    codes = np.tile(np.array([0, 1365, 4095], np.uint16), (2, 64, 22))
    # With B-frames, x265 takes the time stamps of so short a video from uninitialised memory.
    write_video(folder / f"{CAMERA}.mp4", codes, "gray12le", "gray12le", ":lossless=1:bframes=0")
    if isinstance(expected, str):
        with pytest.raises(UserError, match=f"mp4.*{expected}"):
            whole(folder)
    else:
        np.testing.assert_allclose(whole(folder).observations[CAMERA], np.tile(expected, (2, 64, 22))[..., None], 1e-6)


def test_a_video_is_needed_only_if_its_camera_is_used(capsys):
    folder = write_lerobot("robot", [3, 3], videos={CAMERA: {}})
    demos = datasets.Demonstrations([folder], keys=["observation.state"])
    assert demos.observations(np.arange(6))["observation.state"].ravel().tolist() == list(range(6))
    _main(["info", str(folder)])
    assert f"{CAMERA}.mp4 is missing" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"top\.mp4 is missing.*--observation-keys"):
        datasets.Demonstrations([folder])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"total_episodes": "2", "fps": "10"}, None),
        ({"data_path": "{episode_chunk}.parquet"}, None),
        ({"total_episodes": "many"}, "gives total_episodes as 'many', which is no number"),
        ({"total_episodes": 3}, "counts 3 episodes, and the files beside it list 2"),
        ({"data_path": "{shard}.parquet"}, "has the data_path '{shard}.parquet'"),
        ({"data_path": None}, "lacks the entry data_path"),
    ],
)
def test_info_json_is_understood_or_named(changes, cause):
    info = write_lerobot("robot", [3, 3]) / "meta" / "info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | changes))
    if cause is None:
        assert len(whole("robot").actions) == 6
    else:
        with pytest.raises(UserError, match=f"info.json {cause}"):
            datasets.read("robot")


def test_files_that_differ_are_told_apart_by_info_and_named_by_convert(capsys):
    Path("all").mkdir()
    write_robomimic("all/whole.hdf5", count=1)
    with h5py.File(write_robomimic("all/blind.hdf5", count=2, next_obs=False), "r+") as file:
        del file["data/demo_0/obs/wrist"], file["data/demo_1/obs/wrist"]
    difference = "absent in all/blind.hdf5; uint8 (16, 16, 3) in all/whole.hdf5"
    _main(["info", "all"])
    assert difference in capsys.readouterr().out
    assert difference in refusal(capsys, _main, ["convert", "all", "a.demos"])


@pytest.mark.parametrize(
    ("name", "rows", "cause"),
    [
        ("obs/extra", np.zeros(6), "has the observation extra, which the first lacks"),
        ("obs/state", np.zeros((6, 4), "f"), r"state is float32 \(3,\) at first, and float32 \(4,\) in episode 1"),
        ("actions", np.zeros((6, 5)), "episode 1 has actions of 5 numbers"),
    ],
)
def test_an_episode_unlike_the_first_is_named_with_its_file(name, rows, cause):
    with h5py.File(write_robomimic("a.hdf5", count=2, next_obs=False), "r+") as file:
        file["data/demo_1"].pop(name, None)
        file["data/demo_1"][name] = rows
    with pytest.raises(UserError, match=f"a.hdf5: .*{cause}"):
        whole("a.hdf5")


def test_a_pickled_reader_finds_its_files_from_another_folder(monkeypatch):
    pickled = pickle.dumps(datasets.read(write_lerobot("robot", [3])))
    monkeypatch.chdir("..")
    assert next(iter(pickle.loads(pickled))).actions.ravel().tolist() == [0, 1, 2]
