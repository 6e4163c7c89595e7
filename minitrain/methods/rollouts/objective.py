"""An objective on the model's own completions. `prepare` turns a batch of prompts into a batch of
groups: each sequence then has one document for each completion, which begins with the prompt."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minitrain.config import Config
from minitrain.data.batch import NO_LABEL, Batch
from minitrain.data.sharing import padded_width
from minitrain.errors import ConfigError
from minitrain.hf.generation import with_token_ids
from minitrain.methods.rollouts.plugin import check_sampling
from minitrain.plugins import construct
from minitrain.training import Completion, Objective, Predictions, Sampling, Term
from minitrain.training.engine import Engine

Statistics = dict[str, Sequence[float]]
"""Each is logged as the mean of its values over all groups."""


@dataclass
class Group:
    """One prompt and its completions."""

    name: str
    prompt_ids: list[int]
    columns: dict[str, Any]
    """The record's, with its `prompt`."""
    completions: list[Completion]
    texts: list[str]
    notes: dict[str, list[Any]] = field(default_factory=dict)
    """More fields for the log, each with a value for each completion."""

    def records(self) -> Iterable[dict[str, Any]]:
        for number, (completion, text) in enumerate(zip(self.completions, self.texts)):
            notes = {key: values[number] for key, values in self.notes.items()}
            yield notes | {
                "sample": self.name,
                "prompt": self.columns["prompt"],
                "completion": text,
                "truncated": not completion.stopped,
                "prompt_ids": self.prompt_ids,
                "completion_ids": completion.ids,
                "log_probs": completion.log_probs,
            }


class OnPolicy(Objective):
    records = "minitrain.methods.rollouts.prompts:Prompts"
    shares_prompts = generates = True
    vocab_size: int | None = None
    """If set, the ids from here on are never drawn."""
    token_keys: tuple[str, ...] = ()
    """Those of `per_token`."""

    def __init__(self, config: Config) -> None:
        check_sampling(config)
        self.rollout = config.rollout
        self.statistics = {"completions/mean_length": True, "completions/clipped_ratio": False}
        """Those of `describe`, and whether the terminal shows each."""
        self.trained: dict[int, list[Group]] = {}
        """The groups of the latest step, for each of its batches."""
        self.held_out: dict[str, Group] = {}
        """Those of the latest validation."""
        self.logged: dict[str, float] = {}
        """More scalars of the latest step."""

    @classmethod
    def from_config(cls, config: Config) -> Objective:
        return construct("objective", cls, (config,), config.objective.options)

    @classmethod
    def sequence_width(cls, config: Config, shared: bool = False) -> int:
        count, seq_len = config.rollout.num_generations, config.training.seq_len
        each = config.rollout.max_completion_length + 1 if shared else seq_len
        return seq_len + (count - 1) * each

    def setup(self, engine: Engine, data: Any, previous: Objective | None) -> None:
        self.engine, self.tokenizer = engine, data.tokenizer
        tables = with_token_ids(engine.info.hf_config, self.tokenizer, None)
        self.stop_ids = {*(tables[1].get("eos_token_id") or ()), *self.rollout.stop_token_ids}
        size = engine.info.config.vocab_size
        if (id_ := max(self.rollout.stop_token_ids, default=0)) >= size:
            raise ConfigError(
                f"rollout.stop_token_ids has {id_}, but the model only {size} ids. Remove it."
            )

    # ---- For a subclass

    def statistic_terms(self) -> dict[str, Term]:
        return {
            name: Term(name, 0, shown, nan_if_none=True) for name, shown in self.statistics.items()
        }

    def score_groups(self, groups: list[Group]) -> None:
        """Before `describe` and `per_token`. All ranks call it with all groups."""

    def describe(self, group: Group) -> Statistics:
        return {
            "completions/mean_length": [len(each.ids) for each in group.completions],
            "completions/clipped_ratio": [not each.stopped for each in group.completions],
        }

    def per_token(self, group: Group, number: int) -> Mapping[str, Any] | None:
        """For each of `token_keys`, a value, or one for each token of that completion.
        None leaves the completion out of the loss."""
        return {}

    # ---- The steps

    def prepare(self, batch: Batch) -> Batch:
        """It samples, unless the batch brings `completions`: a list of them for each prompt."""
        is_token = batch.get("is_token", torch.ones_like(batch["input_ids"], dtype=torch.bool))
        prompts = [ids[real].tolist() for ids, real in zip(batch["input_ids"], is_token)]
        completions = batch.get("completions") or self._sample(prompts)
        names = batch.get("samples") or [f"prompt {n}" for n in range(len(prompts))]
        columns = batch.get("columns") or [None] * len(prompts)
        groups = [self._group(*parts) for parts in zip(names, prompts, columns, completions)]
        self.score_groups(groups)
        if self.engine.is_validating:
            self.held_out |= {group.name: group for group in groups}
        else:
            number = len(self.engine.state.batches)
            self.trained = (self.trained if number else {}) | {number: groups}

        described = (
            [found[name] for name in self.statistics] for found in map(self.describe, groups)
        )
        totals = [[(math.fsum(values), len(values)) for values in row] for row in described]
        statistics = torch.tensor(totals, dtype=torch.float64)  # [B, statistics, 2]
        return self._pack(groups) | {
            "samples": names,
            "completions": completions,
            "statistics": statistics,
        }

    def count(self, batch: Batch) -> dict[str, float]:
        counts = batch["statistics"][..., 1].sum(0).tolist()
        return super().count(batch) | dict(zip(self.statistics, counts))

    def metrics(self, predictions: Predictions, batch: Batch) -> dict[str, Tensor]:
        return dict(zip(self.statistics, batch["statistics"][..., 0].sum(0)))

    def report(self) -> dict[str, Any]:
        return {"rollouts": [row for group in self.held_out.values() for row in group.records()]}

    def _sample(self, prompts: list[list[int]]) -> list[list[Completion]]:
        engine, rollout = self.engine, self.rollout
        # Each validation has the same noise, so that its figures move only with the weights.
        draw = (engine.state.number << 16) + len(engine.state.batches)
        sampling = Sampling(
            max_new_tokens=rollout.max_completion_length,
            temperature=rollout.temperature,
            num_return_sequences=rollout.num_generations,
            seed=(engine.config.training.seed << 80) + (0 if engine.is_validating else draw),
            batch_size=rollout.batch_size,
            stop_ids=sorted(self.stop_ids),
            vocab_size=self.vocab_size,
        )
        return engine.generate(prompts, sampling)

    def _group(
        self, name: str, prompt: list[int], columns: Mapping | None, completions: list[Completion]
    ) -> Group:
        def decode(ids: list[int]) -> str:
            if self.tokenizer is None:
                return " ".join(map(str, ids))
            return self.tokenizer.decode(ids, skip_special_tokens=True)

        texts = [decode(each.ids[:-1] if each.stopped else each.ids) for each in completions]
        return Group(name, prompt, dict(columns or {"prompt": decode(prompt)}), completions, texts)

    def _pack(self, groups: list[Group]) -> Batch:
        """The sampled ids themselves are trained. A completion's last token is only a label."""
        lengths = [[len(g.prompt_ids) + len(c.ids) - 1 for c in g.completions] for g in groups]
        width = padded_width(max(map(sum, lengths)), self.engine.mesh.groups["sequence"].size())
        ids, positions = np.zeros((2, len(groups), width), np.int64)
        labels, is_token = np.full_like(ids, NO_LABEL), np.zeros_like(ids, bool)
        arrays = {"input_ids": ids, "labels": labels, "positions": positions, "is_token": is_token}
        arrays |= {key: np.zeros_like(ids, np.float32) for key in self.token_keys}
        for row, group in enumerate(groups):
            end = 0
            for number, (completion, length) in enumerate(zip(group.completions, lengths[row])):
                begin, end = end, end + length
                ids[row, begin:end] = group.prompt_ids + completion.ids[:-1]
                positions[row, begin:end], is_token[row, begin:end] = np.arange(length), True
                if (values := self.per_token(group, number)) is not None:
                    for key, value in {"labels": completion.ids, **values}.items():
                        arrays[key][row, end - len(completion.ids) : end] = value
        return Batch({key: torch.from_numpy(array) for key, array in arrays.items()})
