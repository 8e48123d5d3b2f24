"""The folder as a copy in another project, and its cache of compiled kernels."""

import shutil
from pathlib import Path

import pytest
from helpers import python

from rl_utils import compressed_array

PROGRAM = """
import sys
from {} import CompressedArray
array = CompressedArray((9, 84, 84))
print(array[3].sum(), array.__class__.__module__, {{"torch", "rl_utils"}} & set(sys.modules))
"""


@pytest.mark.slow
def test_a_copy_works_under_two_names_and_with_a_damaged_cache():
    shutil.copytree(compressed_array.__path__[0], "agent/pictures", ignore=shutil.ignore_patterns("__pycache__"))

    def compiles(name, folder):
        done = python("-c", PROGRAM.format(name), cwd=folder, env={"PYTHONPATH": ""})
        assert done.stdout.split() == ["0", name, "set()"] and done.stderr.count("\n") <= 1
        return "compiling" in done.stderr

    assert [compiles("pictures", "agent"), compiles("agent.pictures", ".")] == [True, True]
    indices = list(Path("agent").rglob("*.nbi"))
    for number, path in enumerate(indices):
        path.write_bytes(b"not a pickle" * (number % 2))
    assert indices and [compiles("pictures", "agent"), compiles("pictures", "agent")] == [True, False]
