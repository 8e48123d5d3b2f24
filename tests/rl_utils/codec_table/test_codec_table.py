import re
from pathlib import Path

import numpy as np
import pytest
from helpers import PONG_DATA, python, refusal

from rl_utils.codec_table.__main__ import _main
from rl_utils.codec_table._measure import Result, pick
from rl_utils.compressed_array._clips.pool import ClipPool


def table(capsys, *argv):
    _main([str(word) for word in argv])
    lines = capsys.readouterr().out.splitlines()
    rows = (re.match(r"\| (\S+) \| ([\d,]+) \|", line) for line in lines)
    return lines[0], {row[1]: int(row[2].replace(",", "")) for row in rows if row}, lines[-1]


def test_the_pick_is_the_quickest_of_those_near_the_smallest():
    results = [Result("a", 100, 1, 90), Result("b", 120, 1, 30), Result("c", 130, 1, 1)]
    assert pick(results) == ("b", "it takes 20% more memory than the smallest, a, and samples 3.0 times as fast")
    assert pick(results[::2])[0] == "a"


@pytest.mark.parametrize(("axis", "found"), [(1, 0), (-1, -1)])
def test_stacks_of_noise_cost_about_a_frame_a_step_in_either_layout(axis, found, capsys):
    frames = np.random.default_rng(0).integers(256, size=(403, 40, 40), dtype=np.uint8)
    np.savez("run.npz", obs=np.stack([frames[k : k + 400] for k in range(4)], axis), rewards=np.zeros(400))
    head, sizes, verdict = table(capsys, "--frames", "run.npz", "--key", "obs", "--methods", "none", "zstd3", "tiles")
    assert head.startswith("400 observations") and head.endswith(f"stack_axis={found}")
    assert 1600 < sizes["none"] < 1800 and 1600 < sizes["zstd3"] < 1900 < sizes["tiles"] < 3200
    assert verdict.startswith("Pick --compression ")


def test_single_frames_are_stacked_and_a_still_screen_compresses(capsys):
    frames = np.zeros((300, 48, 48, 3), np.uint8)
    frames[np.arange(300), np.arange(300) % 48, 7] = 255
    np.save("frames.npy", frames)
    head, sizes, verdict = table(capsys, "--frames", "frames.npy", "--frame-stack", 4, "--methods", "none", "zstd-3")
    assert "(4, 48, 48, 3)" in head and sizes["zstd-3"] < frames[0].nbytes / 30 < sizes["none"] / 10
    assert verdict.startswith("Pick --compression zstd-3: it is the smallest")


def test_a_dataset_a_vector_env_and_an_env_of_ones_own(capsys):
    assert table(capsys, "--frames", PONG_DATA)[0].startswith("160 observations of shape (4, 84, 84)")
    head, sizes, _ = table(capsys, "--env-id", "CartPole-v1", "--steps", 50)
    assert "(4,), float32" in head and "tiles" not in sizes and "zstd3" in sizes
    Path("mine.py").write_text("from helpers import make_toy_env as make_env\n")
    assert "(4, 36, 36)" in table(capsys, "--env-id", "lamp", "--make-env", "mine.py", "--steps", 50)[0]


def test_a_method_that_changes_an_observation_is_caught(monkeypatch, capsys):
    read = ClipPool.read
    monkeypatch.setattr(ClipPool, "read", lambda *arguments, **options: read(*arguments, **options) | 1)
    np.save("frames.npy", np.zeros((20, 9, 9), np.uint8))
    assert "none did not give observation 0 back" in refusal(capsys, _main, ["--frames", "frames.npy"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "give either --env-id"),
        ("--frames two.npz", "holds obs, rewards: name the observations with --key"),
        ("--frames two.npz --key rewards", "has shape (5,)"),
        ("--frames objects.npy", "cannot read objects.npy as an array of numbers"),
        ("--frames absent.npy", "No such file"),
        ("--env-id Blackjack-v1", "Tuple"),
        ("--env-id CartPole-v1 --make-env absent.py", "defines make_env"),
        ("--env-id CartPole-v1 --methods zip", "unknown compression 'zip'"),
        ("--env-id CartPole-v1 --methods tiles", "is for images"),
        ("--env-id CartPole-v1 --steps 1e9", "--steps must be between 2 and 1,000,000"),
    ],
)
def test_bad_input(words, cause, capsys):
    np.savez("two.npz", obs=np.zeros((5, 9, 9)), rewards=np.zeros(5))
    np.save("objects.npy", np.array([{}, {}]))
    assert cause in refusal(capsys, _main, words.split())


@pytest.mark.slow
def test_an_atari_game_needs_neither_sb3_nor_a_script():
    program = (
        "import runpy, sys; sys.modules.update(stable_baselines3=None, cleanrl_compressed=None, benchmark=None);"
        "runpy.run_module('rl_utils.codec_table', run_name='__main__')"
    )
    output = python("-c", program, "--env-id", "ALE/Pong-v5", "--steps", 200).stdout
    assert "200 observations of shape (4, 84, 84), uint8; stack_axis=0" in output and "| tiles |" in output
