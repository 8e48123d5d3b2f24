"""The flags that every script has, and the types that give a flag its range and its role.

A flag gets its value from the last of these that has one: its default, the preset, what the run or the model saved,
and what was typed. `presets.py` takes the second step, and `settling.py` the third.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import tyro

from rl_utils._files.atomic import is_plain
from rl_utils.codecs import check_compression
from rl_utils.errors import UserError, notice
from rl_utils.flags import keywords, presets
from rl_utils.flags.hints import FileName, Role, Rule, Switch, at_most, check_values, declared_with, flag_name

__all__ = [
    "AtomCount",
    "AutoSwitch",
    "BatchSize",
    "BufferSize",
    "CleanRLFrames",
    "ClipRange",
    "Coefficient",
    "EnvCount",
    "EnvKwargs",
    "EpisodeCount",
    "FiniteFloat",
    "ForEnv",
    "ForNetwork",
    "Fraction",
    "FrameSkip",
    "FrameStack",
    "FreeOnResume",
    "ImageSize",
    "LayerSize",
    "LayerSizes",
    "LearningRate",
    "Length",
    "LoggingArgs",
    "NoiseScale",
    "NonNegativeFloat",
    "NonNegativeInt",
    "PictureSide",
    "PositiveFloat",
    "PositiveInt",
    "PrecisionArgs",
    "RecordingArgs",
    "RunArgs",
    "SB3Frames",
    "Seed",
    "SmallCount",
    "SmallPositiveFloat",
    "SpeedArgs",
    "SplitBatchSize",
    "StickyActions",
]

PositiveInt = Annotated[int, Rule("1 or more", lambda value: value >= 1)]
NonNegativeInt = Annotated[int, Rule("0 or more", lambda value: value >= 0)]
PositiveFloat = Annotated[float, Rule("above 0", lambda value: value > 0)]
NonNegativeFloat = Annotated[float, Rule("0 or more and finite", lambda value: 0 <= value < math.inf)]
FiniteFloat = Annotated[float, Rule("between -1e30 and 1e30", lambda value: abs(value) <= 1e30)]
Fraction = Annotated[float, Rule("between 0 and 1", lambda value: 0 <= value <= 1)]
SmallPositiveFloat = Annotated[PositiveFloat, at_most(1)]
LearningRate = Annotated[PositiveFloat, at_most(1_000_000)]
Coefficient = Annotated[PositiveFloat, at_most(1_000_000_000)]
ClipRange = Annotated[PositiveFloat, Rule("at most 3e38, or inf", lambda value: value <= 3e38 or value == math.inf)]
NoiseScale = Annotated[NonNegativeFloat, Rule("at most 3e38", lambda value: value <= 3e38)]  # float32's largest
Seed = Annotated[int, Rule("between 0 and 4294967295", lambda value: 0 <= value < 2**32)]
AutoSwitch = Annotated[bool | None, Switch("True", "False")]
StickyActions = Annotated[Fraction | None, Switch("0.25", "0")]

# Sizes have limits, far above real use, so that a slip is refused before anything is allocated.
AtomCount = Annotated[int, Rule("2 or more", lambda value: value >= 2), at_most(1024)]
BufferSize = Annotated[PositiveInt, at_most(1_000_000_000)]
BatchSize = Annotated[PositiveInt, at_most(65_536)]
SplitBatchSize = Annotated[BatchSize, Rule("2 or more", lambda value: value >= 2)]
EnvCount = Annotated[PositiveInt, at_most(4096)]
Processes = Annotated[bool | EnvCount | None, Switch("True", "False")]
EpisodeCount = Annotated[NonNegativeInt, at_most(1_000_000)]
FrameStack = Annotated[PositiveInt, at_most(128)]
ImageSize = Annotated[PositiveInt, at_most(1024)]
PictureSide = Annotated[ImageSize, Rule("8 or more", lambda value: value >= 8)]
SmallCount = Annotated[PositiveInt, at_most(128)]
LayerSize = Annotated[PositiveInt, at_most(8192)]
LayerSizes = Annotated[tuple[LayerSize, ...], Rule("at most 32 sizes", lambda sizes: len(sizes) <= 32)]
Length = Annotated[PositiveInt, at_most(100_000)]  # of a window, a rollout or an inner loop

# Roles are written around the range, as in `frame_stack: ForEnv[FrameStack] = 4`. A flag with none is fixed for a run.
_T = TypeVar("_T")
ForEnv = Annotated[_T, Role.ENV]
"""The flag goes to `make_env`. It follows a saved model, whose card states it."""
ForNetwork = Annotated[_T, Role.NETWORK]
"""The flag shapes the networks, and follows a saved model too."""
CleanRLFrames = Annotated[_T, Role.ENV, Role.CLEANRL_FRAMES]
"""The flag makes frames as CleanRL does, for its models' sake."""
SB3Frames = Annotated[_T, Role.ENV, Role.SB3_FRAMES]
"""The flag makes them as SB3 does. An SB3 model turns it on."""
FrameSkip = Annotated[PositiveInt, at_most(128), Role.ENV, Role.FRAME_SKIP]
"""A foreign model may need another."""
_KEYWORD_WORDS = tyro.constructors.PrimitiveConstructorSpec(
    nargs="*",
    metavar="[NAME=VALUE ...]",
    instance_from_str=keywords.parse_keywords,
    is_instance=lambda value: isinstance(value, dict),
    str_from_instance=keywords.format_keywords,
)
_PLAIN_VALUES = Rule("a dict of numbers, text, True, False, None, lists and dicts", is_plain)
EnvKwargs = Annotated[dict, _KEYWORD_WORDS, _PLAIN_VALUES, Role.ENV]
"""Keyword arguments for the env, typed as `size=5 name=maze`. They go to `make_env` only if there are any."""
FreeOnResume = Annotated[_T, Role.FREE_ON_RESUME]
"""The flag may differ when a run continues. So may any flag `eval_*`."""
_Action = Annotated[_T, Role.FREE_ON_RESUME, Role.ACTION]  # It is about this invocation, so --evaluate forgets it.
_NeverSaved = Annotated[_T, Role.NEVER_SAVED]


@dataclass(kw_only=True)
class RunArgs(presets.WithPresets):
    """What every script's `Args` extends. A script declares again each flag that shapes learning or evaluation."""

    exp_name: FileName = "run"
    """the name of the experiment, used in the names of its folder, model and Hub repo"""
    env_id: str = ""
    """the Gymnasium id of the env"""
    seed: Seed = 1
    """the seed of every random stream"""
    compression: str = "zstd-3"
    """none, auto, tiles, residuals, delta, or a codec and its level: zstd3, zstd-3 (level minus 3), gzip1, rle"""
    total_timesteps: FreeOnResume[PositiveInt | None] = None
    """how many steps to train for; a larger value on resume extends the run"""
    num_envs: EnvCount = 1
    """how many envs step together"""
    async_envs: _Action[Processes] = None
    """how many processes share the envs; without a value, one each; by default 1, or the cores for known envs"""
    device: _Action[str] = "auto"
    """auto (CUDA, else MPS, else CPU) or a torch device"""
    cuda: _Action[bool] = True
    """with --no-cuda, auto means the CPU"""
    torch_deterministic: FreeOnResume[bool] = True
    """have cuDNN use only deterministic algorithms"""

    run_dir: _NeverSaved[str | None] = None
    """use this folder: start the run in it, continue it, or exit if it is finished"""
    resume: _NeverSaved[str | None] = None
    """continue the run in this folder, with its saved flags"""
    checkpoint_frequency: FreeOnResume[PositiveInt] = 100_000
    """steps between checkpoints; one is also written at the end, and on SIGINT, SIGTERM or SIGHUP"""
    save_model: FreeOnResume[bool] = True
    """keep the latest and the best model in the run folder"""

    evaluate: _NeverSaved[str | None] = None
    """do not train: score a model file, a run folder or a Hub repo id"""
    export: _NeverSaved[str | None] = None
    """with --evaluate, first write the policy to this ONNX file; with --eval-episodes 0, do only that"""
    eval_frequency: FreeOnResume[PositiveInt | None] = None
    """steps between evaluations; there is always one at the end"""
    eval_episodes: FreeOnResume[EpisodeCount] = 10
    """episodes in each evaluation; 0 turns evaluation off"""
    eval_num_envs: FreeOnResume[EnvCount] = 5
    """how many evaluation episodes run side by side"""
    capture_video: _Action[bool] = False
    """record the first episode of each evaluation; needs no display"""
    watch: _NeverSaved[bool] = False
    """show the episodes of --evaluate, or of a run's last evaluation, in a window"""

    track: _Action[bool] = False
    """log to Weights and Biases as well as TensorBoard"""
    wandb_project_name: FreeOnResume[str] = "cleanrl-compressed"
    """the wandb project"""
    wandb_entity: FreeOnResume[str | None] = None
    """the wandb team or user"""
    upload_model: _Action[bool] = False
    """evaluate the best model and push it to the Hugging Face Hub"""
    hf_entity: FreeOnResume[str] = ""
    """the Hub user or organisation to push to; by default whoever is logged in"""
    hf_private: FreeOnResume[bool] = False
    """create the Hub repo as a private one"""

    algorithm: ClassVar[str] = "RL"
    """Names the algorithm in model cards, and keeps one script from continuing another's run."""
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    """For each value of a script's `preset` flag, the values that replace other flags' defaults."""
    env_presets: ClassVar[dict[str, dict[str, Any]]] = {}
    """The same for some values of `env_id`. They apply under every preset, whose own values win."""
    takes_several_ranks: ClassVar[bool] = False
    """Whether the script may be started by `torchrun`. It must then average its gradients, with `rl_utils.ranks`."""
    after_checkpoint: ClassVar[Callable[[Any, Path], None] | None] = None
    """A method that is given the folder after each checkpoint. A sweep defines it, and evaluations then save too."""

    # The script's flags of each role, collected from the annotations.
    free_on_resume: ClassVar[tuple[str, ...]] = ()
    env_flags: ClassVar[tuple[str, ...]] = ()
    network_flags: ClassVar[tuple[str, ...]] = ()
    library_frames: ClassVar[dict[str, str]] = {}  # the switch for "CleanRL", and the one for "SB3"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)

        def with_role(role: Role) -> tuple[str, ...]:
            return tuple(dict.fromkeys(flag for base in cls.__mro__[::-1] for flag in declared_with(role, base)))

        cls.free_on_resume = with_role(Role.FREE_ON_RESUME)
        cls.env_flags = with_role(Role.ENV)
        cls.network_flags = with_role(Role.NETWORK)
        libraries = {"CleanRL": Role.CLEANRL_FRAMES, "SB3": Role.SB3_FRAMES}
        cls.library_frames = {library: flag for library, role in libraries.items() for flag in with_role(role)}

    def env_settings(self) -> dict[str, Any]:
        """The values of the flags that are marked `ForEnv`, by name, for `make_env`."""
        settings = {name: getattr(self, name) for name in self.env_flags}
        if env_kwargs := settings.pop("env_kwargs", None):  # A `make_env` that needs none need not accept them.
            settings["env_kwargs"] = keywords.as_saved(env_kwargs)
        return settings

    @classmethod
    def env_defaults(cls, env_id: str) -> dict[str, Any]:
        """The values that replace other flags' defaults on this env. By default they are its entry in `env_presets`."""
        return cls.env_presets.get(env_id, {})

    def check(self) -> None:
        """Raise a UserError that names the flag, if a value is out of range or two contradict each other."""
        check_values(self)
        for name in presets.values(self):
            if name not in self.__dataclass_fields__:
                raise AttributeError(f"{type(self).__name__} lists {name!r} among its flags, but has no such flag")
        check_compression(self.compression)
        if self.exp_name == "best":
            raise UserError("--exp-name best would give the latest model the name of the best one")
        modes = [flag_name(name) for name in ("run_dir", "resume", "evaluate") if getattr(self, name) is not None]
        if len(modes) > 1:
            raise UserError(f"{modes[0]} and {modes[1]} cannot be combined")
        self.require_with("export", "evaluate")
        if self.watch and self.capture_video:
            raise UserError("--watch and --capture-video cannot be combined")
        if not self.cuda and self.device.startswith("cuda"):
            raise UserError(f"--no-cuda contradicts --device {self.device}")
        if self.upload_model and not (self.save_model or self.evaluate):
            raise UserError("--upload-model contradicts --no-save-model")
        for name in ("evaluate", "upload_model", "capture_video", "watch"):
            if getattr(self, name) and self.eval_episodes == 0 and not (name == "evaluate" and self.export):
                raise UserError(f"{flag_name(name)} needs --eval-episodes 1 or more")

    def require_at_most(self, smaller: str, larger: str) -> None:
        """For a script's `check`: refuse flag `smaller` if it exceeds flag `larger`."""
        low, high = getattr(self, smaller), getattr(self, larger)
        if low > high:
            raise UserError(f"{flag_name(smaller)} {low} cannot exceed {flag_name(larger)} {high}")

    def require_with(self, name: str, needed: str) -> None:
        """For a script's `check`: refuse flag `name` unless flag `needed` is given too."""
        if getattr(self, name) is not None and getattr(self, needed) is None:
            raise UserError(f"{flag_name(name)} needs {flag_name(needed)}")

    def warn_unless_reached(self, name: str) -> None:
        """For a script's `check`: warn if the run ends before the step in flag `name`, at which updates begin."""
        if self.evaluate is None and getattr(self, name) >= self.schedule()[0]:
            notice(f"warning: {flag_name(name)} is not below --total-timesteps, so this run will make no update")

    def schedule(self) -> tuple[int, int | None]:
        """The steps in the whole run, and between evaluations."""
        return self.total_timesteps or 0, self.eval_frequency

    def frames_per_step(self) -> int | None:
        """For a field whose papers count the simulator's frames, and not the agent's steps. The logs then give both."""
        return None

    def game_options(self) -> dict[str, Any]:
        """The options of `Games` that flags give."""
        return {"num_envs": self.eval_num_envs, "seed": self.seed, "asynchronous": self.async_envs}

    def match_keys(self, model: Any) -> dict[str, str]:
        """For a script with --rename: the new names of a `SavedModel`'s keys. Flags that hold keys follow them."""
        return {}

    def score_on_data(self, script: Any, model: Any, device: Any) -> bool:
        """For a script that can: do --evaluate on a dataset and not in an env. Returns whether it did."""
        return False

    def recording_options(self, model_path: Path) -> dict[str, Any]:
        """Further options of `Games` for --evaluate, which depend on the model."""
        return {}


@dataclass(kw_only=True)
class RecordingArgs(RunArgs):
    """For a script whose models can be recorded as a dataset."""

    save_dataset: str | None = None
    """with --evaluate, also record the model's episodes to this file, as a dataset"""
    dataset_steps: BufferSize = 100_000
    """transitions in that recording"""

    def check(self) -> None:
        super().check()
        self.require_with("save_dataset", "evaluate")

    def game_options(self) -> dict[str, Any]:
        return super().game_options() | {"save_dataset": self.save_dataset, "dataset_steps": self.dataset_steps}


@dataclass(kw_only=True)
class LoggingArgs(RecordingArgs):
    """For a script that can also keep its training's transitions, with `Run.dataset_log`."""

    log_dataset: _Action[str | None] = None
    """keep every transition of the training in this folder, as a dataset for offline RL"""

    def check(self) -> None:
        super().check()
        if self.log_dataset == "":
            raise UserError("--log-dataset needs a folder, and got an empty name")
        if self.log_dataset and self.evaluate:
            raise UserError("--log-dataset keeps training's transitions: with --evaluate, use --save-dataset FILE")


@dataclass(kw_only=True)
class PrecisionArgs(RunArgs):
    """For a script with convolutions, which calls `Run.set_precision`."""

    precision: FreeOnResume[Literal["float32", "bf16"]] = "float32"
    """bf16 computes the convolutions and their hidden layer in bfloat16; all else stays float32"""


@dataclass(kw_only=True)
class SpeedArgs(RunArgs):
    """For a script that can compile its losses and capture its updates."""

    compile: FreeOnResume[bool] = False
    """compile the losses with torch.compile (tested on a CPU, never yet on a real GPU)"""
    cudagraphs: FreeOnResume[bool] = False
    """replay acting and updates as CUDA graphs (tested in simulation, never yet on a real GPU)"""
