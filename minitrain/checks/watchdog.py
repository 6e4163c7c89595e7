"""Know which step and phase this rank is in, so that a lost peer can be reported in those terms."""

import logging
import re
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from minitrain.errors import CommError

logger = logging.getLogger(__name__)

_GLOO_FAILURE = re.compile("gloo/transport|pair closure")


class Watchdog:
    def __init__(self, on_gpu: bool) -> None:
        self.step = 0
        self.timeout = float("inf")
        self._phase: tuple[str, float] | None = None
        if on_gpu:
            # NCCL ends a timed-out process from its own thread, with no exception to catch.
            threading.Thread(target=_warn_of_stalls, args=[weakref.ref(self)], daemon=True).start()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer, self._phase = self._phase, (name, time.monotonic())
        try:
            yield
        except Exception as error:
            if (cause := _lost_peer(error)) is None:
                raise
            stalled = any(words in str(cause).lower() for words in ("timed out", "timeout"))
            what = (
                "stalled past the timeout (in a step, comm.train_timeout_seconds)"
                if stalled
                else "died or left"
            )
            raise CommError(
                f"Rank {dist.get_rank()} waited in step {self.step}, phase '{name}', for a rank "
                f"that {what}. See that rank's output for the cause."
            ) from error
        finally:
            self._phase = outer and (outer[0], time.monotonic())

    def overdue(self) -> str | None:
        """The current phase, if it has nearly used up the timeout."""
        phase = self._phase
        return phase[0] if phase and time.monotonic() - phase[1] > 0.9 * self.timeout else None


def _lost_peer(error: BaseException | None) -> BaseException | None:
    """The backend's own error, which pipelining and others wrap. gloo's has no class of its own."""
    while error is not None and not isinstance(error, CommError):
        from_gloo = isinstance(error, RuntimeError) and bool(_GLOO_FAILURE.search(str(error)))
        if from_gloo or isinstance(error, dist.DistError):
            return error
        error = error.__cause__
    return None


def _warn_of_stalls(reference: "weakref.ref[Watchdog]") -> None:
    reported = None
    while watch := reference():
        if (phase := watch.overdue()) and reported != (watch.step, phase):
            reported = (watch.step, phase)
            logger.error(
                "Still waiting in step %d, phase '%s'; a rank may have stalled.", *reported
            )
        del watch
        time.sleep(1)
