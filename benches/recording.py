"""`record` beside nginx and HAProxy: each on one thread, in turn, in front of a fresh fake server."""

import selectors
import socket
import struct
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peer_tools
from clients import UNTRUSTED, h2load, h2load_latencies_us
from harness import FILE_LIMIT, TAILGATE, Server, free_port, recorder, serving
from metering import Served, ended_children_cpu_s, fake_server, p99, query, run, running_cpu_s, scratch
from results import OURS, Goal, Row, Settings, each
from workloads import Trace, chat_request

PROXIES = [OURS, "nginx", "HAProxy"]
DIRECT = "no proxy"
PROMPT_BYTES = 8000
# Linux's number; Python has no name for it.
SO_TIMESTAMPNS = 35

NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr; worker_rlimit_nofile {files};
events {{ worker_connections {files}; }}
http {{
  access_log off; client_body_temp_path {folder}; proxy_temp_path {folder};
  fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
  keepalive_requests 1000000; client_max_body_size 0;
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

# Without http-no-delay, HAProxy lets the kernel hold a stream's events back to fill a packet.
HAPROXY = """
global
  nbthread 1
  maxconn {connections}
listen model
  mode http
  bind 127.0.0.1:{port}
  option http-no-delay
  http-reuse always
  timeout connect 10s
  timeout client 75s
  timeout server 75s
  server fake 127.0.0.1:{upstream}
"""


@dataclass
class Passage:
    """A proxy at work. What it cost beyond starting up is filled in when it has ended."""

    server: Server
    cpu_s: float = 0
    grown_kib: int = 0
    all_overlapped: bool = False


@contextmanager
def proxy(name: str, upstream: Server, folder: Path) -> Iterator[Server]:
    port, config, files = free_port(), folder / "config", min(FILE_LIMIT, 20_000)
    if name == OURS:
        running = recorder(upstream.url, folder, "--threads", 1, "--admin", port)
    elif name == "nginx":
        config.write_text(NGINX.format(folder=folder, files=files, upstream=upstream.port, port=port))
        running = serving([peer_tools.debian("nginx"), "-e", "stderr", "-c", config], port)
    else:
        config.write_text(HAPROXY.format(connections=files // 2 - 100, upstream=upstream.port, port=port))
        running = serving([peer_tools.debian("haproxy"), "-db", "-f", config], port)
    with running as server:
        # What a proxy does just after it begins to listen is start-up too.
        time.sleep(0.1)
        yield server


@contextmanager
def passage(name: str, ttft_ms: int, gap_ms: int, requests: int, tokens: int) -> Iterator[Passage]:
    """Afterwards checks that so many requests and tokens in all were served, and that tailgate recorded them."""
    with fake_server(ttft_ms, gap_ms) as upstream, scratch() as folder:
        if name == DIRECT:
            through = Passage(upstream)
            yield through
        else:
            with proxy(name, upstream, folder) as server:
                through = Passage(server)
                start_up_s, idle_kib = running_cpu_s(server.process.pid), server.memory_kib()
                yield through
                through.grown_kib = server.memory_kib("VmHWM") - idle_kib
                others_s = ended_children_cpu_s()
            # Taken after the exit, which is when the recorder turns its journal into Parquet.
            through.cpu_s = ended_children_cpu_s() - others_s - start_up_s
        served = Served.by(upstream)
        served.expect(requests, tokens)
        through.all_overlapped = served.all_overlapped()
        if name == OURS:
            whole = "outcome = 'ok' and len(prefix_hashes) > 0 and len(gaps_us) = output_tokens - 1"
            [recorded] = query(f"select count(*), sum(output_tokens) from '{folder}/*.parquet' where {whole}")
            assert recorded == (requests, tokens), f"recorded {recorded} requests and tokens, not {requests, tokens}"


def cpu_per_event(settings: Settings) -> Iterator[Row]:
    streams, tokens = 500, settings.size(200, 30)

    def measure(name: str) -> float:
        with passage(name, 50, 20, streams, streams * tokens) as through:
            h2load(through.server, chat_request(PROMPT_BYTES, tokens), streams, streams)
        return through.cpu_s * 1e6 / (streams * tokens)

    figures = settings.alternate(PROXIES, measure)
    yield Row(f"`record`: CPU per streamed event, {streams} streams", "µs", figures, Goal(1.1, "nginx"), Goal(0.9, "nginx"))


def cpu_per_request(settings: Settings) -> Iterator[Row]:
    requests = settings.size(64_000, 1280)

    def measure(name: str) -> float:
        with passage(name, 0, 0, requests, requests) as through:
            h2load(through.server, chat_request(PROMPT_BYTES, 1), 64, requests)
        return through.cpu_s * 1e6 / requests

    figures = settings.alternate(PROXIES, measure)
    yield Row("`record`: CPU per request, 8 KB prompt", "µs", figures, Goal(1.5, "nginx"), Goal(1, "nginx"))


def memory_per_stream(settings: Settings) -> Iterator[Row]:
    streams, tokens = settings.size(8000, 800), settings.size(8, 3)

    def measure(name: str) -> float:
        with passage(name, 50, 500, streams, streams * tokens) as through:
            # All at once they would overflow the listen queue, and some would come seconds late.
            h2load(through.server, chat_request(PROMPT_BYTES, tokens), streams, streams, "-r", 50, "--rate-period", "10ms")
        assert through.all_overlapped, f"{name} never held all {streams} streams at once"
        return through.grown_kib / streams

    figures = settings.alternate(PROXIES, measure)
    yield Row(f"`record`: memory per stream, {streams:,} streams", "KiB", figures, Goal(1.5, "nginx"), Goal(1, "HAProxy"))


def added_latency(settings: Settings) -> Iterator[Row]:
    # The recorder reuses no connection until it has seen, for 250 ms, that the server keeps one open.
    requests, warm_up = settings.size(15_000, 600), settings.size(5000, 200)

    def measure(name: str) -> tuple[float, float]:
        with passage(name, 0, 0, requests, requests) as through:
            latencies_us = h2load_latencies_us(through.server, chat_request(PROMPT_BYTES, 1), requests)[warm_up:]
        return p99(latencies_us), float(np.median(latencies_us))

    results = settings.alternate([*PROXIES, DIRECT], measure)
    direct = results.pop(DIRECT)
    added = {name: list(np.subtract(rounds, direct)) for name, rounds in results.items()}
    yield Row("`record`: added latency, p99", "µs", each(added, lambda pair: pair[0]), Goal(1.5, "nginx"), Goal(1, "nginx"))
    yield Row("`record`: added latency, p50", "µs", each(added, lambda pair: pair[1]))


def neighbours_gap(settings: Settings) -> Iterator[Row]:
    streams, gap_ms, seconds, large_per_second = 20, 5, settings.size(3, 1), 40
    tokens, large_requests, large = seconds * 1000 // gap_ms, seconds * large_per_second, chat_request(1_000_000, 1)

    def measure(name: str) -> float:
        work = streams + large_requests, streams * tokens + large_requests
        with passage(name, 0, gap_ms, *work) as through, ThreadPoolExecutor() as pool:
            sending = pool.submit(h2load, through.server, large, 1, large_requests, "--rps", large_per_second)
            gaps_ms = token_gaps_ms(through.server, streams, tokens, gap_ms)
            sending.result()
        return p99(gaps_ms)

    figures = settings.alternate([*PROXIES, DIRECT], measure)
    work = f"`record`: other streams' p99 gap ({gap_ms} ms at the server) beside {large_per_second} prompts of 1 MB a second"
    yield Row(work, "ms", figures, Goal(1.5, "nginx"), Goal(1, "nginx"))
    yield Row(f"`record`: the part of that gap beyond {gap_ms} ms", "ms", each(figures, lambda p99_ms: p99_ms - gap_ms))


def token_gaps_ms(server: Server, streams: int, tokens: int, gap_ms: int) -> list[float]:
    """Times tokens by the kernel's stamps, so that Python's own delays are no part of the gaps."""
    body = chat_request(PROMPT_BYTES, tokens)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: m\r\ncontent-length: {len(body)}\r\n\r\n"
    reads: dict[socket.socket, list[tuple[bytes, bytes]]] = {}
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for _ in range(streams):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            connection.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
            connection.sendall(head.encode() + body)
            selector.register(connection, selectors.EVENT_READ, connection)
            reads[connection] = []
            # Spreads the streams over one gap, so that a stall at any moment meets a token.
            time.sleep(gap_ms / 1000 / streams)
        while selector.get_map():
            ready = selector.select(10)
            assert ready, "a stream stalled"
            for key, _ in ready:
                data, stamps, _, _ = key.data.recvmsg(1 << 16, 64)
                assert data, "a stream was cut"
                reads[key.data].append((data, stamps[0][2]))
                if b"[DONE]" in data:
                    selector.unregister(key.data)
    gaps_ms: list[float] = []
    for stream in reads.values():
        times_ns = [stamp_ns(stamp) for data, stamp in stream for _ in range(data.count(b'{"content":" '))]
        gaps_ms.extend(np.diff(times_ns) / 1e6)
    assert len(gaps_ms) >= 0.99 * streams * (tokens - 1), "tokens are missing"
    return gaps_ms


def stamp_ns(timespec: bytes) -> int:
    seconds, nanoseconds = struct.unpack("qq", timespec)
    return int(seconds * 10**9 + nanoseconds)


def parquet_per_request(settings: Settings) -> Iterator[Row]:
    """The client is a replay, since h2load repeats one prompt, whose hashes would compress to nothing."""
    requests, input_tokens, output_tokens = settings.size(1000, 100), 1300, 200
    with fake_server(50, 5) as upstream, scratch() as folder:
        trace, out = Trace.even(requests, 1, input_tokens, output_tokens).write(folder), folder / "run.parquet"
        with proxy(OURS, upstream, folder / "recording") as server:
            run([TAILGATE, "replay", trace, "--target", server.url, "--out", out, "--concurrency", 200]).expect(0, UNTRUSTED)
        Served.by(upstream).expect(requests, requests * output_tokens)
        [recorded] = query(f"select count(*) from '{folder}/recording/*.parquet' where class != 'tailgate-preflight'")
        assert recorded == (requests,)
        for command, files in {"record": list(folder.glob("recording/*.parquet")), "replay": [out]}.items():
            work = f"`{command}`: Parquet per request, {input_tokens:,} unshared tokens (8 KB) in and {output_tokens} out"
            yield Row(work, "bytes", {OURS: [sum(file.stat().st_size for file in files) / requests]})
