#!/usr/bin/env bash
# Sets up .venv if needed, then runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/scripts/venv.sh" "[test]"
exec python -m pytest --numprocesses auto --maxprocesses 16 --dist loadgroup "$@"
