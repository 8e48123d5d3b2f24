"""A pickle names modules, classes and attributes. Those of earlier releases must still open."""

import gzip
import pickle
import shutil

import numpy as np
import pytest
import torch
from dataset_helpers import assert_same, whole
from helpers import ARM_DATA, DATA, PONG_DATA, python

from rl_utils import datasets

PICKLE = DATA / "formats" / "datasets_v1.pkl.gz"


@pytest.fixture(autouse=True)
def files_that_the_pickle_names():
    shutil.copy(DATA / "formats" / "v4" / "pong.clips", ".")
    shutil.copy(ARM_DATA, "arm.demos")


def test_pickled_datasets_give_their_rows():
    stored, pong = pickle.loads(gzip.decompress(PICKLE.read_bytes())), datasets.read(PONG_DATA)
    assert_same(whole(stored["version 2"]), whole(pong))
    for name, copies, fraction in (("in place", 1, 0.5), ("in memory", 2, 0.05)):
        expected = datasets.PackedSet([pong], "none", fraction)
        rows = np.arange(copies * len(expected))
        found = stored[name].take(rows, datasets.Chunk._fields)
        torch.testing.assert_close(found, expected.take(rows % len(expected), datasets.Chunk._fields), rtol=0, atol=0)
    demos = datasets.Demonstrations([ARM_DATA])
    rows = np.arange(len(demos))
    torch.testing.assert_close(stored["demonstrations"].tensors(rows), demos.tensors(rows), rtol=0, atol=0)


@pytest.mark.slow
def test_a_moved_module_is_found_before_anything_has_been_imported():
    program = r"import pickle; print(pickle.loads(b'crl_utils.datasets._robots.file\nRobotFile\n.').__name__)"
    assert python("-c", program).stdout.strip() == "DemosFile"
