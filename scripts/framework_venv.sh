# Sourced by test_frameworks.sh and examples/run.sh: activates .venv-olmo or .venv-titan, as $1 says.
# Each has its own, since OLMo-core stops at PyTorch 2.13 and torchtitan's parallelism needs 2.14.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x ".venv-$1/bin/pip" ] || "${PYTHON:-python3}" -m venv ".venv-$1"
source ".venv-$1/bin/activate"
stamp=".venv-$1/installed"
if ! cmp -s pyproject.toml "$stamp"; then
  echo "Installing into .venv-$1, which takes a few minutes." >&2
  [ "$1" = olmo ] && release=2.13 || release=2.14
  pip install --quiet --no-compile uv "torch==$release.*" triton
  uv pip install --quiet --editable ".[$1]" pytest hypothesis
  cp pyproject.toml "$stamp"
fi
