"""Everything around a training loop: folder, logs, progress bar, evaluation, signals and checkpoints."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from rl_utils import _machine, _sweep_hook, checkpoint
from rl_utils._player import Player
from rl_utils._storage import saved_args
from rl_utils._storage.folder import BEST_MODEL, CHECKPOINT, MODEL_SUFFIX, RunFolder
from rl_utils._terminal import command, describe
from rl_utils.envs import Envs
from rl_utils.errors import UserError, notice, one_line
from rl_utils.flags import RunArgs
from rl_utils.models import save_model
from rl_utils.run._generators import GlobalGenerators
from rl_utils.run._metrics import Metrics, import_wandb
from rl_utils.run._monitor import Monitor
from rl_utils.run._signals import Abandoned, Signals

__all__ = ["Run"]

_RECENT_GAMES = 20


class Run:
    """`with Run(args, make_env, evaluate) as run:` checks the flags and seeds everything; `run.loop` does the rest.

    When a run continues, its saved flags are merged into `args`. A parameter of `make_env`, or a
    keyword-only one of `evaluate`, receives the flag of the same name (`epsilon` also `--eval-epsilon`).
    """

    def __init__(self, args: RunArgs, make_env: Callable[..., gym.Env], evaluate: Callable[..., list[float]]) -> None:
        if args.evaluate is not None:
            raise UserError("--evaluate plays a model and does not train: call evaluate() instead of train()")
        saved_args.paths_to_text(args)
        self._args = args
        self._folder = RunFolder(args)
        args.check()
        self._total, self._eval_frequency = args.schedule()
        if self._total < self._folder.status.get("total", 0):
            raise UserError(
                f"--total-timesteps (or --epochs) can only grow on resume, from {self._folder.status['total']} steps"
            )
        self.finished: bool = self._folder.status.get("finished", False) and self._total == self._folder.status["total"]
        """Whether the folder holds this run, done already. The loop then takes no turn."""
        self.resumed = self._folder.continued and (self.dir / CHECKPOINT).exists()
        """Whether the loop will begin from a checkpoint."""
        self._player = Player(args, make_env, evaluate)
        self._repo_id = self._player.check_upload() if args.upload_model and not self.finished else None
        if args.track:
            import_wandb()
        self.device: torch.device = self._player.device
        self.rng = np.random.default_rng([args.seed, 1])
        """The script's own random stream, for exploration. It is saved with the checkpoint."""
        self.step = 0
        """Steps taken so far, over all envs."""
        self._recent_returns: deque[float] = deque(maxlen=_RECENT_GAMES)
        self._generators, self._signals, self._cleanup = GlobalGenerators(self.device), Signals(), ExitStack()
        self._envs: Envs | None = None
        self._evaluations: list[tuple[int, float]] = []
        self._anchor = (0, 0.0)  # a step, and the progress there
        self._stopped = self._completed = False

    def __enter__(self) -> Self:
        self._cleanup.callback(self._folder.unlock)
        if self._folder.continued:
            self._folder.lock()
        if self.finished:
            notice(f"the run in {self.dir} is finished; a larger --total-timesteps extends it")
        _machine.tune(self._args.torch_deterministic)
        self._generators.seed(self._args.seed)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: Any) -> None:
        self._cleanup.__exit__(error_type, *details)
        if error_type is None and self._completed and self._repo_id:
            self._player.upload(self._repo_id, self.dir / (BEST_MODEL if self._evaluations else self._model_name))

    @property
    def dir(self) -> Path:
        """The run's folder. It exists once the loop has begun."""
        return self._folder.path

    @property
    def progress(self) -> float:
        """From 0 at the start to 1 at the end, for schedules. Extending the run slows it but never sets it back."""
        step, progress = self._anchor
        return min(progress + (1 - progress) * (self.step - step) / max(self._total - step, 1), 1.0)

    @property
    def recent_mean_return(self) -> float:
        """The mean score of the last 20 training games; minus infinity until there are that many."""
        return sum(self._recent_returns) / _RECENT_GAMES if len(self._recent_returns) == _RECENT_GAMES else -np.inf

    def make_envs(self, for_training: bool = True) -> Envs:
        """`--num-envs` envs from `make_env`, already reset. Those for training set the loop's pace and are saved."""
        args = self._args
        asynchronous = 1 < args.num_envs < _machine.usable_cores() if args.async_envs is None else args.async_envs
        envs = Envs(self._player.make_env, args.env_id, args.num_envs, args.seed, asynchronous)
        self._cleanup.callback(envs.close)
        if for_training:
            self._envs = envs
        return envs

    def log(self, scalars: dict[str, Any]) -> None:
        """Log numbers or tensors, averaged over 1,000 steps. A tag that ends in `loss` must stay finite."""
        self._monitor.add(scalars)

    def stop(self) -> None:
        """Finish the run after this turn of the loop, as if its steps had run out."""
        self._stopped = True

    def loop(self, state: dict[str, Any], model: nn.Module | tuple[nn.Module, ...]) -> Iterator[range]:
        """Yield, for each turn of the training loop, the numbers of the steps it takes: one for each env, from 1.

        state: all that a checkpoint must hold besides the envs and generators (see `checkpoint.snapshot`).
            Entries are restored in place before the first turn. The one named "buffer" is shown in the logs.
        model: what a model file holds.
        """
        self._model = model
        self._state = {"script": state, "envs": self._envs, "rng": self.rng, "generators": self._generators}
        if self.finished:
            return
        self._begin(state.get("buffer"))
        stride = self._envs.num_envs if self._envs else 1
        while True:
            last = self._stopped or self.step >= self._total
            self._between_turns(last)
            if last:
                break
            yield range(self.step + 1, min(self.step + stride, self._total) + 1)
            self.step += stride
            self._monitor.advance(self.step, self._envs.pop_finished_games() if self._envs else [])
        self._folder.update_status(finished=True)
        self._completed = True
        notice(f"finished: {self.dir}")

    @property
    def _model_name(self) -> str:
        return self._args.exp_name + MODEL_SUFFIX

    def _begin(self, buffer: Any) -> None:
        event_sizes = self._restore() if self._folder.continued else {}
        self._checkpointed = self.step
        self._cleanup.enter_context(self._signals)
        self._folder.create(self._player.script)
        self._folder.update_status(total=self._total, finished=False)
        with self._generators.preserved():  # wandb draws from them
            metrics = Metrics(self.dir, self._args, self._folder.status["id"], self.step, event_sizes)
        self._cleanup.push(lambda error_type, *_: metrics.close(failed=error_type is not None))
        notice(f"{f'resuming at step {self.step:,}' if self.step else 'training'} on {self.device} in {self.dir}")
        if getattr(self._args, "learning_starts", 0) >= self._total:
            notice("warning: --learning-starts is not below --total-timesteps, so this run will make no update")
        self._metrics, self._monitor = metrics, Monitor(metrics, buffer, self._recent_returns, self.step, self._total)
        self._cleanup.callback(self._monitor.close)

    def _restore(self) -> dict[str, int]:
        """Load the checkpoint, and return the sizes that the event files had."""
        path = self.dir / CHECKPOINT
        if not path.exists():
            if self._folder.status["step"]:
                raise UserError(f"{path} is missing, and starting again would overwrite the run's models")
            return {}
        saved = checkpoint.load(path)
        try:
            checkpoint.restore(self._state, saved["state"])
        except (KeyError, RuntimeError, ValueError) as error:
            raise UserError(f"{path} does not fit this script: {one_line(error)}") from error
        self.step, self._evaluations = saved["step"], saved["evaluations"]
        self._recent_returns.extend(saved["recent_returns"])
        extended = saved["total"] != self._total
        self._anchor = (self.step, saved["progress"]) if extended else saved["anchor"]
        self._stopped = saved["stopped"] and not extended
        return saved["event_sizes"]

    def _between_turns(self, last: bool) -> None:
        evaluated = self._evaluations[-1][0] if self._evaluations else 0
        every = self._eval_frequency
        periodic = every is not None and self.step // every > evaluated // every
        evaluate = self._args.eval_episodes > 0 and self.step > evaluated and (last or periodic)
        every = self._args.checkpoint_frequency
        save = (
            last
            or self.step // every > self._checkpointed // every
            or (evaluate and _sweep_hook.after_checkpoint is not None)
        )
        if not (evaluate or save or self._signals.received):
            return
        self._monitor.flush()
        self._check_weights()
        with self._monitor.paused():
            if evaluate:
                if last:  # the final weights must survive whatever happens in the evaluation
                    self._save(required=True)
                with suppress(Abandoned):  # the resumed run will find it still due
                    self._evaluate(watch=last and self._args.watch)
            if self._signals.received:
                self._save(required=True)
                self._exit_interrupted(self._signals.received)
            if save:
                self._save(required=last)
                if _sweep_hook.after_checkpoint:
                    with self._generators.preserved():
                        _sweep_hook.after_checkpoint(self.dir)

    def _check_weights(self) -> None:
        networks = self._model if isinstance(self._model, tuple) else (self._model,)
        if not all(weight.isfinite().all() for network in networks for weight in network.parameters()):
            raise UserError(
                f"the weights are not finite at step {self.step:,}, so training stopped; "
                "the last checkpoint is untouched"
            )

    def _evaluate(self, watch: bool) -> None:
        # Through a file and the script's own evaluate(), so that the score is the one a user of the file gets.
        candidate = self.dir / "candidate.partial"
        video = self.dir / "videos" / f"step-{self.step}.mp4" if self._args.capture_video else None
        try:
            try:
                save_model(self._model, candidate)
            except OSError as error:
                notice(f"warning: the evaluation at step {self.step:,} was skipped: {one_line(error)}")
                self._evaluations.append((self.step, -np.inf))
                return
            with self._generators.preserved(), self._signals.abandonable():
                scores = self._player.play(candidate, video, watch)
            mean = float(np.mean(scores))
            if self._args.save_model and all(mean >= earlier for _, earlier in self._evaluations):
                os.replace(candidate, self.dir / BEST_MODEL)
        finally:
            candidate.unlink(missing_ok=True)
        self._evaluations.append((self.step, mean))
        self._metrics.write(self.step, {"eval/mean_return": mean, "eval/std_return": float(np.std(scores))})
        notice(f"evaluation at step {self.step:,}: {describe(scores)}")

    def _save(self, required: bool) -> None:
        content = {
            "state": checkpoint.snapshot(self._state),
            "step": self.step,
            "total": self._total,
            "stopped": self._stopped,
            "anchor": self._anchor,
            "progress": self.progress,
            "evaluations": self._evaluations,
            "recent_returns": list(self._recent_returns),
            "event_sizes": self._metrics.sizes(),
        }
        self._checkpointed = self.step
        try:
            if self._args.save_model:  # first: it is small, and what a user would miss most
                save_model(self._model, self.dir / self._model_name)
            checkpoint.save(self.dir / CHECKPOINT, content)
            scored = [entry for entry in self._evaluations if np.isfinite(entry[1])]
            self._folder.update_status(step=self.step, evaluations=scored)
        except OSError as error:
            message = f"cannot save step {self.step:,} in {self.dir} ({one_line(error)}); earlier files are intact"
            if required:
                raise UserError(message) from error
            notice(f"warning: {message}")

    def _exit_interrupted(self, signal_number: int) -> None:
        self._monitor.close()
        notice(f"interrupted at step {self.step:,}; the checkpoint is saved")
        notice(f"  to resume:   {command(self._player.script, '--resume', self.dir)}")
        if self._args.save_model:
            notice(f"  to evaluate: {command(self._player.script, '--evaluate', self.dir)}")
        raise SystemExit(128 + signal_number)
