"""PPO under torchrun, with Gloo on loopback."""

import json
import socket
from pathlib import Path

import pytest
import torch
from helpers import SCRIPTS, anyppo, dqn, main, make_toy_env, python, refusal, scalars, small, train, weights

from rl_utils import checkpoint, cli
from rl_utils.envs import Envs

PROGRAM = Path(__file__).with_name("rank_program.py")
FLAGS = [
    "--total-timesteps",
    "160",
    "--update-epochs",
    "2",
    "--target-kl",
    "1e-5",
    "--eval-episodes",
    "2",
    "--eval-frequency",
    "64",
]


def torchrun(name, folder, mishap="none", *flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port
    words = *small(SCRIPTS[name]), *FLAGS, *flags, "--run-dir", folder
    return python(*launch, PROGRAM, name, mishap, *words, env={"GLOO_SOCKET_IFNAME": "lo"}, check=False, timeout=200)


def joined(first, second):
    if isinstance(first, dict):
        return {key: joined(first[key], second[key]) for key in first}
    return torch.cat((first, second))


def assert_two_ranks_are_one_run(name, folder):
    script, ranks = SCRIPTS[name], [torch.load(f"rank{rank}.pt") for rank in range(2)]
    torch.testing.assert_close(ranks[0]["last"], ranks[1]["last"], rtol=0, atol=0)
    assert ranks[0]["seed"] == 1
    assert ranks[1]["seed"] not in range(100)  # It is not that of another run either.
    assert not ranks[0]["first"]["batch"][-1].equal(ranks[1]["first"]["batch"][-1])

    args = cli.parse(script.Args, small(script))
    envs = Envs(make_toy_env if name == "ppo" else script.env_maker(args), args.env_id, 1, 0)
    agent = script.make_model(envs, args)
    agent.load_state_dict(ranks[1]["first"]["weights"])
    batch = script.Batch(*map(joined, ranks[0]["first"]["batch"], ranks[1]["first"]["batch"]))
    script.ppo_loss(agent, batch, args)[0].backward()
    torch.testing.assert_close(
        [x.grad for x in agent.parameters()], ranks[0]["first"]["gradients"], rtol=1e-3, atol=1e-6
    )

    assert [step for step, _ in json.loads(Path(folder, "status.json").read_text())["evaluations"]] == [64, 128, 160]
    assert [step for step, _ in scalars(folder, "eval/mean_return")] == [64, 128, 160]


@pytest.mark.slow
def test_the_atari_ppo_makes_the_update_of_the_joined_batch():
    done = torchrun("ppo", "run")
    assert done.returncode == 0, done.stderr
    assert_two_ranks_are_one_run("ppo", "run")


@pytest.mark.slow
def test_a_run_survives_a_signal_and_a_killed_rank(capsys):
    done = torchrun("anyppo", "whole")
    assert done.returncode == 0, done.stderr
    assert_two_ranks_are_one_run("anyppo", "whole")
    assert torch.load("rank0.pt")["last"]["normaliser.count"] == 160

    # Only rank 1 gets the signal, in the middle of a rollout.
    assert "the checkpoint is saved" in torchrun("anyppo", "cut", "SIGTERM@4").stderr
    stopped_at = checkpoint.load("cut/checkpoint.zip")["step"]
    assert 4 < stopped_at < 100
    assert "has 2 rank(s), and cannot go on with 1" in refusal(capsys, main, anyppo, "--resume", "cut")

    assert torchrun("anyppo", "cut", "SIGKILL@136", "--checkpoint-frequency", 60).returncode != 0
    assert checkpoint.load("cut/checkpoint.zip")["step"] == 120
    assert torchrun("anyppo", "cut").returncode == 0
    assert weights("cut").equal(weights("whole"))


def test_any_other_script_refuses_several_ranks(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "DQN cannot run as 2 ranks" in refusal(capsys, train, dqn)
    assert "one process" in refusal(capsys, main, anyppo, "--evaluate", "run")
    assert not Path("run").exists()
