"""The episodes that the files in data/datasets/robots hold, and writers for the layouts that have no sample there."""

import json

import numpy as np


def episodes(count):
    """Of 5, 6, ... steps. Each has one more observation than actions, and no two pictures are alike."""
    rng, first = np.random.default_rng(0), 0
    for number in range(count):
        length = 5 + number
        front = np.full((length + 1, 64, 96, 3), (200, 100, 30), np.uint8)  # Flat colours survive a video's loss.
        front[:, :32] = (10 * (first + np.arange(length + 1)) % 250)[:, None, None, None]
        first += length + 1
        yield {
            "front": front,
            "wrist": rng.integers(4, size=(length + 1, 16, 16, 3), dtype=np.uint8) * 80,
            "depth": rng.integers(900, 904, size=(length + 1, 16, 16, 1)).astype(np.int16),
            "state": rng.integers(-90, 90, size=(length + 1, 3)).astype(np.float32),
            "actions": rng.integers(-90, 90, size=(length, 2)).astype(np.float32),
            "rewards": np.arange(length, dtype=np.float32) + number,
            "dones": (np.arange(length) == length - 1) & (number != 1),
        }


def write_robomimic(path, count=11, next_obs=True, raw=False):
    import h5py

    with h5py.File(path, "w") as file:
        for number, episode in enumerate(episodes(count)):
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"], demo["rewards"] = episode["actions"].astype(float), episode["rewards"]
            demo["dones"], demo["states"] = episode["dones"].astype(int), episode["state"][:-1]
            for key in () if raw else ("front", "wrist", "state"):
                demo[f"obs/{key}"] = episode[key][:-1]
                if next_obs:
                    demo[f"next_obs/{key}"] = episode[key][1:]
        file["data"].attrs["env_args"] = json.dumps({"env_name": "Lift"})
        file["mask/train"] = [b"demo_0"]
    return path


def write_maniskill(path, count=11, raw=False, modes=("pd_joint_pos",)):
    import h5py

    with h5py.File(path, "w") as file:
        for number, episode in enumerate(episodes(count)):
            trajectory = file.create_group(f"traj_{number}")
            trajectory["actions"], trajectory["rewards"] = episode["actions"], episode["rewards"]
            trajectory["terminated"], trajectory["truncated"] = episode["dones"], np.zeros_like(episode["dones"])
            observations = trajectory.create_group("obs")
            if not raw:
                observations["agent/qpos"] = episode["state"]
                observations["sensor_data/hand/rgb"] = episode["wrist"]
                observations["sensor_data/hand/depth"] = episode["depth"]
    about = {"env_info": {"env_id": "PickCube-v1"}, "episodes": [{"control_mode": mode} for mode in modes]}
    with open(str(path).removesuffix(".h5") + ".json", "w") as file:
        json.dump(about, file)
    return path
