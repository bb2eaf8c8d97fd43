# Sourced by test_vllm.sh: activates .venv-vllm, which has vLLM's ordinary wheel and none of the
# GPU libraries that it asks for. vLLM pins PyTorch and transformers, so it cannot share .venv.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv-vllm/bin/pip ] || "${PYTHON:-python3}" -m venv .venv-vllm
source .venv-vllm/bin/activate
stamp=.venv-vllm/installed
if ! cmp -s pyproject.toml "$stamp"; then
  echo "Installing into .venv-vllm, which takes a few minutes and 3 GB." >&2
  pip install --quiet --no-compile uv torch triton
  uv pip install --quiet --no-deps 'vllm==0.36.*'
  gpu='^(torch|pynv|flashinfer|apache-tvm|tilelang|nvidia|nvtx|fastsafe|instanttensor|quack|tokenspeed|humming)'
  python -c 'import importlib.metadata as m; print(*m.requires("vllm"), sep="\n")' |
    grep -Eiv "$gpu|extra ==" |
    uv pip install --quiet --requirements - --editable . 'numpy<2.4' peft pytest hypothesis
  cp pyproject.toml "$stamp"
fi
