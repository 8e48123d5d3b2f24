"""What a training loop calls on: its folder, logs, progress bar, evaluations, signals and checkpoints."""

import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from rl_utils import _machine, _playing, _released, _sweep_hook, checkpoint
from rl_utils._hub_client import writable_repo_id
from rl_utils._storage import saved_args
from rl_utils._storage.folder import BEST_MODEL, CHECKPOINT, MODEL_SUFFIX, RunFolder
from rl_utils._terminal import command, describe, output_that_cannot_fail, script_of
from rl_utils.envs import Envs
from rl_utils.errors import UserError, notice, one_line
from rl_utils.flags import RunArgs
from rl_utils.models import find_model, save_model
from rl_utils.run._generators import GlobalGenerators
from rl_utils.run._metrics import Metrics, import_wandb
from rl_utils.run._monitor import Monitor
from rl_utils.run._signals import Abandoned, Signals

__all__ = ["Run"]

_RECENT_EPISODES = 20
_EXPLORATION_STREAM = 1  # With the seed, this number names a random stream that nothing else draws from.

_Model = nn.Module | tuple[nn.Module, ...]
_Closable = TypeVar("_Closable")


class Run:
    """`with Run(args) as run:` checks the flags and seeds everything. The script then owns the loop:

        run.resume(state, model=network, envs=envs, buffer=rb)
        while True:
            if run.evaluation_due:
                with run.evaluating() as (model_path, output):
                    run.record(play(args, model_path, **output))
            if run.checkpoint_due:
                run.save()
            if run.done:
                break
            ...  # Act, store and learn.
            run.advance()

    The checks come first, so that an evaluation which a signal cut short is repeated on resume.
    When a run continues, its saved flags are merged into `args`.
    `make_env` and `evaluate` are given only by scripts that use `loop` and `make_envs`.
    """

    def __init__(
        self,
        args: RunArgs,
        make_env: Callable[..., gym.Env] | None = None,
        evaluate: Callable[..., list[float]] | None = None,
    ) -> None:
        if args.evaluate is not None:
            raise UserError("--evaluate plays a model and does not train: call evaluate() instead of train()")
        saved_args.paths_to_text(args)
        self._args = args
        self._make_env, self._evaluate = make_env, evaluate
        self._script = script_of(evaluate or sys._getframe(1))
        self._folder = RunFolder(args)
        args.check()
        status = self._folder.status
        self._total, self._eval_frequency = args.schedule()
        if self._total < status.get("total", 0):
            raise UserError(
                f"a run can only grow on resume: it has --total-timesteps {status['total']}, "
                f"and these flags give {self._total}"
            )
        self.finished: bool = status.get("finished", False) and self._total == status["total"]
        """Whether the folder holds this run, done already. Nothing is then due, and `done` is true at once."""
        self.resumed = self._folder.continued and (self.dir / CHECKPOINT).exists()
        """Whether the loop will begin from a checkpoint."""
        if self._folder.continued:
            _released.warn_of_corrections(saved_args.read(self.dir))
        self.device: torch.device = _machine.pick_device(args.device, args.cuda)
        _playing.check_output(args)
        self._repo_id = writable_repo_id(args) if args.upload_model and not self.finished else None
        if args.track:
            import_wandb()
        self.rng = np.random.default_rng([args.seed, _EXPLORATION_STREAM])
        """The script's own random stream, for exploration. It is saved with the checkpoint."""
        self.step = 0
        """Steps taken so far, over all envs."""

        self._generators = GlobalGenerators(self.device)
        self._signals = Signals()
        self._cleanup = ExitStack()
        self._envs: Envs | None = None
        self._recent_returns: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self._evaluations: list[tuple[int, float]] = []  # (step, mean score)
        self._episode_returns: list[tuple[int, list[float]]] = []  # (step, the score of each episode)
        self._scores: list[float] | None = None  # of the evaluation that is under way
        self._anchor = (0, 0.0)  # a step, and the progress there
        self._begun = False
        self._stopped = False
        self._completed = False
        self._awaiting_advance = False
        self._unsaved = True  # Has anything happened since the script last called `save`?

    def __enter__(self) -> Self:
        self._cleanup.enter_context(output_that_cannot_fail())
        self._cleanup.callback(self._folder.unlock)
        if self._folder.continued:
            self._folder.lock()
        if self.finished:
            notice(f"the run in {self.dir} is finished; a larger --total-timesteps extends it")
        _machine.tune(self._args.torch_deterministic)
        self._generators.seed(self._args.seed)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: Any) -> None:
        if error_type is None and self._begun:
            with self._cleanup:
                self._end()
        else:
            self._cleanup.__exit__(error_type, *details)
        if self._make_env and self._evaluate:
            self.upload(_released.play_by_name(self._args, self._make_env, self._evaluate))

    # ---- Before the loop ----

    def closing(self, resource: _Closable) -> _Closable:
        """Return `resource`, such as the envs, and call its `close` when the run ends for any reason."""
        self._cleanup.callback(resource.close)  # type: ignore[attr-defined]
        return resource

    def find_initial_model(self, source: str | None) -> Path | None:
        """The file that a new run takes its first weights from. It is None if the run resumes from a checkpoint.

        Call this before making envs and networks: the flags that `args.env_flags` and `args.network_flags`
        name take the values that the model was trained with, unless the user gave others.
        """
        if source is None or self.resumed or self.finished:
            return None
        model = find_model(source)
        _playing.adopt_settings(self._args, model)
        return model.path

    def resume(
        self,
        state: dict[str, Any],
        model: _Model,
        envs: Envs | None = None,
        buffer: Any = None,
        updates_after: int = 0,
    ) -> None:
        """Restore `state` in place if the folder holds a checkpoint, or else create the folder. Then logging starts.

        state: all that a checkpoint must hold besides the envs and generators (see `checkpoint.snapshot`).
        model: what a model file holds.
        envs: the envs that are stepped once an iteration. Without them, an iteration is one step.
        buffer: what the logs show the size of.
        updates_after: how many steps come before the first update. They are too quick to tell the time left from.
        """
        self._model = model
        self._envs = envs
        self._state = {"script": state, "envs": envs, "rng": self.rng, "generators": self._generators}
        if self.finished:
            return
        event_sizes = self._restore()
        self._checkpointed = self.step
        self._cleanup.enter_context(self._signals)
        self._folder.create(self._script)
        status = self._folder.status
        with self._generators.preserved():  # wandb draws from them
            metrics = Metrics(self.dir, self._args, status, self.step, event_sizes)
        self._cleanup.push(lambda error_type, *_: metrics.close(failed=error_type is not None))
        self._folder.update_status(total=self._total, finished=False, machines=self._machines())
        activity = f"resuming at step {self.step:,}" if self.step else "training"
        notice(f"{activity} on {self.device} in {self.dir}")
        self._metrics = metrics
        monitor = Monitor(metrics, buffer, self._recent_returns, self.step, self._total, updates_after)
        self._monitor = self.closing(monitor)
        self._begun = True

    # ---- Between two iterations ----

    @property
    def evaluation_due(self) -> bool:
        """Whether --eval-frequency steps have passed, or the run is at its end, with no evaluation yet."""
        if not self._is_running() or self._args.eval_episodes == 0 or self._signals.received:
            return False
        evaluated = self._evaluations[-1][0] if self._evaluations else 0
        every = self._eval_frequency
        periodic = every is not None and self.step // every > evaluated // every
        return self.step > evaluated and (periodic or self._at_end)

    @contextmanager
    def evaluating(self) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Write the model to a file for the block to play, and then log the scores that it gave to `record`.

        Playing a file gives the score that a user of the file will get. The best file so far is kept.
        The second value holds `device`, `capture_video`, `video_path` and `watch`, for a script's `evaluate`.
        The block leaves the global random generators as they were. A signal abandons it, saves and exits.
        """
        args = self._args
        candidate = self.dir / "candidate.partial"
        video = self.dir / "videos" / f"step-{self.step}.mp4" if args.capture_video else None
        output = _playing.output(self.device, video, watch=args.watch and self._at_end)
        self._check_health()
        with self._monitor.paused():
            if self._at_end:  # The final weights must survive whatever happens in the evaluation.
                self._write_checkpoint(required=True)
            self._scores = None
            written = self._write_candidate(candidate)
            try:
                with self._generators.preserved(), self._signals.abandonable():
                    yield candidate, output
            except Abandoned:
                candidate.unlink(missing_ok=True)
                self.save()  # This exits, and the resumed run finds the evaluation still due.
            except UserError:
                if written:
                    raise
                self._evaluations.append((self.step, -math.inf))  # It failed for want of the file: skip it.
            else:
                self._keep_scores(candidate if written else None)
            finally:
                candidate.unlink(missing_ok=True)

    def record(self, scores: list[float]) -> None:
        """Inside `evaluating`: give the score of each episode that was played."""
        self._scores = [float(score) for score in scores]

    @property
    def checkpoint_due(self) -> bool:
        """Whether --checkpoint-frequency steps have passed, the run is at its end, or a signal asks it to stop."""
        if not self._is_running():
            return False
        if self._signals.received:
            return True
        every = self._args.checkpoint_frequency
        periodic = self.step // every > self._checkpointed // every
        just_evaluated = bool(self._evaluations) and self._evaluations[-1][0] == self.step > self._checkpointed
        sweep_waits = just_evaluated and _sweep_hook.after_checkpoint is not None
        return self._unsaved and (periodic or self._at_end or sweep_waits)

    def save(self) -> None:
        """Write the model and a checkpoint. After a signal this then exits. Call it only between two iterations."""
        self._check_health()
        with self._monitor.paused():
            self._write_checkpoint(required=self._at_end or bool(self._signals.received))
            self._unsaved = False
            if self._signals.received:
                self._exit_interrupted(self._signals.received)
            if _sweep_hook.after_checkpoint:
                with self._generators.preserved():
                    _sweep_hook.after_checkpoint(self.dir)

    @property
    def done(self) -> bool:
        """Whether the steps have run out or `stop` was called. Read it once an iteration: it checks for `advance`."""
        if not self._is_running() or self._at_end:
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
    def steps(self) -> range:
        """The numbers of the steps that this iteration takes: one for each env, counted from 1."""
        return range(self.step + 1, min(self.step + self._stride, self._total) + 1)

    @property
    def progress(self) -> float:
        """From 0 at the start to 1 at the end, for schedules. Extending the run slows it but never sets it back."""
        step, progress = self._anchor
        return min(progress + (1 - progress) * (self.step - step) / max(self._total - step, 1), 1.0)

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
        self._stopped = True

    def advance(self) -> None:
        """End an iteration: count its steps, log the episodes that ended in it, and move the progress bar."""
        self.step += self._stride
        self._awaiting_advance = False
        self._unsaved = True
        self._monitor.advance(self.step, self._envs.pop_finished_games() if self._envs else [])

    # ---- After the `with` block ----

    def upload(self, play: Callable[..., list[float]]) -> None:
        """With --upload-model, score the best model with `play(model_path, **output)` and push it to the Hub.

        Only the process that finished the run pushes it, so a job that is queued again does not.
        """
        if self._completed and self._repo_id:
            best = self.dir / BEST_MODEL
            model = best if best.exists() else self._latest_model
            _playing.upload(self._args, play, self.device, self._repo_id, model, self._script)

    # ---- For scripts that pass `make_env` and `evaluate` to `Run` ----

    def make_envs(self, for_training: bool = True) -> Envs:
        """`--num-envs` envs from `make_env`, whose parameters receive the flags of the same names."""
        if self._make_env is None:
            raise TypeError("run.make_envs() needs Run(args, make_env, evaluate); make an Envs yourself instead")
        args = self._args
        make_env = _released.bind_flags(self._make_env, args)
        envs = self.closing(Envs(make_env, args.env_id, args.num_envs, args.seed, args.async_envs))
        if for_training:
            self._envs = envs
        return envs

    def loop(self, state: dict[str, Any], model: _Model) -> Iterator[range]:
        """The loop in this class's docstring, as a generator that yields `steps` for each iteration."""
        if self._make_env is None or self._evaluate is None:
            raise TypeError("run.loop() needs Run(args, make_env, evaluate); write the loop yourself instead")
        play = _released.play_by_name(self._args, self._make_env, self._evaluate)
        return _released.loop(self, self._args, play, state, model, self._envs)

    # ---- Private ----

    @property
    def _stride(self) -> int:
        return self._envs.num_envs if self._envs else 1

    @property
    def _at_end(self) -> bool:
        return self._stopped or self.step >= self._total

    @property
    def _latest_model(self) -> Path:
        return self.dir / (self._args.exp_name + MODEL_SUFFIX)

    def _is_running(self) -> bool:
        if not (self._begun or self.finished):
            raise RuntimeError("call run.resume(state, model=...) before the loop")
        return self._begun

    def _machines(self) -> list[dict[str, Any]]:
        """Where each stretch of the run was trained. Steps after the checkpoint are about to be taken again."""
        earlier = [entry for entry in self._folder.status.get("machines", []) if entry["from_step"] < self.step]
        here = _machine.describe(self.device)
        if earlier and here.items() <= earlier[-1].items():
            return earlier
        return [*earlier, {"from_step": self.step, **here}]

    def _restore(self) -> dict[str, int]:
        """Load the checkpoint if there is one, and return the sizes that the event files had."""
        if not self.resumed:
            self._folder.check_restart()
            return {}
        path = self.dir / CHECKPOINT
        saved = checkpoint.load(path)
        try:
            checkpoint.restore(self._state, saved["state"])
        except (KeyError, RuntimeError, ValueError) as error:
            raise UserError(f"{path} does not fit this script: {one_line(error)}") from error
        self.step = saved["step"]
        self._evaluations = saved["evaluations"]
        self._episode_returns = saved.get("episode_returns", [])  # Format version 1 has only their means.
        self._recent_returns.extend(saved["recent_returns"])
        extended = saved["total"] != self._total
        self._anchor = (self.step, saved["progress"]) if extended else saved["anchor"]
        self._stopped = saved["stopped"] and not extended
        return saved["event_sizes"]

    def _check_health(self) -> None:
        """Raise if a loss or a weight is not finite, so that a broken model never replaces a sound one."""
        self._monitor.flush()
        networks = self._model if isinstance(self._model, tuple) else (self._model,)
        if not all(weight.isfinite().all() for network in networks for weight in network.parameters()):
            raise UserError(
                f"the weights are not finite at step {self.step:,}, so training stopped; "
                "the last checkpoint is untouched"
            )

    def _write_candidate(self, path: Path) -> bool:
        try:
            save_model(self._model, path)
        except OSError as error:
            notice(f"warning: the evaluation at step {self.step:,} was skipped: {one_line(error)}")
            return False
        return True

    def _keep_scores(self, candidate: Path | None) -> None:
        scores = self._scores
        if not scores:
            raise RuntimeError("call run.record(scores), with at least one score, inside `with run.evaluating()`")
        mean = float(np.mean(scores))
        is_best = all(mean >= earlier for _, earlier in self._evaluations)
        if is_best and candidate and self._args.save_model:
            os.replace(candidate, self.dir / BEST_MODEL)
        self._evaluations.append((self.step, mean))
        self._episode_returns.append((self.step, scores))
        self._unsaved = True
        self._metrics.write(self.step, {"eval/mean_return": mean, "eval/std_return": float(np.std(scores))})
        notice(f"evaluation at step {self.step:,}: {describe(scores)}")

    def _write_checkpoint(self, required: bool) -> None:
        self._checkpointed = self.step
        try:
            if self._args.save_model:  # The model goes first: it is small, and what a user would miss most.
                save_model(self._model, self._latest_model)
            checkpoint.save(self.dir / CHECKPOINT, self._checkpoint_content())
            scored = [entry for entry in self._evaluations if math.isfinite(entry[1])]
            self._folder.update_status(step=self.step, evaluations=scored, episode_returns=self._episode_returns)
        except OSError as error:
            message = f"cannot save step {self.step:,} in {self.dir} ({one_line(error)}); earlier files are intact"
            if required:
                raise UserError(message) from error
            notice(f"warning: {message}")

    def _checkpoint_content(self) -> dict[str, Any]:
        return {
            "state": checkpoint.snapshot(self._state),
            "step": self.step,
            "total": self._total,
            "stopped": self._stopped,
            "anchor": self._anchor,
            "progress": self.progress,
            "evaluations": self._evaluations,
            "episode_returns": self._episode_returns,
            "recent_returns": list(self._recent_returns),
            "event_sizes": self._metrics.sizes(),
        }

    def _end(self) -> None:
        """The `with` block was left with no error: after the last checkpoint, or early by `break` or `return`."""
        if self._at_end and not self._unsaved:
            self._folder.update_status(finished=True)
            self._completed = True
            notice(f"finished: {self.dir}")
            return
        # An iteration may be half done, and a checkpoint of that would resume wrongly. The weights are still good.
        saved = ""
        if self._args.save_model:
            self._check_health()
            save_model(self._model, self._latest_model)
            self._folder.update_status(left_early=True)
            saved = "the model is saved, but "
        notice(
            f"warning: the loop was left at step {self.step:,}, before the run's end; {saved}no checkpoint was "
            "written. To end a run early with an evaluation and a checkpoint, call run.stop() and let the loop go on"
        )
        if self._signals.received:
            raise SystemExit(128 + self._signals.received)

    def _exit_interrupted(self, signal_number: int) -> None:
        self._monitor.close()
        notice(f"interrupted at step {self.step:,}; the checkpoint is saved")
        notice(f"  to resume:   {command(self._script, '--resume', self.dir)}")
        if self._args.save_model:
            notice(f"  to evaluate: {command(self._script, '--evaluate', self.dir)}")
        raise SystemExit(128 + signal_number)
