"""Writes the files that test_formats.py opens. Run it for a new format version; never rewrite an old folder.

OMP_NUM_THREADS=1 PYTHONPATH=. python tests/make_format_samples.py v2

`save_frames`, `save_newer_frames` and `save_shared_tiles` write `formats/frames_v*.pkl`, and `save_log` the
folders `formats/log_v*`.
"""

import json
import os
import pickle
import shutil
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
from helpers import ARM_DATA, DATA, PONG, PONG_DATA, SCRIPTS, anyppo, il, rainbow, rlpd, rnnsac, train
from torch.utils._pytree import tree_leaves

from rl_utils import checkpoint
from rl_utils._files import archive
from rl_utils.compressed_array import CompressedArray, save_together
from rl_utils.datasets.__main__ import convert_file
from rl_utils.sweep._state import SweepFolder
from rl_utils.sweep.planning import SweepArgs, plan

FLAGS = {
    "dqn": ["--env-id", PONG, "--n-step", 2, "--compression", "zstd-3"],
    "ppo": ["--env-id", PONG],
    "il": ["--dataset", "pong.clips"],
}
FLAGS |= {"ddpg": ["--compression", "zstd3", "--total-timesteps", 1400, "--learning-starts", 1390], "rnnsac": []}
FLAGS |= {"cql": ["--dataset", "pong.clips"], "drqv2": [], "anyppo": [], "rlpd": ["--dataset", "arm.demos"]}
FLAGS |= {"rainbow": ["--env-id", PONG, "--encoder", "data-efficient", "--hidden-size", 8, "--compression", "tiles"]}


def checksum(arrays):
    return zlib.crc32(b"".join(torch.as_tensor(array).contiguous().numpy().tobytes() for array in arrays))


def contents(buffer):
    """Everything that a buffer holds, through its public interface."""
    if isinstance(buffer, anyppo.CompressedRolloutBuffer):
        return tree_leaves(buffer.get(np.arange(len(buffer))))
    if isinstance(buffer, il.CompressedDataset):  # It gives only pairs, and its rows hold the rest.
        rows = np.arange(len(buffer))
        taken = buffer.rows.take(
            rows, ["observations", "actions", "next_observations", "terminations", "rewards"], "cpu"
        )
        columns = [
            taken["actions"],
            taken["next_observations"],
            taken["terminations"].astype(np.float32),
            taken["rewards"],
        ]
        return [taken["observations"], *columns, np.full(len(rows), 0.99, np.float32), rows]
    if hasattr(buffer, "reset"):
        return next(buffer.get())
    if isinstance(buffer, rlpd.CompressedReplayBuffer):
        return tree_leaves(buffer.sample(500))
    if isinstance(buffer, rnnsac.CompressedSequenceBuffer | rainbow.CompressedReplayBuffer):
        return buffer.sample(500)
    return buffer.get(range(len(buffer)))


def buffer_checksum(script, folder):
    """Resumes a copy of the run, and looks into its buffer just as the checkpoint has been restored."""
    found, restore = [], checkpoint.restore

    def spy(objects, state):
        restore(objects, state)
        if "script" in objects:
            found.append(checksum(contents(objects["script"]["buffer"])))

    total = json.loads((folder / "status.json").read_text())["total"]
    checkpoint.restore = spy
    try:
        script.train(script.Args(resume=shutil.copytree(folder, "resumed"), total_timesteps=total + 16))
    finally:
        checkpoint.restore = restore
    assert json.loads(Path("resumed/status.json").read_text())["step"] == total + 16
    shutil.rmtree("resumed")
    return found[0]


def flatten(node):
    """Real weights would take megabytes. Constant ones deflate to almost nothing."""
    if isinstance(node, torch.Tensor) and node.is_floating_point() and node.numel() > 500:
        node.fill_(2**-10)
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list | tuple) else ():
        flatten(child)
    return node


def shrink(folder):
    for path in list(folder.iterdir()):
        if path.name == "checkpoint.zip":
            archive.write(path, "checkpoint", checkpoint._VERSION, flatten(checkpoint.load(path)), deflate=True)
        elif path.suffix == ".cleanrl_model":
            torch.save(flatten(torch.load(path, weights_only=True)), path)
        elif path.suffix != ".json":
            path.unlink()
    for path in folder.glob("*.[zc]*"):
        with zipfile.ZipFile(path) as file:
            members = {name: file.read(name) for name in file.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as file:
            for name, data in members.items():
                file.writestr(name, data)


def sweep_folder(path):
    sweep = SweepArgs("rnnsac_pomdp", seeds=(1, 2))
    return SweepFolder(path, sweep, Path(rnnsac.__file__), plan(sweep, rnnsac, []))


def pictures():
    """Two stacks of 3 frames a step, of a size that is no multiple of a tile's."""
    frames = (np.arange(8 * 15 * 21).reshape(8, 15, 21) ** 2 // 700 % 5).astype(np.uint8)
    return [np.stack([frames[step + shift :][:3] for step in range(4)]) for shift in (0, 1)]


def save_arrays(path):
    first = CompressedArray((4, 3, 15, 21), np.uint8)
    second = CompressedArray(first.shape, np.uint8, share=first)
    first[:], second[:] = pictures()
    path.write_bytes(pickle.dumps({"arrays": (first, second), "state": second.state_dict()}))


def mixed_pictures():
    """Colour pictures, of which some are shaded, one is noise and one is flat, and their depth in 16 bits."""
    y, x = np.mgrid[:24, :27]
    colour = np.array(
        [[90 + plane * 9 + y + (x + step) ** 2 // 40 for plane in range(3)] for step in range(7)], np.uint8
    )
    colour[5], colour[6] = (np.arange(3 * 24 * 27).reshape(3, 24, 27) ** 3 // 7 % 256), 3
    return colour, np.tile(colour[:, 0].astype(np.uint16) * 131, (1, 2, 2))


def save_frames(path):
    colour, depth = (CompressedArray.from_array(part) for part in mixed_pictures())
    floats = CompressedArray.from_array(mixed_pictures()[0] / np.float32(255))
    clips = CompressedArray.from_array(mixed_pictures()[0], codec="zstd-3")
    path.write_bytes(pickle.dumps({"colour": colour, "depth": depth.state_dict(), "floats": floats, "clips": clips}))


def centred_images():
    scaled = mixed_pictures()[0] / np.float32(255)
    return scaled - scaled.mean(axis=(2, 3), keepdims=True)


def long_ring():
    """So many stacks that their ids are saved in pieces."""
    return np.resize(pictures()[0][:, :, :6, :8], (11_000, 3, 6, 8))


def save_newer_frames(path):
    """Versions 5 and 6."""
    ring = CompressedArray.from_array(long_ring())
    centred = CompressedArray.from_array(centred_images())
    path.write_bytes(pickle.dumps({"ring": save_together({"ring": ring}), "centred": centred}))


def wrapped_tiles():
    """An array that was overwritten, so that its tables have free places."""
    array = CompressedArray.from_array(pictures()[0] + 1, codec="tiles")
    array[:] = pictures()[1]
    return array


def save_shared_tiles(path):
    """Version 7."""
    path.write_bytes(pickle.dumps(wrapped_tiles().state_dict()))


def save_log():
    """In the current folder: a run of 40 steps, and its log, which is a dataset of version 3."""
    flags = "--env-id", PONG, "--encoder", "data-efficient", "--hidden-size", 8, "--total-timesteps", 40
    shrink(train(rainbow, *flags, "--learning-starts", 99, "--buffer-size", 99, "--log-dataset", "log"))
    Path("log/.lock").unlink()


if __name__ == "__main__":
    (DATA / "formats" / sys.argv[1] / "sweep").mkdir(parents=True)
    os.chdir(DATA / "formats" / sys.argv[1])
    convert_file(str(PONG_DATA), Path("pong.clips"))
    sweep_folder(Path("sweep")).mark_ended(1)
    Path("sweep/rnnsac_pomdp.py").unlink()
    save_arrays(Path("compressed_arrays.pkl"))
    shutil.copy(ARM_DATA, "arm.demos")
    expected = {}
    for name, script in SCRIPTS.items():
        shrink(train(script, *FLAGS[name], run_dir=name))
        expected[name] = buffer_checksum(script, Path(name))
    Path("arm.demos").unlink()
    Path("expected.json").write_text(json.dumps(expected))
