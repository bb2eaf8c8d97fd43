#!/usr/bin/env bash
# Sets up .venv-vllm if needed, then tests serving with real vLLM. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/scripts/vllm_venv.sh"
# Without the first, vLLM opens a socket towards a public address to learn its own.
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1
export TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1
export VLLM_ENABLE_V1_MULTIPROCESSING=0 PYTHONPATH="$PWD:$PWD/tests/serving/site"
unset PYTHONDONTWRITEBYTECODE  # or every start compiles the imports again
exec python -m pytest --override-ini testpaths=tests/serving "$@"
