"""What a training loop calls on. The files beside this one do the work: folder, schedule, saving, logs and signals."""

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self, TypeVar, cast

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from rl_utils import checkpoint
from rl_utils._display.terminal import command, output_that_cannot_fail
from rl_utils._files.run_folder import CHECKPOINT
from rl_utils.cuda_graph import CudaGraph
from rl_utils.datasets import DatasetLog, origin_of_env
from rl_utils.envs import Envs, rendering
from rl_utils.errors import UserError, notice, one_line
from rl_utils.evaluation import Games, Scores
from rl_utils.evaluation.acting import networks_of
from rl_utils.flags import RunArgs, SpeedArgs, saved_args, settling
from rl_utils.hardware import machine
from rl_utils.hardware.precision import use_bfloat16
from rl_utils.huggingface.client import writable_repo_id
from rl_utils.models import SavedModel, find_model, load_model, read_description, save_model
from rl_utils.run import evaluating
from rl_utils.run._folder import RunFolder
from rl_utils.run._generators import GlobalGenerators
from rl_utils.run._metrics import Metrics, import_wandb
from rl_utils.run._monitor import Monitor
from rl_utils.run._saver import Model, Saver
from rl_utils.run._schedule import Schedule
from rl_utils.run._team import Silent, Team
from rl_utils.run.signals import Abandoned, Signals

__all__ = ["Run"]

_RECENT_EPISODES = 20
_EXPLORATION_STREAM = 1  # With the seed, this number names a random stream that nothing else draws from.

_Closable = TypeVar("_Closable")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Run:
    """`with Run(args, script=__file__) as run:` settles the flags and seeds everything. The script then owns the loop:

        run.resume(state, model=network, envs=envs, buffer=rb)
        while True:
            if run.evaluation_due:
                with run.evaluation_games(make_env) as games:
                    run.record(games.play(policy))
            if run.checkpoint_due:
                run.save()
            if run.done:
                break
            ...  # Act, store and learn.
            run.advance()

    The checks come first, so that an evaluation which a signal cut short is repeated on resume.
    The folder keeps a copy of `script`.
    Under `torchrun`, each rank runs the same loop, and only rank 0 evaluates, logs and writes.
    """

    def __init__(self, args: RunArgs, *, script: str | Path | None = None) -> None:
        if args.evaluate is not None:
            raise UserError("--evaluate scores a model and does not train: call evaluate() instead of train()")
        self._args = args
        self._script = Path(script).resolve() if script else None
        settling.paths_to_text(args)
        self._team = Team(args)
        self._folder: Any = None
        resumed = False
        if self._team.leads:
            self._folder = RunFolder(args)
            if self._folder.continued:
                settling.for_resume(args, self.dir)
            args.check()
            resumed = self._folder.continued and (self.dir / CHECKPOINT).exists()
        if self._team.count > 1:
            resumed = self._follow_rank_0(resumed)

        total, eval_frequency = args.schedule()
        self._schedule, status = Schedule(total, eval_frequency, args.checkpoint_frequency), self._folder.status
        if total < status.get("total", 0):
            raise UserError(
                f"a run can only grow on resume: it has --total-timesteps {status['total']}, "
                f"and these flags give {total}"
            )
        self.finished: bool = status.get("finished", False) and total == status["total"]
        """Whether the folder holds this run, done already. Nothing is then due, and `done` is true at once."""
        self.resumed = resumed
        """Whether the loop will begin from a checkpoint."""
        self.device: torch.device = self._team.own_device(machine.pick_device(args.device, args.cuda))
        """Where the networks belong, as --device says."""
        if isinstance(args, SpeedArgs) and args.compile:
            machine.check_compiler(self.device)
        self._repo_id = None
        if self._team.leads:
            evaluating.check_output(args)
            if args.upload_model and not self.finished:
                self._repo_id = writable_repo_id(args)
            if args.track:
                import_wandb()
        self.seed = self._team.own_seed(args.seed)
        """--seed, for the script's envs and buffer. Under `torchrun`, each rank has one of its own."""
        self.rng = np.random.default_rng([self.seed, _EXPLORATION_STREAM])
        """The script's own random stream, for exploration. It is saved with the checkpoint."""

        self._generators = GlobalGenerators(self.device)
        self._signals = Signals()
        self._agreed_signal: int | None = None
        self._wants_to_stop = False
        self._cleanup = ExitStack()
        self._envs: Envs | None = None
        self._trained_on: Any = None
        self._initial_model: SavedModel | None = None
        self._renamed: dict[str, str] = {}  # the env's names for keys of the initial model
        self._log: DatasetLog | None = None
        self._recent_returns: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self._scores: Scores | None = None  # of the evaluation that is under way
        self._metrics: Any = None
        self._monitor: Any = None
        self._begun = False
        self._completed = False
        self._awaiting_advance = False
        self._unsaved = True  # Has anything happened since the script last called `save`?

    def __enter__(self) -> Self:
        self._cleanup.enter_context(output_that_cannot_fail())
        self._cleanup.callback(self._team.close)
        if self._team.leads:
            self._cleanup.callback(self._folder.unlock)
            if self._folder.continued:
                self._folder.lock()
            if self.finished:
                notice(f"the run in {self.dir} is finished; a larger --total-timesteps extends it")
        self._cleanup.enter_context(machine.tuned(self._args.torch_deterministic))
        self._cleanup.enter_context(rendering.on_gpu_of(self.device))
        self._generators.seed(self.seed)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: Any) -> None:
        if error_type is None and self._begun:
            with self._cleanup:
                self._end()
        else:
            self._cleanup.__exit__(error_type, *details)

    # ---- Before the loop ----

    def closing(self, resource: _Closable) -> _Closable:
        """Return `resource`, such as the envs, and call its `close` when the run ends for any reason."""
        self._cleanup.callback(resource.close)  # type: ignore[attr-defined]
        return resource

    def compiled(self, loss: _Function) -> _Function:
        """`loss`, or with --compile `torch.compile(loss)`."""
        if isinstance(self._args, SpeedArgs) and self._args.compile:
            return cast(_Function, torch.compile(loss))
        return loss

    def set_precision(self, network: nn.Module) -> None:
        """With --precision bf16, have the network's convolutions, and the hidden layers after them, train in bfloat16.

        Call this before making a target network from it.
        """
        if getattr(self._args, "precision", None) != "bf16":
            return
        if not use_bfloat16(network):
            raise UserError("--precision bf16 is for convolutions, and this network has none")
        if not machine.computes_bfloat16(self.device):
            notice(f"warning: this {self.device.type} only emulates bfloat16, so --precision bf16 will be slower")

    def accelerate(self, function: Callable[..., Any], *optimizers: torch.optim.Optimizer) -> Callable[..., Any]:
        """`function`, or with --cudagraphs a `CudaGraph` of it. `optimizers` are those that it steps."""
        if isinstance(self._args, SpeedArgs) and self._args.cudagraphs:
            return CudaGraph(function, self.device, *optimizers)
        return function

    def find_initial_model(self, source: str | None) -> Path | None:
        """The file that a new run takes its first weights from. It is None if the run resumes from a checkpoint.

        Call this before making envs and networks: the flags that are `ForEnv` or `ForNetwork` take the values
        that the model was trained with, unless the user gave others.
        """
        if source is None or self.resumed or self.finished:
            return None
        if self._team.leads:
            model = self._initial_model = find_model(source)
            settling.for_model(self._args, model.flags, is_from_sb3=model.origin == "sb3")
            self._renamed = self._args.match_keys(model)
        vars(self._args).update(self._team.share(vars(self._args)))
        # The other ranks may not see the file. They get its weights from rank 0, in `resume`.
        return self._initial_model.path if self._initial_model else None

    def load_initial_model(self, model: Model, path: Path, envs: Any) -> None:
        """Give `model` the weights in the file, once it is sure that `envs` show what that model was trained on."""
        if self._initial_model:
            settling.tell_other_env(self._args, self._initial_model.flags)
        if trained_on := read_description(path):
            whose = "the env" if isinstance(envs, Envs) else "the data"
            trained_on.renamed(self._renamed).check_against(envs.describe(), whose)
        load_model(model, path, self.device)

    def refuse_action_masks(self, envs: Envs) -> None:
        """For a script that would take the actions which an env forbids. A run that has begun may go on."""
        if envs.has_action_mask and not (self.resumed or self.finished):
            raise UserError(
                f"{self._args.env_id} gives an action_mask, which this script cannot obey: use ppo_compressed.py"
            )

    def dataset_log(self, folder: str | None, make_env: Callable[..., gym.Env], envs: Envs) -> DatasetLog | None:
        """What keeps the run's transitions in `folder`, if there is one. The loop gives each step to its `add`.

        Call this before `resume`. The log is then saved and restored with the checkpoint.
        """
        if folder is None or self.finished:
            return None
        with self._generators.preserved():  # A user's env may draw from them as it is made.
            origin = origin_of_env(make_env, self._args.env_id)
        origin = dataclasses.replace(origin, recipe=f"the training of {self._args.algorithm}, seed {self._args.seed}")
        shape, run_id = envs.single_observation_space.shape, self._folder.status["id"]
        self._log = self.closing(DatasetLog(Path(folder).expanduser(), run_id, origin, shape, envs.num_envs))
        return self._log

    def resume(
        self,
        state: dict[str, Any],
        model: Model,
        envs: Envs | None = None,
        buffer: Any = None,
        updates_after: int = 0,
        is_rollout: bool = False,
        trained_on: Any = None,
    ) -> None:
        """Restore `state` in place if the folder holds a checkpoint, or else create the folder. Then logging starts.

        state: all that a checkpoint must hold besides the envs and generators (see `checkpoint.snapshot`).
            An entry that cannot be saved is refused here, by name.
        model: what a model file holds.
        envs: the envs that are stepped once an iteration. Without them, an iteration is one step.
        buffer: what the logs show the size of.
        updates_after: how many steps come before the first update. They are too quick to tell the time left from.
        is_rollout: the buffer is filled to its `capacity` and then emptied, so the logs show its size when last full.
        trained_on: the `Envs` or `Demonstrations` that the model file should describe, if that is not `envs`.
        """
        args, total, self._envs = self._args, self._schedule.total, envs
        everything: dict[str, Any] = {"script": state, "envs": envs, "rng": self.rng, "generators": self._generators}
        if self._log:
            everything["log"] = self._log
        checkpoint.check_savable(state)
        self._trained_on = trained_on or envs
        model_name = args.exp_name if args.save_model else None
        self._saver = Saver(self._team, self._folder, self._schedule, everything, model, model_name, self._write_model)
        if self.finished:
            return
        initial = read_description(self._initial_model.path) if self._initial_model else None
        statistics = self._team.share(initial and initial.statistics)
        if envs and statistics:
            envs.start_from(statistics)
        if not self.resumed:
            self._team.share_weights(networks_of(model))
            if self._team.leads:
                self._folder.check_restart()
        saved = self._saver.restore() if self.resumed else {}
        if self._log and self._folder.continued:
            self._log.take_over(Path(saved_args.read(self.dir).get("log_dataset") or self.dir).expanduser())
        self._recent_returns.extend(saved.get("recent_returns", ()))
        self._cleanup.enter_context(self._signals)
        if not self._team.leads:
            self._folder.path = self._team.share(None)
            self._metrics = self._monitor = Silent()
            self._begun = True
            return
        self._folder.create(self._script)
        self._team.share(self.dir)
        with self._generators.preserved():  # wandb draws from them
            metrics = Metrics(self.dir, args, self._folder.status, self.step, saved.get("event_sizes", {}))
        self._cleanup.push(lambda error_type, *_: metrics.close(failed=error_type is not None))
        several = {"ranks": self._team.count} if self._team.count > 1 else {}
        self._folder.note_start(self.step, total, machine.describe(self.device) | several)
        if self._log:
            self._log.open()
        activity = f"resuming at step {self.step:,}" if self.step else "training"
        others = f", and on {self._team.count - 1} more rank(s)," if self._team.count > 1 else ""
        notice(f"{activity} on {self.device}{others} in {self.dir}")
        self._metrics = metrics
        monitor = Monitor(metrics, buffer, self._recent_returns, self.step, total, updates_after, is_rollout)
        self._monitor = self.closing(monitor)
        self._begun = True

    # ---- Between two iterations ----

    @property
    def evaluation_due(self) -> bool:
        """Whether --eval-frequency steps have passed, or the run is at its end, with no evaluation yet.

        On any rank but the first it is never true: reading it waits there until rank 0 has evaluated.
        """
        if not self._is_running() or self._args.eval_episodes == 0 or self._signal:
            return False
        if self._schedule.evaluation_due and not self._team.leads:
            self._wait_for_evaluation()
            return False
        return self._schedule.evaluation_due

    @contextmanager
    def evaluation_games(self, make_env: Callable[..., gym.Env]) -> Iterator[Games]:
        """The episodes of one evaluation, as the flags ask for them. The block runs them, and calls `record`.

        The model with the best score so far is kept. The block leaves the global random generators as they were.
        A signal abandons it, saves and exits. An error in it saves a checkpoint too.
        """
        args, games = self._args, None
        options: dict[str, Any] = RunArgs.game_options(args)
        if isinstance(self._trained_on, Envs):
            options["statistics"] = self._trained_on.normaliser_statistics()
        with self._evaluation() as output:
            try:
                with Games(make_env, args.env_id, args.eval_episodes, **options, **output) as games:
                    yield games
            except Exception as error:
                if games is not None and not games.is_opening:
                    raise
                go_on = command(self._script, "--resume", self.dir, "--eval-episodes", "0")
                raise UserError(
                    f"cannot open {args.env_id} again for an evaluation ({type(error).__name__}: {one_line(error)}). "
                    f"No training is lost. If the env can be opened only once, go on without evaluations: {go_on}"
                ) from error

    def record(self, scores: list[float]) -> None:
        """Inside `evaluation_games`: give the score of each episode."""
        self._scores = Scores(map(float, scores), getattr(scores, "success_rate", None))

    @property
    def checkpoint_due(self) -> bool:
        """Whether --checkpoint-frequency steps have passed, the run is at its end, or a signal asks it to stop."""
        if not self._is_running():
            return False
        if self._signal:
            return True
        sweep_waits = self._args.after_checkpoint is not None and self._schedule.has_unsaved_evaluation
        return self._unsaved and (self._schedule.checkpoint_due or sweep_waits)

    def save(self) -> None:
        """Write the model and a checkpoint. After a signal this then exits. Call it only between two iterations."""
        self._check_health()
        with self._monitor.paused():
            self._write_checkpoint(required=self._schedule.at_end or bool(self._signal))
            self._unsaved = False
            if self._signal:
                self._exit_interrupted(self._signal)
            if self._args.after_checkpoint:
                with self._generators.preserved():
                    self._args.after_checkpoint(self.dir)

    @property
    def done(self) -> bool:
        """Whether the steps have run out or `stop` was called. Read it once an iteration: it checks for `advance`."""
        if not self._is_running() or self._schedule.at_end:
            return True
        if self._awaiting_advance:
            raise RuntimeError("run.done was read again with no run.advance() between: did a `continue` skip it?")
        self._awaiting_advance = True
        return False

    # ---- During an iteration ----

    @property
    def dir(self) -> Path:
        """The run's folder. It exists once `resume` has been called."""
        return self._folder.path

    @property
    def step(self) -> int:
        """Steps taken so far, over all envs."""
        return self._schedule.step

    @step.setter
    def step(self, step: int) -> None:
        self._schedule.step = step

    @property
    def steps(self) -> range:
        """The numbers of the steps that this iteration takes: one for each env, counted from 1."""
        return range(self.step + 1, min(self.step + self._stride, self._schedule.total) + 1)

    @property
    def progress(self) -> float:
        """From 0 at the start to 1 at the end, for schedules. Extending the run slows it but never sets it back."""
        return self.progress_at(self.step)

    def progress_at(self, step: int) -> float:
        """What `progress` is at another step."""
        return self._schedule.progress_at(step)

    @property
    def recent_mean_return(self) -> float:
        """The mean score of the last 20 training episodes; minus infinity until there are that many."""
        if len(self._recent_returns) < _RECENT_EPISODES:
            return -math.inf
        return sum(self._recent_returns) / _RECENT_EPISODES

    def log(self, scalars: dict[str, Any]) -> None:
        """Log numbers or tensors, averaged over 1,000 steps. A tag that ends in `loss` must stay finite."""
        self._monitor.add(scalars)

    def stop(self) -> None:
        """Finish the run after this iteration, as if its steps had run out."""
        self._wants_to_stop = True
        if self._team.count == 1:  # Several ranks stop at their next vote.
            self._schedule.stopped = True

    def advance(self, counts: bool = True) -> None:
        """End an iteration: count its steps, log the episodes that ended in it, and move the progress bar.

        An iteration that takes no step, such as one of pre-training, passes `counts=False`.
        """
        self.step += self._stride if counts else 0
        self._awaiting_advance = False
        self._unsaved = True
        episodes = self._envs.pop_finished_games() if self._envs else []
        if self._envs and episodes and (rate := self._envs.recent_success_rate) is not None:
            self._metrics.write(self.step, {"charts/success_rate": rate})
        self._monitor.advance(self.step, episodes)
        if self._team.count > 1:
            self._agreed_signal, self._schedule.stopped = self._team.vote(self._signals.received, self._wants_to_stop)

    # ---- After the `with` block ----

    def upload(self, play: Callable[..., list[float]]) -> None:
        """With --upload-model, score the best model with `play(model_path, **output)` and push it to the Hub.

        As for `cli.launch`, an `evaluate` with CleanRL's arguments may take the place of `play`.
        Only the process that finished the run pushes it, so a job that is queued again does not.
        """
        if self._completed and self._repo_id:
            if evaluating.is_evaluate(play):
                play = evaluating.with_flags(play, self._args)
            model = self._saver.model_to_publish()
            evaluating.upload(self._args, play, self.device, self._repo_id, model, self._script)

    # ---- Private ----

    @property
    def _stride(self) -> int:
        return (self._envs.num_envs if self._envs else 1) * self._team.count

    @property
    def _signal(self) -> int | None:
        """The signal to stop for. It reaches several ranks at different steps, so those go by their vote."""
        return self._signals.received if self._team.count == 1 else self._agreed_signal

    def _follow_rank_0(self, resumed: bool) -> bool:
        """Give all ranks the flags that rank 0 has settled, and what it found in the folder."""
        args, folder = self._args, self._folder
        found = folder and SimpleNamespace(path=folder.path, continued=folder.continued, status=folder.status)
        flags, found, resumed = self._team.share((vars(args), found, resumed))
        vars(args).update(flags)
        self._folder = folder or found
        if isinstance(args, SpeedArgs) and args.cudagraphs:
            raise UserError("--cudagraphs cannot capture what ranks send each other: drop it, or use one rank")
        return resumed

    def _wait_for_evaluation(self) -> None:
        """What the other ranks do while rank 0 is in `_evaluation`."""
        if self._schedule.at_end:
            self._write_checkpoint(required=True)
        self._agreed_signal, has_failed = self._team.share(None, after_evaluation=True)
        if has_failed:
            if not self._schedule.at_end:
                self._write_checkpoint(required=True)
            self._team.share(None)  # torchrun ends all ranks when one exits, so rank 0 must have written by then.
            raise SystemExit(1)
        if not self._agreed_signal:
            self._schedule.evaluations.append((self.step, math.nan))
            self._unsaved = True

    def _is_running(self) -> bool:
        if not (self._begun or self.finished):
            raise RuntimeError("call run.resume(state, model=...) before the loop")
        return self._begun

    @contextmanager
    def _evaluation(self) -> Iterator[dict[str, Any]]:
        """All that surrounds the episodes. It yields the options of `Games` that say where an episode is shown."""
        args, at_end = self._args, self._schedule.at_end
        video = self.dir / "videos" / f"step-{self.step}.mp4" if args.capture_video else None
        self._check_health()
        with self._monitor.paused():
            if at_end:  # The final weights must survive whatever happens in the evaluation.
                self._write_checkpoint(required=True)
            self._scores = None
            try:
                with self._generators.preserved(), self._signals.abandonable():
                    self._generators.seed_for_evaluation(args.seed)
                    yield {"capture_video": args.capture_video, "video_path": video, "watch": args.watch and at_end}
            except Abandoned:
                self._agreed_signal, _ = self._team.share((self._signals.received, False), after_evaluation=True)
                self.save()  # This exits, and the resumed run finds the evaluation still due.
            except Exception:
                self._team.share((None, True), after_evaluation=True)
                if not at_end:
                    self._write_checkpoint(required=True)
                self._team.share(None)
                raise
            self._team.share((None, False), after_evaluation=True)
            self._keep_scores(self._scores)

    def _keep_scores(self, scores: Scores | None) -> None:
        if not scores:
            raise RuntimeError("call run.record(scores), with at least one score, inside the evaluation's block")
        mean = float(np.mean(scores))
        if all(mean >= earlier for _, earlier in self._schedule.evaluations):
            self._saver.write_best_model()
        self._schedule.evaluations.append((self.step, mean))
        self._schedule.episode_returns.append((self.step, list(scores)))
        if scores.success_rate is not None:
            self._schedule.success_rates.append((self.step, scores.success_rate))
            self._metrics.write(self.step, {"eval/success_rate": scores.success_rate})
        self._unsaved = True
        self._metrics.write(self.step, {"eval/mean_return": mean, "eval/std_return": float(np.std(scores))})
        frames = f" (frame {self.step * each:,})" if (each := self._args.frames_per_step()) else ""
        notice(f"evaluation at step {self.step:,}{frames}: {evaluating.summary(scores)}")

    def _write_model(self, model: Model, path: Path) -> None:
        flags = saved_args.for_model_file(self._args, self._script.name if self._script else None)
        save_model(model, path, flags, self._trained_on.describe() if self._trained_on else None)

    def _check_health(self) -> None:
        """Raise if a loss or a weight is not finite."""
        self._monitor.flush()
        self._saver.check_weights()

    def _write_checkpoint(self, required: bool) -> None:
        beside = {"recent_returns": list(self._recent_returns), "event_sizes": self._metrics.sizes()}
        is_saved = self._saver.write_checkpoint(beside, required)
        if is_saved and self._log:  # This comes second, since a resumed run can write it again from the checkpoint.
            self._log.publish()

    def _end(self) -> None:
        """The `with` block was left with no error: after the last checkpoint, or early by `break` or `return`."""
        if self._schedule.at_end and not self._unsaved:
            if self._team.leads:
                self._folder.update_status(finished=True)
                self._completed = True
                notice(f"finished: {self.dir}")
            self._team.wait_for_all()
            return
        if not self._team.leads:
            return
        # An iteration may be half done, and a checkpoint of that would resume wrongly. The weights are still good.
        saved = ""
        if self._args.save_model:
            self._check_health()
            self._saver.write_latest_model()
            self._folder.update_status(left_early=True)
            saved = "the model is saved, but "
        notice(
            f"warning: the loop was left at step {self.step:,}, before the run's end; {saved}no checkpoint was "
            "written. To end a run early with an evaluation and a checkpoint, call run.stop() and let the loop go on"
        )
        if self._signals.received:
            raise SystemExit(128 + self._signals.received)

    def _exit_interrupted(self, signal_number: int) -> None:
        self._team.share(None)  # No rank exits before the checkpoint is written.
        if not self._team.leads:
            raise SystemExit(128 + signal_number)
        self._monitor.close()
        notice(f"interrupted at step {self.step:,}; the checkpoint is saved")
        resume = command(self._script, "--resume", self.dir)
        notice(f"  to resume:   {resume if self._team.count == 1 else f'the same torchrun, with --resume {self.dir}'}")
        if self._args.save_model:
            notice(f"  to evaluate: {command(self._script, '--evaluate', self.dir)}")
        raise SystemExit(128 + signal_number)
