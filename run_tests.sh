#!/usr/bin/env bash
# Set up if need be, then lint, check types and test. Arguments, such as --slow, go to pytest.
set -euo pipefail
cd "$(dirname "$0")"
python=$("$(command -v python3 || echo python)" scripts/find_python.py dev)
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
"$python" -m ruff check .
"$python" -m ruff format --check .
"$python" -c "from importlinter.cli import lint_imports_command as lint; lint()"
"$python" -m mypy
exec "$python" -m pytest -n 2 --dist worksteal "$@"
