"""The `minitrain` command. Each subcommand is a module or a package with a `main(arguments)`."""

import importlib
import io
import os
import re
import sys
from pathlib import Path

from minitrain.errors import MinitrainError, did_you_mean
from minitrain.runtime.logs import set_up_logging
from minitrain.runtime.openmp import limit_spinning

COMMANDS = {
    "train": "start the ranks of this host and train",
    "plan": "show the mesh, the batch and the memory per rank, for any world size",
    "verify": "check on CPU ranks that a mesh computes what one process does",
    "replay": "repeat the steps of an exact run, and find the first that differs",
    "doctor": "check these machines: versions, limits, bandwidth, slow ranks and gradients",
    "prepare": "tokenise data ahead of time",
    "topk": "store a teacher's likeliest tokens, to distil from it without loading it",
    "preview": "print the first sequences, with the tokens that are trained marked",
    "compare": "show how runs differ, and their losses",
    "inspect": "describe saved weights, and check a checkpoint's files",
    "export": "write a checkpoint or an adapter as a Hugging Face folder",
    "evaluate": "validate saved weights, and score them on tasks",
    "generate": "sample from a checkpoint, a Hugging Face folder or an adapter",
}
USAGE = "usage: minitrain COMMAND [--help]\n\n" + "\n".join(
    f"  {name:<10}{text}" for name, text in COMMANDS.items()
)


def _dashed(argument: str) -> str:
    """`--top_p` is `--top-p`, just as in a config key."""
    return re.sub(r"^--\w+(?=$|=)", lambda flag: flag[0].replace("_", "-"), argument)


def _leave_out_current_folder() -> None:
    """`python -m` searches it first, here and on each rank: a download could shadow a library."""
    if Path(__file__).parents[2] != Path.cwd():  # else minitrain itself is found there
        if sys.path[0] == str(Path.cwd()):
            del sys.path[0]
        os.environ["PYTHONSAFEPATH"] = "1"


def main() -> None:
    _leave_out_current_folder()
    for word in sys.argv[1:]:
        if re.search("[\ud800-\udfff]", word):  # how Python holds bytes that it cannot decode
            sys.exit(f"{os.fsencode(word)!r} is not UTF-8. If it is a file's name, rename that.")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name found in a folder may be no text either
        sys.stdout.reconfigure(errors="backslashreplace")
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE)
        return
    if command not in COMMANDS:
        sys.exit(f"There is no command {command}. {did_you_mean(command, COMMANDS)}\n\n{USAGE}")
    limit_spinning()
    try:
        set_up_logging()
        importlib.import_module(f"minitrain.tools.{command}").main([*map(_dashed, arguments)])
    except MinitrainError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    except BrokenPipeError:  # as after `| head`. Flushing at the exit would fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        if not error.filename:
            raise
        sys.exit(f"{error.filename}: {error.strerror}.")
    except KeyboardInterrupt:
        sys.exit(130)
