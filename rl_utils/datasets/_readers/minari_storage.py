"""The ways in which Minari lays out episodes on disk. An episode of T steps has T + 1 observations."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rl_utils.datasets._dataset import CHUNK_ROWS, spans
from rl_utils.datasets._io import is_gzipped, open_hdf5, open_seekable, with_or_without_gz
from rl_utils.errors import UserError, import_extra, one_line

_COLUMNS = ("actions", "rewards", "terminations", "truncations")
_ROWS_AT_ONCE = 32

Place = tuple[str | int, ...]  # the keys and numbers that lead to a part of a nested observation


class HDF5Episodes:
    """One file, with a group for each episode."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._file = open_hdf5(with_or_without_gz(folder / "main_data.hdf5"))
        numbers = sorted(int(name.removeprefix("episode_")) for name in self._file if name.startswith("episode_"))
        self.lengths = {number: len(self._file[f"episode_{number}/actions"]) for number in numbers}

    def __reduce__(self) -> tuple[Any, ...]:
        return HDF5Episodes, (self._folder,)

    def columns(self, episode: int) -> dict[str, np.ndarray]:
        return {name: self._file[f"episode_{episode}/{name}"][:] for name in _COLUMNS}

    def observations(self, episode: int, place: Place = ()) -> Iterator[Any]:
        stored = self._file[f"episode_{episode}/observations"]
        for key in place:
            stored = stored[key if isinstance(key, str) else f"_index_{key}"]
        return (stored[start:stop] for start, stop in spans(len(stored), _ROWS_AT_ONCE))


class ArrowEpisodes:
    """A folder for each episode, with one table of T + 1 rows. In the last row only the observation is real."""

    def __init__(self, folder: Path, kind: str) -> None:
        self._arrow = import_extra("pyarrow", "datasets", f"reading Minari's {kind} format")
        self._folder, self._kind = folder.absolute(), kind
        numbers = sorted(int(path.name) for path in folder.iterdir() if path.name.isdecimal())
        self.lengths = {number: len(self.columns(number)["actions"]) for number in numbers}

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowEpisodes, (self._folder, self._kind)

    def columns(self, episode: int) -> dict[str, np.ndarray]:
        with self._batches(episode, _COLUMNS) as batches:
            table = self._arrow.Table.from_batches(list(batches))
            return {name: np.array(table[name].to_pylist()[:-1]) for name in _COLUMNS}

    def observations(self, episode: int, place: Place = ()) -> Iterator[Any]:
        """Batches of rows. Each row is flat, or the bytes of a JPEG image."""
        with self._batches(episode, ("observations",)) as batches:
            for batch in batches:
                column = batch["observations"]
                for key in place:
                    column = column.field(str(key))
                for start, stop in spans(len(batch), _ROWS_AT_ONCE):
                    rows = column[start:stop]
                    if self._arrow.types.is_binary(rows.type):
                        yield rows.to_pylist()
                    elif self._arrow.types.is_nested(rows.type):
                        yield rows.flatten().to_numpy(zero_copy_only=False).reshape(len(rows), -1)
                    else:
                        yield rows.to_numpy(zero_copy_only=False)

    @contextmanager
    def _batches(self, episode: int, columns: tuple[str, ...]) -> Iterator[Iterator[Any]]:
        path = with_or_without_gz(self._folder / str(episode) / f"part-0.{self._kind}")
        # An Arrow episode is one batch, of gigabytes if it is long. ClipsFile, only the rows in use need memory.
        with open_seekable(path) if is_gzipped(path) else self._arrow.memory_map(str(path)) as source:
            try:
                if self._kind == "parquet":
                    parquet = import_extra("pyarrow.parquet", "datasets", "reading Parquet")
                    yield parquet.ParquetFile(source).iter_batches(CHUNK_ROWS, columns=columns)
                else:
                    file = self._arrow.ipc.open_file(source)
                    yield (_checked(file.get_batch(i).select(columns)) for i in range(file.num_record_batches))
            except self._arrow.ArrowInvalid as error:
                raise UserError(f"{path} is damaged or incomplete: {one_line(error)}") from error


def _checked(batch: Any) -> Any:
    """Arrow trusts the offsets in a file unless it is told to check them."""
    batch.validate(full=True)
    return batch
