"""Finding the Atari datasets whose rows are in another as well, as shards are in their converted copy.

Robot data is matched episode by episode. That would not do here: shuffled rows have no episodes, and a log has too
many rows to hash them all at each start. So datasets are matched by their first rows, at the few places where one can
begin within another.
"""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rl_utils.datasets._clips.file import ClipsFile
from rl_utils.datasets._clips.indexed import IndexedDataset
from rl_utils.datasets._dataset import Dataset, spans
from rl_utils.datasets._readers.dopamine import Dopamine
from rl_utils.errors import UserError, notice

_HEAD_ROWS = 256  # Two datasets are read through only if so many rows agree.
_FIELDS = ("observations", "actions", "rewards")
_ACTIONS = ("actions",)  # They tell most datasets apart, and are far quicker to read than the images.


class _Match(NamedTuple):
    """The first `length` rows of `other` are in a dataset, from its row `start` on."""

    other: Dataset
    start: int
    length: int


def find_repeats(datasets: list[Dataset]) -> dict[Dataset, Dataset]:
    """The datasets to leave out, each with one that has its rows. Of two equal ones, the later is left out."""
    if len(datasets) < 2:
        return {}
    head = functools.cache(_head)
    repeats: dict[Dataset, Dataset] = {}
    for dataset in sorted(datasets, key=len, reverse=True):
        if dataset in repeats:
            continue
        others = [other for other in datasets if other is not dataset and other not in repeats]
        matches = _matches(dataset, others, head)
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


def _matches(dataset: Dataset, others: list[Dataset], head: Callable[..., bytes]) -> list[_Match]:
    """Where other datasets lie in this one: at its start, where a converted shard begins, or after another match."""
    seams = dataset.section_starts if isinstance(dataset, ClipsFile) else [0]
    starts, matches = list(seams), []
    for start in starts:  # The list grows on the way.
        end = min([seam for seam in seams if seam > start], default=len(dataset))
        alike = others
        for fields in (_ACTIONS, _FIELDS):
            if alike:
                own = head(dataset, start, fields)[: 4 * (end - start)]
                alike = [other for other in alike if _begin_alike(own, head(other, 0, fields))]
        for other in alike:
            pairs = zip(_rows(dataset, start, _FIELDS), _rows(other, 0, _FIELDS), strict=False)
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


def _begin_alike(head: bytes, other_head: bytes) -> bool:
    return head.startswith(other_head) or other_head.startswith(head)


def _head(dataset: Dataset, start: int, fields: tuple[str, ...]) -> bytes:
    """Four bytes of checksum for each of the first rows."""
    rows = itertools.islice(_rows(dataset, start, fields), _HEAD_ROWS)
    return np.array([zlib.crc32(row) for row in rows], np.uint32).tobytes()


def _rows(dataset: Dataset, start: int, fields: tuple[str, ...]) -> Iterator[bytes]:
    """Row by row, because formats differ in where their chunks end. Only our own can start after row 0."""
    pieces: Iterable[dict[str, np.ndarray]]
    if isinstance(dataset, IndexedDataset):
        pieces = (dataset.take(start + np.arange(*span), fields) for span in spans(len(dataset) - start))
    elif isinstance(dataset, Dopamine) and fields == _ACTIONS:  # Its first stack may need the file's last frames.
        pieces = [{"actions": dataset.actions}]
    else:
        pieces = (chunk._asdict() for chunk in dataset)
    for piece in pieces:
        for row in zip(*(piece[name] for name in fields), strict=True):
            yield b"".join(field.tobytes() for field in row)
