"""Files written by earlier releases must open whole."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from dataset_helpers import assert_same, whole
from helpers import ARM_DATA, DATA, PONG_DATA, SCRIPTS, Arm, main, rnnsac
from make_format_samples import buffer_checksum, pictures, sweep_folder

from rl_utils.compressed_array import CompressedArray
from rl_utils.evaluation import Games
from rl_utils.policy import load_policy

VERSIONS = sorted((DATA / "formats").glob("v*"))
RUNS = [
    pytest.param(version, name, id=f"{version.name}-{name}")
    for version in VERSIONS
    for name in json.loads((version / "expected.json").read_text())
]


@pytest.mark.slow
@pytest.mark.parametrize(("version", "name"), RUNS)
def test_a_stored_run_resumes_with_its_buffer_and_is_evaluated(version, name, monkeypatch, capsys):
    shutil.copy(version / "pong.clips", ".")
    shutil.copy(ARM_DATA, "arm.demos")
    expected = json.loads((version / "expected.json").read_text())[name]
    assert buffer_checksum(SCRIPTS[name], version / name) == expected
    monkeypatch.setitem(Games.__init__.__kwdefaults__, "max_steps", 20)
    main(SCRIPTS[name], "--evaluate", version / name, "--eval-episodes", 1)
    assert "mean return" in capsys.readouterr().out


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_a_stored_dataset_reads(version):
    assert_same(whole(version / "pong.clips"), whole(PONG_DATA))


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_a_stored_sweep_knows_which_trials_ended(version):
    shutil.copy(rnnsac.__file__, shutil.copytree(version / "sweep", "sweep"))
    assert sweep_folder(Path("sweep")).ended == [1]


@pytest.mark.parametrize("version", VERSIONS[1:], ids=lambda path: path.name)
def test_stored_compressed_arrays_open_and_still_share(version):
    """Release 0.1 had no array."""
    saved = pickle.loads((version / "compressed_arrays.pkl").read_bytes())
    loaded = CompressedArray((4, 3, 15, 21), np.uint8)
    loaded.load_state_dict(saved["state"])
    assert np.array_equal(saved["arrays"], pictures()) and np.array_equal(loaded, pictures()[1])
    assert saved["arrays"][1].nbytes == 4 * 3 * 4  # Only its ids: the first array counts the tiles.


def test_a_stored_description_rebuilds_its_policy():
    policy = load_policy(DATA / "formats/described_v1.cleanrl_model", deterministic=True)
    assert policy.observation_space == Arm.observation_space
    assert [name for name, _ in policy.description.wrappers] == ["NamedInputs", "ActionMasks", "FlatActions"]
    assert policy(Arm().reset(seed=0)[0])[0] == pytest.approx(12.18326, abs=1e-4)
