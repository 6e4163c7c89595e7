"""Direct preference optimization (Rafailov et al., 2023). Each sequence is one pair."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from minitrain.config import Config
from minitrain.data import TrainingData
from minitrain.data.batch import Batch
from minitrain.methods.dpo.plugin import check_pairs
from minitrain.methods.dpo.reference import Reference, answer_log_probs
from minitrain.plugins import construct
from minitrain.training import Objective, Predictions, Term
from minitrain.training.engine import Engine


class DPO(Objective):
    terms: Mapping[str, Term] = {
        "loss": Term("sequences"),
        **dict.fromkeys(["margin", "accuracy", "chosen_log_ratio"], Term("sequences", weight=0)),
        **dict.fromkeys(["rewards/chosen", "rewards/rejected"], Term("sequences", weight=0)),
        **dict.fromkeys(
            ["rewards/margins", "rewards/accuracies", "logps/chosen", "logps/rejected"],
            Term("sequences", weight=0, shown=False),
        ),
    }
    records = "minitrain.methods.dpo.records:Pairs"
    documents_per_sequence = 2
    shares_prompts = True
    fine_tuning_lr = 1e-6
    beta, reference = 0.1, Reference()

    def __init__(self, beta: float = 0.1) -> None:
        self.beta = beta

    def sums(self, predictions: Predictions, batch: Batch) -> dict[str, Tensor]:
        chosen, rejected = (answer_log_probs(predictions, batch) - batch["reference"]).unbind(1)
        margins = chosen - rejected  # [B]
        return {
            "loss": -F.logsigmoid(self.beta * margins).sum(),
            "margin": margins.sum(),
            "accuracy": (margins > 0).double().sum(),
            "chosen_log_ratio": chosen.sum(),
        }

    def metrics(self, predictions: Predictions, batch: Batch) -> dict[str, Tensor]:
        """Under TRL's names. A margin can grow while both answers become less likely."""
        log_probs = answer_log_probs(predictions, batch).detach()  # [B, 2]
        chosen, rejected = (self.beta * (log_probs - batch.get("reference", 0))).unbind(1)
        return {
            "logps/chosen": log_probs[:, 0].sum(),
            "logps/rejected": log_probs[:, 1].sum(),
            "rewards/chosen": chosen.sum(),
            "rewards/rejected": rejected.sum(),
            "rewards/margins": (chosen - rejected).sum(),
            "rewards/accuracies": (chosen > rejected).double().sum(),
        }

    def prepare(self, batch: Batch) -> Batch:
        return batch | {"reference": self.reference.look_up(batch)}

    @classmethod
    def from_config(cls, config: Config) -> Objective:
        check_pairs(config)
        beta = {} if config.objective.beta is None else {"beta": config.objective.beta}
        return construct("objective", cls, (), config.objective.options | beta)

    def setup(self, engine: Engine, data: TrainingData, previous: Objective | None) -> None:
        if isinstance(previous, DPO):  # the starting model may be gone by now
            self.reference = previous.reference
        vocab_size = engine.model.config.vocab_size
        if len(self.reference.keys) or engine.state.number > 1:  # no longer the starting model
            with engine.world.control.sync_errors():
                self.reference.require(data.sources, vocab_size)
        else:
            size = engine.plan.global_batch_size
            self.reference = Reference.compute(
                data.sources, size, vocab_size, lambda b: engine.score(b, self)
            )

    def state_dict(self) -> dict[str, Tensor]:
        return {"keys": self.reference.keys, "log_probs": self.reference.log_probs}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.reference = Reference(state["keys"], state["log_probs"])
