"""The folder as a copy in another project, and its cache of compiled kernels."""

import shutil
from pathlib import Path

import pytest
from helpers import python

from rl_utils import compressed_array
from rl_utils.compressed_array import compiling

PROGRAM = """
import sys
from {} import CompressedArray
array = CompressedArray((9, 84, 84))
optional = {{"torch", "rl_utils", "zstandard", "lz4", "isal"}}
print(array[3].sum(), array.__class__.__module__, optional & set(sys.modules))
"""


@pytest.mark.slow
def test_a_copy_works_under_two_names_and_with_a_damaged_cache():
    shutil.copytree(compressed_array.__path__[0], "agent/images", ignore=shutil.ignore_patterns("__pycache__"))

    def compiles(name, folder):
        done = python("-c", PROGRAM.format(name), cwd=folder, env={"PYTHONPATH": ""})
        assert done.stdout.split() == ["0", name, "set()"]
        assert done.stderr.count("\n") <= 1
        return "compiling" in done.stderr

    assert [compiles("images", "agent"), compiles("agent.images", ".")] == [True, True]
    indices = list(Path("agent").rglob("*.nbi"))
    for number, path in enumerate(indices):
        path.write_bytes(b"not a pickle" * (number % 2))
    assert indices
    assert [compiles("images", "agent"), compiles("images", "agent")] == [True, False]


def test_a_change_to_any_file_gives_the_kernels_a_new_cache():
    folder = shutil.copytree(compressed_array.__path__[0], Path("copy"), ignore=shutil.ignore_patterns("__pycache__"))
    fingerprint, paths = compiling._fingerprint.__wrapped__, list(folder.rglob("*.py"))
    assert folder / "_kernels" / "memory.py" in paths
    seen = {fingerprint(folder)}
    for path in paths:
        path.write_bytes(path.read_bytes() + b"# changed\n")
        seen.add(fingerprint(folder))
    assert len(seen) == 1 + len(paths)
