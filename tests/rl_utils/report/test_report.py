import csv
import json
import os
import re
import shutil
import uuid
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import DATA, anyppo, cql, dqn, drqv2, ppo, python, rainbow, rnnsac, scalars, train

from rl_utils import cli
from rl_utils._display import plots
from rl_utils.errors import UserError
from rl_utils.flags import saved_args
from rl_utils.report import _groups, _statistics, _training
from rl_utils.report.__main__ import _Args, _main
from rl_utils.run._metrics import Metrics

PONG, BOXING = "PongNoFrameskip-v4", "BoxingNoFrameskip-v4"
FIRST_RELEASE = json.loads((DATA / "formats/v1/dqn/args.json").read_text())


@pytest.fixture(autouse=True)
def quick(request, monkeypatch):
    """Only the slow tests draw. The made-up runs have tiny settings, which most tests keep out of the names."""
    if "whole_names" not in request.fixturenames:
        monkeypatch.setattr(_groups, "_departures", lambda group: set())
    monkeypatch.setattr(_statistics, "RESAMPLES", 500)
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(plots, "learning_curves", mock.Mock())
        monkeypatch.setattr(plots, "intervals", mock.Mock())


def run(folder, scores, seed=1, env_id=PONG, status=None, **flags):
    """A finished run as the first release wrote it, with an evaluation every 100 steps."""
    folder = Path("runs", folder)
    folder.mkdir(parents=True)
    steps = 100 * len(scores)
    flags = FIRST_RELEASE | {"seed": seed, "env_id": env_id, "total_timesteps": steps} | flags
    evaluations = [[100 * count, score] for count, score in enumerate(scores, start=1)]
    ended = {"id": uuid.uuid4().hex, "step": steps, "total": steps, "finished": True, "evaluations": evaluations}
    (folder / "args.json").write_text(json.dumps(flags))
    (folder / "status.json").write_text(json.dumps({"format_version": 1} | ended | (status or {})))
    return folder


@pytest.fixture
def report(capsys):
    def call(*words):
        capsys.readouterr()
        _main(cli.parse(_Args, [str(word) for word in words]))
        return capsys.readouterr().out

    return call


def rows(name):
    with open(f"report/{name}.csv", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def seeds_by_group():
    return {row["group"]: int(row["seeds"]) for row in rows("scores")}


def test_the_tables_hold_values_worked_out_on_paper(report):
    # Pong runs from -20.7 to 14.6, and Boxing from 0.1 to 12.1. The final scores normalise to 0, 1 and 0.5, 2.
    run("a", [0.0, -20.7])
    run("b", [-5.0, 14.6], seed=2)
    run("c", [1.0, 6.1], env_id=BOXING)
    run("d", [30.1, 24.1], env_id=BOXING, seed=2)
    text = report()
    page, latex = Path("report/report.md").read_text(), Path("report/scores.tex").read_text()
    assert re.search(rf"{BOXING} +DQN +2 +200 +15.1 ± 12.7 +1.250 +18.1 ± 17.0\n", text)
    assert f"| {BOXING} | DQN | 2 | 200 | 15.1 ± 12.7 | 1.250 | 18.1 ± 17.0 |" in page
    assert re.search(rf"{PONG} & DQN & 2 & 200 & \$-\$3.[01] \$\\pm\$ 25.0 & 0.500 & 7.3 \$\\pm\$ 10.3 \\\\", latex)
    # Each extreme resample has a chance of 1 in 16, so the interval reaches from (0 + 0.5) / 2 to (1 + 2) / 2.
    assert re.search(r"DQN +2 +4 +0.750 \[0.250, 1.500\] +0.875 \[0.250, 1.500\] +0.875 \[0.250, 1.500\]", text)
    (overall,) = rows("aggregate")
    assert [float(overall[column]) for column in ("iqm", "mean_low", "mean_high")] == pytest.approx([0.75, 0.25, 1.5])
    assert "too few seeds for a reliable interval" in text and "DQN Zoo" in text and "flatters" in text


def test_groups_are_named_by_the_settings_that_differ(report):
    harmless = dict(device="cuda", compression="tiles", exp_name="x", track=True, compile=True, written_by="9")
    run("a", [1], n_step=10)
    run("b", [1], n_step=10, seed=2, max_grad_norm=10, checkpoint_frequency=7, **harmless)
    run("c", [1], n_step=3)
    run("d", [1, 1], n_step=3, seed=2)
    run("e", [1], algorithm="PPO", script="ppo.py")
    run("f", [1], algorithm="PPO", script="my_ppo.py", seed=2)
    report()
    assert list(seeds_by_group().items()) == [
        ("DQN n_step=3 total_timesteps=100", 1),
        ("DQN n_step=3 total_timesteps=200", 1),
        ("DQN n_step=10 total_timesteps=100", 2),
        ("PPO (my_ppo)", 1),
        ("PPO (ppo)", 1),
    ]


def test_a_preset_splits_nothing_and_stands_for_its_flags_in_a_name(report):
    run("a", [1], preset="fast", n_step=20, gamma=0.5)
    run("b", [1], preset=None)
    report()
    assert seeds_by_group() == {"DQN": 1, "DQN preset=fast": 1}
    assert {"group": "DQN preset=fast", "script": FIRST_RELEASE["script"], "flag": "n_step", "value": "20"} in rows(
        "settings"
    )
    run("c", [1], preset=None, n_step=20, gamma=0.5, seed=2)
    report()
    assert seeds_by_group() == {"DQN gamma=0.5 n_step=20": 2, "DQN gamma=0.99 n_step=2": 1}


def test_a_run_that_lacks_a_flag_has_its_default(report):
    run("old", [1])
    (run("changed", [1], seed=2, novelty=0.5) / FIRST_RELEASE["script"]).write_text("raise SystemExit")
    Path("runs/old", FIRST_RELEASE["script"]).write_text("raise SystemExit  # before the edit")
    report()
    assert seeds_by_group() == {"DQN novelty=0.5": 1, "DQN novelty=unrecorded": 1}
    run("default", [1], seed=3, novelty=1.0, defaults={"plain": {"novelty": 1.0}})
    report()
    assert seeds_by_group() == {"DQN novelty=0.5": 1, "DQN novelty=1": 2}


def test_a_lacking_flag_whose_default_is_unknown(report):
    run("old", [1])
    run("new", [1], seed=2, novelty=1)
    assert "do not record novelty are pooled with those that have 1" in report() and seeds_by_group() == {"DQN": 2}
    run("newer", [1], seed=3, novelty=2)
    report()
    assert seeds_by_group() == {"DQN novelty=1": 1, "DQN novelty=2": 1, "DQN novelty=unrecorded": 1}


def test_what_is_pooled_although_it_differs_is_said(report):
    for seed in (1, 2):
        folder = run(f"{seed}", [1], seed=seed, eval_episodes=seed, gamma=seed / 10, exp_name=f"try{seed}")
        (folder / FIRST_RELEASE["script"]).write_text(f"LAYERS = {seed}")
    text = report("--ignore", "gamma", "exp-name")
    assert seeds_by_group() == {"DQN": 2}
    assert all(part in text for part in ("gamma: 0.1, 0.2", "eval_episodes: 1, 2", "2 different versions"))
    report("--ignore", "gamma", "--split-by", "exp-name")
    assert seeds_by_group() == {"DQN exp_name=try1": 1, "DQN exp_name=try2": 1}


def test_runs_of_an_edited_script_all_count_and_are_kept_apart_by_name(report):
    def run_of(script, folder, **flags):
        (run(folder, [1], **flags) / FIRST_RELEASE["script"]).write_text(script)

    run_of("LOSS = 1", "a", exp_name="original")
    run_of("LOSS = 2", "b", exp_name="original")
    assert "2 different versions" in report() and seeds_by_group() == {"DQN": 2}
    run_of("LOSS = 3", "c", exp_name="ablation")
    for seed in (1, 2):  # One script made these, so their names split nothing.
        run_of("LOSS = 1", f"d{seed}", exp_name=f"try{seed}", seed=seed, n_step=9)
    assert "counted once" not in report()
    assert seeds_by_group() == {
        "DQN n_step=2 exp_name=ablation": 1,
        "DQN n_step=2 exp_name=original": 2,
        "DQN n_step=9": 2,
    }


def test_runs_with_an_edited_module_are_told_apart_as_those_of_an_edited_script(report):
    run("a", [1], status={"modules": {"idea.py": "1", "maze.py": "1"}})
    run("b", [1], seed=2, status={"modules": {"idea.py": "1"}})
    assert "version" not in report()
    run("c", [1], status={"modules": {"idea.py": "2"}})
    assert "DQN pools runs of 2 different versions of idea.py" in report()
    assert seeds_by_group() == {"DQN": 3}
    run("d", [1], exp_name="ablation", status={"modules": {"idea.py": "3"}})
    report()
    assert sorted(seeds_by_group().values()) == [1, 3]


def test_other_commits_and_code_that_changed_during_a_run_are_noted(report):
    run("a", [1], status={"git_commits": ["a" * 40], "rl_utils": ["1"]})
    folder = run("b", [1], seed=2, status={"git_commits": ["b" * 40 + "-dirty"], "rl_utils": ["2"]})
    (folder / "modules").mkdir()
    (folder / "modules/idea.py.before-1").touch()
    text = report()
    assert "git commits aaaaaaaa, bbbbbbbb-dirty" in text
    assert "2 different versions of rl_utils" in text
    assert "runs/b was resumed after idea.py had changed" in text
    assert rows("runs")[0]["git_commits"] == "a" * 40


def test_groups_are_compared_on_the_games_that_they_share(report):
    run("a", [5], n_step=1)
    run("b", [-9], n_step=1, env_id=BOXING)
    run("c", [2], n_step=3)
    assert re.search(r"DQN n_step=1 +DQN n_step=3 +1 +1.000\n", report())
    assert [(row["games"], row["probability"]) for row in rows("improvement")] == [("1", "1.0")]


def test_two_spellings_of_a_game_are_one_env(report):
    for seed in range(5):  # These normalise to 0, 0, 0, 1 and 1.
        run(f"{seed}", [-20.7 if seed < 3 else 14.6], seed=seed, env_id=PONG if seed < 3 else f"ale_py:{PONG}")
    report("--env-ids", f"ale_py:{PONG}")
    assert [(row["runs"], float(row["mean"])) for row in rows("aggregate")] == [("5", pytest.approx(0.4))]


def test_other_env_kwargs_make_another_env_with_no_published_score(report):
    run("older", [14.6])
    run("none", [14.6], seed=2, env_kwargs={})
    run("a", [1], env_kwargs={"mode": 1, "map": {"x": "a b", "y": 2}})
    run("reordered", [3], seed=2, env_kwargs={"map": {"y": 2, "x": "a b"}, "mode": 1})
    run("b", [5], env_kwargs={"mode": "1"})
    run("broken", [5], env_kwargs="mode=1")
    text = report("--env-ids", PONG)
    found = {row["env_id"]: (row["group"], row["final_mean"], row["final_human_normalised"]) for row in rows("scores")}
    assert found == {
        PONG: ("DQN", "14.6", "1.0"),
        f"""{PONG} 'map={{"x": "a b", "y": 2}}' mode=1""": ("DQN", "2.0", ""),
        f"""{PONG} 'mode="1"'""": ("DQN", "5.0", ""),
    }
    assert all(env in text for env in found)
    assert [(row["runs"], row["mean"]) for row in rows("aggregate")] == [("2", "1.0")]
    assert "broken: unreadable: its args.json has no valid env_kwargs" in text


def test_a_reference_row_may_give_the_env_kwargs_in_any_order(report):
    run("a", [3], env_id="Pendulum-v1", env_kwargs={"g": 9.5, "mode": "a b"})
    Path("suite.csv").write_text("env_id,random,expert\nPendulum-v1 'mode=a b' g=9.50,2,6\n")
    report("--reference-scores", "suite.csv")
    assert [row["final_normalised"] for row in rows("scores")] == ["0.25"]


def test_a_default_that_only_some_envs_replace_splits_no_group(report):
    run("a", [1], defaults={"plain": {"gamma": 0.99}, "by_env": []})
    of_env = {"plain": {"gamma": 0.99}, "preset": {"gamma": 0.5}, "by_env": ["gamma"]}
    run("b", [1], env_id="CartPole-v1", gamma=0.5, defaults=of_env)
    report()
    assert [row["group"] for row in rows("scores")] == ["DQN", "DQN"]


def test_a_negative_number_stays_a_number_and_a_formula_stays_text(report):
    run("a", [1], low=-10.0, tiny=-1e-7, formula="-1+A1")
    report()
    values = {row["flag"]: row["value"] for row in rows("settings")}
    assert (values["low"], values["tiny"], values["formula"]) == ("-10", "-1e-07", "'-1+A1")


def test_a_run_found_twice_counts_once(report):
    first = run("a", [1])
    shutil.copytree(first, "runs/backup/a")
    run("c", [5], compression="none")
    os.symlink("a", "runs/latest")
    os.symlink("..", "runs/a/circle")
    text = report("runs", first, first.resolve() / "status.json")
    assert [(row["seeds"], row["final_mean"]) for row in rows("scores")] == [("1", "1.0")]
    assert text.count("counted once") == 2
    assert "runs/backup/a: counted once: a copy of runs/a" in text
    assert "runs/c: counted once: the same settings and seed as runs/a" in text


def test_runs_with_no_result_are_listed_with_the_reason(report):
    run("good", [1])
    reasons = {
        run("a", [1], status={"finished": False, "total": 5000}): "unfinished: at step 100 of 5,000",
        run("b", [1], status={"evaluations": []}): "not evaluated",
        run("c", [1], status={"step": 200}): "not evaluated at its end",
        run("d", [float("nan")]): "an evaluation's score is not finite",
        run("e", [1], status={"evaluations": [[1]]}): "unreadable: the evaluations",
        run("f", [1], status={"format_version": 99}): "unreadable: runs/f/status.json has format version 99",
        run("g", [1], env_id=None): "unreadable: its args.json has no valid env_id",
        run("h", [1]): "unreadable: cannot read runs/h/args.json",
        run("i", [1]): "unreadable: it has no args.json",
    }
    Path("runs/h/args.json").write_text('{"seed": ')
    Path("runs/i/args.json").unlink()
    text = report()
    assert all(f"- {folder}: {reason}" in text for folder, reason in reasons.items()), text
    assert [row["folder"] for row in rows("runs")] == ["runs/good"]


def test_a_sweeps_stopped_trials_count_and_its_pruned_ones_are_listed(report):
    unfinished = {"finished": False, "total": 300}
    run("sweep/trial-0", [1, 9, 2], status=unfinished)
    run("sweep/trial-1", [1, 2, 3], seed=2)
    run("sweep/trial-2", [0], seed=3, status=unfinished)
    run("sweep/trial-3", [1], seed=4, status=unfinished)
    run("alone", [1, 2, 3], seed=5)
    sweep = json.loads((DATA / "formats/v1/sweep/sweep.json").read_text())
    sweep |= {"trials": [[]] * 5, "ended": [0, 1, 2], "stop_return": 9, "asha": True}
    Path("runs/sweep/sweep.json").write_text(json.dumps(sweep))
    text = report()
    assert re.search(r"DQN sweep_stop_return=9 +2 +200 to 300 +6.0 ± 4.2", text)
    assert re.search(r"DQN sweep_stop_return=None +1 +300 +3.0", text)
    for part in ("2: unfinished: its sweep pruned it at step 100", "3: unfinished: at step", "4: unfinished: this"):
        assert f"trial-{part}" in text
    assert "at different steps" in text


def test_what_limits_a_score_over_games_is_said(report):
    run("a", [1])
    run("b", [1], env_id=BOXING)
    run("c", [1], env_id=BOXING, seed=2)
    run("d", [1], n_step=5)
    run("e", [500], env_id="CartPole-v1")
    text = report()
    for note in ("cover different games", "n_step=5 lacks Boxing", "only one on Pong", "only raw scores, for CartPole"):
        assert note in text
    assert [(row["games"], row["runs"], row["iqm_low"]) for row in rows("aggregate")] == [
        ("2", "3", ""),
        ("1", "1", ""),
    ]
    assert "different games" not in report("--env-ids", PONG)


def test_envs_with_and_without_sticky_actions_are_not_aggregated_together(report):
    run("a", [-20.7])
    run("b", [14.6], env_id="ALE/Pong-v5")
    report()
    means = {row["group"]: float(row["mean"]) for row in rows("aggregate")}
    assert means == {"DQN on *NoFrameskip-v4": 0, "DQN on ALE/*-v5": 1}


def test_a_result_can_be_traced(report):
    machines = [{"from_step": 0, "device": "cpu", "threads": 2, "versions": {"torch": "2.6"}}]
    run("a", [1, -2], status={"episode_returns": [[100, [1, 1]], [200, [-1, -3]]], "machines": machines})
    report()
    (row,) = rows("runs")
    assert json.loads(row["final_episode_returns"]) == [-1, -3] and json.loads(row["machines"]) == machines


def test_a_report_replaces_only_an_earlier_reports_files(report):
    run("a", [1])
    run("b", [1], env_id="CartPole-v1")
    Path("report").mkdir()
    Path("report/scores.csv").write_text("mine")
    with pytest.raises(UserError, match=r"scores\.csv was not written by a report"):
        report()
    assert os.listdir("report") == ["scores.csv"]
    Path("report/scores.csv").rename("report/paper.tex")
    report()
    report("runs/b")
    assert Path("report/paper.tex").read_text() == "mine" and not list(Path("report").glob("aggregate.*"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("rnus", "there is no folder rnus"),
        ("empty", "there is no run in empty"),
        ("runs/b", "no finished and evaluated run"),
        ("--ignore gama", "no run has a flag gama"),
        ("--split-by seed", "cannot take seed"),
        ("--ignore env-kwargs", "cannot take env_kwargs"),
        ("--env-ids Pong", f"there are {PONG}"),
        ("--out runs/a/args.json", "is a file"),
        ("--seed -1", "--seed must be 0 or more"),
    ],
)
def test_mistakes_are_refused(report, words, cause):
    run("a", [1])
    run("b", [1], status={"finished": False})
    Path("empty").mkdir()
    with pytest.raises(UserError, match=cause):
        report(*words.split())
    assert not Path("report").exists()


@pytest.mark.slow
def test_names_stay_text_in_every_file_and_plot(report, monkeypatch):
    name = "=$\\x{ _a_|<b>%&--\n\x1b"  # As a formula, the part between the dollars would not even parse.
    for seed in (1, 2):
        run(f"{seed}", [seed, 4], seed=seed, algorithm=name + "$", env_id=PONG)
    run("3", [1], algorithm="_hidden", env_id="[env]")
    figures, save = [], plots._save
    monkeypatch.setattr(plots, "_save", lambda figure, paths: (figures.append(figure), save(figure, paths)))
    shown = r"=$\x{ _a_|<b>%&--\n\x1b$"
    assert shown in report()
    assert rows("scores")[0]["group"] == "'" + shown
    assert r"| =\$\\x{ \_a\_\|\<b\>%\&--\\n\\x1b\$ |" in Path("report/report.md").read_text()
    latex = Path("report/scores.tex").read_text()
    assert r"=\$\textbackslash{}x\{ \_a\_\textbar{}\textless{}b\textgreater{}\%\&-{}-\textbackslash{}n" in latex
    assert "\n{[}env] & \\_hidden & " in latex

    curves, intervals = figures
    assert [text.get_text() for text in curves.legends[0].get_texts()] == [shown, "_hidden"]
    assert curves.axes[0].lines[0].get_xydata().tolist() == [[100, 1.5], [200, 4]]
    assert [label.get_text() for label in intervals.axes[0].get_yticklabels()] == [shown]
    assert intervals.axes[0].patches[0].get_x() == pytest.approx(24.7 / 35.3)
    for plot in ("curves", "intervals"):
        assert Path(f"report/{plot}.png").read_bytes().startswith(b"\x89PNG")
        assert Path(f"report/{plot}.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_the_command_on_a_real_run():
    folder = train(rnnsac, "--eval-episodes", 2, "--eval-frequency", 80, run_dir="runs/real")
    scores = [score for _, score in scalars(folder, "eval/mean_return")]
    output = python("-m", "rl_utils.report", "runs").stdout
    group = r"RNNSAC( \w+=\S+)+"  # The tests' small settings are departures from the defaults.
    assert re.search(rf"StatelessCartPole-v1 +{group} +1 +240 +{scores[-1]:.1f} +{max(scores):.1f}\n", output)
    assert list(zip(*_training.read_episodes(folder), strict=True)) == scalars(folder, "charts/episodic_return")
    assert Path("report/training.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def whole_names():
    def saved(script, folder, **flags):
        args = script.Args(**flags)
        path = run(folder, [1], status={"step": args.schedule()[0], "total": args.schedule()[0]})
        status = json.loads((path / "status.json").read_text())
        (path / "status.json").write_text(json.dumps(status | {"evaluations": [[status["total"], 1]]}))
        saved_args.write(path, args, args.algorithm, Path(script.__file__).name)
        return path

    return saved


def test_a_name_shows_every_departure_from_the_preset_or_the_defaults(whole_names, report):
    whole_names(dqn, "a", n_step=3, gamma=0.9, compression="tiles")
    whole_names(rainbow, "b", preset="atari100k", n_step=3)
    whole_names(cql, "c", env_id=PONG, dataset_fraction=0.01, preset="paper", min_q_weight=1)
    report()
    assert set(seeds_by_group()) == {
        "DQN gamma=0.9 n_step=3",
        "Rainbow preset=atari100k n_step=3",
        "CQL preset=paper dataset_fraction=0.01 min_q_weight=1",
    }


def test_runs_with_their_own_tasks_settings_are_one_group(whole_names, report):
    for task in ("walker-run", "cartpole-balance"):
        whole_names(drqv2, task, env_id=f"dm_control/{task}-v0")
    report()
    assert [row["group"] for row in rows("scores")] == ["DrQ-v2"] * 2
    whole_names(drqv2, "other", env_id="dm_control/walker-run-v0", n_step=3)
    report()
    assert sorted(row["group"] for row in rows("scores")) == ["DrQ-v2 n_step=3"] + ["DrQ-v2 n_step=usual"] * 2


@pytest.mark.parametrize("seed", range(4))
def test_every_run_is_counted_or_listed_with_a_true_reason(seed, report):
    rng, given = np.random.default_rng(seed), {}
    for number in range(30):
        env_id = str(rng.choice([PONG, f"ale_py:{PONG}", BOXING]))
        flags = {
            "seed": int(rng.integers(3)),
            "n_step": int(rng.integers(1, 3)),
            "exp_name": str(rng.choice(["a", "b"])),
        }
        state = rng.choice(["done", "unfinished", "broken"], p=[0.8, 0.1, 0.1])
        folder = run(f"r{number:02}", [number], env_id=env_id, status={"finished": bool(state == "done")}, **flags)
        (folder / FIRST_RELEASE["script"]).write_text(text := f"# version {rng.integers(2)}")
        if state == "broken":
            (folder / "status.json").write_text("{")
        given[str(folder)] = state, env_id.removeprefix("ale_py:"), flags["seed"], flags["n_step"], text
    printed, counted = report(), [row["folder"] for row in rows("runs")]
    assert len(set(counted)) == len(counted) == sum(int(row["seeds"]) for row in rows("scores"))
    for folder, facts in given.items():
        listed = [line for line in printed.splitlines() if line.lstrip("- ").startswith(folder)]
        assert len(listed) == (folder not in counted) and (listed or facts[0] == "done")
        if listed and facts[0] == "done":
            assert (twin := listed[0].split()[-1]) in counted and given[twin] == facts
        elif listed:
            assert re.search("unfinished|not finished" if facts[0] == "unfinished" else "cannot read", listed[0])


def cleanrl_run(name, seed, last_step=3000, evaluation=(), **flags):
    """An episode ends every 20 steps, and scores its step plus the seed."""
    from torch.utils.tensorboard import SummaryWriter

    flags = {"exp_name": "dqn_atari", "seed": seed, "env_id": PONG, "total_timesteps": 3000, "gamma": 0.99} | flags
    with SummaryWriter(f"runs/{name}") as writer:
        writer.add_text("hyperparameters", "|param|value|\n|-|-|\n" + "\n".join(f"|{k}|{v}|" for k, v in flags.items()))
        for step in range(10, last_step, 20):
            writer.add_scalar("charts/episodic_return", step + seed, step)
        for number, score in enumerate(evaluation):
            writer.add_scalar("eval/episodic_return", score, number)


def test_cleanrls_runs_count_beside_ours(report):
    run("ours", [1.0])
    cleanrl_run("a", 1, track=True)
    cleanrl_run("b", 3, track=False)
    cleanrl_run("evaluated", 1, evaluation=[4, 6], exp_name="c51")
    cleanrl_run("killed", 5, last_step=2000)
    cleanrl_run("foreign", 1, total_timesteps=None)
    (events,) = Path("runs/killed").iterdir()
    events.write_bytes(events.read_bytes()[:-9])
    said = report()
    found = {row["group"]: (int(row["seeds"]), float(row["final_mean"])) for row in rows("scores")}
    # The last 100 episodes end at 1,010 to 2,990.
    assert found == {"DQN": (1, 1.0), "CleanRL dqn_atari": (2, 2002.0), "CleanRL c51": (1, 5.0)}
    assert "killed: unfinished: at step 1,970 of 3,000" in said and "foreign: unreadable" in said
    assert "CleanRL dqn_atari was not evaluated" in said and "c51 was not" not in said


@pytest.mark.parametrize(("line", "script", "preset"), [(0, dqn, None), (1, rainbow, "atari100k"), (2, ppo, None)])
def test_runs_from_before_the_env_flags_pool_with_todays(line, script, preset, whole_names, report):
    """The file holds the `args.json` that the last release without those flags wrote for each script."""
    flags = {"preset": preset} if preset else {}
    earlier = Path(__file__).with_name("args_before_env_flags.jsonl").read_text().splitlines()[line]
    (whole_names(script, "old", **flags) / "args.json").write_text(earlier)
    whole_names(script, "new", seed=2, **flags)
    whole_names(script, "cartpole", env_id="CartPole-v1", **flags)
    report()
    name = script.Args.algorithm + (f" preset={preset}" if preset else "")
    assert [(row["group"], row["seeds"]) for row in rows("scores")] == [(name, "1"), (name, "2")]
    assert [(row["games"], row["runs"]) for row in rows("aggregate")] == [("1", "2")]


def test_a_run_that_is_older_than_a_flag_has_its_envs_usual_value(whole_names, report):
    path = whole_names(dqn, "old") / "args.json"
    flags = json.loads(path.read_text())
    del flags["frame_skip"], flags["defaults"]
    path.write_text(json.dumps(flags))
    whole_names(dqn, "new", seed=2)
    whole_names(dqn, "cartpole", env_id="CartPole-v1")
    report()
    assert [(row["group"], row["seeds"]) for row in rows("scores")] == [("DQN", "1"), ("DQN", "2")]


def test_runs_with_another_number_of_ranks_are_another_group(report):
    run("older", [1])
    run("one", [1], seed=2, status={"machines": [{"from_step": 0, "ranks": 1}]})
    run("four", [1], status={"machines": [{"from_step": 0, "ranks": 4}]})
    report()
    assert seeds_by_group() == {"DQN torchrun_ranks=1": 2, "DQN torchrun_ranks=4": 1}


def test_the_two_ppo_scripts_are_two_groups(whole_names, report):
    whole_names(ppo, "a", env_id="CartPole-v1")
    whole_names(anyppo, "b", env_id="CartPole-v1", seed=2)
    report()
    assert seeds_by_group() == {"PPO": 1, "PPO-Gymnasium": 1}


def test_a_users_suite_gets_the_aggregates_worked_out_on_paper(report):
    Path("mine.csv").write_text("env_id,random,expert\nA-v0,-10,10\nB-v0 g=5,100,300\nUnused-v0,0,1\n")
    # A normalises to 0, 0.25, 0.5 and 3, and B to -0.5, 0.75, 1 and 1.25.
    for seed, (a, b) in enumerate([(-10, 0), (-5, 250), (0, 300), (50, 350)]):
        run(f"a{seed}", [a], seed=seed, env_id="A-v0", defaults={})
        run(f"b{seed}", [b], seed=seed, env_id="B-v0", env_kwargs={"g": 5}, defaults={})
    run("other", [7], env_id="B-v0", defaults={})
    run("atari", [14.6])
    text = report("--reference-scores", "mine.csv")
    mine, atari = rows("aggregate")
    assert (mine["group"], mine["games"], mine["runs"]) == ("DQN on mine", "2", "8")
    assert float(mine["iqm"]) == (0.25 + 0.5 + 0.75 + 1) / 4
    assert float(mine["mean"]) == (3.75 / 4 + 2.5 / 4) / 2
    assert float(mine["optimality_gap"]) == (1 + 0.75 + 0.5 + 1.5 + 0.25) / 8
    assert (atari["suite"], atari["runs"], atari["iqm"]) == ("*NoFrameskip-v4", "1", "1.0")
    normalised = [(row["final_human_normalised"], row["final_normalised"]) for row in rows("scores")]
    assert normalised == [("", "0.9375"), ("", ""), ("", "0.625"), ("1.0", "1.0")]
    for note in ("no run on Unused-v0", "only raw scores, for B-v0;", "DQN Zoo", "Final normalised scores over envs"):
        assert note in text
    assert "lacks" not in text


def test_a_users_scores_replace_ataris_by_id_or_by_game(report):
    run("a", [5])
    run("b", [10], env_id="ALE/Pong-v5")
    Path("mine.csv").write_text("Game,Random,Human\nPong,0,20\n")
    assert "DQN Zoo" not in report("--reference-scores", "mine.csv")
    found = {row["suite"]: row["iqm"] for row in rows("aggregate")}
    assert found == {"mine (ALE/*-v5)": "0.5", "mine (*NoFrameskip-v4)": "0.25"}
    Path("ids.csv").write_text(f"env,min,max\nale_py:{PONG},0,20\nALE/Pong-v5,0,20\n")
    report("--reference-scores", "ids.csv")
    assert [(row["games"], row["iqm"]) for row in rows("aggregate")] == [("2", "0.375")]
    with pytest.raises(UserError, match="can have one suite"):
        report("--reference-scores", "mine.csv", "ids.csv")
    Path("mine.csv").write_text("env_id,random,expert\nHopper-v5,0,20\n")
    with pytest.raises(UserError, match="names none of the runs' envs"):
        report("--reference-scores", "mine.csv")


def log_episodes(folder, episodes):
    metrics = Metrics(folder, dqn.Args(), {"id": uuid.uuid4().hex[:12]}, step=0, sizes={})
    for step, score in episodes:
        metrics.write(step, {"charts/episodic_return": score, "charts/episodic_length": 7})
        metrics.write(step, {"eval/mean_return": -1, "my/charts/episodic_return": -1})
    metrics.close(failed=False)


def test_training_curves_hold_each_intervals_mean_return(report):
    folder = run("a", [1] * 5)  # Its 500 steps make intervals of 10.
    log_episodes(folder, [(1, 1), (10, 3), (11, 5), (15, float("nan"))])
    log_episodes(folder, [(495, 7), (500, 8), (501, 99)])  # A resumed run has a second file.
    run("no_events", [1] * 5, seed=2)
    assert "no training curve for 1 of its 2 runs" in report()
    panels, paths, _ = plots.learning_curves.call_args.args
    assert [curve.tolist() for curve in panels[PONG]["DQN"]] == [[[10, 2], [20, 5], [500, 7.5]]]
    assert paths == [Path("report/training.png"), Path("report/training.pdf")]
    assert "training.png" in Path("report/report.md").read_text()
    report("--no-training-curves")
    assert "training.png" not in Path("report/report.md").read_text()


def test_training_episodes_are_read_as_tensorboard_reads_them():
    rng = np.random.default_rng(0)
    # Some steps are bytes that also serve as keys, and the others have every length.
    steps = sorted({9, 10, 16, 21, 42, 127, 128, *(2 ** rng.uniform(0, 62, 300)).astype(int).tolist()})
    ours = run("ours", [1])
    log_episodes(ours, zip(steps, [0.0, *rng.normal(size=len(steps) - 1)], strict=True))
    cleanrl_run("cleanrl", 1)
    for folder, count in ((ours, len(steps)), (Path("runs/cleanrl"), 150)):
        found = list(zip(*_training.read_episodes(folder), strict=True))
        assert len(found) == count
        assert found == scalars(folder, "charts/episodic_return")
