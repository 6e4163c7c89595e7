"""Distillation: the mean divergence of the student's next-token distribution from a teacher's."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minitrain.config import Config
from minitrain.data.batch import Batch
from minitrain.errors import ConfigError, DataError
from minitrain.methods.distill.divergence import IMPOSSIBLE, InTiles, divergence
from minitrain.methods.distill.teacher import Teacher, open_teacher
from minitrain.methods.distill.top_k import IDS, LOG_PROBS, TopK, student_at
from minitrain.methods.rollouts.objective import OnPolicy
from minitrain.models.decoder import count_parameters
from minitrain.models.info import ModelInfo
from minitrain.nn.predictions import VocabularySum
from minitrain.training import HeadRequest, Objective, Predictions, Term
from minitrain.training.batch import Microbatch
from minitrain.training.engine import Engine

HIDDEN = "teacher_hidden"


class Distill(Objective):
    """On text or chats, with the teacher on the mesh."""

    needs_global_batch = False

    def __init__(self, config: Config) -> None:
        self.config, self.settings = config, config.distill
        self.beta = (
            float(self.settings.on_policy) if self.settings.beta is None else self.settings.beta
        )
        weight = self.settings.ce_weight
        self.terms = {"loss": Term(weight=1 - weight), "ce_loss": Term(weight=weight)}

    @classmethod
    def chosen_by(cls, config: Config) -> type[Objective]:
        if config.distill.on_policy:
            return OnPolicyDistill
        return DistillTopK if config.distill.top_k_folder else Distill

    @classmethod
    def from_config(cls, config: Config) -> Objective:
        if config.objective.options:
            raise ConfigError(
                "Distillation takes its settings from [distill], not objective.options."
            )
        return cls(config)

    def setup(self, engine: Engine, data: Any, previous: Objective | None) -> None:
        self.engine = engine
        self.teacher = Teacher(self.config, engine.world, engine.mesh, engine.dtype, engine.plan)
        with engine.world.control.sync_errors():
            size = self.teacher.common_vocabulary(data.tokenizer, engine.info.config.vocab_size)
        self._ask_head_for(VocabularySum(self._divergence, (HIDDEN,)), size)

    def _ask_head_for(self, extra: VocabularySum, vocab_size: int) -> None:
        self.common_size = vocab_size
        is_padded = vocab_size < self.engine.info.config.vocab_size
        extra = replace(extra, temperature=self.settings.temperature)
        self.head = HeadRequest({"teacher": extra}, vocab_size=vocab_size if is_padded else None)

    def prepare(self, batch: Batch) -> Batch:
        ids = torch.cat([batch["input_ids"].flatten(), batch["labels"].flatten()])
        if len(ids) and (id_ := int(ids.max())) >= self.common_size:
            raise DataError(
                f"The batch has the id {id_}, but the teacher only {self.common_size} ids."
            )
        return batch

    def annotate(self, microbatches: list[Microbatch]) -> list[Microbatch]:
        hidden = self.teacher.hidden_states(microbatches)
        with_hidden = [
            x._replace(padded=x.padded | {HIDDEN: h}) for x, h in zip(microbatches, hidden)
        ]
        return with_hidden or microbatches

    def _divergence(self, student: Tensor, first_id: int, hidden: Tensor) -> Tensor:
        """`student` is [N, V/tp], and `hidden` the teacher's [N, D]."""
        width = student.shape[1]
        ids = slice(min(first_id, self.common_size), min(first_id + width, self.common_size))
        logits = self.teacher.logits(hidden, ids)
        if lacking := width - logits.shape[1]:
            logits = F.pad(logits, (0, lacking), value=-torch.inf)
        if self.settings.temperature != 1:
            logits /= self.settings.temperature
        return InTiles.apply(student, self.engine.model.lm_head.log_softmax_(logits), self.beta)

    def sums(self, predictions: Predictions, batch: Batch) -> dict[str, Tensor]:
        return {"loss": predictions.extras["teacher"].sum(), "ce_loss": predictions.cross_entropy}

    def memory(self, info: ModelInfo, dtype: torch.dtype) -> dict[str, tuple[int, int]]:
        model = open_teacher(self.config)[1]
        head = count_parameters(model.lm_head) // self.config.parallelism.tensor_parallel_degree
        return {"teacher": (count_parameters(model) * dtype.itemsize, head * dtype.itemsize)}


class OnPolicyDistill(OnPolicy, Distill):
    """On the student's own completions."""

    def __init__(self, config: Config) -> None:
        OnPolicy.__init__(self, config)
        Distill.__init__(self, config)
        self.terms = {"loss": Term(), **self.statistic_terms()}

    def setup(self, engine: Engine, data: Any, previous: Objective | None) -> None:
        OnPolicy.setup(self, engine, data, previous)
        Distill.setup(self, engine, data, previous)
        self.vocab_size = self.head.vocab_size
        # The teacher runs the very microbatches that the student does.
        self.shares_prompts = self.teacher.engine.shares_prompts

    def prepare(self, batch: Batch) -> Batch:
        return OnPolicy.prepare(self, Distill.prepare(self, batch))

    def sums(self, predictions: Predictions, batch: Batch) -> dict[str, Tensor]:
        return {"loss": predictions.extras["teacher"].sum()}


class DistillTopK(Distill):
    """On what `minitrain topk` has stored: K tokens, and one bucket for all the others."""

    needs_global_batch = False

    def setup(self, engine: Engine, data: Any, previous: Objective | None) -> None:
        self.engine = engine
        with engine.world.storage.sync_errors():
            self.store = TopK(self.config)
            self.store.require(data.sources, engine.info.config.vocab_size)
        extra = VocabularySum(student_at, (IDS,), self.store.k + 1)
        self._ask_head_for(extra, self.store.vocab_size)

    def prepare(self, batch: Batch) -> Batch:
        return super().prepare(batch) | self.store.look_up(batch)

    def annotate(self, microbatches: list[Microbatch]) -> list[Microbatch]:
        return microbatches

    def sums(self, predictions: Predictions, batch: Batch) -> dict[str, Tensor]:
        top, rest = predictions.extras["teacher"].split([self.store.k, 1], dim=-1)
        student = torch.cat(
            [top.where(batch[IDS] >= 0, IMPOSSIBLE), rest.clamp(min=1e-30).log()], -1
        )
        has_label = batch["labels"] >= 0
        loss = divergence(student[has_label], batch[LOG_PROBS][has_label], self.beta).sum()
        return {"loss": loss, "ce_loss": predictions.cross_entropy}

    def memory(self, info: ModelInfo, dtype: torch.dtype) -> dict[str, tuple[int, int]]:
        return {}
