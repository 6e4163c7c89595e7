"""`training.exact`: bitwise identical weights for any FSDP2, HSDP, PP and EP degree."""

from collections.abc import Iterator
from dataclasses import dataclass

from minitrain.config.methods import Method
from minitrain.config.schema import Config


@dataclass(frozen=True)
class TrainingKeys:
    exact: bool = False
    """Bitwise identical results for any FSDP2, HSDP, PP and EP degree, and a `weights_hash` in the
    log."""

    @property
    def is_bitwise(self) -> bool:
        return self.exact


def seams(config: Config) -> list[object]:
    from minitrain.methods.exact import experts, hook, reducer

    if not config.training.exact:
        return [hook.NoteIfOnceExact()]
    return [experts.ExpertsApart(), reducer.ExactReducer(), hook.HashWeights()]


def warnings(config: Config) -> Iterator[str]:
    if config.training.exact and config.training.global_batch_size <= 0:
        yield (
            "training.global_batch_size is unset, so it follows the mesh. Set it to get bitwise "
            "identical results on any mesh."
        )


METHOD = Method(keys={"training": TrainingKeys}, seams=seams, warnings=warnings)
