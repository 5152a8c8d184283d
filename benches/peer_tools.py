"""Finds the programs that the comparison runs, and installs those that are missing."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from harness import ROOT, TOOLS, program

DEBIAN_PACKAGES = {"nginx": "nginx-light", "haproxy": "haproxy", "h2load": "nghttp2-client", "time": "time"}
VLLM_VERSION = "0.35.0"
AIPERF_VERSION = "0.13.0"


def install(*command: object) -> None:
    # Standard output is kept for the table.
    subprocess.run([str(word) for word in command], stdout=sys.stderr, check=True)


@functools.cache
def debian(name: str) -> str:
    if not program(name):
        as_root = ["sudo"] if os.geteuid() else []
        install(*as_root, "apt-get", "update", "-qq")
        install(*as_root, "apt-get", "install", "-y", "-qq", "--no-install-recommends", DEBIAN_PACKAGES[name])
    return program(name) or name


@functools.cache
def fake_server() -> Path:
    target, manifest = TOOLS / "fake-server", ROOT / "benches/fake-server/Cargo.toml"
    install(
        "cargo", "build", "-q", "--release", "--locked", "--examples", "--manifest-path", manifest, "--target-dir", target
    )
    return target / "release/examples/fake-server"


def vllm_rs() -> Path:
    """It is one file of vLLM's wheel, and runs without the rest."""
    binary = TOOLS / f"vllm-rs-{VLLM_VERSION}"
    if not binary.exists():
        with tempfile.TemporaryDirectory(dir=TOOLS) as folder:
            wheel_only = ["--no-deps", "--only-binary", ":all:", "--dest", folder]
            install(sys.executable, "-m", "pip", "download", "-q", *wheel_only, f"vllm=={VLLM_VERSION}")
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                extracted = Path(wheel.extract("vllm/vllm-rs", folder))
            extracted.chmod(0o755)
            extracted.rename(binary)
    return binary


def aiperf() -> Path:
    folder = TOOLS / f"aiperf-{AIPERF_VERSION}"
    if not (folder / ".done").exists():
        install(sys.executable, "-m", "venv", "--clear", folder)
        install(folder / "bin/pip", "install", "-q", "--disable-pip-version-check", f"aiperf=={AIPERF_VERSION}")
        (folder / ".done").touch()
    return folder / "bin/aiperf"


def tokenizer() -> Path:
    folder = TOOLS / "model"
    if not (folder / "tokenizer.json").exists():
        raise RuntimeError(f"the peers need the tokenizer in {folder}: run scripts/install-tools.sh")
    return folder


def cache_tokenizer(cache: Path) -> str:
    """Lays the tokenizer out as a Hugging Face cache, and gives its name there."""
    repository, revision = cache / "models--local--tokenizer", "0" * 40
    (repository / "snapshots" / revision).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    for file in tokenizer().glob("*.json"):
        shutil.copy(file, repository / "snapshots" / revision)
    return "local/tokenizer"


def versions() -> str:
    def said(name: str, flag: str) -> str:
        words = subprocess.check_output([debian(name), flag], stderr=subprocess.STDOUT, text=True).replace("/", " ")
        return next(word for word in words.split() if word[0].isdigit()).split("-")[0]

    return (
        f"nginx {said('nginx', '-v')}, HAProxy {said('haproxy', '-v')}, h2load {said('h2load', '--version')}, "
        f"vllm-rs {VLLM_VERSION}, AIPerf {AIPERF_VERSION}"
    )
