"""Which rows a fraction of a dataset keeps."""

import numpy as np

from rl_utils.errors import UserError

_RUN_ROWS = 1000  # One run is kept of each so many rows, so that clips stay long.


class Share:
    """`fraction` of `length` rows, in runs that are spread evenly from the first row to the last."""

    def __init__(self, length: int, fraction: float) -> None:
        if not 0 < fraction <= 1:
            raise UserError(f"the fraction must be above 0 and at most 1, not {fraction}")
        self.fraction = fraction
        self._count = max(round(length * fraction), 1)
        n_runs = -(-length // _RUN_ROWS)
        runs = np.arange(n_runs)
        kept_before = self._count * runs // n_runs
        lengths = np.diff(kept_before, append=self._count)
        self._kept_before, self.lengths = kept_before[lengths > 0], lengths[lengths > 0]
        self.firsts = (kept_before + (length - self._count) * runs // n_runs)[lengths > 0]

    def __len__(self) -> int:
        return self._count

    def source_rows(self, rows: np.ndarray) -> np.ndarray:
        """Where in the whole dataset these rows of the share lie."""
        runs = self._kept_before.searchsorted(rows, side="right") - 1
        return self.firsts[runs] + rows - self._kept_before[runs]

    def keeps(self, source_rows: np.ndarray) -> np.ndarray:
        return self._count_before(source_rows + 1) > self._count_before(source_rows)

    def kept(self, source_rows: np.ndarray) -> np.ndarray:
        """The rows of the share that are among these rows of the whole dataset."""
        return self._count_before(source_rows[self.keeps(source_rows)])

    def next_kept(self, source_rows: np.ndarray) -> np.ndarray:
        """The rows of the share that are the first at or after any of these."""
        rows = np.unique(self._count_before(source_rows))
        return rows[rows < self._count]

    def _count_before(self, source_rows: np.ndarray) -> np.ndarray:
        runs = np.maximum(self.firsts.searchsorted(source_rows, side="right") - 1, 0)
        return self._kept_before[runs] + (source_rows - self.firsts[runs]).clip(0, self.lengths[runs])
