import gzip
import json
import shutil
from pathlib import Path

import h5py
import numpy as np

from rl_utils import datasets

SAMPLES = Path(__file__).parent / "data" / "datasets"


def whole(dataset):
    dataset = dataset if isinstance(dataset, datasets.Dataset) else datasets.read(dataset)
    rows = datasets.Chunk._make(map(np.concatenate, zip(*dataset, strict=True)))
    assert len(rows.actions) == len(dataset)
    assert [field.dtype for field in rows] == [np.uint8, np.int64, np.float32, np.uint8, bool, bool, bool, bool]
    return rows


def packed(dataset, compression="zstd-3", fraction=1.0):
    """The dataset as a learner holds it: in memory, or in place if it is a file of ours with that codec."""
    (part,) = datasets.PackedSet([dataset], compression, fraction).parts
    return part


def assert_same(one, other):
    assert all(np.array_equal(a, b) for a, b in zip(one, other, strict=True))


def assert_expected(rows, expected, keep=slice(None)):
    assert_same(rows[:3], (expected[name][keep] for name in ("obs", "actions", "rewards")))


def assert_chained(rows):
    """Within an episode each next_obs is the next row's obs, and an end is followed by a start."""
    goes_on = ~rows.episode_starts[1:]
    assert goes_on.mean() > 0.9 and rows.has_next[:-1][goes_on].all()
    assert np.array_equal(rows.next_observations[:-1][goes_on], rows.observations[1:][goes_on])
    assert np.array_equal(rows.next_observations[rows.has_next, :-1], rows.observations[rows.has_next, 1:])
    assert not (goes_on & (rows.terminations | rows.truncations)[:-1]).any()


def unzipped(path):
    """A copy of a file or folder, without gzip."""
    copy = Path("plain", path.name)
    copy.parent.mkdir(exist_ok=True)
    (shutil.copytree if path.is_dir() else shutil.copy)(path, copy)
    for file in list(copy.parent.rglob("*.gz")):
        file.with_suffix("").write_bytes(gzip.decompress(file.read_bytes()))
        file.unlink()
    return copy if path.is_dir() else copy.with_suffix("")


def edited_hdf5(source, **changes):
    path = unzipped(source)
    with h5py.File(path, "r+") as file:
        for name, change in changes.items():
            old = file["_meta"][name][:]
            del file["_meta"][name]
            if change:
                file["_meta"][name] = change(old)
    return path


def minari_copy(folder, sample=SAMPLES / "minari/v0.5.4_gray_raw", **changes):
    """A Minari sample with other metadata. An `env` gives its spec, as Minari would save it."""
    shutil.copytree(sample / "data", Path(folder, "data"))
    zipped = Path(folder, "data/metadata.json.gz")
    if env := changes.pop("env", None):
        changes["env_spec"] = env.spec.to_json()
    zipped.with_suffix("").write_text(json.dumps(json.loads(gzip.decompress(zipped.read_bytes())) | changes))
    zipped.unlink()
    return folder
