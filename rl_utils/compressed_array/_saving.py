"""Saving several arrays in one piece."""

from functools import partial
from typing import Any

import numpy as np

from ._array import CompressedArray


def save_together(arrays: dict[Any, CompressedArray]) -> list[dict[str, Any]]:
    """A snapshot of these arrays, with one entry for each set of them that share. It has their frames once."""
    saved = []
    for family in dict.fromkeys(array._family for array in arrays.values()):
        members = {name: array for name, array in arrays.items() if array._family is family}
        with family.writing:
            frames = family.save(np.concatenate([array._ids.reshape(-1) for array in members.values()]))
        saved.append({"arrays": {name: array._description() for name, array in members.items()}, "frames": frames})
    return saved


def load_together(arrays: dict[Any, CompressedArray], saved: list[dict[str, Any]]) -> None:
    """Undo `save_together`. An array that has more rows than were saved gets zeros in the rest."""
    loaded = {}
    for group in saved:  # Everything is checked and loaded first, so that a refusal changes no array.
        family = arrays[next(iter(group["arrays"]))]._family
        for name, layout in group["arrays"].items():
            array = arrays[name]
            shape, dtype = (len(array), *layout["shape"][1:]), np.dtype(layout["dtype"])
            if (shape, dtype) != (array.shape, array.dtype) or layout["shape"][0] > len(array):
                raise ValueError(f"the saved {name} are {dtype} of shape {layout['shape']}, and this is {array!r}")
            loaded[name] = array.in_family(family, **layout)
        members = [loaded[name] for name in group["arrays"]]
        sizes = [member._ids.size for member in members]
        owner, ids = family.new_ids((sum(sizes),))  # These hold the frames until each array has taken its own.
        channels = members[0]._planes_last(members[0]._ids).shape[-3]
        family.write(ids, ..., partial(family.restore, group["frames"], ids.shape, channels))
        for member, own in zip(members, np.split(ids, np.cumsum(sizes)[:-1]), strict=True):
            member[...] = member._view(own.reshape(member._ids.shape), None, member.frame_axes)
        del owner
    for name, images in loaded.items():
        arrays[name].lazy[len(images) :].clear()
        arrays[name][: len(images)] = images
