"""Telling formats apart by their content, and treating several files as one dataset."""

import dataclasses
import zipfile
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym

from rl_utils.datasets import _dopamine, _minari, _packed, _unpickle
from rl_utils.datasets._dataset import Dataset, Origin, Slab, reading
from rl_utils.datasets._io import open_hdf5, open_seekable, open_stream
from rl_utils.datasets._rl_unplugged import RLUnplugged
from rl_utils.datasets._sb3 import SB3
from rl_utils.datasets._tianshou import Tianshou
from rl_utils.errors import UserError, notice

_FORMATS = "Tianshou, RL Unplugged, Minari, Dopamine, SB3 and cleanrl-compressed"
_SIGNATURES = {b"\x89HDF": "hdf5", b"PK\x03\x04": "zip", **{bytes((0x80, n)): "pickle" for n in (2, 3, 4, 5)}}
# In a folder, a file with one of these suffixes must load: skipping a damaged shard would lose data silently.
_DATA_SUFFIXES = {".hdf5", ".h5", ".pkl", ".pickle", ".clips"}


class _Joined(Dataset):
    def __init__(self, path: Path, parts: list[Dataset]) -> None:
        super().__init__(path, common_origin(parts), sum(map(len, parts)))
        self.format = ", ".join(dict.fromkeys(part.format for part in parts))
        self._parts = parts

    def __iter__(self) -> Iterator[Slab]:
        for part in self._parts:
            yield from part

    @property
    def parts(self) -> list[Dataset]:
        return list(self._parts)


def read(path: str | PathLike[str]) -> Dataset:
    """Open a file, a folder of them, or the id of a local Minari dataset. The library that wrote it is not imported."""
    given = Path(path).expanduser()
    found = given if given.exists() else _minari.folder_of_id(str(path))
    if not (str(path) and found.exists()):
        raise UserError(f"there is no file, folder or local Minari dataset {str(path)!r}")
    with reading(found):
        parts = _read_folder(found) if found.is_dir() else [_read_file(found)]
    if not parts:
        raise UserError(f"{found} holds no dataset in a known format ({_FORMATS})")
    return parts[0] if len(parts) == 1 else _Joined(found, parts)


def common_origin(datasets: Sequence[Dataset], **wanted: Any) -> Origin:
    """What the datasets agree on. Another game, or other frames, are refused: one policy cannot be scored on both.

    Fields of `wanted` that are not None take precedence, but `env_id` must still be the game that the data names.
    """
    merged: dict[str, Any] = {}
    for field in dataclasses.fields(Origin):
        name = field.name
        known = [value for dataset in datasets if (value := getattr(dataset.origin, name)) is not None]
        chosen = [] if wanted.get(name) is None else [wanted[name]]
        compared = [_game(value) for value in chosen + known] if name == "env_id" else chosen or known
        if len(set(compared)) > 1 and name in ("env_id", "n_actions", "max_pooled", "frame_skip"):
            values = " and ".join(map(str, dict.fromkeys(chosen + known)))
            raise UserError(f"the data and flags disagree about {name}: {values}")
        merged[name] = (chosen + known)[0] if len(set(compared)) == 1 else None
    merged["shuffled"] = any(dataset.origin.shuffled for dataset in datasets)
    return Origin(**merged)


def _game(env_id: str) -> str:
    spec = gym.registry.get(env_id)
    return spec.kwargs.get("game", env_id) if spec else env_id


def _container(path: Path) -> str | None:
    with open_stream(path) as stream:
        head = stream.read(4)
    return next((kind for signature, kind in _SIGNATURES.items() if head.startswith(signature)), None)


def _read_file(path: Path) -> Dataset:
    if match := _dopamine.FILE_NAME.fullmatch(path.name):
        return _dopamine.Dopamine(path.parent, int(match[2]))
    if path.name.startswith(("main_data.hdf5", "metadata.json")) and _minari.data_folder(path.parent):
        return _minari.Minari(path, path.parent)
    container = _container(path)
    if container == "zip":
        return _packed.load(path)
    if container == "hdf5":
        file = open_hdf5(path)
        if "_meta" in file or "maxsize" in file.attrs:
            return Tianshou(path, file, file.attrs, file["_meta"])
        if "observations" in file or "terminals" in file:
            return RLUnplugged(path, file)
    if container == "pickle":
        buffer = _unpickle.load(path)
        library = buffer.name.partition(".")[0] if isinstance(buffer, _unpickle.StandIn) else None
        fields = _unpickle.Fields(buffer)
        if library == "tianshou":
            return Tianshou(path, fields, fields, _unpickle.Fields(fields["_meta"]))
        if library in ("stable_baselines3", "sb3_extra_buffers"):
            return SB3(path, fields)
    if path.stat().st_size == 0:
        raise UserError(f"{path} is empty")
    raise UserError(f"{path} is in no known format ({_FORMATS})")


def _is_dataset(path: Path) -> bool:
    if Path(path.name.removesuffix(".gz")).suffix in _DATA_SUFFIXES:
        return True
    container = _container(path)
    if container != "zip" or path.suffix == ".partial":
        return container in ("hdf5", "pickle")
    with open_seekable(path) as file, zipfile.ZipFile(file) as archive:  # .npz, models and checkpoints are ZIPs too
        return "manifest.json" in archive.namelist() and b"dataset" in archive.open("manifest.json").read(64)


def _read_folder(folder: Path) -> list[Dataset]:
    if data := _minari.data_folder(folder):
        return [_minari.Minari(folder, data)]
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    checkpoints = {int(match[2]) for path in paths if (match := _dopamine.FILE_NAME.fullmatch(path.name))}
    if checkpoints:
        return [_dopamine.Dopamine(folder, number) for number in sorted(checkpoints)]
    parts, stems = [], set()
    for path in paths:
        with reading(path):
            if path.is_dir():
                parts += _read_folder(path)
            elif _is_dataset(path):
                # buffer.hdf5, buffer.hdf5.gz and buffer.pkl are the same data: read the first only.
                name = Path(path.name.removesuffix(".gz"))
                stem = name.stem if name.suffix in _DATA_SUFFIXES else name.name
                if stem in stems:
                    notice(f"skipped {path}: a file with the same stem is read already")
                else:
                    parts.append(_read_file(path))
                stems.add(stem)
    return parts
