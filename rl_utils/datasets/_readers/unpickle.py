"""Reading a pickle as plain data. Every name in it must be on an allow-list, and even those are never imported.

Each one becomes an inert stand-in that only records its arguments and state. That goes for NumPy's too:
with a crafted dtype, `ndarray` would read pointers from the file. Arrays are rebuilt here from their bytes.
"""

import io
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils.compressed_array import CompressedArray
from rl_utils.datasets._errors import NotADataset
from rl_utils.datasets._io import open_stream
from rl_utils.errors import UserError

_ALLOWED = re.compile(
    r"(tianshou\.data|stable_baselines3\.common|sb3_extra_buffers|gym(nasium)?\.spaces|numpy\.random)\.[\w.]+"
    r"|numpy\.(ndarray|dtype|bool_?|u?int\d+|float\d+|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
    r"|torch\.(device|float\d+)|functools\.partial|collections\.(OrderedDict|deque)|_codecs\.encode"
    r"|rl_utils\.compressed_array\.(CompressedArray|_Family)"
    r"|rl_utils\.adapters\.(sb3\._empty_buffer|tianshou\.Compressed\w+|_common\.Options)"
    r"|(builtins|__builtin__)\.(set|frozenset|slice|bytes|bytearray)"
)


class StandIn:
    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """The items of an OrderedDict: no reader needs them."""

    def append(self, item: Any) -> None:
        """The items of a deque: no reader needs them."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: Any, path: Path) -> None:
        super().__init__(stream)
        self._path = path

    def find_class(self, module: str, name: str) -> type:
        if not _ALLOWED.fullmatch(f"{module}.{name}"):
            raise NotADataset(
                self._path, f"a pickle of {module}.{name}, which is not on the allow-list; nothing was run"
            )
        return type("StandIn", (StandIn,), {"name": f"{module}.{name}"})


def load(path: Path) -> Any:
    with open_stream(path) as stream:
        return _Unpickler(stream, path).load()


def loads(data: bytes, path: Path) -> Any:
    """A pickle within the file at `path`."""
    return _Unpickler(io.BytesIO(data), path).load()


def plain(value: Any) -> Any:
    """The array, scalar or bytes that a stand-in describes. Anything else is returned as it is."""
    match value.name.rpartition(".")[2] if isinstance(value, StandIn) else None:
        case "encode":  # how protocol 2 spells bytes
            return value.args[0].encode("latin-1")
        case "scalar":
            return np.frombuffer(plain(value.args[1]), dtype(value.args[0]))[0]
        case "_frombuffer":
            data, kind, shape, order = value.args[:4]
            return np.frombuffer(data, dtype(kind)).reshape(shape, order=order)
        case "_reconstruct":
            _, shape, kind, fortran, data = value.state
            if isinstance(data, list):  # an array of objects
                return np.fromiter(map(plain, data), object, len(data)).reshape(shape)
            return np.frombuffer(plain(data), dtype(kind)).reshape(shape, order="F" if fortran else "C")
        case "CompressedArray":  # Its own loading checks the saved frames.
            state = _all_plain(value.state)
            layout = state["array"]
            array = CompressedArray(layout["shape"], layout["dtype"], frame_axes=layout["frame_axes"])
            array.load_state_dict(state)
            return array
    return value


def _all_plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _all_plain(part) for name, part in value.items()}
    return type(value)(map(_all_plain, value)) if isinstance(value, list | tuple) else plain(value)


def dtype(value: Any) -> np.dtype:
    """From the stand-in of a dtype or of a scalar type such as `numpy.uint8`."""
    kind = np.dtype(value.state[1] + value.args[0] if isinstance(value, StandIn) else value.name.rpartition(".")[2])
    if kind.kind not in "buif":
        raise UserError(f"an array holds {kind}, not numbers")
    return kind


class Fields:
    """An object's attributes or a dict's items, indexed like an HDF5 group."""

    def __init__(self, value: Any) -> None:
        self._items = value.state if isinstance(value, StandIn) else value

    def __contains__(self, key: str) -> bool:
        return self._items.get(key) is not None

    def __getitem__(self, key: str) -> Any:
        return plain(self._items[key])
