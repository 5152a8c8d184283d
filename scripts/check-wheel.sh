#!/usr/bin/env bash
# Installs a wheel as a user would, outside the checkout and with no Rust on the PATH, and runs its demo.
# Usage: scripts/check-wheel.sh WHEEL
set -euo pipefail
wheel=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

python3 -m venv venv
PATH=$work/venv/bin:/usr/bin:/bin
pip install -q --disable-pip-version-check --no-index "$wheel"
tailgate demo
echo "From a new environment to the end of the demo: $SECONDS s"
