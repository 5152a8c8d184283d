"""What the recorder costs beside nginx: each on one thread, in turn, in front of the same simulated server."""

import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import FILE_LIMIT, Server, chat_body, free_port, h2load, program, recorder, serving, sim

ROUNDS = 5
PROMPT_BYTES = 8000

NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr; worker_rlimit_nofile {files};
events {{ worker_connections {files}; }}
http {{
  access_log off; client_body_temp_path {folder}; proxy_temp_path {folder}; keepalive_requests 1000000;
  upstream model {{ server 127.0.0.1:{upstream}; keepalive 1024; keepalive_requests 1000000; }}
  server {{
    listen 127.0.0.1:{port} backlog=16384;
    location / {{
      proxy_pass http://model; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_buffering off; proxy_request_buffering off;
    }}
  }}
}}
"""


@contextmanager
def proxy(name: str, upstream: Server) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        if name == "tailgate":
            running = recorder(upstream.url, Path(folder), "--threads", 1)
        else:
            port, config = free_port(), Path(folder, "nginx.conf")
            config.write_text(NGINX.format(folder=folder, files=min(FILE_LIMIT, 20_000), upstream=upstream.port, port=port))
            running = serving([program("nginx"), "-e", "stderr", "-c", config], port)
        with running as server:
            yield server


def cpu_per_event_us(name: str) -> float:
    streams, tokens, requests = 500, 200, 1000
    with (
        sim("--slots", streams, "--step", "20ms", "--step-per-request", 0, "--prefill-per-token", 0) as upstream,
        proxy(name, upstream) as server,
    ):
        assert h2load(server.url, chat_body(PROMPT_BYTES, tokens), streams, requests) == requests
        return server.cpu_seconds() * 1e6 / (requests * tokens)


def main() -> None:
    rounds = [(cpu_per_event_us("tailgate"), cpu_per_event_us("nginx")) for _ in range(ROUNDS)]
    ratios = [ours / theirs for ours, theirs in rounds]
    ours, theirs = (statistics.median(side) for side in zip(*rounds, strict=True))
    print(f"CPU per streamed event: tailgate {ours:.1f} µs, nginx {theirs:.1f} µs")
    print(f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f} over {ROUNDS} rounds)")


if __name__ == "__main__":
    main()
