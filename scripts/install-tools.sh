#!/usr/bin/env bash
# Installs the outside programs that the real-server suite and the benchmarks use. What is there
# already is kept. Needs Debian or Ubuntu, Python 3.11 or later, and micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=${XDG_CACHE_HOME:-$HOME/.cache}/tailgate-real
mkdir -p "$tools"

missing=()
for pair in h2load:nghttp2-client promtool:prometheus nginx:nginx-light chromium:chromium shellcheck:shellcheck \
  man:man-db jq:jq openssl:openssl; do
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
from_conda_forge fleet minio-server=2025.01 kubernetes-server=1.34 kubernetes-client=1.34 etcd=3.4
from_conda_forge linters actionlint=1.7 cargo-deny=0.19

[[ -e $tools/smollm2-135m-q8_0.gguf ]] || "$tools/suite/bin/python" scripts/make_model.py "$tools"
