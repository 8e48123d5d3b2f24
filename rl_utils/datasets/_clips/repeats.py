"""Finding the Atari datasets whose rows are in another as well, as shards are in their converted copy.

Robot data is matched episode by episode. That would not do here: shuffled rows have no episodes, and a log has too
many rows to hash them all at each start. So datasets are matched by their first rows, at the few places where one can
begin within another.
"""

import itertools
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rl_utils.datasets._clips.file import ClipsFile
from rl_utils.datasets._clips.indexed import IndexedDataset
from rl_utils.datasets._dataset import Dataset, spans
from rl_utils.errors import UserError, notice

_HEAD_ROWS = 256  # Two datasets are read through only if so many rows agree.
_FIELDS = ("observations", "actions", "rewards")


class _Match(NamedTuple):
    """The first `length` rows of `other` are in a dataset, from its row `start` on."""

    other: Dataset
    start: int
    length: int


def find_repeats(datasets: list[Dataset]) -> dict[Dataset, Dataset]:
    """The datasets to leave out, each with one that has its rows. Of two equal ones, the later is left out."""
    if len(datasets) < 2:
        return {}
    heads = {dataset: _head(dataset, 0) for dataset in datasets}
    repeats: dict[Dataset, Dataset] = {}
    for dataset in sorted(datasets, key=len, reverse=True):
        if dataset in repeats:
            continue
        others = {other: head for other, head in heads.items() if other is not dataset and other not in repeats}
        matches = _matches(dataset, heads[dataset], others)
        # A log's last shard goes on growing after the log has been converted.
        longer = [match for match in matches if match.length < len(match.other)]
        if not longer:
            repeats |= {match.other: dataset for match in matches}
        elif _cover(matches, len(dataset)):
            repeats[dataset] = longer[0].other
        else:
            raise UserError(
                f"{dataset.path} and {longer[0].other.path} have {longer[0].length:,} rows in common, which would "
                "count twice, and each has others: name only one of them"
            )
    return repeats


def _matches(dataset: Dataset, own_head: bytes, heads: dict[Dataset, bytes]) -> list[_Match]:
    """Where other datasets lie in this one: at its start, where a converted shard begins, or after another match."""
    seams = dataset.section_starts if isinstance(dataset, ClipsFile) else [0]
    starts, matches = list(seams), []
    for start in starts:  # The list grows on the way.
        end = min([seam for seam in seams if seam > start], default=len(dataset))
        head = _head(dataset, start)[: 4 * (end - start)] if start else own_head[: 4 * end]
        for other, other_head in heads.items():
            if not (head.startswith(other_head) or other_head.startswith(head)):
                continue
            pairs = zip(_rows(dataset, start), _rows(other, 0), strict=False)
            count = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
            if count == len(other) or start + count in (*seams, len(dataset)):
                matches.append(_Match(other, start, count))
                if isinstance(dataset, IndexedDataset) and start + count not in (*starts, len(dataset)):
                    starts.append(start + count)
            elif str(dataset.path) < str(other.path) or start:  # Each pair of beginnings is met twice.
                notice(f"warning: {other.path} begins with {count:,} rows that {dataset.path} has too, and both count")
    return matches


def _cover(matches: list[_Match], length: int) -> bool:
    reached = 0
    for match in sorted(matches, key=lambda match: match.start):
        if match.start <= reached:
            reached = max(reached, match.start + match.length)
    return reached == length


def _head(dataset: Dataset, start: int) -> bytes:
    """Four bytes of checksum for each of the first rows."""
    rows = itertools.islice(_rows(dataset, start), _HEAD_ROWS)
    return np.array([zlib.crc32(row) for row in rows], np.uint32).tobytes()


def _rows(dataset: Dataset, start: int) -> Iterator[bytes]:
    """Row by row, because formats differ in where their chunks end. Only our own can start after row 0."""
    if isinstance(dataset, IndexedDataset):
        pieces = (dataset.take(start + np.arange(*span), _FIELDS) for span in spans(len(dataset) - start))
    else:
        pieces = (chunk._asdict() for chunk in dataset)
    for piece in pieces:
        for row in zip(*(piece[name] for name in _FIELDS), strict=True):
            yield b"".join(field.tobytes() for field in row)
