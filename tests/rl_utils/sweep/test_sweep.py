import ipaddress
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
from helpers import ROOT, SCRIPTS, main, python, refusal, rnnsac, scalars, small, train, weights

from rl_utils.sweep.__main__ import _main as sweep
from rl_utils.sweep._plan import SweepArgs, plan

pytestmark = [pytest.mark.skipif(os.name == "nt", reason="uses signals"), pytest.mark.xdist_group("ray")]
FLAGS = [*small(rnnsac), "--eval-episodes", "2", "--eval-frequency", "80"]


def test_the_plan_is_the_product_of_envs_grid_and_seeds():
    args = SweepArgs(
        "", seeds=(1, 2), env_ids=("CartPole-v1", "Acrobot-v1"), grid=("gamma=0.5,0.9", "memory=true,False")
    )
    trials = plan(args, rnnsac, ["--total-timesteps", "1e3"])
    assert len({trial.argv for trial in trials}) == 16
    assert " ".join(trials[-1].argv) == "--total-timesteps 1e3 --env-id Acrobot-v1 --gamma 0.9 --no-memory --seed 2"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("nothing.py", "there is no script"),
        ("rnnsac_pomdp --grid gama=1", "no such flag"),
        ("rnnsac_pomdp --grid gamma", "entries such as"),
        ("rnnsac_pomdp --grid gamma=0.5,2", "--gamma must be between 0 and 1"),
        ("rnnsac_pomdp --env-ids CartPol-v1", "did you mean CartPole-v1"),
        ("rnnsac_pomdp --cpus 0", "--cpus must be above 0"),
        ("rnnsac_pomdp --asha --env-ids CartPole-v1 Acrobot-v1", "one env at a time"),
        ("rnnsac_pomdp -- --seed 3", "use --seeds"),
        ("rnnsac_pomdp -- --eval-episodes 0", "--eval-episodes"),
    ],
)
def test_mistakes_are_refused_before_ray_starts(words, cause, capsys):
    assert cause in refusal(capsys, sweep, words.split())
    assert os.listdir() == []


def test_no_script_imports_ray():
    imports = "; ".join(f"import {script.__name__}" for script in SCRIPTS.values())
    modules = python("-c", f"{imports}; import sys; print(*sys.modules)").stdout.split()
    assert not {"ray", "wandb", "huggingface_hub", "h5py", "mujoco", "matplotlib", "stable_baselines3"} & set(modules)


def edited_script(at_step, statement):
    """A user's copy of a script, which runs a statement in the middle of training."""
    hook = "        for steps in run.loop(state, model=actor):\n"
    source = Path(rnnsac.__file__).read_text()
    assert hook in source
    extra = f"            if run.step == {at_step}:\n                import os, time, ray; {statement}\n"
    Path("mine.py").write_text(source.replace(hook, hook + extra))
    return "mine.py"


def start_sweep(*words):
    command = [sys.executable, "-m", "rl_utils.sweep", *map(str, words)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return psutil.Popen(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, **options)


def wait_for(path, process):
    while not (path.exists() and path.read_text()):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.1)
    return path.read_text()


def pausing_once(marker):
    """Notes its node and then hangs, but only the first time."""
    note = f"Path({str(marker)!r}).write_text(ray.get_runtime_context().get_node_id())"
    return f"os.path.exists({str(marker)!r}) or ({note}, time.sleep(300))"


def test_a_local_sweep_is_private_and_resumes_after_an_interruption(tmp_path, capsys):
    marker = tmp_path / "paused"
    script = edited_script(120, f"args.seed == 2 and ({pausing_once(marker)})")
    words = script, "--seeds", 1, 2, "--sweep-dir", "sweep", "--cpus", 1, "--", *FLAGS
    with start_sweep(*words) as process:
        wait_for(marker, process)
        family = [process, *process.children(recursive=True)]
        sockets = [socket for member in family if member.is_running() for socket in member.net_connections()]
        commands = [" ".join(member.cmdline()) for member in family if member.is_running()]
        process.send_signal(signal.SIGTERM)
        output = process.communicate()[0]
    hosts = {ipaddress.ip_address(end.ip) for socket in sockets for end in (socket.laddr, socket.raddr) if end}
    assert hosts and all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts), sockets
    assert not any("dashboard/dashboard.py" in command for command in commands)
    assert process.returncode == 130 and "to resume" in output, output

    output = python("-m", "rl_utils.sweep", *words).stdout
    assert "seed=2: step 80," not in output and "seed=2: step 160," in output
    alone = [train(rnnsac, *FLAGS, "--seed", seed, run_dir=f"seed{seed}") for seed in (1, 2)]
    best = [max(score for _, score in scalars(run, "eval/mean_return")) for run in alone]
    row = f"| StatelessCartPole-v1 | as given | 2 | {sum(best) / 2:.2f} +/- {abs(best[0] - best[1]) / 2:.2f} |"
    assert row in output and row in Path("sweep/results.md").read_text()
    assert Path("sweep/curves.png").read_bytes().startswith(b"\x89PNG")
    capsys.readouterr()
    main(rnnsac, *shlex.split(re.search(r"best trial .*: (.*)", output)[1])[2:])
    assert f"mean return {max(best):.2f}" in capsys.readouterr().out


@pytest.fixture
def cluster():
    from rl_utils.sweep._ray import private_ray

    with private_ray():
        from ray.cluster_utils import Cluster

        small_node = {"object_store_memory": 100_000_000, "node_ip_address": "127.0.0.1"}
        nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small_node})
        nodes.grow = lambda: nodes.add_node(num_cpus=1, **small_node)
        try:
            yield nodes
        finally:
            nodes.shutdown()


def test_a_trial_continues_on_another_node_when_its_own_is_killed(cluster, tmp_path):
    marker, doomed = tmp_path / "paused", cluster.grow()
    script = edited_script(120, pausing_once(marker))
    with start_sweep(
        script, "--address", cluster.address, "--memory-gb", 0.1, "--sweep-dir", "sweep", "--", *FLAGS
    ) as process:
        assert wait_for(marker, process) == doomed.node_id
        cluster.grow()
        cluster.remove_node(doomed, allow_graceful=False)
        output = process.communicate()[0]
    assert process.returncode == 0, output
    assert re.findall(r"seed=1: step (\d+)", output) == ["80", "160", "240"]
    assert weights("sweep/trial-0").equal(weights(train(rnnsac, *FLAGS)))


def test_asha_prunes_and_a_score_stops(tmp_path):
    """Scores are made to follow --alpha, and trials run one at a time, so what should happen to each is known."""
    source = (
        Path(rnnsac.__file__).read_text().replace("    memory: bool = True,\n    **", "    memory=True, alpha=0, **")
    )
    source = source.replace("HIDDEN = 64", "HIDDEN = 64; torch.set_num_threads(1)")  # other tests need the cores
    Path("mine.py").write_text(source.replace("    with Games(", "    return [alpha]\n    with Games("))
    words = "--grid", "alpha=5,1,9", "--asha", "--grace-steps", 80, "--stop-return", 9, "--cpus", os.cpu_count()
    python("-m", "rl_utils.sweep", "mine.py", *words, "--sweep-dir", "sweep", "--", *FLAGS)
    rows = [line.split(" | ") for line in Path("sweep/results.md").read_text().splitlines()[2:5]]
    assert [(row[1], row[-1]) for row in rows] == [("alpha=9", "80 |"), ("alpha=5", "240 |"), ("alpha=1", "80 |")]
    assert Path("sweep/results.md").read_text().endswith("trial-2\n")
