"""Saying what a file is from its content, so that one given in the wrong place is not called damaged."""

import re
import zipfile
from enum import StrEnum
from typing import IO


class Kind(StrEnum):
    """Each value completes the sentence "This file is ..."."""

    EMPTY = "empty"
    SB3_MODEL = "a Stable-Baselines3 model"
    TORCH = "a PyTorch model file"
    OLD_TORCH = "a PyTorch model file in the format before 1.6"
    FLAX = "a Flax model, as CleanRL's JAX scripts write"
    SAFETENSORS = "a safetensors model"
    CHECKPOINT = "a run's checkpoint"
    DATASET = "a cleanrl-compressed dataset"
    ROBOT_DATASET = "a cleanrl-compressed dataset of a robot"
    NPZ = "a NumPy .npz archive"
    NPY = "a NumPy array"
    ZIP = "a ZIP archive of other files, which must be unpacked first"
    TAR = "a tar archive, which must be unpacked first"
    GZIP = "a gzip file"
    COMPRESSED = "an xz, bzip2 or zstd file, which must be unpacked first"
    TFRECORD = "a TFRecord file"
    HDF5 = "an HDF5 file"
    PICKLE = "a pickle"
    ARROW = "an Arrow or Parquet table"
    LFS_POINTER = "a Git LFS pointer, which `git lfs pull` replaces with the real file"
    WEB_PAGE = "a web page, perhaps from a download that failed"
    TEXT = "text"
    UNKNOWN = "binary data of an unknown kind"


# How each kind of file begins. The first match counts.
_BEGINNINGS = {
    Kind.EMPTY: rb"\Z",
    Kind.ZIP: rb"PK(\x03\x04|\x05\x06)",
    Kind.HDF5: rb"\x89HDF",
    Kind.NPY: rb"\x93NUMPY",
    Kind.GZIP: rb"\x1f\x8b",
    Kind.COMPRESSED: rb"\xfd7zXZ|BZh[1-9]1AY|\x28\xb5\x2f\xfd",
    Kind.TFRECORD: rb"[^\0].{2}\0{5}.{4}\n",
    Kind.OLD_TORCH: rb"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46",
    Kind.PICKLE: rb"\x80[\x02-\x05]",
    Kind.ARROW: rb"ARROW1|PAR1",
    Kind.FLAX: rb"[\x81-\x8f].{0,16}\xa6params",
    Kind.SAFETENSORS: rb'.{4}\0{4}\{"',
    Kind.TAR: rb".{257}ustar",
    Kind.LFS_POINTER: rb"version https://git-lfs",
    Kind.WEB_PAGE: rb"(?i)\s*<(!doctype html|html)",
    Kind.TEXT: rb"[\t\n\r\x20-\xff]+\Z",
}


def kind_of(file: IO[bytes]) -> Kind:
    """What an open file is. A ZIP that was cut short raises `zipfile.BadZipFile`. The position is left anywhere."""
    head = file.read(512)
    kind = next((kind for kind, pattern in _BEGINNINGS.items() if re.match(pattern, head, re.DOTALL)), Kind.UNKNOWN)
    if kind != Kind.ZIP:
        return kind
    with zipfile.ZipFile(file) as archive:
        return _kind_of_zip(archive)


def _kind_of_zip(archive: zipfile.ZipFile) -> Kind:
    names = archive.namelist()
    if "data" in names and "policy.pth" in names:
        return Kind.SB3_MODEL
    if any(name.endswith("/data.pkl") for name in names):
        return Kind.TORCH
    if "manifest.json" in names:
        with archive.open("manifest.json") as manifest:
            head = manifest.read(64)
        if b"cleanrl-compressed robot dataset" in head:
            return Kind.ROBOT_DATASET
        if b"cleanrl-compressed" in head:
            return Kind.DATASET if b"dataset" in head else Kind.CHECKPOINT
    if names and all(name.endswith(".npy") for name in names):
        return Kind.NPZ
    return Kind.ZIP
