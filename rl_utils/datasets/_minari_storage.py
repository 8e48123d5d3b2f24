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


class HDF5Episodes:
    """One file, with a group for each episode."""

    def __init__(self, folder: Path) -> None:
        self._file = open_hdf5(with_or_without_gz(folder / "main_data.hdf5"))
        numbers = sorted(int(name.removeprefix("episode_")) for name in self._file if name.startswith("episode_"))
        self.lengths = {number: len(self._file[f"episode_{number}/actions"]) for number in numbers}

    def columns(self, episode: int) -> dict[str, np.ndarray]:
        return {name: self._file[f"episode_{episode}/{name}"][:] for name in _COLUMNS}

    def observations(self, episode: int) -> Iterator[Any]:
        stored = self._file[f"episode_{episode}/observations"]
        return (stored[start:stop] for start, stop in spans(len(stored)))


class ArrowEpisodes:
    """A folder for each episode, with one table of T + 1 rows. In the last row only the observation is real."""

    def __init__(self, folder: Path, kind: str, shape: tuple[int, ...]) -> None:
        self._arrow = import_extra("pyarrow", "datasets", f"reading Minari's {kind} format")
        self._folder, self._kind, self._shape = folder, kind, shape
        numbers = sorted(int(path.name) for path in folder.iterdir() if path.name.isdecimal())
        self.lengths = {number: len(self.columns(number)["actions"]) for number in numbers}

    def columns(self, episode: int) -> dict[str, np.ndarray]:
        with self._batches(episode, _COLUMNS) as batches:
            table = self._arrow.Table.from_batches(list(batches))
            return {name: np.array(table[name].to_numpy()[:-1]) for name in _COLUMNS}

    def observations(self, episode: int) -> Iterator[Any]:
        with self._batches(episode, ("observations",)) as batches:
            for batch in batches:
                for start, stop in spans(len(batch)):
                    rows = batch["observations"][start:stop]
                    if self._arrow.types.is_binary(rows.type):  # JPEG
                        yield rows.to_pylist()
                    else:
                        yield rows.flatten().to_numpy().reshape(-1, *self._shape)

    @contextmanager
    def _batches(self, episode: int, columns: tuple[str, ...]) -> Iterator[Iterator[Any]]:
        path = with_or_without_gz(self._folder / str(episode) / f"part-0.{self._kind}")
        # An Arrow episode is one batch, of gigabytes if it is long. Mapped, only the rows in use need memory.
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
