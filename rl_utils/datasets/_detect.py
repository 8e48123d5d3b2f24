"""Telling a dataset's format from its files' names and content, and opening it."""

from pathlib import Path

from rl_utils._files.kinds import Kind, kind_of
from rl_utils.datasets._clips.file import open_clips
from rl_utils.datasets._dataset import Dataset
from rl_utils.datasets._demos.file import DemosFile
from rl_utils.datasets._errors import NotADataset
from rl_utils.datasets._io import open_hdf5, open_stream
from rl_utils.datasets._readers import dopamine, lerobot, minari, rl_unplugged, unpickle
from rl_utils.datasets._readers.aloha import Aloha
from rl_utils.datasets._readers.hdf5 import numbered
from rl_utils.datasets._readers.maniskill import ManiSkill
from rl_utils.datasets._readers.robomimic import Robomimic
from rl_utils.datasets._readers.sb3 import SB3
from rl_utils.datasets._readers.tianshou import Tianshou
from rl_utils.errors import UserError

# A file with one of these suffixes and no data in it is a shard gone wrong, which a folder must not pass over.
DATA_SUFFIXES = (".hdf5", ".h5", ".pkl", ".pickle", ".clips", ".demos")
_FAILED_COPIES = (Kind.EMPTY, Kind.LFS_POINTER, Kind.WEB_PAGE, Kind.TEXT, Kind.UNKNOWN)


def has_data_suffix(path: Path) -> bool:
    return path.name.removesuffix(".gz").lower().endswith(DATA_SUFFIXES)


def main_file(path: Path) -> Path:
    """Minari, Dopamine and LeRobot spread a dataset over several files. This one stands for all of them."""
    return dopamine.main_file(path) or minari.main_file(path) or lerobot.main_file(path) or path


def open_dataset(main: Path) -> Dataset:
    if dopamine.main_file(main):
        return dopamine.Dopamine(main.parent, dopamine.number(main))
    if minari.main_file(main):
        return minari.open_minari(main)
    if lerobot.main_file(main):
        return lerobot.LeRobot(main)
    return _read_file(main)


def _read_file(path: Path) -> Dataset:
    with open_stream(path) as stream:
        kind = kind_of(stream)
    if kind == Kind.DATASET:
        return open_clips(path)
    if kind == Kind.ROBOT_DATASET:
        return DemosFile(path)
    if kind == Kind.HDF5:
        return _read_hdf5(path)
    if kind == Kind.PICKLE:
        return _read_pickle(path)
    if kind in _FAILED_COPIES and has_data_suffix(path):
        raise UserError(f"{path} is not what its suffix says: it is {kind}")
    raise NotADataset(path, kind)


def _read_hdf5(path: Path) -> Dataset:
    file = open_hdf5(path)
    if "_meta" in file or "maxsize" in file.attrs:
        images = unpickle.loads(file["_pictures"][()].tobytes(), path) if "_pictures" in file else []
        return Tianshou(path, file, file.attrs, file["_meta"], images)
    if all(name in file for name in rl_unplugged.COLUMNS):
        return rl_unplugged.RLUnplugged(path, file)
    if hasattr(file.get("data"), "keys") and numbered(file["data"], "demo"):
        return Robomimic(path, file)
    if numbered(file, "traj"):
        return ManiSkill(path, file)
    if "action" in file and hasattr(file.get("observations"), "keys"):
        return Aloha(path, file)
    if "num_episodes" in file or "episode_terminals" in file:
        raise NotADataset(path, "a d3rlpy dump")
    if "episode_0" in file:
        raise NotADataset(path, "Minari's episodes without the metadata.json that Minari 0.5 writes beside them")
    raise NotADataset(path, f"an HDF5 file that holds {', '.join(list(file)[:8]) or 'nothing'}")


def _read_pickle(path: Path) -> Dataset:
    content = unpickle.load(path)
    name = content.name if isinstance(content, unpickle.StandIn) else type(content).__name__
    if name == "rl_utils.adapters.sb3._empty_buffer":  # Its first argument is the class that was compressed.
        name = content.args[0].name
    library = name.removeprefix("rl_utils.adapters.").partition(".")[0]
    if library == "tianshou" and "Buffer" in name:
        fields = unpickle.Fields(content)
        return Tianshou(path, fields, fields, unpickle.Fields(fields["_meta"]), content.state.get("_pictures", []))
    if library in ("stable_baselines3", "sb3_extra_buffers") and name.endswith("ReplayBuffer"):
        return SB3(path, unpickle.Fields(content))
    raise NotADataset(path, f"a pickled {name}")
