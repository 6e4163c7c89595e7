#!/usr/bin/env bash
# Set up if need be, and train. ./run_train.sh --help lists the variables and keys.
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
python=$("$(command -v python3 || echo python)" "$root/scripts/find_python.py")
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
exec "$python" -m minitrain train "$@"
