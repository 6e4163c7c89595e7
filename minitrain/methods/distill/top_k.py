"""A teacher's K likeliest tokens for each label of a run's data, on disk.

A document is found by a hash of its tokens, so no order, packing or mesh can mix two up. The folder
has `ids.bin` [labels, K] and `log_probs.bin` [labels, K + 1], whose last column is for all other
tokens, and `index.npy`, which has each document's hash and first row, sorted by hash.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from tqdm import tqdm

from minitrain.checkpoint.inputs import fingerprint
from minitrain.config import Config
from minitrain.data.batch import Batch
from minitrain.data.samples import Samples, stack
from minitrain.errors import ConfigError, DataError
from minitrain.files import read_json, staged
from minitrain.nn.predictions import VocabularySum, log_probs_at
from minitrain.training import HeadRequest, Objective
from minitrain.training.engine import Engine

logger = logging.getLogger(__name__)

VERSION, MANIFEST, DEFAULT_K = 1, "minitrain_top_k.json", 32
IDS, LOG_PROBS = "teacher_ids", "teacher_log_probs"
AGAIN = "Run `minitrain topk` with this config, into a new distill.top_k_folder."


class TopK:
    def __init__(self, config: Config) -> None:
        settings = config.distill
        folder, self._name = Path(settings.top_k_folder).expanduser(), settings.top_k_folder
        if not (folder / MANIFEST).exists():
            raise DataError(f"{self} is not there yet. Run `minitrain topk` with this config.")
        self._manifest = manifest = read_json(folder / MANIFEST, DataError)
        try:
            wanted = {"version": VERSION} | vars(settings)
            for key in ("version", "temperature", "top_k", "teacher", "revision"):
                if wanted[key] not in (None, manifest[key]):
                    was = f"{key} = {manifest[key]!r}, and not {wanted[key]!r}"
                    raise DataError(f"{self} was made with {was}. {AGAIN}")
            if _fingerprint(settings) not in (None, manifest["fingerprint"]):
                raise DataError(f"{self} was made before the teacher's weights changed. {AGAIN}")
            self.k, self.vocab_size, rows = (manifest[k] for k in ("top_k", "vocab_size", "labels"))
            self.k = min(self.k, self.vocab_size)
            self._hashes, self._starts = np.load(folder / "index.npy", mmap_mode="r")
            self._ids = np.memmap(folder / "ids.bin", "<i4", "r", shape=(rows, self.k))
            self._log_probs = np.memmap(
                folder / "log_probs.bin", "<f4", "r", shape=(rows, self.k + 1)
            )
        except (OSError, KeyError, ValueError, EOFError) as error:
            raise DataError(f"{self} cannot be read: {error!r}. {AGAIN}") from None

    def __str__(self) -> str:
        return f'distill.top_k_folder = "{self._name}"'

    def require(self, sources: list[Samples], vocab_size: int) -> None:
        """Fail at start-up, and not in the step that meets a new document."""
        if self.vocab_size > vocab_size:
            raise DataError(f"{self} has {self.vocab_size} ids, the student {vocab_size}. {AGAIN}")
        others = [x for x in sources if _digest(x, vocab_size) not in self._manifest["sources"]]
        for batch in _batches(others, 64, vocab_size):
            list(self._find(batch))

    def look_up(self, batch: Batch) -> dict[str, Tensor]:
        shape = batch["labels"].shape
        ids = np.full((*shape, self.k), -1, np.int32)
        log_probs = np.zeros((*shape, self.k + 1), np.float32)
        for row, columns, first in self._find(batch):
            stored = slice(first, first + len(columns))
            ids[row, columns], log_probs[row, columns] = self._ids[stored], self._log_probs[stored]
        return {IDS: torch.from_numpy(ids), LOG_PROBS: torch.from_numpy(log_probs)}

    def _find(self, batch: Batch) -> Iterator[tuple[int, np.ndarray, int]]:
        for row, columns, digest in _documents(batch):
            place = min(self._hashes.searchsorted(digest), len(self._hashes) - 1)
            if self._hashes[place] != digest:
                name = batch["samples"][row] if "samples" in batch else f"sequence {row}"
                raise DataError(
                    f"{self} lacks the tokens of {name}: the data, its tokenizer or "
                    f"training.seq_len differs from what it was made of. {AGAIN}"
                )
            yield row, columns, int(self._starts[place])


def student_at(log_probs: Tensor, first_id: int, ids: Tensor) -> Tensor:
    """[N, K + 1]: this rank's log-probabilities of `ids`, and its probability of all the others.
    Taking that as 1 minus the K would lose it to rounding."""
    width = log_probs.shape[1]
    is_local = (ids >= first_id) & (ids < first_id + width)
    is_top = log_probs.new_zeros(len(ids), width + 1, dtype=torch.bool)
    is_top.scatter_(1, (ids.long() - first_id).where(is_local, width), True)
    rest = log_probs.exp().masked_fill(is_top[:, :width], 0).sum(-1, keepdim=True)
    return torch.cat([log_probs_at(IDS, ids.shape[1]).function(log_probs, first_id, ids), rest], -1)


def require_new(config: Config) -> Path:
    folder = Path(config.distill.top_k_folder).expanduser().resolve()
    if folder.is_file() or any(folder.glob("*")):  # a run may depend on it
        raise ConfigError(f"{folder} is not empty. Remove it, or set another distill.top_k_folder.")
    return folder


def write(config: Config, teacher: Engine, sources: list[Samples], sizes: tuple[int, int]) -> None:
    """Every rank must call this. `sizes` are the student's vocabulary and the common one."""
    world, settings, starts, rows = teacher.world, config.distill, dict[int, int](), 0
    k = min(top_k := settings.top_k or DEFAULT_K, sizes[1])
    total, scorer = sum(samples.count for samples in sources), _Candidates(teacher, k, sizes[1])
    with ExitStack() as stack_, tqdm(total=total, delay=5, disable=world.rank > 0) as bar:
        with world.storage.sync_errors():
            if world.rank == 0:
                (folder := stack_.enter_context(staged(require_new(config)))).mkdir()
                names = "ids.bin", "log_probs.bin"
                files = [stack_.enter_context(open(folder / name, "wb")) for name in names]
        for batch in _batches(sources, teacher.plan.global_batch_size, sizes[1]):
            found = teacher.score(batch, scorer).extras["candidates"].cpu()
            with world.storage.sync_errors():
                for row, columns, digest in _documents(batch) if world.rank == 0 else ():
                    if digest not in starts:
                        starts[digest], rows = rows, rows + len(columns)
                        for file, values in zip(files, _best(found[row, columns], k)):
                            file.write(values.numpy().tobytes())
            bar.update(len(found))
        with world.storage.sync_errors():
            if world.rank == 0:
                np.save(folder / "index.npy", np.array(sorted(starts.items()), np.int64).T.copy())
                manifest = {
                    key: vars(settings)[key] for key in ("teacher", "revision", "temperature")
                }
                manifest |= {
                    "version": VERSION,
                    "fingerprint": _fingerprint(settings),
                    "top_k": top_k,
                    "vocab_size": sizes[1],
                    "labels": rows,
                }
                manifest["sources"] = [_digest(samples, sizes[0]) for samples in sources]
                (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))
                stack_.close()
    logger.info(f"Wrote the top {k} of {rows:,} tokens to {settings.top_k_folder}.")


class _Candidates(Objective):
    """Each TP rank fills its own slot with its K best probabilities, their ids, and the rest."""

    def __init__(self, teacher: Engine, k: int, vocab_size: int) -> None:
        slots, slot = teacher.mesh.dims.tp, teacher.mesh.rank("tp")

        def candidates(log_probs: Tensor, first_id: int) -> Tensor:
            probs = log_probs.exp()
            best, ids = probs.topk(count := min(k, probs.shape[1]))
            result = probs.new_zeros(len(probs), slots, 2 * k + 1)
            result[:, slot, :count], result[:, slot, k : k + count] = best, ids + first_id
            result[:, slot, -1] = probs.scatter_(1, ids, 0).sum(-1)
            return result.flatten(1)

        extras = {"candidates": VocabularySum(candidates, width=slots * (2 * k + 1))}
        temperature = teacher.config.distill.temperature
        self.head = HeadRequest(extras, temperature=temperature, vocab_size=vocab_size)


def _best(candidates: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The ids [N, K] and the log-probabilities [N, K + 1]. An id of -1 stands for none."""
    if not candidates.isfinite().all():
        raise DataError("The teacher's probabilities are not finite. Are its weights?")
    probs, ids, rest = (x.flatten(1) for x in candidates.unflatten(1, (-1, 2 * k + 1)).split(k, -1))
    best, places = probs.topk(k)
    rest = rest.sum(-1, keepdim=True) + probs.scatter(1, places, 0).sum(-1, keepdim=True)
    ids = ids.gather(1, places).int().where(best > 0, -1)
    return ids, torch.cat([best, rest.clamp(min=1e-30)], -1).log()


def _fingerprint(settings: Any) -> str | None:
    """Of a teacher that is on this disk. Training downloads none."""
    is_here = settings.teacher and Path(settings.teacher).expanduser().exists()
    return fingerprint("distill.teacher", settings.teacher) if is_here else None


def _digest(samples: Samples, vocab_size: int) -> str:
    return f"{samples.digest(vocab_size)} {samples.seq_len} {samples.masked}"


def _batches(sources: list[Samples], size: int, vocab_size: int) -> Iterator[Batch]:
    for samples in sources:
        for first in range(0, samples.count, size):
            numbers = range(first, min(first + size, samples.count))
            yield stack([(samples, number) for number in numbers], vocab_size, samples.masked)


def _documents(batch: Batch) -> Iterator[tuple[int, np.ndarray, int]]:
    """For each document with a label: its row, its labels' columns, and a hash of all it sees."""
    every_id, has_label = batch["input_ids"].numpy(), (batch["labels"] >= 0).numpy()
    for row, (ids, labelled) in enumerate(zip(every_id, has_label)):
        starts: Any = np.flatnonzero(batch["positions"][row] == 0) if "positions" in batch else []
        for begin, end in pairwise(np.unique([0, *starts, len(ids)])):
            if len(columns := begin + np.flatnonzero(labelled[begin:end])):
                seen = slice(begin, columns[-1] + 1)
                content = ids[seen].tobytes() + labelled[seen].tobytes()
                yield row, columns, xxhash.xxh3_64_intdigest(content) >> 1  # 63 bits fit an int64
