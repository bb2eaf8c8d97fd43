#!/usr/bin/env bash
# Sets up its environment if needed, then runs an example. Further arguments go to the example.
set -euo pipefail
case "${1:-}" in
  language_model | vit | llama) set_up=venv.sh extras="[examples]" ;;
  olmo | olmo.to_transformers | titan) set_up=framework_venv.sh extras=${1%.*} ;;
  *) echo "usage: examples/run.sh {language_model,vit,llama,olmo,olmo.to_transformers,titan} [--help]" >&2 && exit 2 ;;
esac
name=$1 here=$PWD
shift
source "$(dirname "$0")/../scripts/$set_up" "$extras"
root=$PWD
cd "$here"  # so that relative paths mean what the caller meant
PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" exec python -m "examples.$name" "$@"
