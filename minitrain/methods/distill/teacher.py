"""The teacher: a second, frozen engine on the student's mesh.

It gives only its last hidden states. Its head is applied inside the student's, a chunk at a time
and to the same TP rank's ids, so neither model's logits exist in full.
"""

import copy
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from minitrain.config import Config
from minitrain.data.batch import NO_LABEL
from minitrain.errors import ConfigError, MinitrainError
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.loading import SavedModel, load
from minitrain.models import Decoder
from minitrain.models.choose import apply_converters
from minitrain.models.converter import Converter
from minitrain.models.decoder import Stage
from minitrain.models.info import ModelInfo
from minitrain.nn.layers import declared
from minitrain.parallel import Mesh, ParallelDims
from minitrain.parallel.collectives import all_gather
from minitrain.runtime import hub
from minitrain.runtime.world import World
from minitrain.training import HeadRequest, Reducer
from minitrain.training.batch import BatchPlan, Microbatch
from minitrain.training.build.model import shard
from minitrain.training.build.seams import Seams
from minitrain.training.engine import Engine

logger = logging.getLogger(__name__)

MOST_PADDING = 1024


@contextmanager
def _named(config: Config) -> Iterator[None]:
    try:
        yield
    except MinitrainError as error:
        raise type(error)(f'distill.teacher = "{config.distill.teacher}": {error}') from None


def open_teacher(config: Config) -> tuple[SavedModel, Decoder]:
    """Its files, and its model on the meta device. It may use only code that the student's does."""
    name = hub.pinned(config.distill.teacher, config.distill.revision)
    with _named(config):
        saved = load(name, plugins=[x.name for x in config.training.plugins], lazy=True)
        if saved.place != os.path.expanduser(name):  # a resume could get later weights
            raise ConfigError(f'its latest weights can change. Give "{saved.place}".')
        saved.spec_flag = "--model.name"
        saved.spec = config.model.name if saved.trained_as == config.model.name else None
        dims = replace(ParallelDims.smallest(config.parallelism), ep=1, etp=1)
        dims.check_model(model := saved.meta_model())
        return saved, model


class Teacher:
    def __init__(
        self, config: Config, world: World, mesh: Mesh, dtype: torch.dtype, plan: BatchPlan
    ) -> None:
        """Every rank must make one."""
        with world.storage.sync_errors():
            saved, model = open_teacher(config)
            with _named(config):
                self.tokenizer, self._name = saved.find_tokenizer(), config.distill.teacher
                self.engine = self._load(saved, model, config, world, mesh, dtype, plan)
        commits = world.control.broadcast(hub.commits)
        with world.control.sync_errors():
            hub.require_commits(commits)
        self.vocab_size, context = model.config.vocab_size, model.config.max_position_embeddings
        if config.training.seq_len > context:
            logger.warning(
                f"training.seq_len = {config.training.seq_len} is past the teacher's context of "
                f"{context}, so its targets there are unreliable. Lower training.seq_len."
            )

    def _load(
        self, saved: SavedModel, model: Decoder, config: Config, world: World, mesh: Mesh,
        dtype: torch.dtype, plan: BatchPlan,
    ) -> Engine:  # fmt: skip
        read = saved.reader(model)
        # Of the run's converters, those that its layout needs, and not those of the student.
        training = replace(config.training, plugins=())
        apply_converters(model, Seams.of(replace(Config(), training=training)).all(Converter))
        for name, parameter in model.requires_grad_(False).named_parameters():
            model.base_names.add(name)
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)
        if not model.routers():  # EP's ranks are data-parallel ranks as well
            mesh = copy.copy(mesh)
            mesh.dims = replace(mesh.dims, ep=1, etp=1)
        stages = {"pipeline_parallel_schedule": "1F1B", "pipeline_parallel_stage_layers": ()}
        config = replace(
            config,
            parallelism=replace(config.parallelism, **stages),  # type: ignore[arg-type]
            activation_checkpoint=type(config.activation_checkpoint)(),
        )
        names = {parameter: name for name, parameter in model.named_parameters()}
        head, own = copy.deepcopy(model.lm_head), [names[p] for p in model.lm_head.parameters()]
        sharded = shard(model, ModelInfo.of(model, training.seq_len), mesh, config, dtype)
        saved.fill(model, read, world.device, verify=world.rank == 0)
        self._head, self._columns = head, slice(None)
        self._is_sliced = False
        if model.lm_head is not None:
            head.to_empty(device=world.device).linear_fn = model.lm_head.linear_fn
            read({name: parameter.detach() for name, parameter in zip(own, head.parameters())})
        model.eval()
        return Engine(config, sharded, world, plan, Reducer())

    def common_vocabulary(self, tokenizer: Tokenizer | None, student_size: int) -> int:
        """The ids that both models have. Past its tokenizer's, an embedding is only padding."""
        sizes = f"{self.vocab_size:,} ids and the student {student_size:,}"
        if not (tokenizer and self.tokenizer):
            needed = min(tokenizer.vocab_size, student_size) if tokenizer else 0
            if self.vocab_size < needed or abs(self.vocab_size - student_size) > MOST_PADDING:
                raise ConfigError(
                    f'distill.teacher = "{self._name}" has {sizes}, which is more than a '
                    "difference in padding. Use a teacher with the student's tokenizer."
                )
            if self.vocab_size != student_size:
                logger.warning(f"The teacher has {sizes}, and no tokenizer shows if they agree.")
            return min(self.vocab_size, student_size)
        (ours, our_ids), (theirs, their_ids) = tokenizer.described(), self.tokenizer.described()
        advice = "Use a teacher with the student's tokenizer."
        for token, id_ in sorted(our_ids.items(), key=lambda item: item[1]):
            if their_ids.get(token) != id_ or self.vocab_size <= id_ < student_size:
                found = their_ids.get(token) if id_ < self.vocab_size else None
                raise ConfigError(
                    f'distill.teacher = "{self._name}" has another vocabulary: the token {token!r} '
                    f"has the id {id_} for the student, and {found} for the teacher. {advice}"
                )
        if ours["model"].get("merges") != theirs["model"].get("merges"):
            raise ConfigError(
                f'The tokenizer of distill.teacher = "{self._name}" has the same tokens, but '
                f"other merges, so it gives other ids for a text. {advice}"
            )
        return min(self.vocab_size, student_size)

    @torch.no_grad()
    def hidden_states(self, microbatches: list[Microbatch]) -> list[Tensor]:
        """[B, S, D] for each, on the last pipeline stage, and nothing on the others."""
        engine, found = self.engine, []

        def forward(microbatch: Microbatch, stage: Stage, hidden: Tensor | None) -> Tensor:
            hidden = engine.passes.call_model(microbatch, stage, hidden, HeadRequest()).hidden
            if stage.last:
                full = all_gather(hidden, engine.mesh.groups["sequence"], dim=1)
                found.append(full.cpu() if len(microbatches) > 1 else full)  # these have to wait
            return hidden

        def unlabelled(part: Microbatch) -> Microbatch:
            labels = torch.full_like(part.padded["labels"], NO_LABEL)
            return part._replace(padded=part.padded | {"labels": labels}, places=None)

        engine.passes.run(list(map(unlabelled, microbatches)), forward, HeadRequest())
        engine.reshard()
        return found

    @torch.no_grad()
    def logits(self, hidden: Tensor, ids: slice) -> Tensor:
        """[N, D] to [N, ids], in float32. Each call must ask for the same ids."""
        if not self._is_sliced:
            self._is_sliced, self._columns = True, ids
            if dims := declared(self._head, "vocab_dims", "logits"):  # keep only those ids' weights
                self._head.first_id, self._columns = ids.start, slice(None)
                for name, parameter in self._head.named_parameters():
                    if isinstance(dim := dims.get(name), int):
                        parameter.data = _sliced(parameter, dim, ids)
        return self._head.logits(hidden)[:, self._columns].float()


def _sliced(parameter: nn.Parameter, dim: int, ids: slice) -> Tensor:
    return parameter.data[(slice(None),) * dim + (ids,)].clone()
