"""What each rank runs in test_ranks.py: a PPO script, which also leaves its weights and its first update in a file."""

import os
import signal
import sys

import torch
from helpers import SCRIPTS, main, make_toy_env

from rl_utils.run import Run

name, mishap, *flags = sys.argv[1:]
script, rank, seen = SCRIPTS[name], os.environ["RANK"], {}
SCRIPTS["ppo"].make_env = make_toy_env
loss, clip, advance, make_model = script.ppo_loss, torch.nn.utils.clip_grad_norm_, Run.advance, script.make_model


def spy_on_loss(agent, batch, args):
    seen.setdefault("first", {"batch": batch, "weights": {k: v.clone() for k, v in agent.state_dict().items()}})
    seen["agent"] = agent
    return loss(agent, batch, args)


def spy_on_gradients(weights, limit):
    seen["first"].setdefault("gradients", [weight.grad.clone() for weight in seen["agent"].parameters()])
    return clip(weights, limit)


def spy_on_steps(run):
    seen["seed"] = run.seed
    signal_name, _, step = mishap.partition("@")
    if step and rank == "1" and run.step == int(step):
        signal.raise_signal(getattr(signal, signal_name))
    advance(run)


script.ppo_loss, torch.nn.utils.clip_grad_norm_, Run.advance = spy_on_loss, spy_on_gradients, spy_on_steps
main(script, *flags)
if seen:
    first = seen["first"] | {"batch": tuple(seen["first"]["batch"])}
    torch.save({"seed": seen["seed"], "first": first, "last": seen["agent"].state_dict()}, f"rank{rank}.pt")
