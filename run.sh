#!/usr/bin/env bash
# Sets up .venv if needed, then checks and times every backend that can run here.
set -euo pipefail
source "$(dirname "$0")/scripts/venv.sh" ""
exec python -m moda_dispatch "$@"
