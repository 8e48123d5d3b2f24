"""Huge, tiny, nan and inf in every numeric flag. The cases come from each script's `Args`."""

import dataclasses
import typing

import pytest
from helpers import SCRIPTS, small, train, weights

from rl_utils import cli
from rl_utils.errors import UserError
from rl_utils.flags.hints import flag_hints, flag_name, hint_parts

pytestmark = pytest.mark.slow

ODD = {int: [-1, 0, 10**12], float: [float("nan"), float("inf"), float("-inf"), -1.0, 0.0, 1e-300, 1e300]}
# Flags that only count steps cost nothing when they are huge. Those that set a run's length would never end.
LENGTHS = {"total_timesteps", "epochs", "updates_per_epoch", "cloning_steps"}
TINY = {  # on top of `small`, for one or two updates
    "dqn": "--total-timesteps 28",
    "rainbow": "--total-timesteps 28 --hidden-size 8",
    "ppo": "--total-timesteps 16",
    "anyppo": "--total-timesteps 16",
    "ddpg": "--total-timesteps 34 --policy-noise 0.2",
    "il": "--total-timesteps 1 --holdout-fraction 0",
    "cql": "--total-timesteps 1 --batch-size 2",
    "drqv2": "--total-timesteps 24",
    "rlpd": "--total-timesteps 22 --cloning-steps 1",
    "rnnsac": "--total-timesteps 48 --learning-starts 40",
}


def numeric_flags(script):
    for flag, hint in flag_hints(script.Args).items():
        kind = next((kind for kind in (float, int) if kind in hint_parts(hint)), None)
        if kind:
            yield flag, kind, tuple in map(typing.get_origin, hint_parts(hint))


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_odd_value_trains_or_is_refused_by_name(name, toy_pixels):
    script, trained, refused = SCRIPTS[name], 0, 0
    usual = cli.parse(script.Args, [*small(script), *TINY[name].split()])
    for flag, kind, is_list in numeric_flags(script):
        for value in ODD[kind]:
            changes = {flag: (value,) if is_list else value, "run_dir": f"{flag}={value}"}
            args = dataclasses.replace(usual, **changes)
            try:
                args.check()
            except UserError as error:
                assert flag_name(flag) in str(error), (flag, value)
                refused += 1
                continue
            assert value == value or flag == "stop_return", f"{flag} takes nan"  # That one just never stops.
            if flag in LENGTHS and value > 0:
                continue
            try:
                assert weights(script.train(args)).isfinite().all(), (flag, value)
            except UserError as error:  # A game's modes, and divergence, show only once the run has begun.
                assert flag.split("_")[0] in str(error) or "training stopped" in str(error), (flag, value)
            trained += 1
    assert trained > 5 and refused > 30


def test_an_infinite_gradient_norm_still_trains(toy_pixels):
    unclipped, loose = (train(SCRIPTS["dqn"], "--max-grad-norm", norm, run_dir=norm) for norm in ("inf", "1e9"))
    assert weights(unclipped).equal(weights(loose))
