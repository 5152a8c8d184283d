#!/usr/bin/env bash
# Lints the scripts and runs the suite that needs outside programs, which it installs first.
# Usage: scripts/test-real.sh [pytest arguments]
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install-tools.sh
tools=${XDG_CACHE_HOME:-$HOME/.cache}/tailgate-real
bin=$tools/suite/bin
PATH=$tools/fleet/bin:$tools/linters/bin:$PATH

shellcheck .ci/run scripts/*.sh
"$bin/ruff" check .
"$bin/ruff" format --check .
"$bin/mypy" scripts benches

# This builds the binary and the example too, with the same features as `cargo test`, and so only once.
cargo test -q --no-run --locked
export TAILGATE_BINARY=${TAILGATE_BINARY:-${CARGO_TARGET_DIR:-$PWD/target}/debug/tailgate}

# Two copies of one small run cannot give a verdict, and the example must pass that on.
gate=$("${CARGO_TARGET_DIR:-target}/debug/examples/gate" fixtures/v1/run.parquet fixtures/v1/run.parquet) || (($? == 3))
grep '^verdict: "inconclusive"' <<<"$gate"

# Dynamo and LiteLLM run where only loopback exists. pytest exits with 5 if the arguments select no test.
"$bin/pytest" -rsP -m 'not isolated' "$@" || (($? == 5 && $# > 0))
scripts/isolated.sh "$bin/pytest" -rsP -m isolated "$@" || (($? == 5 && $# > 0))
