"""The container of checkpoints and datasets: a ZIP64 file with a JSON manifest, `.npy` arrays and raw bytes.

ZIP gives every member a CRC-32. Nothing is pickled. Members are streamed, so a save or a load needs
little memory beyond the data itself. `docs/formats.md` describes the layout.
"""

import json
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from rl_utils._files.atomic import check_version, replace_atomically
from rl_utils._files.snapshots import NUMBER_KINDS, Lent
from rl_utils.errors import UserError, one_line

_MANIFEST = "manifest.json"
_PIECE_BYTES = 2**18
_LOCAL_HEADER = struct.Struct("<26xHH")  # ZIP puts this before a member. It ends with the sizes of two more fields.


def write(path: Path, kind: str, version: int, content: Any, *, deflate: bool = False) -> None:
    """Save a tree of dicts, lists, tuples, scalars, bytes, arrays and tensors, atomically."""
    with replace_atomically(path) as file:
        write_to(file, kind, version, content, deflate=deflate)


def write_to(file: IO[bytes], kind: str, version: int, content: Any, *, deflate: bool = False) -> None:
    method = zipfile.ZIP_DEFLATED if deflate else zipfile.ZIP_STORED
    with zipfile.ZipFile(file, "w", method, compresslevel=1) as archive:
        _add_content(archive, kind, version, content)


@contextmanager
def streaming(file: IO[bytes], kind: str, version: int, name: str, content: dict[str, Any]) -> Iterator[IO[bytes]]:
    """Yield the first member, which is not compressed and so can be read in place. `content` is saved after it.

    Its entry `start` says where in the file the member begins. The caller may add to it until the block ends.
    """
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
            content["start"] = file.tell()
            yield member
        _add_content(archive, kind, version, content)


def _add_content(archive: zipfile.ZipFile, kind: str, version: int, content: Any) -> None:
    manifest = {"format": f"cleanrl-compressed {kind}", "version": version, "content": _pack(content, archive)}
    archive.writestr(_MANIFEST, json.dumps(manifest))


def read(path: Path, kind: str, newest_version: int, file: IO[bytes] | None = None, *, in_place: bool = False) -> Any:
    """Load what `write` saved, from `file` if it is open already. A UserError says what is wrong with it.

    in_place: what was `Lent` comes back as views of the file, which take no memory of the process's own.
    """
    try:
        with zipfile.ZipFile(file or path) as archive:
            manifest = json.loads(archive.read(_MANIFEST)) if _MANIFEST in archive.namelist() else {}
            if manifest.get("format") != f"cleanrl-compressed {kind}":
                raise UserError(f"{path} is not a cleanrl-compressed {kind}, or is damaged")
            check_version(path, manifest.get("version"), newest_version)
            return _unpack(manifest["content"], archive, in_place)
    except UserError:
        raise
    except Exception as error:  # a flipped bit can make zipfile, json or numpy raise nearly anything
        raise UserError(f"{path} is damaged or is not a {kind}: {one_line(error)}") from error


def format_of(path: Path) -> tuple[str, int]:
    """The kind and the version of a file that `read` has accepted."""
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read(_MANIFEST))
    return manifest["format"].removeprefix("cleanrl-compressed "), manifest["version"]


def _new_member(archive: zipfile.ZipFile, suffix: str) -> tuple[str, IO[bytes]]:
    name = f"{len(archive.filelist)}{suffix}"
    return name, archive.open(name, "w", force_zip64=True)


def _write_array(member: IO[bytes], array: np.ndarray) -> None:
    if array.nbytes <= _PIECE_BYTES or not array.flags.c_contiguous or array.dtype.kind not in NUMBER_KINDS:
        np.lib.format.write_array(member, array, allow_pickle=False)
        return
    # NumPy would copy 16 MB at a time, which is much beside a compressed buffer.
    np.lib.format.write_array_header_1_0(member, np.lib.format.header_data_from_array_1_0(array))
    data = np.asarray(array).reshape(-1).view(np.uint8)
    for start in range(0, len(data), _PIECE_BYTES):
        member.write(data[start : start + _PIECE_BYTES].data)


def _pack(value: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Lent):
        return _pack(value.data, archive) | {"lent": True}
    if isinstance(value, np.ndarray):
        name, member = _new_member(archive, ".npy")
        with member:
            _write_array(member, value)
        return {"array": name}
    if isinstance(value, torch.Tensor):
        # The memory layout is part of the state: fused Adam assumes that its moments are laid out like the weights.
        last = value.dim() == 4 and value.is_contiguous(memory_format=torch.channels_last)
        return {"tensor": _pack(value.numpy(force=True), archive), "channels_last": last}
    if isinstance(value, bytes):
        return {"bytes": _pack([value], archive)}
    if isinstance(value, list) and value and all(isinstance(item, bytes | memoryview) for item in value):
        name, member = _new_member(archive, ".bin")
        with member:
            for item in value:
                member.write(item)
        return {"blobs": name, "sizes": _pack(np.fromiter(map(len, value), np.int64), archive)}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_pack(item, archive) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[_pack(key, archive), _pack(item, archive)] for key, item in value.items()]}
    raise UserError(f"cannot save a {type(value).__name__}: give it state_dict() and load_state_dict()")


def _expect_end(member: IO[bytes]) -> None:
    if member.read(1):  # zipfile checks the CRC only on reaching a member's end
        raise ValueError("a member is longer than its contents")


def _mapped(archive: zipfile.ZipFile, name: str) -> memoryview:
    """The bytes of a member that is not compressed, where they lie in the file."""
    assert archive.fp is not None
    info = archive.getinfo(name)
    archive.fp.seek(info.header_offset)
    start = info.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(archive.fp.read(_LOCAL_HEADER.size)))
    # Only this member is mapped, since a mapping counts in full against `ulimit -v`. It has to begin on a page.
    page = info.header_offset - info.header_offset % mmap.ALLOCATIONGRANULARITY
    mapping = mmap.mmap(archive.fp.fileno(), start + info.file_size - page, access=mmap.ACCESS_COPY, offset=page)
    data = memoryview(mapping)[start - page :]
    if zlib.crc32(data) != info.CRC:
        raise ValueError(f"bad CRC-32 for {name}")
    return data


def _read_array(archive: zipfile.ZipFile, name: str, in_place: bool) -> np.ndarray:
    with archive.open(name) as member:
        if in_place:
            np.lib.format.read_magic(member)
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(member)
            numbers = np.frombuffer(_mapped(archive, name)[member.tell() :], dtype)
            return numbers.reshape(shape, order="F" if is_fortran else "C")
        array = np.lib.format.read_array(member, allow_pickle=False)
        _expect_end(member)
    return array


def _read_blobs(archive: zipfile.ZipFile, name: str, sizes: np.ndarray, in_place: bool) -> list[Any]:
    if sizes.min() < 0 or sizes.sum() != archive.getinfo(name).file_size:
        raise ValueError("a member's size does not match its index")
    if in_place:
        data = _mapped(archive, name)
        return [data[stop - size : stop] for size, stop in zip(sizes, sizes.cumsum(), strict=True)]
    with archive.open(name) as member:
        blobs = [member.read(int(size)) for size in sizes]
        _expect_end(member)
    return blobs


def _unpack(node: Any, archive: zipfile.ZipFile, in_place: bool = False) -> Any:
    def stays_in_place(name: str) -> bool:  # A user who unpacks a checkpoint and zips it again has compressed it.
        return in_place and "lent" in node and archive.getinfo(name).compress_type == zipfile.ZIP_STORED

    match node:
        case {"array": name}:
            return _read_array(archive, name, stays_in_place(name))
        case {"tensor": array, "channels_last": last}:
            tensor = torch.from_numpy(_unpack(array, archive))
            return tensor.contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)
        case {"bytes": blobs}:
            return _unpack(blobs, archive)[0]
        case {"blobs": name, "sizes": sizes}:
            return _read_blobs(archive, name, _unpack(sizes, archive), stays_in_place(name))
        case {"list": items}:
            return [_unpack(item, archive, in_place) for item in items]
        case {"tuple": items}:
            return tuple(_unpack(item, archive, in_place) for item in items)
        case {"dict": pairs}:
            return {_unpack(key, archive): _unpack(item, archive, in_place) for key, item in pairs}
        case dict() | list():
            raise ValueError("the manifest has an entry of an unknown kind")
    return node
