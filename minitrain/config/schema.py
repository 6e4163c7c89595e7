"""Every config key: its type, its default, when it applies, and its meaning for `--help`."""

import os
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from minitrain.config.conditions import TurnsOn, When, beside, key
from minitrain.config.values import Bound, is_url, without_credentials

MOST_STEPS = 10**15
Count = Annotated[int, Bound("at least 1", lambda value: value >= 1)]
Natural = Annotated[int, Bound("at least 0", lambda value: value >= 0)]
CountOrAuto = Annotated[int, Bound("at least 1, or -1", lambda value: value >= 1 or value == -1)]
Steps = Annotated[int, Bound("at least 1, and at most 1e15", lambda value: 1 <= value <= 10**15)]
Warmup = Annotated[int, Bound("at least 0, and at most 1e15", lambda value: 0 <= value <= 10**15)]
Positive = Annotated[float, Bound("above 0", lambda value: value > 0)]
Rate = Annotated[float, Bound("finite and at least 0", lambda value: 0 <= value < float("inf"))]
Seconds = Annotated[float, Bound("above 0 and at most 1e6", lambda value: 0 < value <= 1e6)]
Proportion = Annotated[float, Bound("from 0 to 1", lambda value: 0 <= value <= 1)]
BelowOne = Annotated[float, Bound("at least 0 and below 1", lambda value: 0 <= value < 1)]
# In TOML's double quotes, the \t of a Windows path is a tab.
_LEGIBLE = Bound(
    "a path with no control character or unknown ~user; write it with / or in 'single quotes'",
    lambda value: not re.search(r"^~|[\x00-\x1f]", os.path.expanduser(value)),
)
Place = Annotated[
    str,
    _LEGIBLE,
    Bound("a path or a name on the hub, and not a URL", lambda value: not is_url(value)),
]
# fsspec would take *, ? and [ for a pattern, and :: for a chain of stores.
_IN_A_STORE = re.compile(r"\s*(?!https?:|.*::)([\w+.-]+://[^/\s]|file:///[^/])[^*?\[]*", re.I)
Location = Annotated[
    str,
    _LEGIBLE,
    Bound(
        "free of credentials and options, which a store takes from its environment variables",
        lambda value: not is_url(value) or without_credentials(value) == value,
    ),
    Bound(
        "a path, or the URL of a folder in an object store, such as s3://bucket/run",
        lambda value: not is_url(value) or bool(_IN_A_STORE.fullmatch(value)),
    ),
]
SCRATCH_LR = 8e-4

SAVING, VALIDATING = TurnsOn("checkpoint.enable"), TurnsOn("validation.enable")
PROFILING = TurnsOn("profiling.enable_profiling")
OWN_VALIDATION_DATA = When(
    "without validation.dataset",
    lambda c: c.validation.dataset or c.validation.enable is False,
    at_start_up=True,
)
DECAYING = When(
    "with lr_scheduler.decay_ratio = 0", lambda c: c.lr_scheduler.decay_ratio != 0, harmless=True
)
PIPELINED = When(
    "without a pipeline", lambda c: c.parallelism.pipeline_parallel_degree > 1, harmless=True
)
# Start-up decides these.
SAME_FAMILY = When("beside model.from_pretrained, which is of another family", harmless=True)
SAME_SIZES = When("beside model.from_pretrained, which has other sizes. Remove one of them")
HAS_EXPERTS = When("for a model without experts", harmless=True)
HAS_ROUTING_BIAS = When("for a model in which no router with a bias is trained", harmless=True)
TAKES_LR = When("for an optimizer that takes no lr. Its own arguments go in optimizer.options")
GROUPS_ARE_TRAINED = When(
    "for a group whose parameters are all frozen. Remove that group, or train them"
)


@dataclass(frozen=True)
class JobConfig:
    dump_folder: Place = "outputs"
    """Where the run writes."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes CUDA where there is a GPU."""
    description: str = ""
    """Shown in the start-up summary."""
    print_config: bool = False
    """Log the resolved config at start-up."""


@dataclass(frozen=True)
class ModelConfig:
    name: str = key("llama3", SAME_FAMILY)
    """`llama3`, `deepseek_v3`, the name of a file in minitrain/families/ such as `qwen3` or
    `gemma4`, or `package.module:SPEC` for a model of your own."""
    flavor: str = key("debugmodel", SAME_SIZES)
    """One of the model's named sizes."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """Changes to the architecture, under their Hugging Face `config.json` names."""
    from_pretrained: Place | None = None
    """A Hugging Face folder or hub id that gives the architecture, weights and tokenizer."""
    hf_assets_path: Place | None = None
    """A folder or hub id with `tokenizer.json`. Unset: the tokenizer of the newest starting
    weights or, for a new model, bytes."""
    new_parameters: tuple[str, ...] = key(
        (),
        When(
            "without weights to start from",
            lambda c: c.model.from_pretrained or c.checkpoint.initial_load_path,
            harmless=True,
        ),
    )
    """Patterns of names that the pretrained weights may lack. If so, they start from the seed."""
    revision: Place | None = key(None, beside("model.from_pretrained"))
    """The commit, tag or branch of `from_pretrained` on the hub. Unset: `main`."""
    tokenizer_revision: Place | None = key(None, beside("model.hf_assets_path"))
    """That of `hf_assets_path`. Unset: `revision` if both name the same model, or else `main`."""


@dataclass(frozen=True)
class PluginConfig:
    """One entry of `training.plugins`."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)


class Extended:
    """A table to which methods/ adds keys."""

    if TYPE_CHECKING:

        def __getattr__(self, key: str) -> Any: ...


@dataclass(frozen=True)
class TrainingConfig(Extended):
    dataset: Place = key("builtin", When("beside data.sources", lambda c: not c.data.sources))
    """`builtin`, a file, folder or glob, or a hub dataset."""
    steps: Steps = 1000
    """The optimizer step at which the run ends."""
    seq_len: Count = 2048
    """Tokens in a sequence. A multiple of the tensor degree times the context degree."""
    seed: Natural = 0
    """Fixes the starting weights, the data order, dropout, sampling and stochastic rounding."""
    global_batch_size: CountOrAuto = -1
    """Sequences per optimizer step: with DPO pairs, and with rollouts prompts. -1 is
    `local_batch_size` times the data-parallel size."""
    local_batch_size: Count = 8
    """The most sequences in one microbatch. The rest is gradient accumulation."""
    max_norm: Positive = 1.0
    """Gradients are clipped to this norm, taken over all parameters. `inf` turns that off."""
    mixed_precision_param: Literal["auto", "bfloat16", "float32"] = "auto"
    """The compute dtype of mixed precision. `auto` takes bfloat16 where the device has
    instructions for it."""
    max_skipped_steps: Natural = 0
    """How many non-finite steps in a row are skipped before the run stops."""
    freeze: tuple[str, ...] = ()
    """Patterns of parameter names, such as `model.layers.0.*`, that are not trained."""
    plugins: tuple[PluginConfig, ...] = ()
    """Your own converters, hooks, auxiliary losses, reducer or batch source: tables with `name`, as
    `package.module:NAME`, and `options` for its constructor."""

    @property
    def is_bitwise(self) -> bool:
        """Whether kernels must give bitwise identical results in every run."""
        return False

    @property
    def reads_all_data(self) -> bool:
        """Whether the run's length follows from the data's."""
        return False

    def count_sequences(self, batch_size: int, done: int, end: int) -> int:
        """In the steps after `done`, up to `end`."""
        return max(end - done, 0) * batch_size


@dataclass(frozen=True)
class ObjectiveConfig(Extended):
    name: str = "next_token"
    """`next_token`, `dpo`, `grpo`, `distill`, or `package.module:NAME` for your own
    `minitrain.training.Objective`."""
    z_loss_weight: Rate = 0.0
    """The weight of the z-loss: the mean over labels of the logits' squared log-sum-exp."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for an objective of your own."""


@dataclass(frozen=True)
class SourceConfig:
    """One entry of `data.sources`. Keys left unset take their value from `[data]`."""

    dataset: Place
    """As `training.dataset`."""
    weight: Positive = 1.0
    """This source's share of the sequences, relative to the other weights."""
    subset: str | None = None
    split: str | None = None
    text_column: str | None = None
    max_tokens: Count | None = None
    token_dtype: Literal["uint16", "uint32"] | None = None
    name: str | None = None
    revision: Place | None = None
    """This one does not come from `[data]`."""


@dataclass(frozen=True)
class DataConfig:
    shuffle: bool = True
    """A new order of samples each epoch, fixed by the seed. A hub dataset is also read in a
    shuffled order."""
    text_column: str | None = None
    """The column that holds the text. Unset: the columns of a chat, or else `text`."""
    subset: str | None = None
    """The subset of a hub dataset, or a subfolder."""
    split: str = "train"
    """The split of a hub dataset or of a folder."""
    max_tokens: Count | None = None
    """Read no more than this many tokens of a source."""
    sources: tuple[SourceConfig, ...] = ()
    """A weighted mixture, in place of `training.dataset`: tables with `dataset` and `weight`."""
    document_masks: bool = False
    """Keep packed documents from attending to each other. Always on for chats."""
    cache_folder: Place | None = None
    """Where tokenised data is kept. Unset: `$XDG_CACHE_HOME/minitrain` or `~/.cache/minitrain`."""
    token_dtype: Literal["uint16", "uint32"] | None = None
    """The type of the ids in a token file that has no header to say so."""
    join_fragments: bool = True
    """After a change of `seq_len`, finish the epoch by joining unseen stretches that are shorter
    than a sequence. Off: leave them out, and begin the next epoch."""
    packing: Literal["in_order", "best_fit"] = "in_order"
    """How conversations fill training sequences. `best_fit` leaves less padding, and with `shuffle`
    other ones share a sequence in each epoch."""
    revision: Place | None = key(
        None, When("for data.sources. Give each its own", lambda c: not c.data.sources)
    )
    """The commit, tag or branch of `training.dataset` on the hub. Unset: `main`."""
    max_dropped_fraction: Proportion = 0.05
    """A source that loses more than this share of its records, and more than 20, is refused."""
    parse_special_tokens: bool | None = None
    """Read special tokens that a text spells as tokens. Unset: if most of its records have them."""


@dataclass(frozen=True)
class GroupConfig:
    """One entry of `optimizer.groups`. Keys left unset take their value from `[optimizer]`."""

    match: str
    """A pattern of parameter names, such as `*embed_tokens*`."""
    lr: Rate | None = None
    weight_decay: Rate | None = None
    name: str | None = None
    """Another optimizer for these parameters."""
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class OptimizerConfig:
    name: str = "AdamW"
    """`AdamW`, `Muon`, or `package.module:NAME` for any class, such as `torch.optim:SGD`."""
    lr: Rate | None = key(None, TAKES_LR)
    """The peak learning rate. Unset: 8e-4 for a new model. With pretrained weights, 2e-5 (1e-6
    for DPO and GRPO), and ten times that with LoRA."""
    beta1: BelowOne = 0.9
    """Decay of the first moment."""
    beta2: BelowOne = 0.95
    """Decay of the second moment."""
    eps: Positive = 1e-8
    """Added to the root of the second moment."""
    weight_decay: Rate = 0.1
    """Vectors, such as norm weights and biases, are not decayed."""
    state_dtype: Literal["float32", "bfloat16", "float8"] = "float32"
    """How the moments are stored."""
    groups: tuple[GroupConfig, ...] = key((), GROUPS_ARE_TRAINED)
    """Tables with `match` and any of `lr`, `weight_decay`, `name` and `options`. The first
    whose pattern matches a parameter's name counts."""
    options: dict[str, Any] = field(default_factory=dict)
    """More keyword arguments for an optimizer of your own."""
    momentum: BelowOne | None = None
    """Muon's, or that of another class which takes one. Unset: 0.95 for Muon."""


@dataclass(frozen=True)
class LRSchedulerConfig(Extended):
    warmup_steps: Warmup | None = None
    """Steps of linear warm-up. Unset: 200, or a tenth of the run if that is less."""
    decay_ratio: Proportion | None = None
    """The last share of `total_steps`, in which it decays. Unset: all after warm-up."""
    decay_type: Literal["linear", "sqrt", "cosine"] = key("linear", DECAYING)
    """The shape of the decay."""
    min_lr_factor: Proportion = key(0.0, DECAYING)
    """The share of the peak learning rate that the decay heads for."""
    total_steps: Steps | None = None
    """The length of the schedule. Unset: `training.steps`."""

    @property
    def peak_factor(self) -> float:
        """The share of `optimizer.lr` that the schedule holds, and decays from."""
        return 1.0

    @property
    def continues_run(self) -> bool:
        """Whether it goes on from the full state of `checkpoint.initial_load_path`."""
        return False

    def last_step(self, steps: int, done: int) -> int:
        """Of a run of `training.steps` that starts after step `done`."""
        return steps


@dataclass(frozen=True)
class MoEConfig:
    bias_update_rate: Rate | None = key(None, HAS_ROUTING_BIAS)
    """How far each step moves an expert's routing bias towards an even load. Unset: 1e-3, or 0
    with pretrained weights."""
    aux_loss_weight: Rate = key(1e-4, HAS_EXPERTS)
    """The weight of the sequence-wise load-balancing loss."""


@dataclass(frozen=True)
class ParallelismConfig:
    data_parallel_replicate_degree: CountOrAuto = 1
    """Replicas of the sharded model (HSDP). -1 takes all the ranks left over."""
    data_parallel_shard_degree: CountOrAuto = -1
    """FSDP2 shards. -1 takes all the ranks left over."""
    tensor_parallel_degree: Count = 1
    """Ranks that share each layer's heads, widths and vocabulary."""
    expert_parallel_degree: Count = 1
    """Ranks that share a layer's experts. Reuses the shard, context and tensor ranks."""
    expert_tensor_parallel_degree: Count = 1
    """Ranks that share each expert's width. Reuses the same ranks."""
    context_parallel_degree: Count = 1
    """Ranks that share each sequence."""
    pipeline_parallel_degree: Count = 1
    """Ranks that share the layers."""
    pipeline_parallel_schedule: Literal["1F1B", "Interleaved1F1B"] = key("1F1B", PIPELINED)
    """`1F1B` gives each pipeline rank one stage; `Interleaved1F1B` gives it two or more."""
    pipeline_parallel_stage_layers: tuple[Natural, ...] = key((), PIPELINED)
    """The number of layers in each stage. Empty: balanced by FLOPs."""
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = "default"
    """Whether to free gathered weights until backward. `default` does, except in a pipeline."""
    fsdp_once_per_step: bool = key(
        False,
        When(
            'beside fsdp_reshard_after_forward = "always". Remove one of them',
            lambda c: c.parallelism.fsdp_reshard_after_forward != "always",
        ),
    )
    """Gather the weights and reduce the gradients once a step, and not once a microbatch, as a
    pipeline always does. A rank then holds both unsharded."""

    @property
    def keeps_gathered(self) -> bool:
        """Whether weights and gradients stay unsharded from one microbatch to the next."""
        return self.fsdp_once_per_step or self.pipeline_parallel_degree > 1


@dataclass(frozen=True)
class ActivationCheckpointConfig:
    mode: Literal["none", "selective", "full"] = "none"
    """Gradient checkpointing: what backward recomputes instead of keeping."""
    selective_ac_option: str = key(
        "2",
        When(
            'unless the mode is "selective"',
            lambda c: c.activation_checkpoint.mode == "selective",
            harmless=True,
        ),
    )
    """For `selective`: `op` keeps attention and half the matmuls; `N` redoes every Nth layer."""


@dataclass(frozen=True)
class CompileConfig:
    enable: bool | None = None
    """Use `torch.compile`. Unset: from 20 million parameters up, if there is a C++ compiler."""
    components: tuple[Literal["model", "loss", "optimizer"], ...] = key(
        ("model", "loss", "optimizer"),
        When("with compile.enable = false", lambda c: c.compile.enable is not False, harmless=True),
    )
    """What to compile. `optimizer` matters only to bfloat16 and float8 state."""


@dataclass(frozen=True)
class CheckpointConfig:
    enable: bool | None = None
    """Save checkpoints, and resume from the newest complete one. Unset: on if another key here
    needs it, and otherwise the run keeps its latest checkpoint in `last/`. False saves none."""
    folder: Location = key("checkpoint", SAVING)
    """Where they go: inside `job.dump_folder`, or at an fsspec URL such as `s3://bucket/run`, which
    also gets the metrics and the export."""
    interval: Count = key(500, SAVING)
    """Steps between saves. The last step is always saved."""
    keep_latest_k: Natural = key(10, SAVING)
    """How many to keep. 0 keeps all."""
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = key("disabled", SAVING)
    """Either async mode writes in the background, from a copy that is pinned on a GPU host."""
    load_step: Annotated[int, Bound("at least -1", lambda value: value >= -1)] = key(-1, SAVING)
    """The step to resume from. -1 is the newest."""
    initial_load_path: Location | None = None
    """Another run's `step-N` folder or URL to start from, while this run has no checkpoint."""
    initial_load_model_only: bool = key(
        True,
        When(
            "without checkpoint.initial_load_path",
            lambda c: c.checkpoint.initial_load_path or c.lr_scheduler.continues_run,
            harmless=True,
        ),
    )
    """Take only the weights from `initial_load_path`, and start at step 0."""
    allow_data_change: bool = key(
        False,
        When(
            "in a run that never resumes",
            lambda c: c.checkpoint.enable or c.checkpoint.initial_load_path,
            harmless=True,
        ),
    )
    """Resume although the data differs from the checkpoint's. Each source goes on where it was."""
    last_save_in_hf: bool = False
    """Write `hf/` after the last step, with or without `enable`."""
    last_save_model_only: bool = key(False, SAVING)
    """With `enable`, also write `hf/` after the last step."""
    export_dtype: Literal["float32", "bfloat16", "float16"] = key(
        "float32",
        When(
            "without checkpoint.last_save_in_hf, unless a script calls export()",
            lambda c: c.checkpoint.exports,
            harmless=True,
        ),
    )
    """The dtype of the weights in `hf/`."""

    @property
    def exports(self) -> bool:
        return self.last_save_in_hf or bool(self.enable and self.last_save_model_only)

    @property
    def uploads(self) -> bool:
        return bool(self.enable) and is_url(self.folder)


@dataclass(frozen=True)
class ValidationConfig:
    enable: bool | None = None
    """Validate every `freq` steps and after the last. Unset: on with `dataset` or `fraction`."""
    dataset: Place | None = key(None, VALIDATING)
    """A source of its own, as `training.dataset`."""
    subset: str | None = key(None, OWN_VALIDATION_DATA)
    """The subset of a hub dataset. Unset: `data.subset`, if both name the same dataset."""
    split: str | None = key(None, OWN_VALIDATION_DATA)
    """Its split. Unset: `validation` where the dataset has one."""
    text_column: str | None = key(None, OWN_VALIDATION_DATA)
    """The column that holds its text. Unset: as for training."""
    fraction: BelowOne = key(0.0, VALIDATING)
    """In place of `dataset`: hold out this share of each training source, from its end."""
    freq: Count = key(
        100,
        When(
            "without validation.dataset, .fraction or .prompts, or evaluation.tasks",
            lambda c: c.validation.enable is not None or c.validation.prompts or c.evaluation.tasks,
            at_start_up=True,
        ),
    )
    """Steps between validations."""
    steps: CountOrAuto = key(
        -1,
        When(
            "without validation.dataset or validation.fraction",
            lambda c: c.validation.enable is not None,
            at_start_up=True,
        ),
    )
    """Global batches to read. -1 reads all of it, each token once."""
    revision: Place | None = key(None, beside("validation.dataset"))
    """That of `dataset` on the hub. Unset: as for training, if both name the same dataset."""
    prompts: tuple[str, ...] = ()
    """Texts that the model continues greedily every `freq` steps, for the log and TensorBoard."""
    chat: bool = key(False, beside("validation.prompts"))
    """Send each of them through the chat template, as a user's message."""
    max_new_tokens: Count = key(64, beside("validation.prompts"))
    """The most tokens that are generated for each."""


@dataclass(frozen=True)
class TaskConfig:
    """One entry of `evaluation.tasks`. What is unset is found from the records' columns."""

    dataset: Place
    name: str | None = None
    subset: str | None = None
    split: str | None = None
    max_records: Count | None = None
    prompt: str | None = None
    """A Jinja template over a record's columns."""
    choices: str | None = None
    """A column, or a Jinja expression, that gives a list."""
    answer: str | None = None
    """One that gives the right choice's index, letter, label or text. Computed, an index
    counts from 0."""
    delimiter: str = " "
    """What stands between the prompt and a choice."""
    revision: Place | None = None


@dataclass(frozen=True)
class EvaluationConfig:
    tasks: tuple[TaskConfig, ...] = ()
    """Multiple-choice tasks: tables with `dataset` and any of `name`, `subset`, `split`,
    `revision`, `max_records`, `prompt`, `choices`, `answer` and `delimiter`."""
    freq: Count | None = key(
        None,
        When(
            "without evaluation.tasks. For validation, set validation.freq",
            lambda c: c.evaluation.tasks,
        ),
    )
    """Steps between scorings of the tasks, besides the last step. Unset: `validation.freq`."""
    at_start: bool = key(
        False,
        When(
            "without validation or evaluation.tasks",
            lambda c: c.validation.enable or c.validation.prompts or c.evaluation.tasks,
            at_start_up=True,
        ),
    )
    """Also validate, and score the tasks, before step 1."""


@dataclass(frozen=True)
class MetricsConfig:
    log_freq: Count = 10
    """Steps between log lines. The first and the last step are always logged."""
    enable_tensorboard: bool = True
    """Write TensorBoard events."""
    save_tb_folder: Place = key("tb", beside("metrics.enable_tensorboard", harmless=True))
    """Where they go, inside `job.dump_folder`."""
    log_layer_grad_norms: bool = False
    """Also send each layer's gradient norm to TensorBoard."""
    disable_color_printing: bool = False
    """No colours, even on a terminal."""
    enable_wandb: bool = False
    """Send the metrics to Weights & Biases too. Needs the package `wandb`."""


@dataclass(frozen=True)
class ProfilingConfig:
    enable_profiling: bool | None = None
    """Write a Chrome trace of every `profile_freq`-th step. Unset: on if a key below is set."""
    profile_freq: Count = key(10, PROFILING)
    """Steps between traces."""
    save_traces_folder: Place = key("profile_traces", PROFILING)
    """Where they go, inside `job.dump_folder`."""


@dataclass(frozen=True)
class CommConfig:
    init_timeout_seconds: Seconds = 900
    """How long a rank waits for the others up to the end of the first step, which compiles."""
    train_timeout_seconds: Seconds = 300
    """How long it waits after that."""
    save_timeout_seconds: Seconds = 3600
    """How long it waits for the others to write their part of a checkpoint or an export. An object
    store may be down for half of that."""


@dataclass(frozen=True)
class DebugConfig:
    deterministic: bool = False
    """Deterministic kernels on a GPU, at some cost in speed."""
    check_replicas_freq: Natural = 0
    """Compare the replicas of each parameter every N steps, as well as at each save."""


@dataclass(frozen=True)
class Config(Extended):
    job: JobConfig = JobConfig()
    model: ModelConfig = field(default_factory=ModelConfig)
    training: TrainingConfig = TrainingConfig()
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    lr_scheduler: LRSchedulerConfig = LRSchedulerConfig()
    moe: MoEConfig = MoEConfig()
    parallelism: ParallelismConfig = ParallelismConfig()
    activation_checkpoint: ActivationCheckpointConfig = ActivationCheckpointConfig()
    compile: CompileConfig = CompileConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    validation: ValidationConfig = ValidationConfig()
    metrics: MetricsConfig = MetricsConfig()
    profiling: ProfilingConfig = ProfilingConfig()
    comm: CommConfig = CommConfig()
    debug: DebugConfig = DebugConfig()
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    evaluation: EvaluationConfig = EvaluationConfig()
