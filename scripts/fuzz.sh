#!/usr/bin/env bash
# Fuzzes the reply parsers (SSE, JSON lines, documents), the request parsers and the importers.
# Usage: scripts/fuzz.sh [SECONDS_EACH [TARGET...]]      Needs `cargo install cargo-fuzz` and a C++ compiler.
set -euo pipefail
cd "$(dirname "$0")/.."

# Seeds are the recorded transcripts, behind the bytes that choose the API and the size of a read.
mkdir -p fuzz/corpus/reply fuzz/corpus/request fuzz/corpus/file
for transcript in fixtures/wire/*.http; do
  name=$(basename "$transcript" .http)
  for api in 0 1 4 5; do
    { printf '%b\7' "\\0$api"; sed -n 's/^data:.*/&\n/p' "$transcript"; } >"fuzz/corpus/reply/$name-$api"
    { printf '%b' "\\0$api"; sed -n '/^{/{p;q}' "$transcript"; } >"fuzz/corpus/request/$name-$api"
  done
done
find fixtures/logs fixtures/traps fixtures/written fixtures/peers -type f | while read -r log; do
  { printf '\1'; cat "$log"; } >"fuzz/corpus/file/${log//\//-}"
done
grep -rohE '"[a-zA-Z_.]{1,40}"' src/wire src/import | sort -u | sed 's/"/\\"/g; s/.*/"&"/' >fuzz/corpus/dictionary
cp Cargo.lock fuzz/Cargo.lock
# Under its usual name it would be a second package with binaries, and `cargo install --git` would refuse to choose.
cp fuzz/manifest.toml fuzz/Cargo.toml

# The crate forbids unsafe code, so no sanitizer is used and stable Rust will do.
targets=("${@:2}")
((${#targets[@]})) || targets=(reply request file)
for target in "${targets[@]}"; do
  cargo fuzz run --sanitizer none --codegen-units 16 "$target" -- \
    -max_total_time="${1:-600}" -max_len=4096 -dict=fuzz/corpus/dictionary
done
