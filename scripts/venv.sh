# Sourced by run.sh and test.sh: activates .venv, with this checkout and the extras in $1 installed.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
source .venv/bin/activate
stamp=".venv/installed$1"
if ! cmp -s pyproject.toml "$stamp"; then
  echo "Installing into .venv. PyTorch can take a few minutes." >&2
  pip install --no-compile --editable ".$1" >&2
  cp pyproject.toml "$stamp"
fi
