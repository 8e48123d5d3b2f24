"""What the adapters of release 0.3 saved.

Its TorchRL storage held a bool in place of each image. The images lay apart, in arrays with the storage's axes as one.
"""

import io
import math
from pathlib import Path
from typing import Any

import torch

from rl_utils._files import archive
from rl_utils._files.atomic import read_json
from rl_utils.compressed_array import CompressedArray, CompressedTensor

_Tensors = dict[tuple[str, ...], Any]  # by their paths in the storage's data
_KIND, _NEWEST_VERSION = "picture storage", 2


def torchrl_dump(path: Path, storage: Any) -> tuple[_Tensors, _Tensors]:
    """The images of an old dump, and bools like those that stand in for them. A dump of plain TorchRL's has neither."""
    if not (path / "pictures.zip").exists() or (path / "without_pictures").exists():
        return {}, {}
    saved = archive.read(path / "pictures.zip", _KIND, _NEWEST_VERSION)
    for key, state in saved.items():
        shape, (row_axis, column_axis) = state["array"]["shape"], state["array"]["frame_axes"]
        n_frames = math.prod(shape) // (shape[row_axis] * shape[column_axis])
        bools = path.joinpath(*key[:-1], f"{key[-1]}.memmap")
        if bools.exists() and bools.stat().st_size > n_frames:
            return {}, {}  # A plain dump has overwritten the old one, and left our file behind.
    is_tensordict = (path / "meta.json").exists()
    if not is_tensordict and not storage.initialized:
        return {}, {}  # TorchRL loads a pytree only in place, and says so.
    rows = read_json(path / "meta.json")["shape"][: storage.ndim] if is_tensordict else storage._total_shape
    return _as_tensors(_loaded(saved), rows, storage), {key: torch.zeros(rows, dtype=torch.bool) for key in saved}


def torchrl_state(state: dict[str, Any], leaves: _Tensors, storage: Any) -> _Tensors:
    """The images that an old `state_dict` holds beside these leaves of its data."""
    if "pictures" not in state:
        return {}
    file = io.BytesIO(state["pictures"].cpu().numpy())
    saved = archive.read(Path("the storage's state"), _KIND, _NEWEST_VERSION, file)
    return _as_tensors(_loaded(saved), next(iter(leaves.values())).shape[: storage.ndim], storage)


def torchrl_pickle(storage: Any, checkpointer_class: type) -> _Tensors:
    """Mend a storage that has just been unpickled, and return the images that an old one held beside its data."""
    if "_arrays" not in vars(storage):
        return {}
    arrays, rows = vars(storage).pop("_arrays"), vars(storage).pop("_all_rows", None)
    if arrays is not None and type(storage.checkpointer) is checkpointer_class.__base__:
        storage.checkpointer = checkpointer_class()
    return _as_tensors(arrays, rows.shape, storage) if arrays else {}


def _loaded(states: dict[Any, Any]) -> dict[Any, CompressedArray]:
    arrays = {key: CompressedArray(**state["array"]) for key, state in states.items()}
    for key, array in arrays.items():
        array.load_state_dict(states[key])
    return arrays


def _as_tensors(arrays: dict[Any, CompressedArray], rows: Any, storage: Any) -> _Tensors:
    device = None if storage.device == "auto" else storage.device
    return {
        key: CompressedTensor.from_array(array.reshape(*rows, *array.shape[1:]), device=device)
        for key, array in arrays.items()
    }


class Reading:
    """In an old pickle of d3rlpy's dataset, this wraps the picker and the slicer."""

    _read: Any


def d3rlpy_pickle(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value._read if isinstance(value, Reading) else value for name, value in attributes.items()}
