#!/usr/bin/env bash
# Sets up a framework's environment if needed, then tests it. Further arguments go to pytest.
set -euo pipefail
case "${1:-}" in
  olmo | titan) name=$1 && shift ;;
  *) echo "usage: ./test_frameworks.sh {olmo,titan} [PYTEST OPTIONS]" >&2 && exit 2 ;;
esac
source "$(dirname "$0")/scripts/framework_venv.sh" "$name"
export GLOO_SOCKET_IFNAME=lo CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1
unset PYTHONDONTWRITEBYTECODE  # or every process compiles the imports again
exec python -m pytest "tests/frameworks/test_$name.py" "$@"
