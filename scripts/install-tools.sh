#!/usr/bin/env bash
# Installs the outside programs that the real-server suite and the benchmarks use. What is there
# already is kept. Needs Debian or Ubuntu, Python 3.11 or later, and micromamba.
# Usage: scripts/install-tools.sh [--slow]    With --slow, also what only the slow tests need.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=${XDG_CACHE_HOME:-$HOME/.cache}/tailgate-real
mkdir -p "$tools"

missing=()
programs=(promtool:prometheus shellcheck:shellcheck ip:iproute2 jq:jq h2load:nghttp2-client)
if [[ ${1:-} == --slow ]]; then
  programs+=(nginx:nginx-light chromium:chromium man:man-db openssl:openssl)
fi
for pair in "${programs[@]}"; do
  PATH=$PATH:/usr/sbin command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
done
if ((${#missing[@]})); then
  as_root=()
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
fi

if ! cmp -s tests/real/requirements.txt "$tools/suite/requirements.txt"; then
  python3 -m venv --clear "$tools/suite"
  "$tools/suite/bin/pip" install -q --disable-pip-version-check -r tests/real/requirements.txt
  # Only for the vocabularies that their makers ship in them.
  "$tools/suite/bin/pip" install -q --disable-pip-version-check --no-deps llama-models mistral-common
  cp tests/real/requirements.txt "$tools/suite/"
fi

# Dynamo and LiteLLM each have an environment of their own, since their requirements conflict.
if [[ ! -e $tools/dynamo/.done ]]; then
  python3 -m venv --clear "$tools/dynamo"
  pip=("$tools/dynamo/bin/pip" install -q --disable-pip-version-check)
  "${pip[@]}" ai-dynamo-runtime==1.6.1 aiohttp msgspec prometheus-client pyzmq pyyaml huggingface_hub
  # Its other requirements are large, and neither the frontend nor the mocker loads them.
  "${pip[@]}" --no-deps ai-dynamo==1.6.1
  touch "$tools/dynamo/.done"
fi

# Usage: from_conda_forge FOLDER PACKAGE...
from_conda_forge() {
  local folder=$tools/$1
  shift
  [[ ! -e $folder/.done ]] || return 0
  command -v micromamba >/dev/null || { echo "install micromamba: conda-forge has $*" >&2; exit 2; }
  rm -rf "$folder"
  micromamba create -y -q -p "$folder" -c conda-forge "$@"
  touch "$folder/.done"
}
from_conda_forge llama 'llama.cpp=9222=cpu*'
from_conda_forge linters actionlint=1.7 cargo-deny=0.19

[[ -e $tools/smollm2-135m-q8_0.gguf ]] || "$tools/suite/bin/python" scripts/make_model.py "$tools"
[[ -e $tools/dynamo-model/tokenizer_config.json ]] || "$tools/suite/bin/python" scripts/make_dynamo_model.py "$tools/dynamo-model"

[[ ${1:-} == --slow ]] || exit 0

if [[ ! -e $tools/litellm/.done ]]; then
  python3 -m venv --clear "$tools/litellm"
  pip=("$tools/litellm/bin/pip" install -q --disable-pip-version-check)
  "${pip[@]}" litellm==1.114.1
  # This is its `proxy` extra, less the commercial add-on, which the proxy does not need.
  sed -n "s/^Requires-Dist: \(.*\)extra == 'proxy'$/\1python_version > '3'/p" "$tools"/litellm/lib/*/site-packages/litellm-*.dist-info/METADATA |
    grep -v litellm-enterprise >"$tools/litellm/proxy.txt"
  "${pip[@]}" -r "$tools/litellm/proxy.txt"
  touch "$tools/litellm/.done"
fi

from_conda_forge fleet minio-server=2025.01 kubernetes-server=1.34 kubernetes-client=1.34 etcd=3.4
from_conda_forge node nodejs=22

# Two real agents. Each package brings a whole binary, so neither needs its install script, or Node to run.
if [[ ! -e $tools/agents/.done ]]; then
  PATH=$tools/node/bin:$PATH npm install --silent --ignore-scripts --prefix "$tools/agents" \
    @openai/codex@0.177.3 @anthropic-ai/claude-code@2.1.358
  touch "$tools/agents/.done"
fi
