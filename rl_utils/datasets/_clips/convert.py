"""Saving any Atari data as a .clips file: shard by shard, on several cores, and going on after an interruption."""

import dataclasses
import multiprocessing
import shutil
import signal
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from rl_utils._files.locks import lock_folder
from rl_utils.codecs import Codec
from rl_utils.datasets._clips.file import ClipsFile, open_clips
from rl_utils.datasets._clips.writing import FILE_COMPRESSION, new_clips_file, new_coding
from rl_utils.datasets._dataset import Chunk, Dataset
from rl_utils.datasets._errors import reading
from rl_utils.datasets._io import check_writable
from rl_utils.datasets._origin import Origin
from rl_utils.datasets._readers.dopamine import Dopamine
from rl_utils.errors import notice
from rl_utils.hardware.machine import keep_freed_memory, usable_cores

_ROWS_FOR_A_PROCESS = 200_000  # Fewer are coded in less time than a process takes to start.
_CODEC = Codec(FILE_COMPRESSION)


def convert(dataset: Dataset, target: Path, origin: Origin) -> None:
    """Each part is first saved in a folder beside the target. A part that is there already is not read again."""
    check_writable(target)
    parts = dataset.parts
    if len(parts) == 1 and not _can_be_copied(parts[0]):
        _save((parts[0], target, origin), show_progress=True)
        return
    folder = target.with_name(target.name + ".shards.partial")
    folder.mkdir(exist_ok=True)
    with lock_folder(folder):
        shards = {part: folder / _shard_name(part) for part in parts if not _can_be_copied(part)}
        jobs = [(part, path, part.origin) for part, path in shards.items() if not path.exists()]
        if len(jobs) < len(shards):
            notice(f"{len(shards) - len(jobs)} of {len(shards)} shards were converted earlier, and are kept")
        with _saving(jobs) as saved:
            for _ in tqdm(saved, "converting", len(jobs), unit=" shards", disable=None):
                pass
        with new_clips_file(target, origin, dataset.observation_shape, _CODEC) as file:
            for part in parts:
                shard = open_clips(shards[part]) if part in shards else part
                assert isinstance(shard, ClipsFile)
                shard.copy_to(file)
    shutil.rmtree(folder)


def _can_be_copied(part: Dataset) -> bool:
    return isinstance(part, ClipsFile) and part.serves_as(FILE_COMPRESSION)


def _shard_name(part: Dataset) -> str:
    """It changes with the source, so that a shard of other data is never taken for this one's."""
    with reading(part.path):
        file = part.path.stat()
    source = (part.path.resolve(), file.st_size, file.st_mtime_ns, part.observation_shape)
    return f"{len(part)}-{zlib.crc32(repr((*source, dataclasses.astuple(part.origin))).encode()):08x}.clips"


@contextmanager
def _saving(jobs: list[tuple[Dataset, Path, Origin]]) -> Iterator[Iterator[None]]:
    """Dopamine's checkpoints are many and large, and hold no open file, so other processes can take them."""
    processes = min(usable_cores(), len(jobs), sum(len(part) for part, _, _ in jobs) // _ROWS_FOR_A_PROCESS)
    if processes < 2 or not all(isinstance(part, Dopamine) for part, _, _ in jobs):
        yield map(_save, jobs)
        return
    # Ctrl-C reaches every process of the terminal. Only this one acts on it, and leaving the block ends the others.
    with multiprocessing.get_context("spawn").Pool(processes, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        yield pool.imap_unordered(_save, jobs)


def _save(job: tuple[Dataset, Path, Origin], show_progress: bool = False) -> None:
    part, path, origin = job
    keep_freed_memory()  # Otherwise each chunk's pages are faulted in anew.
    coding = new_coding(part.observation_shape, _CODEC.name)
    chunks: Iterator[Chunk] = part.sliding_chunks() if isinstance(part, Dopamine) else iter(part)
    # Even a disabled bar makes a lock, which Python reports as leaked when the pool ends its workers.
    if show_progress:
        chunks = _with_progress(chunks, len(part))
    with new_clips_file(path, origin, coding.shape, coding.codec) as file:
        file.add_chunks(chunks, coding)


def _with_progress(chunks: Iterator[Chunk], rows: int) -> Iterator[Chunk]:
    with tqdm(desc="converting", total=rows, unit=" rows", disable=None) as bar:
        for chunk in chunks:
            yield chunk
            bar.update(len(chunk.actions))
