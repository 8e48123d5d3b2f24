"""Each adapter under its real host: the same weights as on the plain buffer, also after loading in a new process."""

import os
import subprocess
import sys
from pathlib import Path

import host_runs
import pytest
from helpers import PONG_DATA, ROOT, python

from rl_utils.adapters._common import require

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.slow
def test_sb3_torchrl_and_tianshou_learn_the_same():
    names = "sb3-dqn", "sb3-sac", "sb3-ppo", "torchrl", "tianshou"
    host_runs.compare("first_half", *names)
    assert python(host_runs.__file__, "second_half", *names).stdout.count("same weights") == len(names)


@pytest.mark.slow
@pytest.mark.skipif("D3RLPY_PYTHON" not in os.environ, reason="d3rlpy needs an environment of its own: see .ci/run")
def test_d3rlpy_learns_the_same():
    def run(*argv):
        paths = os.pathsep.join((str(ROOT), str(ROOT / "tests")))
        command = [os.environ["D3RLPY_PYTHON"], *map(str, argv)]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": paths})
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert "all checks passed" in run(Path(__file__).with_name("d3rlpy_checks.py"), PONG_DATA)
    assert "same weights" in run(host_runs.__file__, "second_half", "d3rlpy")


@pytest.mark.slow
def test_no_host_is_imported_unasked():
    loaded = python("-c", "import sys, rl_utils.adapters.sb3; print(*sys.modules)").stdout.split()
    assert not {"stable_baselines3", "torchrl", "tianshou", "d3rlpy"} & set(loaded)


def test_a_host_that_cannot_be_served_gets_one_line(monkeypatch):
    import tianshou

    with pytest.raises(
        ImportError, match=rf"^this adapter cannot serve tianshou {tianshou.__version__} .*tested with tianshou 2\.1$"
    ):
        require("tianshou.data", "ReplayBuffer.renamed")
    monkeypatch.setitem(sys.modules, "d3rlpy", None)
    with pytest.raises(ImportError, match=r"^this adapter needs d3rlpy .*tested with d3rlpy 2\.8$"):
        require("d3rlpy.dataset", "Episode")
