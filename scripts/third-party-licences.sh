#!/usr/bin/env bash
# Prints the dependencies' licences, which ask that their notices go with a binary.
# Usage: scripts/third-party-licences.sh TARGET
set -euo pipefail
cargo metadata --locked --format-version 1 --filter-platform "$1" |
  jq -r '.packages[] | select(.source) | .manifest_path | rtrimstr("/Cargo.toml")' |
  while read -r crate; do
    printf '\n==== %s ====\n\n' "${crate##*/}"
    find "$crate" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) -exec cat {} +
  done
