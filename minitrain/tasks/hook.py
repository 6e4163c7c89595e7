"""Score multiple-choice tasks on the training mesh."""

import math
from typing import TYPE_CHECKING

import numpy as np

from minitrain.hooks.validation import Evaluation
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.tasks.requests import Request, Task, load_tasks, request_batch
from minitrain.training.engine import Engine
from minitrain.training.scoring import SharedPrompts

if TYPE_CHECKING:
    from minitrain import Trainer


class Tasks(Evaluation):
    def __init__(self, engine: Engine, tokenizer: Tokenizer | None) -> None:
        self._engine, channel, vocab_size = (
            engine,
            engine.world.control,
            engine.info.config.vocab_size,
        )
        with channel.sync_errors():  # one rank reads them, so that all have the same
            tasks = {} if engine.world.rank else load_tasks(engine.config, tokenizer, vocab_size)
        self.tasks: dict[str, Task] = channel.broadcast(tasks)

    def freq(self, trainer: "Trainer") -> int:
        return trainer.config.evaluation.freq or super().freq(trainer)

    def scalars(self, trainer: "Trainer") -> dict[str, float]:
        return trainer.score_tasks()  # which a subclass may have overridden

    def run(self) -> dict[str, float]:
        scalars: dict[str, float] = {}
        for name, task in self.tasks.items():
            scalars |= accuracies(name, task, self.likelihoods(task))
        return scalars

    def likelihoods(self, task: Task) -> list[list[float]]:
        """The log-likelihood of each choice of each question."""
        engine, score_of = self._engine, dict[Request, float]()
        # Equal choices are scored once, so that they tie on any mesh. Sorting spares padding.
        seen, questions = set[Request](), list[list[Request]]()
        for choices in task.requests:
            new = [request for request in dict.fromkeys(choices) if request not in seen]
            seen.update(new)
            questions += [new] if engine.shares_prompts and new else [[one] for one in new]
        questions.sort(key=lambda choices: len(choices[0].tokens) + sum(r.scored for r in choices))
        size, multiple = engine.plan.global_batch_size, engine.mesh.groups["sequence"].size()
        # Each length would be compiled anew, for longer than the task takes.
        with engine.world.watch.phase("tasks"), engine.passes.eagerly():
            for chosen in (questions[n : n + size] for n in range(0, len(questions), size)):
                batch = request_batch(chosen, multiple)
                if not engine.shares_prompts:  # one document each, which needs no mask
                    del batch["positions"]
                for choices, row in zip(
                    chosen, engine.score(batch, SharedPrompts()).log_probs.cpu()
                ):
                    lengths = [len(request.tokens) - 1 for request in choices]
                    parts = row[: sum(lengths)].double().split(lengths)
                    score_of |= {request: float(x.sum()) for request, x in zip(choices, parts)}
        return [[score_of[request] for request in choices] for choices in task.requests]


def accuracies(name: str, task: Task, likelihoods: list[list[float]]) -> dict[str, float]:
    """How often the answer is the likeliest choice: in all, and per character."""
    hits = [
        [np.argmax(scores) == q.answer, np.argmax(np.divide(scores, q.lengths)) == q.answer]
        if np.isfinite(scores).all()
        else [math.nan, math.nan]  # argmax would give a diverged model some accuracy
        for q, scores in zip(task.questions, likelihoods)
    ]
    return dict(zip([f"acc/{name}", f"acc_norm/{name}"], np.mean(hits, axis=0).tolist()))
