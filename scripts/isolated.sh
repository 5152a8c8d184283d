#!/usr/bin/env bash
# Runs a command in a network namespace that has only loopback, so that nothing it starts can reach out or be reached.
# Usage: scripts/isolated.sh COMMAND...
set -euo pipefail
as_root=()
((EUID == 0)) || as_root=(--map-root-user)
PATH=$PATH:/usr/sbin exec unshare --net "${as_root[@]}" sh -c 'ip link set lo up && exec "$@"' sh "$@"
