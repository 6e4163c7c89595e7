"""Jobs whose hosts come and go. torchrun's elastic agent restarts the ranks whenever they do."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from minitrain.errors import CommError, MeshError, StoreError

MAX_RESTARTS = 100
# Another start may get past these. It would only repeat any other of a user's mistakes.
_PASSING = tuple(kind.__name__ for kind in (CommError, MeshError, StoreError))


def is_restarted() -> bool:
    """On a rank: whether torchrun starts the job again if a rank fails."""
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def count_hosts() -> int:
    """On a rank: those of this start."""
    return int(os.environ.get("GROUP_WORLD_SIZE", 1))


@contextmanager
def watching_errors(folder: Path) -> Iterator[None]:
    """In the launcher: show why the ranks restart, and leave the job on an error that would recur.

    The ranks write their errors to `folder`, where those of the second kind stay.
    """
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            if _show_passing_errors(folder):
                return os.kill(os.getpid(), signal.SIGTERM)

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        _show_passing_errors(folder)


def _show_passing_errors(folder: Path) -> bool:
    """Each once. Tells whether there is another."""
    texts = {path: path.read_text("utf-8", "replace") for path in sorted(folder.iterdir())}
    texts = {path: text for path, text in texts.items() if text.endswith("\n")}  # fully written
    passing = {path: text for path, text in texts.items() if text.startswith(_PASSING)}
    for path in passing:
        path.unlink()
    print(*dict.fromkeys(passing.values()), sep="", end="", file=sys.stderr, flush=True)
    return len(passing) < len(texts)
