#!/usr/bin/env bash
# Serves `smollm2` with NVIDIA Dynamo's frontend and router over its mocker, a simulated GPU engine.
# Its event sockets listen on every interface, so run it, and its clients, inside scripts/isolated.sh.
# Usage: scripts/dynamo.sh PORT WORKERS kv|round-robin [mocker flags] [-- another pool's flags]...
# Each pool has WORKERS unless it gives --num-workers. Run scripts/install-tools.sh first.
set -euo pipefail
tools=${XDG_CACHE_HOME:-$HOME/.cache}/tailgate-real
port=$1 workers=$2 router=$3
shift 3

DYN_FILE_KV=$(mktemp -d)
export DYN_FILE_KV HF_HUB_OFFLINE=1 DYN_LOG=warn
export DYN_TCP_RPC_HOST=127.0.0.1 DYN_TCP_RESPONSE_STREAM_HOST=127.0.0.1 DYN_EVENT_PLANE_HOST=127.0.0.1 DYN_SYSTEM_HOST=127.0.0.1
planes=(--discovery-backend file --request-plane tcp --event-plane zmq)
"$tools/dynamo/bin/python" -m dynamo.frontend --http-host 127.0.0.1 --http-port "$port" --router-mode "$router" \
  --enable-anthropic-api "${planes[@]}" &
started=($!)
trap 'kill -KILL "${started[@]}" 2>/dev/null; rm -rf "$DYN_FILE_KV"' EXIT
flags=()
for word in "$@" --; do
  if [[ $word != -- ]]; then
    flags+=("$word")
    continue
  fi
  "$tools/dynamo/bin/python" -m dynamo.mocker --model-path "$tools/dynamo-model" --model-name smollm2 \
    --num-workers "$workers" --max-model-len 262144 "${planes[@]}" "${flags[@]}" &
  started+=($!)
  flags=()
done
wait -n
