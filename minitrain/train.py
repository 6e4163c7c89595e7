"""One rank of a training job: `python -m minitrain.train`, by itself or under torchrun."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from minitrain.config import Config, load_config
from minitrain.config.help import describe_keys
from minitrain.errors import ERROR_FOLDER, CommError, ConfigError, MeshError, MinitrainError
from minitrain.runtime import elastic
from minitrain.runtime.openmp import limit_spinning
from minitrain.runtime.signals import handle_stop_signals, heard_signals

if TYPE_CHECKING:
    from minitrain.training.trainer import Trainer

RESUME_FILE = "MINITRAIN_RESUME_FILE"
USAGE = """\
usage: minitrain train --config FILE [--section.key VALUE ...]

FILE is a path or the name of a shipped config, such as debug.toml. A boolean may stand bare:
--checkpoint.enable, --checkpoint.no-enable.

variables:
  CONFIG_FILE    the same as --config
  NGPU           ranks on this host (default: every GPU, or 2 CPU ranks, or as the degrees need)
  NNODES         hosts (default: 1), or MIN:MAX to go on when hosts leave or join
  RDZV_ENDPOINT  HOST:PORT at which several hosts meet
  RDZV_CONF      more of torchrun's --rdzv-conf, such as last_call_timeout=10
  MAX_RESTARTS   with MIN:MAX, the failures that a host restarts after (default: 100)
  LOG_RANK       whose log is shown (default: 0)

keys:
"""


def exit_on_help(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(USAGE + describe_keys())
        sys.exit(0)


def main(arguments: list[str]) -> None:
    exit_on_help(arguments)
    limit_spinning()
    run_rank(_train, arguments)


def _train(config: Config) -> None:
    # After the config, whose mistakes need no torch.
    from minitrain.training.build.cpu import tune_process
    from minitrain.training.trainer import Trainer

    _require_a_mesh(config)
    trainer = Trainer(config)
    if trainer.world.device.type == "cpu":
        tune_process(pool=bool(trainer.compiled))
    # For good: a signal that comes as the job ends must not turn its success into a failure.
    handle_stop_signals(lambda _: trainer.request_stop())
    began = trainer.progress.step
    trainer.train()
    _mark_if_worth_resuming(trainer.config, began, trainer.progress.step)
    _fail_if_hosts_change(trainer)


def _fail_if_hosts_change(trainer: "Trainer") -> None:
    """A host's agent sends SIGTERM as it leaves. If the ranks then succeeded, so would the job."""
    config, step = trainer.config, trainer.progress.step
    can_go_on = config.checkpoint.enable and step < config.training.steps
    if can_go_on and elastic.is_restarted() and elastic.count_hosts() > 1:
        with trainer.world.watch.phase("checkpoint"):
            signals = set().union(*trainer.world.control.gather(heard_signals))
        if signals == {signal.SIGTERM}:
            raise CommError(f"The hosts are changing. Step {step} is saved.")


def _require_a_mesh(config: Config) -> None:
    from minitrain.parallel import ParallelDims

    if elastic.is_restarted():
        try:
            ParallelDims.of(config.parallelism, int(os.environ["WORLD_SIZE"]))
        except ConfigError as error:
            raise MeshError(
                f"No mesh fits {elastic.count_hosts()} host(s). {error} "
                "The job goes on once a host that joins or leaves makes one fit."
            ) from None


def _mark_if_worth_resuming(config: Config, began: int, ended: int) -> None:
    """Tell a job script that this start has saved progress, and that the same command goes on."""
    goes_on = config.checkpoint.enable and config.checkpoint.load_step < 0
    if goes_on and began < ended < config.training.steps and (path := os.environ.get(RESUME_FILE)):
        with suppress(FileNotFoundError):  # its folder may be on the script's host alone
            Path(path).touch()


def run_rank(job: Callable[[Config], object], arguments: list[str]) -> None:
    """A user's mistake ends the process with one message, and a bug with its traceback."""
    _follow_launcher()
    # Until the loop takes it over, there is nothing to save and Ctrl-C simply ends the rank.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        job(load_config(arguments))
        return
    except MinitrainError as error:
        _report(f"{type(error).__name__}: {error}\n")
    except Exception:
        sys.excepthook(*sys.exc_info())
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    # An orderly exit would wait for process groups whose other ends may be gone.
    os._exit(1)


def _report(message: str) -> None:
    if folder := os.environ.get(ERROR_FOLDER):
        with suppress(OSError):  # the message may be that the disk is full
            Path(folder, f"{time.time_ns()}-{os.getpid()}").write_text(
                message, "utf-8", "backslashreplace"
            )
            return
    sys.stderr.write(message)


def _follow_launcher() -> None:
    """Ranks have sessions of their own, and would train on after their torchrun was killed."""

    def watch(launcher: int) -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=watch, args=[os.getppid()], daemon=True).start()


if __name__ == "__main__":
    main(sys.argv[1:])
