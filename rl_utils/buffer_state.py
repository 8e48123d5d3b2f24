"""Saving a buffer and counting its memory, from its attributes alone."""

from typing import Any, ClassVar

import numpy as np

from rl_utils._files.snapshots import is_savable, restore_buffer, snapshot_buffer
from rl_utils._released import buffers as released
from rl_utils._released.buffers import BufferState
from rl_utils.errors import notice

__all__ = ["BufferState", "SavedBuffer"]


class SavedBuffer:
    """A base that saves every attribute of a buffer under its name, so that a new column cannot be forgotten.

    Attributes may be arrays, tensors, plain data, NumPy generators, objects with `state_dict`, and dicts of these.
    Any other is named in a warning. An array with a row for each slot is a *column*, whose unused rows are left out.
    """

    _settings: ClassVar[tuple[str, ...]] = ()
    """What the buffer was made with. A saved state with other values is refused."""
    _not_saved: ClassVar[tuple[str, ...]] = ("device",)

    def __len__(self) -> int:
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        """All the memory that the held transitions take. Rows not yet written cost none."""
        parts, (used, _) = vars(self), self._rows_of_a_column()
        in_use = parts | {name: parts[name][:used] for name in self._columns(parts)}
        return sum(getattr(part, "nbytes", 0) for part in in_use.values())

    def state_dict(self) -> dict[str, Any]:
        """The buffer as it is now. Later adds change nothing in the result."""
        parts = self._saved_parts()
        for name in sorted(vars(self).keys() - parts.keys() - set(self._not_saved)):
            notice(f"warning: the buffer's {name} cannot be saved: give it a state_dict(), or list it in _not_saved")
        return snapshot_buffer(parts, self._columns(parts), rows=self._rows_of_a_column()[0])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A state that does not fit is refused, and changes nothing."""
        parts = self._saved_parts()
        state = released.upgrade_state(state, parts)
        if SavedBuffer not in type(self).__bases__:
            released.tolerate_a_subclass(state, parts, self._settings)
        restore_buffer(parts, self._columns(parts), self._settings, state)
        vars(self).update(parts)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(released.upgrade_pickle(attributes))

    def _rows_of_a_column(self) -> tuple[int, int]:
        """How many are in use, and how many there are. A buffer with no `capacity` has no columns."""
        return len(self), getattr(self, "capacity", -1)

    def _saved_parts(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if name not in self._not_saved and is_savable(part)}

    def _columns(self, parts: dict[str, Any]) -> list[str]:
        _, length = self._rows_of_a_column()
        return [name for name, part in parts.items() if isinstance(part, np.ndarray) and part.shape[:1] == (length,)]
