#!/usr/bin/env bash
# Sets up .venv if needed, then runs an example. Further arguments go to the example.
set -euo pipefail
case "${1:-}" in
  language_model | vit | llama) ;;
  *) echo "usage: examples/run.sh {language_model,vit,llama} [--help]" >&2 && exit 2 ;;
esac
name=$1 here=$PWD
shift
source "$(dirname "$0")/../scripts/venv.sh" "[examples]"
root=$PWD
cd "$here"  # so that relative paths mean what the caller meant
PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" exec python -m "examples.$name" "$@"
