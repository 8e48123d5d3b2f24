"""The episodes that the files in data/datasets/robots hold, and writers for the layouts that have no sample there."""

import json
from pathlib import Path

import cv2
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rl_utils import datasets


def whole(path):
    def join(parts):
        if isinstance(parts[0], dict):
            return {key: join([part[key] for part in parts]) for key in parts[0]}
        return None if parts[0] is None else np.concatenate(parts)

    return datasets.Chunk._make(map(join, zip(*datasets.read(path), strict=True)))


def episodes(count):
    """Of 5, 6, ... steps. Each has one more observation than actions, and no two images are alike."""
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


def write_aloha(folder, count=11, compress=False):
    Path(folder).mkdir()
    for number, episode in enumerate(episodes(count)):
        with h5py.File(Path(folder, f"episode_{number}.hdf5"), "w") as file:
            file.attrs["compress"] = compress
            file["action"], file["observations/qpos"] = episode["actions"], episode["state"][:-1]
            images = episode["front"][:-1]
            if compress:
                codes = [cv2.imencode(".jpg", image)[1].ravel() for image in images]
                images = [np.pad(code, (0, 9 + max(map(len, codes)) - len(code))) for code in codes]
            file["observations/images/top"] = images
    return folder


def write_lerobot(folder, lengths, columns=None, videos=None):
    """Version 3, at 10 frames a second. State and action are the row's number. The caller writes KEY.mp4."""
    folder, videos, firsts = Path(folder), videos or {}, np.cumsum([0, *lengths[:-1]])
    numbers = np.arange(sum(lengths), dtype=float)[:, None].tolist()
    rows = {"observation.state": numbers, "action": numbers, **(columns or {})}
    features = {name: {"dtype": "float32"} for name in rows}
    features |= {key: {"dtype": "video", "info": about} for key, about in videos.items()}
    rows["episode_index"] = np.arange(len(lengths)).repeat(lengths)
    rows["timestamp"] = np.concatenate([np.arange(length, dtype=np.float32) / 10 for length in lengths])
    listed = {"episode_index": range(len(lengths)), "length": lengths}
    for part in ("data", *(f"videos/{key}" for key in videos)):
        listed |= {f"{part}/chunk_index": 0 * firsts, f"{part}/file_index": 0 * firsts}
        listed[f"{part}/from_timestamp"] = firsts / 10
    (folder / "meta/episodes").mkdir(parents=True)
    pq.write_table(pa.table(rows), folder / "0.parquet")
    pq.write_table(pa.table(listed), folder / "meta/episodes/0.parquet")
    info = {"codebase_version": "v3.0", "fps": 10, "total_episodes": len(lengths), "features": features}
    info |= {"data_path": "{chunk_index}.parquet", "video_path": "{video_key}.mp4"}
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder
