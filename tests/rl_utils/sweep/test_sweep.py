"""Sweeps on a real Ray, which listens on loopback."""

import contextlib
import ipaddress
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, main, python, rnnsac, scalars, small, train, weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.name == "nt", reason="uses signals"),
    pytest.mark.xdist_group("ray"),
]
FLAGS = [*small(rnnsac), "--eval-episodes", "2", "--eval-frequency", "80"]

# One of our scripts, except that a trial with this seed dawdles from step 120 on, until the file "hurry" exists.
DAWDLING = """
import os, time
from pathlib import Path

from cleanrl_compressed.rnnsac_pomdp import *
from cleanrl_compressed.rnnsac_pomdp import train as real_train
from rl_utils.run._monitor import Monitor

def train(args):
    advance = Monitor.advance

    def dawdle(self, step, *rest):
        advance(self, step, *rest)
        if args.seed == {seed} and step >= 120 and not Path("hurry").exists():
            Path("dawdling").write_text(f"GPUs: {{os.environ['CUDA_VISIBLE_DEVICES']}}")
            time.sleep(2)

    Monitor.advance = dawdle
    real_train(args)
"""

# A script in the form of the first release, with no `env_maker`. Its score is its --quality.
# With a negative one it scores too well to be pruned, and then fails.
OWN_SCRIPT = """
from dataclasses import dataclass

import gymnasium as gym
import torch

from rl_utils.flags import RunArgs
from rl_utils.run import Run

@dataclass
class Args(RunArgs):
    env_id: str = "CartPole-v1"
    quality: float = 0

def make_env(env_id, render_mode=None):
    return gym.make(env_id)

def train(args):
    print("this is no message to the worker")
    with Run(args, script=__file__) as run:
        run.resume({}, model=torch.nn.Linear(1, 1))
        while True:
            if run.evaluation_due:
                with run.evaluation_games(make_env):
                    run.record([args.quality if args.quality >= 0 else 8.5])
            if run.checkpoint_due:
                run.save()
            if args.quality < 0 and run.step > 80:
                raise KeyError("no such quality")
            if run.done:
                break
            run.advance()
"""


def start_sweep(*words):
    command = [sys.executable, "-m", "rl_utils.sweep", *map(str, words)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return psutil.Popen(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, **options)


def _title(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def wait_for_dawdling(process):
    path = Path("dawdling")
    while not (path.exists() and (text := path.read_text())):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.1)
    return text


def test_a_local_sweep_is_private_and_saves_when_all_its_processes_get_sigterm(monkeypatch, capsys):
    Path("mine.py").write_text(DAWDLING.format(seed=2))
    words = "mine.py", "--seeds", 1, 2, "--sweep-dir", "sweep", "--cpus", 1, "--", *FLAGS
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "93,95")
        process = start_sweep(*words)
    with process:
        gpus = wait_for_dawdling(process)
        family, sockets, commands = [process, *process.children(recursive=True)], [], []
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets += member.net_connections()
                commands.append(" ".join(member.cmdline()))
        # Slurm signals every process. In the worst order, Tune has the time to see that its worker has died.
        workers = [member for member in family if _title(member).startswith("ray::ImplicitFunc")]
        for member in workers:
            member.send_signal(signal.SIGTERM)
        output = ""
        while "last checkpoint" not in output:
            output += process.stdout.readline()
            assert process.poll() is None, output
        for member in reversed(family):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGTERM)
        output += process.stdout.read()
    assert process.returncode == 130, output
    assert "to resume" in output
    assert "Traceback" not in output
    assert "Traceback" in Path("sweep/tune/ray.log").read_text()
    # Its last evaluation, and so its last checkpoint before the signal, was at step 80.
    assert 120 <= json.loads(Path("sweep/trial-1/status.json").read_text())["step"] < 160
    assert gpus == "GPUs: "
    hosts = {ipaddress.ip_address(end.ip) for socket in sockets for end in (socket.laddr, socket.raddr) if end}
    assert hosts and all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts), sockets
    assert not any("dashboard/dashboard.py" in command for command in commands)

    Path("hurry").touch()
    resumed = python("-m", "rl_utils.sweep", *words)
    output = resumed.stdout
    assert "FileNotFoundError" not in output + resumed.stderr
    assert "seed=2: step 80," not in output and "seed=2: step 160," in output
    alone = [train(rnnsac, *FLAGS, "--seed", seed, run_dir=f"seed{seed}") for seed in (1, 2)]
    assert all(weights(f"sweep/trial-{index}").equal(weights(run)) for index, run in enumerate(alone))
    best = [max(score for _, score in scalars(run, "eval/mean_return")) for run in alone]
    row = f"| StatelessCartPole-v1 | as given | 2 | {sum(best) / 2:.2f} +/- {abs(best[0] - best[1]) / 2:.2f} |"
    assert row in output and row in Path("sweep/results.md").read_text()
    assert Path("sweep/curves.png").read_bytes().startswith(b"\x89PNG")
    capsys.readouterr()
    main(rnnsac, *shlex.split(re.search(r"best trial .*: (.*)", output)[1])[2:])
    assert f"mean return {max(best):.2f}" in capsys.readouterr().out


@pytest.fixture
def cluster(monkeypatch):
    from rl_utils.sweep._ray import private_ray

    with private_ray():
        from ray.cluster_utils import Cluster

        small_node = {"object_store_memory": 100_000_000, "node_ip_address": "127.0.0.1"}
        head = {"num_cpus": 0, "num_gpus": 0, "include_dashboard": False, **small_node}
        nodes = Cluster(initialize_head=True, head_node_args=head)

        def grow():
            """Add a node that claims two GPUs. Nothing uses them, and no machine has these numbers."""
            with monkeypatch.context() as patch:
                patch.setenv("CUDA_VISIBLE_DEVICES", "93,95")
                return nodes.add_node(num_cpus=1, num_gpus=2, **small_node)

        nodes.grow = grow
        try:
            yield nodes
        finally:
            nodes.shutdown()


def test_a_trial_has_its_own_gpu_and_continues_on_another_node_when_its_own_is_killed(cluster):
    doomed = cluster.grow()
    Path("mine.py").write_text(DAWDLING.format(seed=1))
    resources = "--address", cluster.address, "--memory-gb", 0.1, "--gpus", 0.5
    with start_sweep("mine.py", *resources, "--sweep-dir", "sweep", "--", *FLAGS) as process:
        gpus = wait_for_dawdling(process)
        family = psutil.Process(doomed.all_processes["raylet"][0].process.pid).children(recursive=True)
        for member in family:  # A node that dies takes the training process with it.
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        cluster.remove_node(doomed, allow_graceful=False)
        Path("hurry").touch()
        Path("sweep/.trial-0.alive").unlink()  # This spares us the wait for its heartbeat.
        cluster.grow()
        output = process.communicate()[0]
    assert process.returncode == 0, output
    assert gpus in ("GPUs: 93", "GPUs: 95")
    assert re.findall(r"seed=1: step (\d+)", output) == ["80", "160", "240"]
    assert weights("sweep/trial-0").equal(weights(train(rnnsac, *FLAGS)))


# Python runs this in each process as it starts.
NO_FLOCK = """
import errno, fcntl, os
from pathlib import Path

def flock(file, operation, real=fcntl.flock):
    status = os.fstat(file if isinstance(file, int) else file.fileno())
    if any(os.path.samestat(status, path.stat()) for path in Path("sweep").rglob(".lock")):
        raise OSError(errno.ENOSYS, "Function not implemented")
    real(file, operation)

fcntl.flock = flock
"""


def test_asha_prunes_a_score_stops_and_a_failure_is_named_on_a_disk_without_flock():
    """Trials run one at a time, so what should happen to each is known."""
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(NO_FLOCK)
    Path("mine.py").write_text(OWN_SCRIPT)
    rules = "--asha", "--grace-steps", 80, "--stop-return", 9, "--max-failures", 0, "--cpus", os.cpu_count()
    flags = "--total-timesteps", 240, "--eval-frequency", 80
    words = "mine.py", "--grid", "quality=5,1,9,-1", *rules, "--sweep-dir", "sweep", "--", *flags
    done = python("-m", "rl_utils.sweep", *words, check=False, env={"PYTHONPATH": f"{Path('site').resolve()}:{ROOT}"})
    assert "cannot be locked" in done.stderr
    assert "quality=-1 seed=1: failed with: KeyError: 'no such quality'" in done.stdout
    log = Path("sweep/tune/trial-3.log").resolve()
    failure = f"error: 1 of 4 trials failed; trial 3, whose output is in {log}, with: KeyError: 'no such quality'\n"
    assert done.stderr.endswith(failure), done.stderr
    assert 'mine.py", line' in log.read_text()
    assert "this is no message to the worker" in log.read_text()
    assert "run_trial" not in done.stdout  # That is Tune's name for a trial.
    assert "failed, and left out: trial 3" in Path("sweep/results.md").read_text()
    assert "quality=-1" not in Path("sweep/results.md").read_text()
    rows = [line.split(" | ") for line in Path("sweep/results.md").read_text().splitlines()[2:5]]
    assert [(row[1], row[-1]) for row in rows] == [("quality=9", "80 |"), ("quality=5", "240 |"), ("quality=1", "80 |")]
    assert Path("sweep/results.md").read_text().endswith("trial-2\n")
