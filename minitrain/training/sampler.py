"""Decode a batch of prompts from an unsharded model, in one process.

Unlike the textbook, it draws by the Gumbel-max trick, with noise that is a function of the seed,
the prompt, the sample's number and the position. So no batching or layout changes a sample.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from minitrain import rng
from minitrain.errors import CheckpointError, ConfigError, DataError
from minitrain.models.decoder import Decoder, Stage
from minitrain.nn.cache import CacheEntry, KVCache
from minitrain.shards import ShardExtent


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 200
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps all tokens."""
    num_return_sequences: int = 1
    seed: int = 0
    batch_size: int = 32
    """The most sequences that a rank decodes at once. A prompt's samples are never split."""
    stop_ids: Collection[int] = ()
    vocab_size: int | None = None
    """The tokenizer's, where the model has more ids. Those are never drawn."""

    def __post_init__(self) -> None:
        least = {"max_new_tokens": 0, "top_k": 0, "num_return_sequences": 1, "batch_size": 1}
        for name, bound in (least | {"seed": 0}).items():
            if not (isinstance(value := getattr(self, name), int) and value >= bound):
                raise ConfigError(f"{name} = {value!r} must be an integer, at least {bound}.")
        if not self.temperature >= 0:
            raise ConfigError(f"temperature = {self.temperature} must be at least 0.")
        if not 0 < self.top_p <= 1:
            raise ConfigError(f"top_p = {self.top_p} must be above 0, and at most 1.")


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)
    """With the stop token, if one was drawn."""
    log_probs: list[float] = field(default_factory=list)
    """Each token's, at the temperature (1 if greedy), and before top-k and top-p."""
    stopped: bool = False
    """Whether it ends in a stop token."""


class PromptGroup:
    """One prompt's samples. Those that have stopped run on, so that the others keep their shape."""

    def __init__(self, prompt: Sequence[int], samples: range) -> None:
        self.prompt, self.samples = list(prompt), samples
        self.completions = [Completion() for _ in samples]
        self.ids = [self.prompt]
        """What the model sees: at first the prompt alone, and then a sequence for each sample."""
        self.cache = CacheEntry(len(samples))

    def extend(self, ids: list[int], log_probs: list[float], stop_ids: Collection[int]) -> None:
        self.ids = [[*self.ids[n % len(self.ids)], id_] for n, id_ in enumerate(ids)]
        for completion, id_, log_prob in zip(self.completions, ids, log_probs):
            if not completion.stopped:
                completion.ids.append(id_)
                completion.log_probs.append(log_prob)
                completion.stopped = id_ in stop_ids


def groups_of(prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[PromptGroup]:
    """A prompt that is repeated gets further samples, and not the same ones again."""
    groups, taken, count = [], Counter[tuple](), sampling.num_return_sequences
    for prompt in (tuple(map(int, prompt)) for prompt in prompts):
        groups.append(PromptGroup(prompt, range(taken[prompt], taken[prompt] + count)))
        taken[prompt] += count
    return groups


class Sampler:
    def __init__(self, model: Decoder, use_cache: bool, context: int = 0) -> None:
        """Without `use_cache`, each token takes a full forward pass, which is right for any model.
        `context` is the length that the model was trained at, if that exceeds its config's."""
        self.model, self.use_cache, self.device = model, use_cache, model.lm_head.weight.device
        self.context = max(context, model.config.max_position_embeddings)

    def generate(self, groups: Sequence[PromptGroup], sampling: Sampling) -> list[list[Completion]]:
        for group in groups:
            self.check(group.prompt)
        size = max(sampling.batch_size // sampling.num_return_sequences, 1)
        for first in range(0, len(groups), size):
            for _ in self._decode(groups[first : first + size], sampling):
                pass
        return [group.completions for group in groups]

    def stream(self, prompt: Sequence[int], sampling: Sampling) -> Iterator[int]:
        """The prompt's first sample as it is drawn, without its stop token."""
        self.check(prompt)
        (completion,) = (group := PromptGroup(prompt, range(1))).completions
        return (
            completion.ids[-1] for _ in self._decode([group], sampling) if not completion.stopped
        )

    def check(self, prompt: Sequence[int]) -> None:
        if not prompt:
            raise DataError("A prompt is empty, and there is no begin token to start from.")
        if len(prompt) > self.context:
            raise DataError(
                f"A prompt takes {len(prompt):,} tokens, and the model's context has "
                f"{self.context:,}. Give a shorter one."
            )
        size = self.model.config.vocab_size
        if wrong := [id_ for id_ in prompt if not 0 <= id_ < size]:
            raise DataError(f"A prompt has id {max(wrong)}, but the model only {size} ids.")

    @torch.no_grad()
    def _decode(self, groups: Sequence[PromptGroup], sampling: Sampling) -> Iterator[None]:
        """Yields whenever every group that is still going has got one more token."""
        for position in range(sampling.max_new_tokens):
            for group, logits in zip(groups, self.next_logits(groups)):
                noise = self._noise(group, position, sampling) if sampling.temperature else None
                ids, log_probs = pick(logits, sampling, noise)
                group.extend(ids.tolist(), log_probs.tolist(), sampling.stop_ids)
                is_full = len(group.ids[0]) > self.context
                if is_full:  # the model has never seen so far: go on from the later half
                    group.ids = [ids[-(self.context // 2 or 1) :] for ids in group.ids]
                if is_full or _has_stopped(group) or position + 1 == sampling.max_new_tokens:
                    group.cache = CacheEntry(len(group.samples))
            yield
            if not (groups := [group for group in groups if not _has_stopped(group)]):
                return

    def next_logits(self, groups: Sequence[PromptGroup]) -> list[Tensor]:
        """For each group [samples, V]. Prompts are read one by one, and new tokens in one batch."""
        logits: dict[PromptGroup, Tensor] = {}
        if self.use_cache and (begun := [group for group in groups if group.cache.length]):
            cache = KVCache([group.cache for group in begun])
            found = self._last_logits([ids[-1:] for group in begun for ids in group.ids], cache)
            if cache.is_valid:
                logits = dict(zip(begun, found.split([len(group.ids) for group in begun])))
            self.use_cache = cache.is_valid
        for group in (group for group in groups if group not in logits):
            found = self._last_logits(group.ids, KVCache([group.cache]) if self.use_cache else None)
            logits[group] = found.expand(len(group.samples), -1)
        return [logits[group] for group in groups]

    def hidden_states(self, ids: Sequence[Sequence[int]], cache: KVCache | None = None) -> Tensor:
        """[B, S, D], after the final norm."""
        batch = _OnlyTokens(input_ids=torch.tensor(ids, device=self.device))
        layers = Stage(range(self.model.config.num_hidden_layers), last=False)
        with self.model.evaluating():
            return self.model.model.norm(self.model(batch, layers, cache=cache).hidden)

    def _last_logits(self, ids: Sequence[Sequence[int]], cache: KVCache | None) -> Tensor:
        return self.model.lm_head(self.hidden_states(ids, cache)[:, -1:])[:, 0]

    def _noise(self, group: PromptGroup, position: int, sampling: Sampling) -> Tensor:
        """[samples, V], from the standard Gumbel distribution."""
        samples, size = group.samples, self.model.config.vocab_size
        extent = ShardExtent((samples.stop, size), (samples.start, 0), (len(samples), size))
        counters = rng.Counters.of(extent, sampling.seed, f"{group.prompt} {position}", self.device)
        uniform = (counters.bits().double() + 0.5) * 2.0**-32 + 0.5  # strictly between 0 and 1
        return -(-uniform.log()).log()


def pick(logits: Tensor, sampling: Sampling, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """An id for each row of `logits` [N, V], and its log-probability. No `noise` is greedy."""
    logits = logits[:, : sampling.vocab_size]
    peak = logits.amax(-1, keepdim=True)
    if not peak.isfinite().all():
        raise CheckpointError("The model's logits are not finite. Has its training diverged?")
    logits = logits.double() - peak  # or a tiny temperature would overflow
    scaled = (logits / (sampling.temperature or 1)).nan_to_num(-torch.inf)
    scores = logits if noise is None else scaled
    if noise is not None:
        scores = _truncated(scores, sampling) + noise[:, : scores.shape[1]]
    ids = scores.argmax(-1, keepdim=True)
    return ids[:, 0], scaled.log_softmax(-1).gather(-1, ids)[:, 0]


def _truncated(scores: Tensor, sampling: Sampling) -> Tensor:
    """Top-k, and then top-p: the smallest set of the likeliest tokens that reaches it."""
    if not sampling.top_k and sampling.top_p == 1:
        return scores
    best, ids = scores.topk(min(sampling.top_k or scores.shape[1], scores.shape[1]))
    probs = best.softmax(-1)
    best = best.masked_fill(probs.cumsum(-1) - probs >= sampling.top_p, -torch.inf)
    return torch.full_like(scores, -torch.inf).scatter(-1, ids, best)


def _has_stopped(group: PromptGroup) -> bool:
    return all(completion.stopped for completion in group.completions)


class _OnlyTokens(dict):
    def __missing__(self, key: str) -> Tensor:
        raise ConfigError(
            f"The model reads the batch's {key!r}, which a prompt lacks, so it cannot generate. "
            f"Let its blocks do without where {key!r} is not in context.batch."
        )
