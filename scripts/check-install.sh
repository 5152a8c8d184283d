#!/usr/bin/env bash
# Installs tailgate as a user would, from the packaged crate and from a git URL with cargo and with pip, and
# runs each binary's demo outside the checkout. All hold what is committed, so commit first.
# Usage: scripts/check-install.sh [cargo install flags, such as --debug]
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# One folder for all installs, so that the dependencies are built once.
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target/install}")
export CARGO_TARGET_DIR

# Installing it is the verification.
cargo package --locked --no-verify
crate=tailgate-llm-$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
tar -xzf "$CARGO_TARGET_DIR/package/$crate.crate" -C "$work"

# Cargo would otherwise take an earlier build of this version for the one that is to be checked.
forget_builds() {
  cargo clean -q --manifest-path "$checkout/Cargo.toml" -p tailgate-llm
  cargo clean -q --manifest-path "$checkout/Cargo.toml" -p tailgate-llm --release
}

cd "$work"
forget_builds
cargo install --locked --root from-crate --path "$crate" "$@"
forget_builds
cargo install --locked --root from-git --git "file://$checkout" "$@"

forget_builds
python3 -m venv from-pip
from-pip/bin/pip install -q --disable-pip-version-check "git+file://$checkout"

for root in from-crate from-git from-pip; do
  (cd "$root" && bin/tailgate demo)
  echo "$root: installed, and its demo ran"
done
forget_builds
