"""Robot data: each format gives the episodes that were written, and what does not fit is named before training."""

import json
import pickle
import shutil
import tracemalloc
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from helpers import ARM_DATA, DATA, PONG_DATA, arm_expert, il, record_arm, refusal, rlpd, spaces, train
from robot_samples import episodes, whole, write_aloha, write_maniskill, write_robomimic

from rl_utils import datasets
from rl_utils.datasets.__main__ import _main
from rl_utils.envs import Envs
from rl_utils.errors import UserError
from rl_utils.observations import group_by_camera, shrink

SAMPLES = DATA / "datasets" / "robots"
LEROBOT = {"observation.images.front": "front", "observation.images.wrist": "wrist", "observation.state": "state"}
MINARI = {"pixels/front": "front", "pixels/wrist": "wrist", "arm/0": "state"}
MANISKILL = {"agent/qpos": "state", "sensor_data/hand/rgb": "wrist", "sensor_data/hand/depth": "depth"}
ALOHA = {"qpos": "state", "images/top": "front"}
SAME = {name: name for name in ("front", "wrist", "state")}
CASES = {  # how to get it; its keys; its episodes; whether it has their last observations; how far `front` may be off
    "robomimic": (lambda: write_robomimic("a.hdf5"), SAME, 11, True, 0),
    "robomimic without next_obs": (lambda: write_robomimic("a.hdf5", next_obs=False), SAME, 11, False, 0),
    "maniskill": (lambda: write_maniskill("a.h5"), MANISKILL, 11, True, 0),
    "aloha": (lambda: write_aloha("a"), ALOHA, 11, False, 0),
    "aloha with JPEG": (lambda: write_aloha("a", compress=True), ALOHA, 11, False, 2),
    "minari hdf5": (lambda: SAMPLES / "minari_dict_hdf5", MINARI, 3, True, 2),
    "minari arrow": (lambda: SAMPLES / "minari_dict_arrow", MINARI, 3, True, 2),
    "minari colour": (lambda: SAMPLES / "minari_colour", {"observation": "front"}, 3, True, 2),
    "lerobot 2.1": (lambda: SAMPLES / "lerobot_v2.1", LEROBOT, 3, False, 3),
    "lerobot 3.0": (lambda: SAMPLES / "lerobot_v3.0", LEROBOT, 3, False, 3),
}


@pytest.mark.parametrize("case", CASES)
def test_each_format_gives_what_was_written_and_so_does_its_converted_copy(case, capsys):
    make, keys, count, has_last, loss = CASES[case]
    path, written = make(), list(episodes(count))
    data = whole(path)

    def column(pick):
        return np.concatenate([pick(episode) for episode in written])

    for key, name in keys.items():
        for found, rows in ((data.observations, np.s_[:-1]), (data.next_observations, np.s_[1:])):
            expected = column(lambda episode, name=name, rows=rows: episode[name][rows])[data.has_next]
            errors = np.abs(found[key][data.has_next].astype(float) - expected).reshape(len(expected), -1)
            assert found[key].dtype == expected.dtype and errors.mean(axis=1).max() <= (loss if name == "front" else 0)
    assert np.array_equal(data.actions, column(lambda episode: episode["actions"])) and data.actions.dtype == np.float32
    assert np.array_equal(data.episode_starts, column(lambda episode: np.arange(len(episode["actions"])) == 0))
    assert np.array_equal(data.has_next, has_last | ~np.roll(data.episode_starts, -1))
    if case == "lerobot 2.1" or "aloha" in case:
        assert data.rewards is None
        assert not data.terminations.any()
        assert data.truncations.sum() == count
    else:
        assert np.array_equal(data.rewards, column(lambda episode: episode["rewards"]))
        assert np.array_equal(data.terminations, column(lambda episode: episode["dones"]))

    _main(["convert", str(path), "a.demos"])
    torch.testing.assert_close(whole("a.demos"), data, rtol=0, atol=0)
    assert datasets.read("a.demos").origin == datasets.read(path).origin
    _main(["info", "a.demos"])
    assert f" {count}\n" in capsys.readouterr().out
    _main(["convert", str(path), "small.demos", "--image-size", "8"])
    for key, small in whole("small.demos").observations.items():
        assert np.array_equal(small, [shrink(row, 8) for row in data.observations[key]])
    assert [len(found) for found in datasets.read_all([path, "small.demos"])] == [len(data.actions)]


@pytest.mark.parametrize(
    ("name", "groups", "count"),
    [("robomimic_lift.hdf5", ("data/demo_0", "data/demo_1"), 13), ("maniskill_pick_cube.h5", ("traj_0", "traj_1"), 11)],
)
def test_the_simulators_own_files_give_what_h5py_reads(name, groups, count):
    _main(["convert", str(SAMPLES / name), "a.demos"])
    with h5py.File(SAMPLES / name) as file:

        def column(key, rows=np.s_[:]):
            return np.concatenate([file[group][key][rows] for group in groups])

        for data in (whole(SAMPLES / name), whole("a.demos")):
            assert len(data.observations) == count and np.flatnonzero(data.episode_starts).tolist() == [0, 4]
            assert np.array_equal(data.actions, column("actions").astype(np.float32))
            assert np.allclose(data.rewards, column("rewards"))
            for key in data.observations:
                if "robomimic" in name:
                    obs, next_obs = column(f"obs/{key}"), column(f"next_obs/{key}")
                else:
                    obs, next_obs = column(f"obs/{key}", np.s_[:-1]), column(f"obs/{key}", np.s_[1:])
                assert np.array_equal(data.observations[key], obs)
                assert np.array_equal(data.next_observations[key], next_obs)


def test_shrinking_averages_colours_and_picks_depths():
    colour = np.arange(16 * 16 * 3).reshape(16, 16, 3).astype(np.uint8) // 4 * 4
    assert np.array_equal(shrink(colour, 8), colour.reshape(8, 2, 8, 2, 3).mean(axis=(1, 3)))
    assert np.array_equal(shrink(colour.transpose(2, 0, 1), 8), shrink(colour, 8).transpose(2, 0, 1))
    assert np.array_equal(shrink(colour[..., :1].astype(np.int16), 8), colour[1::2, 1::2, :1])
    assert shrink(colour, 99) is colour


def test_depth_joins_its_own_camera():
    names = "left/rgb", "left/depth", "top_image", "right/rgb", "top_depth"
    images = dict.fromkeys(names, gym.spaces.Box(0, 255, (1, 1, 16, 16), np.uint8))
    assert group_by_camera(images) == [["left/rgb", "left/depth"], ["top_image", "top_depth"], ["right/rgb"]]


def test_a_demo_goes_on_after_a_row_that_is_done():
    with h5py.File(write_robomimic("a.hdf5", count=2), "r+") as file:
        file["data/demo_0/dones"][2:] = 1
    data = whole("a.hdf5")
    assert np.flatnonzero(data.terminations).tolist() == [2, 3, 4] and data.episode_starts.sum() == 2
    assert datasets.Demonstrations(["a.hdf5"]).episodes.tolist() == [0] * 5 + [1] * 6


def spoiled(name, text=None):
    folder = Path(shutil.copytree(SAMPLES / "lerobot_v3.0", "robot"))
    path = next(folder.rglob(name))
    path.unlink() if text is None else path.write_text(text(path.read_text()) if callable(text) else text)
    return folder


def shortened():
    with h5py.File(write_maniskill("a.h5"), "r+") as file:
        qpos = file["traj_10/obs/agent"].pop("qpos")[:-2]
        file["traj_10/obs/agent/qpos"] = qpos
    return "a.h5"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: write_robomimic("a.hdf5", raw=True), "raw robomimic file"),
        (lambda: write_maniskill("a.h5", raw=True), "raw ManiSkill file"),
        (lambda: write_maniskill("a.h5", modes=("pd_joint_pos", "pd_ee_pose")), "mixes the control modes"),
        (lambda: spoiled("*.mp4"), r"file-000\.mp4 is missing"),
        (lambda: spoiled("*.mp4", "version https://git-lfs"), r"file-000\.mp4 is a Git LFS pointer"),
        (lambda: spoiled("info.json", lambda text: text.replace("videos/{", "../{")), "outside its folder"),
        (lambda: spoiled("info.json", lambda text: text.replace("v3.0", "v1.6")), "version v1.6"),
        (shortened, "episode 10 has fewer rows of agent/qpos"),
    ],
)
def test_a_file_that_cannot_serve_is_named_and_leaves_no_copy(make, cause):
    path = make()
    with pytest.raises(UserError, match=cause):
        whole(path)
    with pytest.raises(SystemExit):
        _main(["convert", str(path), "a.demos"])
    assert not list(Path().glob("a.demos*"))


def test_a_lerobot_dataset_comes_from_the_hub(hub):
    folder = SAMPLES / "lerobot_v3.0"
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    hub.repos |= {"user/arm": files | {"run_me.py": b""}, "user/text": {"train.parquet": b""}}
    torch.testing.assert_close(whole("user/arm"), whole(folder), rtol=0, atol=0)
    for name, cause in (("user/text", "no LeRobot dataset"), ("user/typo", "no local file")):
        with pytest.raises(UserError, match=cause):
            datasets.read(name)
    assert set(hub.downloads) == set(files)


def test_the_writer_takes_nested_dicts_and_keeps_every_bit():
    rng = np.random.default_rng(0)
    depth, cloud = rng.normal(size=(9, 40, 40)).astype(np.float32), rng.normal(size=(9, 700, 3))
    depth[3, 0, :2] = np.nan, -0.0
    rows = {"eye": {"depth": torch.from_numpy(depth)}, "cloud": cloud, "gap": np.arange(9)}
    with datasets.Writer("a.demos") as writer:
        for start, stop in ((0, 2), (2, 4), (5, 8)):  # Row 4 is no step's start, so an episode begins at row 5.
            before, after = (torch.utils._pytree.tree_map(lambda x, k=k: x[start + k : stop + k], rows) for k in (0, 1))  # noqa: B023
            writer.add(before, np.ones((stop - start, 2)), None, after, np.zeros(stop - start))
    data, kept = whole("a.demos"), np.array([0, 1, 2, 3, 5, 6, 7])
    assert data.observations["eye/depth"].tobytes() == depth[kept].tobytes() and data.rewards is None
    assert data.next_observations["cloud"].tobytes() == cloud[kept + 1].tobytes()
    assert np.flatnonzero(data.episode_starts).tolist() == [0, 4]
    assert len(pickle.dumps(datasets.read("a.demos"))) < 300
    with pytest.raises(UserError, match=r"gap was int64 \(\) at first"), datasets.Writer("b.demos") as writer:
        writer.add({"gap": [1]}, [[0.5]], [0], {"gap": [[1, 2]]}, [False])
    assert not Path("b.demos").exists()


def test_a_damaged_image_is_one_line():
    data = bytearray(ARM_DATA.read_bytes())
    data[100] ^= 1
    Path("a.demos").write_bytes(data)
    with pytest.raises(UserError, match=r"a\.demos is damaged"):
        whole("a.demos")


@pytest.mark.parametrize("num_envs", [1, 4])
def test_a_recording_holds_whole_episodes_of_the_env(num_envs):
    data = whole(record_arm("a.demos", num_envs=num_envs))
    assert data.episode_starts.sum() == data.terminations.sum() == data.rewards.sum() == 6
    moves = data.next_observations["joints"] - data.observations["joints"]
    assert np.allclose(moves, (data.actions - 12) / 2, atol=1e-6)
    assert np.array_equal(arm_expert({"pixels": {"front": data.observations["pixels/front"]}}), data.actions)
    datasets.record_policy(gym.make, "CartPole-v1", lambda obs: np.ones(len(obs), int), 31, "b", num_envs=num_envs)
    assert whole("b").observations["observation"].shape == (31, 4) and whole("b").actions.tolist() == [1] * 31


@pytest.mark.parametrize("version", [1, 2])
def test_the_stored_samples_of_our_format_open(version):
    torch.testing.assert_close(
        whole(DATA / "formats" / f"robot_v{version}.demos"), whole(record_arm("a.demos")), rtol=0, atol=0
    )


@pytest.mark.parametrize("image_size", [None, 8])
def test_demonstrations_are_what_the_env_shows(image_size):
    """Also stacked and shrunk, and from two files."""
    seen = []
    for seed in (0, 1):
        record_arm(f"{seed}.demos", seed=seed)
        with closing(Envs(partial(rlpd.make_env, image_size=image_size, frame_stack=3), "Arm-v0", 1, seed)) as envs:
            for action in whole(f"{seed}.demos").actions:
                seen.append((envs.observations, envs.step(action[None])[0]))
    demos = datasets.Demonstrations(["0.demos", "1.demos"], image_size=image_size, frame_stack=3, envs=envs)
    rows = np.random.default_rng(0).permutation(len(seen))
    for side, found in enumerate(demos.tensors(rows)):
        expected = {key: torch.tensor(np.concatenate([seen[row][side][key] for row in rows])) for key in found}
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    training, held_out = demos.hold_out(0.25, seed=0)
    assert len({*demos.episodes[held_out]} - {*demos.episodes[training]}) == 3 and len(demos) == len(seen)


def arm_file(joints="joints", side=16, action=11.0, rewards=(0, 1)):
    obs = {"pixels": {"front": np.zeros((2, side, side, 3), np.uint8)}, joints: np.ones((2, 1))}
    with datasets.Writer("a.demos") as writer:
        writer.add(obs, np.full((2, 1), action), rewards, obs, [False, True])
    return "a.demos"


@pytest.mark.parametrize(
    ("options", "cause", "cure"),
    [
        ({"joints": "qpos"}, "lacks the observation joints, and has pixels/front, qpos", "--rename qpos=joints"),
        ({"side": 24}, "is 24x24 with 3 channels of uint8 in a.demos, and 16x16", "--image-size 16"),
        ({"action": 14.5}, "number 0 is 14.5, and the env takes 10 to 14", None),
        ({"action": np.nan}, "not finite", None),
        ({"rewards": None}, "has no rewards", "--cloning-steps 2 --total-timesteps 0"),
    ],
)
def test_data_that_does_not_fit_the_env_is_one_line(options, cause, cure, capsys):
    flags = "--dataset", arm_file(**options), "--total-timesteps", 22
    assert cause in refusal(capsys, train, rlpd, *flags) and not Path("run").exists()
    if cure:
        assert json.loads((train(rlpd, *flags, *cure.split()) / "status.json").read_text())["finished"]


def test_each_kind_of_script_refuses_the_others_data(capsys):
    assert "holds Atari frames" in refusal(capsys, train, rlpd, "--dataset", PONG_DATA)
    assert "holds a robot's data" in refusal(capsys, train, il, "--dataset", write_robomimic("a.hdf5"))
    envs = spaces(rlpd.make_env("Arm-v0").observation_space, gym.spaces.Box(-1, 1, (2,)))
    with pytest.raises(UserError, match="actions of 1 numbers, and the env takes 2"):
        datasets.Demonstrations([ARM_DATA], envs=envs)


@pytest.mark.slow
def test_converting_holds_no_episodes_images():
    peaks = []
    for count in (2, 2, 30):  # The first loads what is imported late.
        write_robomimic(f"{len(peaks)}.hdf5", count)
        tracemalloc.start()
        _main(["convert", f"{len(peaks)}.hdf5", f"{len(peaks)}.demos"])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < Path("2.hdf5").stat().st_size / 10
