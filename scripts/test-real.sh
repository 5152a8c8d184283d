#!/usr/bin/env bash
# Lints the scripts and runs the suite that needs outside programs, which it installs first.
# Usage: scripts/test-real.sh [--slow] [pytest arguments]
# Without --slow it runs only the tests that are marked `quick`.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install-tools.sh "${1:-}"
tools=${XDG_CACHE_HOME:-$HOME/.cache}/tailgate-real
bin=$tools/suite/bin
PATH=$tools/fleet/bin:$tools/linters/bin:$PATH

shellcheck .ci/run scripts/*.sh
"$bin/ruff" check .
"$bin/ruff" format --check .
"$bin/mypy" scripts benches src/render/repro.py

# This builds the binary and the example too, with the same features as `cargo test`, and so only once.
cargo test -q --no-run --locked
export TAILGATE_BINARY=${TAILGATE_BINARY:-${CARGO_TARGET_DIR:-$PWD/target}/debug/tailgate}

# Two copies of one small run cannot give a verdict, and the example must pass that on.
gate=$("${CARGO_TARGET_DIR:-target}/debug/examples/gate" fixtures/v1/run.parquet fixtures/v1/run.parquet) || (($? == 3))
grep '^verdict: "inconclusive"' <<<"$gate"

# Usage: with_data VARIABLE USUAL_FOLDER TEST_FILTER
with_data() {
  local folder=${!1:-$2}
  if [[ -d $folder ]]; then
    env "$1=$folder" cargo test -q --locked --test cli -- --ignored "$3"
  else
    echo "SKIPPED: the tests of $3, since $1 names no folder"
  fi
}
with_data TAILGATE_PUBLIC_TRACES ../shared/traces public_traces
with_data TAILGATE_GPU_RUNS ../shared/gpu-runs real_gpu_runs
with_data TAILGATE_H100_RUNS ../shared/h100-runs real_h100

# Dynamo and LiteLLM run where only loopback exists. pytest exits with 5 if the arguments select no test.
"$bin/pytest" -rsP --durations=20 -m 'not isolated' "$@" || (($? == 5 && $# > 0))
scripts/isolated.sh "$bin/pytest" -rsP --durations=20 -m isolated "$@" || (($? == 5 && $# > 0))
