#!/usr/bin/env bash
# Builds the wheel into dist/, and leaves its binary in target/TARGET/release. On Linux it links with Zig, against
# glibc 2.28 whatever this machine has. Needs Rust, Python and jq.
# Usage: scripts/build-wheel.sh [TARGET]
set -euo pipefail
cd "$(dirname "$0")/.."
target=${1:-$(rustc --print host-tuple)}
tools=${XDG_CACHE_HOME:-$HOME/.cache}/tailgate-wheel

[[ -e $tools/bin/maturin ]] || {
  python3 -m venv "$tools"
  "$tools/bin/pip" install -q --disable-pip-version-check 'maturin[zig]>=1.9.3,<2'
}
scripts/third-party-licences.sh "$target" >LICENSE-THIRD-PARTY
flags=(--release --target "$target" --out dist)
[[ $target != *-linux-gnu ]] || flags+=(--zig --compatibility manylinux_2_28)
PATH=$tools/bin:$PATH maturin build "${flags[@]}"
