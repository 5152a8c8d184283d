#!/usr/bin/env bash
# Serves SmolLM2-135M-Instruct as `smollm2` with llama.cpp on loopback: 4 slots of 4,096 tokens.
# Usage: scripts/llama-server.sh PORT [llama-server flags]      Run scripts/install-tools.sh first.
set -euo pipefail
tools=${XDG_CACHE_HOME:-$HOME/.cache}/tailgate-real
port=$1
shift
exec "$tools/llama/bin/llama-server" -m "$tools/smollm2-135m-q8_0.gguf" --alias smollm2 \
  --host 127.0.0.1 --port "$port" --parallel 4 --ctx-size 16384 --threads 1 "$@"
