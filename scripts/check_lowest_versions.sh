#!/usr/bin/env bash
# Installs each dependency at its lower bound in pyproject.toml, and runs a part of the tests that uses them all.
# Arguments, if any, go to pytest in place of that part.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

uv() { .venv/bin/python -m uv --quiet "$@"; }
uv venv --python .venv/bin/python "$scratch"
uv pip install --python "$scratch" --compile-bytecode --resolution lowest-direct --editable '.[cluster,sample]'
uv pip install --python "$scratch" --constraint <(grep -E '^(pytest|hypothesis|mpmath|safetensors)' constraints.txt) \
  pytest pytest-asyncio hypothesis mpmath safetensors

tests=(
  tests/wire
  tests/frontends/test_formula_language.py
  tests/frontends/onnx/test_onnx_{networks,operators}.py
  tests/solvers/test_{fit,minimize}.py
  tests/executor/ops/test_op_behaviour.py
  tests/executor/compiler/test_native_accuracy.py
  tests/app/http/test_{access,connection_limits,idempotency,openapi_examples,page_files}.py
  tests/app/storage/test_{checkpoints,claims,disk_faults,quota}.py
  tests/app/cluster/test_front_ends.py
  tests/client/test_connection.py
  tests/client/transport/test_{broken_connections,large_transfers}.py
)
[ $# -eq 0 ] || tests=("$@")
"$scratch/bin/pytest" -q -p no:cacheprovider "${tests[@]}"
