"""What a push and a pull do to a repo that holds other files too, and when the Hub is away. Nothing is trained."""

import json
import re
import shlex
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import stable_baselines3 as sb3
from helpers import DATA, PONG, ddpg, dqn, il, main, rainbow, scalars, train

from rl_utils import cli
from rl_utils.errors import UserError
from rl_utils.evaluation import Games
from rl_utils.flags import ForEnv, RunArgs, saved_args
from rl_utils.huggingface import _privacy, client, pull_dataset, pull_from_hub, push_to_hub

REPO = "user/repo"
V1 = DATA / "formats" / "v1"
FOREIGN = {
    "best.cleanrl_model": b"theirs",
    "other.cleanrl_model": b"theirs too",
    "events.out.tfevents.1700000000.node7.4242.0": b"their log",
    "LICENSE": b"their licence",
}


@dataclass
class Args(RunArgs):
    env_id: str = "Pong-v4"
    frame_stack: ForEnv[int] = 4
    learning_rate: float = 1e-4
    eval_epsilon: float = 0.01


def push(name, video=False, args=None):
    """Push a run whose model holds its own name."""
    folder = Path(name)
    folder.mkdir()
    (folder / "args.json").write_text(json.dumps({"format_version": 1, "script": "train.py"}))
    for file in (f"{name}.cleanrl_model", f"events.out.tfevents.1.5.0.{name}", "train.py", *["episode.mp4"] * video):
        (folder / file).write_text(name)
    push_to_hub(args or Args(exp_name=name), [1.0], REPO, "DQN", folder, folder)


def files_of(name):
    return {f"{name}.cleanrl_model", f"events.out.tfevents.1.5.0.{name}", "train.py", "args.json", "README.md"}


def test_a_push_replaces_only_the_earlier_push_and_a_pull_takes_its_model(hub):
    hub.repos[REPO] = dict(FOREIGN)
    push("first", video=True)
    assert pull_from_hub(REPO).read_text() == "first"
    push("second")
    assert hub.repos[REPO].keys() == files_of("second") | FOREIGN.keys()
    assert FOREIGN.items() <= hub.repos[REPO].items()
    assert pull_from_hub(REPO).read_text() == "second"


def test_a_repo_that_the_first_release_pushed(hub):
    """The sample has that push's card, flags and file names."""
    names = (V1 / "hub/files.txt").read_text().split()
    pushed = dict.fromkeys(names, b"old") | {
        name: (V1 / "hub" / name).read_bytes() for name in ("README.md", "args.json")
    }
    hub.repos[REPO] = pushed | FOREIGN
    assert pull_from_hub(REPO).name == "first.cleanrl_model"
    push("second")
    assert hub.repos[REPO].keys() == files_of("second") | FOREIGN.keys()
    assert (
        huggingface_hub.ModelCard(hub.repos[REPO]["README.md"].decode()).data.eval_results[0].dataset_name == "Pong-v4"
    )


def test_a_run_folder_that_was_uploaded_whole_is_no_push_of_ours(hub):
    names = "first.cleanrl_model", "best.cleanrl_model", "status.json"
    hub.repos[REPO] = dict.fromkeys(names, b"theirs") | {"args.json": (V1 / "hub/args.json").read_bytes()}
    assert pull_from_hub(REPO).name == "best.cleanrl_model"
    with pytest.raises(UserError, match=r"a file args\.json that no push of ours wrote"):
        push("second")


@pytest.mark.parametrize("name", ["first.cleanrl_model", "train.py", "args.json"])
def test_a_foreign_file_under_a_name_that_we_need_stops_the_push(hub, name):
    hub.repos[REPO] = {name: b"{}"}
    with pytest.raises(UserError, match=f"a file {name} that no push of ours wrote"):
        push("first")
    assert hub.repos[REPO] == {name: b"{}"}


def test_a_foreign_card_and_video_stay_and_ours_go_beside_them(hub):
    theirs = {"README.md": b"---\nlicense: mit\n---\nMy paper's models.", "replay.mp4": b"their video"}
    hub.repos[REPO] = dict(theirs)
    push("first", video=True)
    assert hub.repos[REPO]["cleanrl-compressed-replay.mp4"] == b"first"
    push("second")
    assert hub.repos[REPO].keys() == files_of("second") | {"replay.mp4", "cleanrl-compressed-README.md"}
    assert theirs.items() <= hub.repos[REPO].items()


def test_the_empty_card_of_a_new_repo_is_filled_in_and_keeps_its_licence(hub):
    hub.repos[REPO] = {"README.md": b"---\nlicense: mit\n---\n"}
    for name in ("first", "second"):
        push(name)
        card = huggingface_hub.ModelCard(hub.repos[REPO]["README.md"].decode())
        assert card.data.license == "mit" and f"`{name}`" in card.text


def test_repo_names():
    name = client.repo_name
    assert name("ALE/Pong-v5", "my run..2", 3) == "ALE-Pong-v5-my-run-2-seed3"
    assert name("Pong-v4", "x" * 200, 1) == "Pong-v4-" + "x" * 82 + "-seed1"
    experiments = "实验一", "实验二", "café", "cafè", "caf", "x" * 200 + "é", "x" * 200 + "è"
    names = {name("Pong-v4", experiment, 1) for experiment in experiments}
    assert len(names) == len(experiments)
    for each in names:
        huggingface_hub.utils.validate_repo_id(f"user/{each}")
    assert name("Pong-v4", unicodedata.normalize("NFD", "café"), 1) == name("Pong-v4", "café", 1)


ZOO = "dqn-Pong.zip", "dqn-Pong/policy.pth", "dqn-Pong/data", "train_eval_metrics.zip", "config.yml", "args.yml"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (ZOO, "dqn-Pong.zip"),
        ((*ZOO, "notes.zip"), "dqn-Pong.zip"),
        (("model.zip", "train_eval_metrics.zip", "args.json"), "model.zip"),
        (("old.zip", "repo.zip"), "repo.zip"),
        ((*ZOO, "mine.cleanrl_model"), "mine.cleanrl_model"),
    ],
)
def test_a_pull_finds_sb3s_model_if_there_is_none_of_ours(hub, names, expected):
    hub.repos[REPO] = {name: json.dumps({"name": name}).encode() for name in names}
    model = pull_from_hub(REPO)
    assert json.loads(model.read_text()) == {"name": expected}
    assert list(model.parent.iterdir()) == [model]  # Another program's args.json would be read as ours.


@pytest.mark.parametrize(
    ("names", "cause"), [(("a.zip", "b.zip"), r"several models \(a.zip, b.zip\)"), (("config.yml",), "no SB3 .zip")]
)
def test_a_pull_does_not_guess(hub, names, cause):
    hub.repos[REPO] = dict.fromkeys(names, b"x")
    with pytest.raises(UserError, match=cause):
        pull_from_hub(REPO)


@pytest.mark.parametrize("name", ["sb3 model.zip", "weights.pt", "dqn.cleanrl_model"])
def test_a_bare_model_claims_no_training_however_often_it_is_pushed(hub, name):
    Path(name).write_text("weights")
    args = Args(frame_stack=2, seed=7)
    push_to_hub(args, [1.0], REPO, "DQN", None, model=name)
    pulled = pull_from_hub(REPO)
    push_to_hub(args, [1.0], "user/with-folder", "DQN", pulled.parent, model=pulled)
    push_to_hub(args, [1.0], "user/without", "DQN", None, model=pulled)

    assert len(hub.repos) == 3
    for repo, files in hub.repos.items():
        assert files.keys() == {name, "args.json", "README.md", Path(__file__).name} and files[name] == b"weights"
        flags = {key: value for key, value in json.loads(files["args.json"]).items() if key in vars(args)}
        assert flags == dict(env_id="Pong-v4", frame_stack=2, eval_epsilon=0.01, eval_episodes=10, eval_num_envs=5)
        card = files["README.md"].decode()
        assert "| `frame_stack` | `2` |" in card and f"--evaluate {repo} --seed 7\n" in card
        assert not any(claim in card for claim in ("learning_rate", "learning-rate", "`seed`", "Train it"))


def card_commands(files):
    lines = files["README.md"].decode().splitlines()
    return [shlex.split(line)[2:] for line in lines if line.startswith("python ")]


def test_the_cards_command_gives_the_flags_of_a_run_with_a_preset(hub):
    """--n-step goes back to the script's default, which the preset replaces."""
    args = cli.parse(rainbow.Args, ["--preset", "atari100k", "--n-step", "3", "--sticky-actions"])
    push("first", args=args)
    *_, training = card_commands(hub.repos[REPO])
    assert cli.parse(rainbow.Args, training) == args


def test_the_card_shows_env_kwargs_as_text_and_its_commands_give_them_back(hub):
    env_kwargs = {"size": 5, "digit": "5", "goal": [3, 4], "note": "<b>$(x) `y` |\n# z", "map": "/home/alice/a.txt"}
    push("first", args=ddpg.Args(env_id="mazes:Maze-v0", env_kwargs=env_kwargs))
    card = huggingface_hub.ModelCard(hub.repos[REPO]["README.md"].decode())
    evaluation, _, training = re.findall(r"^python (.*?)\n```", card.text, re.M | re.S)
    for command in (evaluation, training):
        args = cli.parse(ddpg.Args, shlex.split(command)[1:])
        assert (args.env_id, args.env_kwargs) == ("mazes:Maze-v0", env_kwargs | {"map": "a.txt"})
    assert card.data.eval_results[0].dataset_name.startswith("mazes:Maze-v0 size=5 ")
    assert "<b>" not in re.sub(r"(`+).*?\1", "", card.text, flags=re.S)


@pytest.mark.slow
def test_a_bare_model_with_its_own_network_is_evaluated_by_its_cards_command(hub, toy_pixels, capsys):
    settings = "--env-id", PONG, "--hidden-size", 16, "--frame-stack", 2
    (train(rainbow, *settings) / "rainbow_atari_compressed.cleanrl_model").rename("weights.pt")
    main(rainbow, "--evaluate", "weights.pt", *settings, "--seed", 5, "--eval-episodes", 3, "--upload-model")
    pushed = re.search("returns: .*", capsys.readouterr().out)[0]
    (files,) = hub.repos.values()
    (play,) = card_commands(files)
    main(rainbow, *play)
    assert pushed.count(",") == 2 and pushed in capsys.readouterr().out


@pytest.mark.slow
def test_an_sb3_model_is_pushed_and_evaluated_again_on_sb3s_frames(hub, monkeypatch):
    env = sb3.common.vec_env.VecFrameStack(sb3.common.env_util.make_atari_env(PONG), 4)
    sb3.DQN("CnnPolicy", env, buffer_size=1, seed=0).save("dqn-Pong")
    monkeypatch.setitem(Games.__init__.__kwdefaults__, "max_steps", 5)
    main(dqn, "--evaluate", "dqn-Pong.zip", "--env-id", PONG, "--eval-episodes", 1, "--upload-model")
    ((repo, files),) = hub.repos.items()
    assert files["dqn-Pong.zip"] == Path("dqn-Pong.zip").read_bytes() and b"learning_rate" not in files["args.json"]

    played, env_maker = [], dqn.env_maker
    monkeypatch.setattr(dqn, "env_maker", lambda args: played.append(args) or env_maker(args))
    main(dqn, "--evaluate", repo)
    assert played[0].env_id == PONG and played[0].sb3_frames


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=seconds.append))
    return seconds


@pytest.mark.parametrize("obstacle", ["offline mode", "no server", "rate limit"])
def test_a_cached_model_is_returned_at_once(hub, waits, monkeypatch, obstacle):
    hub.repos[REPO] = dict(FOREIGN)
    for name in ("first", "second"):
        push(name)
        pull_from_hub(REPO)
    push("third")
    huggingface_hub.hf_hub_download(REPO, "args.json")  # This download ends before it gets the model.

    if obstacle == "offline mode":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    elif obstacle == "no server":
        hub.shutdown()
        hub.server_close()
    else:
        hub.refusals = [(429, {"Retry-After": 200})]
    model = pull_from_hub(REPO)
    assert (
        model.read_text() == "second" and json.loads(model.with_name("args.json").read_text())["exp_name"] == "second"
    )
    assert waits == []


@pytest.mark.parametrize("is_tagged", [False, True])
def test_a_dataset_comes_from_the_tag_of_its_format_also_offline(hub, monkeypatch, is_tagged):
    info = {"meta/info.json": json.dumps({"codebase_version": "v2.1"}).encode()}
    hub.repos[REPO] = info | {"data/0.parquet": b"main"}
    if is_tagged:
        hub.tags["v2.1"] = info | {"data/0.parquet": b"tagged"}
    for is_offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
        assert (pull_dataset(REPO) / "data/0.parquet").read_text() == ("tagged" if is_tagged else "main")


def test_offline_mode_without_a_cached_model_is_refused_at_once(hub, waits, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        pull_from_hub(REPO)
    assert waits == []


def test_a_deleted_repo_is_not_loaded_from_the_cache(hub):
    push("first")
    pull_from_hub(REPO)
    del hub.repos[REPO]
    with pytest.raises(UserError, match="cannot download"):
        pull_from_hub(REPO)


def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_says(hub, waits):
    hub.refusals = [(429, {"RateLimit": '"api";r=0;t=287'}), (429, {"Retry-After": 40})]
    assert client.writable_repo_id(Args()) == "user/Pong-v4-run-seed1"
    assert waits == [287, 40]


def test_a_long_rate_limit_stops_the_push_and_says_when_to_try_again(hub, waits):
    hub.refusals = [(429, {"Retry-After": 3600})]
    with pytest.raises(UserError, match="limits our rate, so try again in 3600 s"):
        push("first")
    assert waits == [] and hub.commits == 0


@pytest.mark.parametrize(
    ("env_id", "accepted"),
    [("my_envs:Maze-v0", "Maze-v0"), ("ale_py:ALE/Pong-v5", "ALE/Pong-v5"), ("a.b/Büro-v0", "a-b/B-ro-v0")],
)
def test_a_card_names_its_env_in_a_way_that_the_hub_accepts(hub, env_id, accepted):
    push("first", args=Args(exp_name="first", env_id=env_id))
    (result,) = huggingface_hub.ModelCard(hub.repos[REPO]["README.md"].decode()).data.eval_results
    assert (result.dataset_type, result.dataset_name) == (accepted, env_id)


@pytest.mark.parametrize(
    ("flag", "value", "published"),
    [
        ("dataset", ("/home/alice/my data/pong.h5", "~alice/b/", "../alice/c"), ["pong.h5", "b", "c"]),
        ("dataset", ("alice/x.h5", "gone/alice/demos", "here/alice"), ["x.h5", "demos", "alice"]),
        ("dataset", ("lerobot/pusht", "atari/pong/expert-v0"), ["lerobot/pusht", "atari/pong/expert-v0"]),
        ("init_model", "runs/first", "first"),
        ("expert", r"C:\Users\alice\dqn.zip", "dqn.zip"),
        ("mine", Path("alice/maps"), "maps"),
        ("mine", {"maps": [{"file": r"\\nas\alice\a"}], "/home/alice/k": 1}, {"maps": [{"file": "a"}], "k": 1}),
        ("mine", "a=/home/alice/x.h5,b=file:///home/alice/y.h5", "a=x.h5,b=file:y.h5"),
        ("mine", "copied from /home/alice/x.h5", "copied from x.h5"),
        ("mine", SimpleNamespace(root=Path("/home/alice/x")), f"namespace(root={Path('x')!r})"),
        ("mine", str(Path.home()), "~"),
        ("mine", ["https://example.org/a/b.zip", "1/255", "a / b"], ["https://example.org/a/b.zip", "1/255", "a / b"]),
        ("env_id", "here/alice", "here/alice"),
        ("observation_keys", ["pixels/front.rgb"], ["pixels/front.rgb"]),
    ],
)
def test_only_the_last_part_of_a_local_path_is_public(flag, value, published):
    Path("here/alice").mkdir(parents=True)
    assert _privacy.public_flags({flag: value}) == {flag: published}


def test_no_pushed_file_holds_a_local_path_or_the_hosts_name(hub):
    from torch.utils.tensorboard import SummaryWriter

    args = il.Args(env_id=PONG, dataset=("/home/alice/my data/pong.h5",), init_model="/home/alice/runs/first")
    with SummaryWriter("run") as writer:
        writer.add_text("flags", f"|dataset|{args.dataset}|\n|cache|/scratch/alice/cache|")
        writer.add_scalar("loss", 0.5, 7)
    next(Path("run").iterdir()).rename("run/events.out.tfevents.1700000000.alices-laptop.42.0")
    for name in ("model.cleanrl_model", "train.py"):
        Path("run", name).touch()
    saved_args.write(Path("run"), args, args.algorithm, "train.py")
    Path("run/status.json").write_text(json.dumps({"format_version": 1, "modules": {"lab/idea.py": "0"}}))
    push_to_hub(args, [1.0], REPO, "IL", "run")

    files = hub.repos[REPO]
    assert [name for name, content in files.items() if "alice" in name or b"alice" in content] == []
    assert b"--dataset pong.h5" in files["README.md"]
    assert b"`lab/idea.py`" in files["README.md"]
    Path("pulled").mkdir()
    (name,) = (name for name in files if name.startswith("events"))
    Path("pulled", name).write_bytes(files[name])
    assert b"|dataset|('pong.h5',)|\n|cache|cache|" in files[name]
    assert scalars("pulled", "loss") == [(7, 0.5)]  # TensorBoard's reader checks the rewritten record before it.
