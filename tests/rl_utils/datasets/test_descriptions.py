"""A dataset gives its env's arguments, its rate, its joints' names and its tasks, also once it is converted."""

import dataclasses
import json
import shutil
from functools import partial
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
from dataset_helpers import SAMPLES, assert_same, minari_copy, whole
from helpers import DATA, arm_expert, spaces
from robot_samples import write_aloha, write_robomimic

from rl_utils import datasets
from rl_utils._files import archive
from rl_utils.datasets.__main__ import _main
from rl_utils.datasets._demos import file as demos_file
from rl_utils.errors import UserError

ROBOTS = SAMPLES / "robots"


def origin_after_converting(path):
    _main(["convert", str(path), "converted"])
    assert datasets.read("converted").origin == datasets.read(path).origin
    return datasets.read("converted").origin


def moon(env_id="Pendulum-v1", g=1.62):
    return gym.make(env_id, g=g, max_episode_steps=5, render_mode="rgb_array")


def record(make_env, path="a.demos", **options):
    datasets.record_policy(make_env, "Pendulum-v1", lambda obs: np.zeros((1, 1)), 7, path, **options)
    return path


@pytest.mark.parametrize(
    "make",
    [lambda: record(moon), lambda: minari_copy("data", ROBOTS / "minari_colour", env=moon())],
    ids=["recorded", "minari"],
)
def test_the_envs_arguments_and_time_limit_are_kept(make, capsys):
    origin = origin_after_converting(make())
    assert (origin.env_id, origin.env_kwargs, origin.max_episode_steps) == ("Pendulum-v1", {"g": 1.62}, 5)
    assert origin.other_settings == ()
    _main(["info", "converted"])
    assert '{"g": 1.62}' in capsys.readouterr().out


def test_what_cannot_be_made_again_is_told_to_whoever_trains_in_an_env(capsys):
    path = record(lambda env_id: gym.wrappers.ClipReward(moon(g=np.array(2.0)), -1, 1))
    assert datasets.read(path).origin.env_kwargs == {}
    datasets.Demonstrations([path])
    assert "warning" not in capsys.readouterr().err
    envs = spaces(gym.spaces.Dict(observation=gym.spaces.Box(-9, 9, (3,))), gym.spaces.Box(-2, 2, (1,)))
    datasets.Demonstrations([path], envs=envs)
    assert "lacks the argument g, the wrapper ClipReward, used in a.demos" in capsys.readouterr().err
    with pytest.raises(UserError, match="plain JSON values, and g is none"):
        datasets.Origin(env_kwargs={"g": object()})


def test_a_recording_is_not_reused_for_other_arguments():
    record(moon, recipe="one")
    record(moon, recipe="one")
    with pytest.raises(UserError, match="already exists"):
        record(partial(moon, g=9.8), recipe="one")


def as_version_1(path, monkeypatch, **settings):
    """The stored sample of version 1, with other settings in its origin."""
    shutil.copy(DATA / "formats" / "robot_v1.demos", path)
    index = archive.read(Path(path), demos_file.KIND, 1)
    monkeypatch.setattr(archive, "read", lambda *args: index | {"origin": index["origin"] | settings})


def test_a_recording_that_could_not_describe_its_env_is_still_reused(monkeypatch, capsys):
    as_version_1("a.demos", monkeypatch, recipe="one")
    datasets.record_policy(gym.make, "Arm-v0", arm_expert, 5, "a.demos", recipe="one")
    assert "is reused" in capsys.readouterr().err


def test_an_old_conversion_of_libero_is_warned_of(monkeypatch, capsys):
    as_version_1("a.demos", monkeypatch, other_settings=("env_name=Libero_Tabletop",))
    datasets.read("a.demos")
    assert "a step late" in capsys.readouterr().err


def test_the_simulators_own_files_give_their_settings():
    lift = datasets.read(ROBOTS / "robomimic_lift.hdf5").origin
    assert (lift.env_id, lift.fps, lift.env_kwargs["robots"]) == (None, 20, ["Panda"])
    cube = origin_after_converting(ROBOTS / "maniskill_pick_cube.h5")
    assert (cube.max_episode_steps, cube.env_kwargs["control_mode"]) == (50, "pd_joint_delta_pos")
    # Those are the simulator's arguments, which an env of the user's would not take.
    assert datasets.common_origin([datasets.read("converted")], env_id="Arm-v0").env_kwargs == {}


@pytest.mark.parametrize("names", [["hip", "knee"], {"motors": ["hip", "knee"]}, {"knee": 1, "hip": 0}])
def test_lerobot_gives_its_rate_joints_and_tasks(names):
    folder = Path(shutil.copytree(ROBOTS / "lerobot_v2.1", "robot"))
    info = json.loads((folder / "meta/info.json").read_text())
    info["features"]["action"]["names"], info["features"]["observation.state"]["names"] = names, ["state"]
    (folder / "meta/info.json").write_text(json.dumps(info))
    listed = (folder / "meta/episodes.jsonl").read_text()
    (folder / "meta/episodes.jsonl").write_text(listed.replace('"reach"', '"open", "close"', 1))
    origin = origin_after_converting(folder)
    assert (origin.fps, origin.joint_names, origin.tasks) == (30, {"action": ["hip", "knee"]}, ("open; close", "reach"))
    assert datasets.Demonstrations(["converted"]).tasks == ["open; close", "reach", "reach"]


def test_each_episode_has_its_task_whoever_wrote_it():
    with h5py.File(write_robomimic("a.hdf5", count=2), "r+") as file:
        file["data"].attrs["problem_info"] = json.dumps({"language_instruction": "lift"})
        file["data/demo_1"].attrs["ep_meta"] = json.dumps({"lang": "push"})
    assert datasets.Demonstrations(["a.hdf5"]).tasks == ["lift", "push"]
    with datasets.Writer("b.demos") as writer:
        for task in ("wave", None):
            writer.add({"state": np.zeros((1, 1))}, [[0.5]], None, {"state": np.ones((1, 1))}, [True], task=task)
    assert datasets.Demonstrations(["b.demos"]).tasks == ["wave", None]
    assert datasets.read("b.demos").origin.tasks == ("wave",)


def test_only_what_datasets_agree_on_is_known(capsys):
    one = datasets.Origin(
        "Arm-v0", env_kwargs={"g": 2, "m": 1}, fps=30, joint_names={"action": ["a", "b"]}, tasks=("x",)
    )
    other = dataclasses.replace(one, env_kwargs={"m": 1}, fps=50, joint_names={"action": ["b", "a"]}, tasks=("y", "x"))
    both = [datasets.Dataset(SAMPLES, origin, 1) for origin in (one, other)]
    assert datasets.common_origin(both) == datasets.Origin("Arm-v0", env_kwargs={"m": 1}, tasks=("x", "y"))
    said = capsys.readouterr().err
    assert all(words in said for words in ("differ in g:", "fps (30 and 50)", "the joints in action"))
    assert datasets.common_origin(both, env_kwargs={"g": 3}).env_kwargs == {"g": 3}


def test_mobile_alohas_wheels_are_part_of_the_action_and_a_bad_image_is_named():
    with h5py.File(Path(write_aloha("a", count=1, compress=True), "episode_0.hdf5"), "r+") as file:
        file["base_action"] = np.full((5, 2), 0.5)
        file["observations/images/top"][3] = 0
    assert datasets.Demonstrations(["a"], keys=["qpos"]).actions[:, 2:].tolist() == [[0.5, 0.5]] * 5
    with pytest.raises(UserError, match=r"episode_0\.hdf5: row 3 of images/top is no whole JPEG"):
        datasets.Demonstrations(["a"])


def test_a_stored_atari_file_of_version_4_keeps_its_description():
    dataset = datasets.read(SAMPLES / "own/v4.clips")
    assert dataset.origin.max_episode_steps == 200
    assert_same(whole(dataset), whole(SAMPLES / "minari/v0.5.4_arrow_stacked"))
