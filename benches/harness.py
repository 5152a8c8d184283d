"""Starts servers on loopback and watches them, for the benchmarks and the real-server suite."""

import json
import os
import re
import resource
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TAILGATE = os.environ.get("TAILGATE_BINARY", str(ROOT / "target/release/tailgate"))
EARLIER_TAILGATE = os.environ.get("TAILGATE_EARLIER_BINARY")
TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tailgate-real"
# Takes a port and further flags, and serves the model `smollm2`.
MODEL_SERVER = os.environ.get("TAILGATE_MODEL_SERVER", str(ROOT / "scripts/llama-server.sh"))

FILE_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (FILE_LIMIT, FILE_LIMIT))


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def memory_kib(self, field: str = "VmRSS") -> int:
        return int(Path(f"/proc/{self.process.pid}/status").read_text().split(f"{field}:")[1].split()[0])

    def open_files(self) -> int:
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def get(url: str) -> str:
    with urllib.request.urlopen(url, timeout=10) as reply:
        return str(reply.read().decode())


@contextmanager
def serving(command: Sequence[object], port: int, health: bool = False) -> Iterator[Server]:
    with tempfile.TemporaryFile() as log:
        server = Server(subprocess.Popen([str(word) for word in command], stdout=log, stderr=log), port)
        try:
            deadline = time.monotonic() + 420
            while not answers(server, health):
                if server.process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read().decode()[-3000:]}")
                time.sleep(0.02)
            yield server
        finally:
            server.process.terminate()
            try:
                server.process.wait(60)
            except subprocess.TimeoutExpired:
                server.process.kill()


def answers(server: Server, health: bool) -> bool:
    try:
        socket.create_connection(("127.0.0.1", server.port), timeout=1).close()
        if health:
            get(f"{server.url}/health")
    except OSError:
        return False
    return True


@contextmanager
def sim(*flags: object, port: int = 0) -> Iterator[Server]:
    port = port or free_port()
    with serving([TAILGATE, "sim", "--listen", port, *flags], port) as server:
        yield server


@contextmanager
def recorder(upstream: str, out: Path, *flags: object, binary: str = TAILGATE) -> Iterator[Server]:
    port = free_port()
    with serving([binary, "record", "--listen", port, "--upstream", upstream, "--out", out, *flags], port) as server:
        yield server


@contextmanager
def model_server(*flags: object) -> Iterator[Server]:
    port = free_port()
    with serving([MODEL_SERVER, port, *flags], port, health=True) as server:
        yield server


def has_only_loopback() -> bool:
    # Some kernels put tunnel devices into every namespace; they lead nowhere without a route.
    return len(Path("/proc/net/route").read_text().splitlines()) <= 1


@contextmanager
def dynamo(*flags: object, workers: int = 1, router: str = "round-robin", models: int = 1) -> Iterator[Server]:
    """`workers` are those of all pools. Flags with `--` start several pools, and give each its `--num-workers`."""
    if not has_only_loopback():
        raise RuntimeError("Dynamo listens on every interface; run this inside scripts/isolated.sh")
    port = free_port()
    with serving([ROOT / "scripts/dynamo.sh", port, workers, router, *flags], port, health=True) as server:
        deadline = time.monotonic() + 120
        while not is_serving(server, workers, models):
            if time.monotonic() > deadline:
                raise RuntimeError("Dynamo's workers did not join")
            time.sleep(0.2)
        yield server


def is_serving(dynamo: Server, workers: int, models: int) -> bool:
    instances = json.loads(get(f"{dynamo.url}/health"))["instances"]
    joined = sum(instance["endpoint"] == "generate" for instance in instances)
    return bool(joined == workers) and len(json.loads(get(f"{dynamo.url}/v1/models"))["data"]) == models


@contextmanager
def litellm(
    servers: dict[str, Server], key: str, callback: Path | None = None, weights: Sequence[int] = ()
) -> Iterator[Server]:
    """LiteLLM's proxy, with a model name for each server. `callback` is a Python file that has a `logger`.

    With `weights`, the servers are deployments of the one model `smollm2`, and their names are their ids.
    """
    shared = {"model": "openai/smollm2", "api_key": "none"}
    models: list[dict[str, Any]] = [
        {"model_name": name, "litellm_params": {**shared, "api_base": f"{server.url}/v1"}}
        for name, server in servers.items()
    ]
    for model, weight in zip(models, weights, strict=False):
        model.update(model_name="smollm2", model_info={"id": model["model_name"]})
        model["litellm_params"]["weight"] = weight
    port = free_port()
    general = {"master_key": key, "store_prompts_in_spend_logs": bool(callback)}
    settings = {"telemetry": False, "callbacks": [f"{callback.stem}.logger"] if callback else []}
    # LiteLLM looks for a callback beside its configuration.
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", dir=callback.parent if callback else None) as config:
        json.dump({"model_list": models, "general_settings": general, "litellm_settings": settings}, config)
        config.flush()
        flags = ["--config", config.name, "--host", "127.0.0.1", "--port", port]
        with serving(["env", "LITELLM_LOCAL_MODEL_COST_MAP=True", TOOLS / "litellm/bin/litellm", *flags], port) as server:
            yield server


def tailgate(*words: object) -> tuple[int, Any]:
    """Runs a command that has a report, and gives its exit code and that report."""
    ran = subprocess.run([TAILGATE, *map(str, words), "--json", "-"], capture_output=True, text=True, check=False)
    if not ran.stdout:
        raise RuntimeError(ran.stderr)
    return ran.returncode, json.loads(ran.stdout)


def program(name: str) -> str | None:
    return shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")


def chat_body(prompt_bytes: int, tokens: int) -> bytes:
    messages = [{"role": "user", "content": "word " * (prompt_bytes // 5)}]
    return json.dumps(
        {"model": "m", "stream": True, "ignore_eos": True, "max_tokens": tokens, "messages": messages}
    ).encode()


def h2load(url: str, body: bytes, connections: int, requests: int) -> int:
    """Posts `body` over HTTP/1.1, and gives the number of requests that succeeded."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(body)
        file.flush()
        flags = ["--h1", "-c", str(connections), "-n", str(requests), "-d", file.name, "-T", "300"]
        said = subprocess.run(["h2load", *flags, f"{url}/v1/chat/completions"], capture_output=True, text=True, check=True)
    return int(re.findall(r"(\d+) succeeded", said.stdout)[0])
