"""Print the path of a Python that can run minitrain, making .venv first if this one cannot.

    find_python.py [dev]

This runs before anything is installed, so it uses the standard library alone.
"""

import fcntl
import hashlib
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"


def requirements(dev: bool) -> "list[str]":
    # Python 3.10 has no TOML reader, and these two lists are plain enough to do without.
    text = (ROOT / "pyproject.toml").read_text()
    lists = re.findall(rf"^(?:dependencies{'|dev' if dev else ''}) = \[(.*?)^]", text, re.M | re.S)
    return re.findall(r'"([^"]+)"', "".join(lists))


def is_met(requirement: str) -> bool:
    name, _, versions = requirement.partition(">=")
    oldest, _, too_new = versions.partition(",<")
    try:
        found = numbers(metadata.version(name.partition("[")[0]))
    except metadata.PackageNotFoundError:
        return False
    return found >= numbers(oldest) and (not too_new or found < numbers(too_new))


def numbers(version: str) -> "list[int]":
    return [int(number) for number in re.findall(r"\d+", version)]


def set_up_venv(dev: bool) -> None:
    """The stamp is written last, so a set-up that was cut short is begun again from nothing."""
    recipe = [*requirements(dev=True), (ROOT / "constraints.txt").read_text(), str(ROOT)]
    digest = hashlib.sha256(repr(recipe).encode()).hexdigest()
    stamp, python = VENV / "installed", VENV / "bin" / "python"
    installed = stamp.read_text().split() if stamp.exists() and python.exists() else []
    if digest in installed and (not dev or "dev" in installed):
        return
    print(f"Setting up {VENV}; this takes a few minutes, once.", file=sys.stderr)
    stamp.unlink(missing_ok=True)
    if not installed:
        run(sys.executable, "-m", "venv", "--clear", str(VENV))
    target = ".[dev]" if dev else "."
    run(str(python), "-m", "pip", "install", "--quiet", "-c", "constraints.txt", "-e", target)
    stamp.write_text(f"{digest} dev" if dev else digest)


def run(*command: str) -> None:
    if subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit(f"Set-up failed at: {' '.join(command)}\nMend the cause above, and run again.")


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"minitrain needs Python 3.10 or newer, and {sys.executable} is older.")
    dev = sys.argv[1:] == ["dev"]
    if all(map(is_met, requirements(dev))):
        print(sys.executable)
        return
    with (ROOT / ".venv.lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # several hosts may start from one checkout
        set_up_venv(dev)
    print(VENV / "bin" / "python")


if __name__ == "__main__":
    main()
