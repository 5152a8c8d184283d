"""`record` beside nginx and HAProxy: each on one thread, in turn, in front of a fresh fake server."""

import selectors
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import peer_tools
from clients import UNTRUSTED, h2load, h2load_latencies_us, post_each
from harness import FILE_LIMIT, TAILGATE, Server, free_port, recorder, serving
from metering import Served, ended_children_cpu_s, fake_server, p99, query, run, running_cpu_s, scratch
from results import BUILDS, OURS, Goal, Row, Settings, each
from workloads import Trace, agent_turns, chat_request, unshared_requests

PROXIES = ["nginx", "HAProxy"]
# Every one of these streams its replies. The first of each proxy has the usual settings.
SETUPS = {
    "nginx": "proxy_request_buffering off;",
    "nginx, whole requests in memory": "proxy_request_buffering on; client_body_buffer_size 1m;",
    "nginx, large buffers": "proxy_request_buffering off; client_body_buffer_size 256k; client_header_buffer_size 16k;",
    "nginx, small buffers": "proxy_request_buffering off; client_body_buffer_size 1k; proxy_buffer_size 1k;"
    " request_pool_size 1k; connection_pool_size 256;",
    "HAProxy": "",
    "HAProxy, large buffers": "tune.bufsize 262144",
    "HAProxy, small buffers": "tune.bufsize 4096",
}
DIRECT = "no proxy"
PROMPT_BYTES = 8000
AGENTS = 40
# Linux's number; Python has no name for it.
SO_TIMESTAMPNS = 35

NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr; worker_rlimit_nofile {files};
events {{ worker_connections {files}; }}
http {{
  access_log off; client_body_temp_path {folder}; proxy_temp_path {folder};
  fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
  keepalive_requests 1000000; client_max_body_size 0; {settings}
  upstream model {{ server 127.0.0.1:{upstream}; keepalive 1024; keepalive_requests 1000000; }}
  server {{
    listen 127.0.0.1:{port} backlog=16384;
    location / {{
      proxy_pass http://model; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_buffering off;
    }}
  }}
}}
"""

# Without http-no-delay, HAProxy lets the kernel hold a stream's events back to fill a packet.
HAPROXY = """
global
  nbthread 1
  maxconn {connections}
  {settings}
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
    if name in BUILDS:
        running = recorder(upstream.url, folder, "--threads", 1, "--admin", port, binary=BUILDS[name])
    elif name.startswith("nginx"):
        config.write_text(NGINX.format(folder=folder, files=files, upstream=upstream.port, port=port, settings=SETUPS[name]))
        running = serving([peer_tools.debian("nginx"), "-e", "stderr", "-c", config], port)
    else:
        config.write_text(
            HAPROXY.format(connections=files // 2 - 100, upstream=upstream.port, port=port, settings=SETUPS[name])
        )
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
        if name in BUILDS:
            whole = "outcome = 'ok' and len(prefix_hashes) > 0 and len(gaps_us) = output_tokens - 1"
            [recorded] = query(f"select count(*), sum(output_tokens) from '{folder}/*.parquet' where {whole}")
            assert recorded == (requests, tokens), f"recorded {recorded} requests and tokens, not {requests, tokens}"


def beside_the_cheapest(settings: Settings, measure: Callable[[str], float]) -> dict[str, list[float]]:
    """Measures every set-up, and lets the cheapest of each proxy stand for it."""
    figures = settings.alternate([*BUILDS, *SETUPS], measure)
    print({name: round(median(rounds), 1) for name, rounds in figures.items()}, file=sys.stderr)
    cheapest = {own: min((figures[name] for name in figures if name.startswith(own)), key=median) for own in PROXIES}
    return {build: figures[build] for build in BUILDS} | cheapest


def cpu_per_event(settings: Settings) -> Iterator[Row]:
    streams, tokens = 500, settings.size(200, 30)

    def measure(name: str) -> float:
        with passage(name, 50, 20, streams, streams * tokens) as through:
            h2load(through.server, chat_request(PROMPT_BYTES, tokens), streams, streams)
        return through.cpu_s * 1e6 / (streams * tokens)

    figures = beside_the_cheapest(settings, measure)
    yield Row(f"`record`: CPU per streamed event, {streams} streams", "µs", figures, Goal(1, "nginx"), Goal(0.9, "nginx"))


def cpu_of_requests(settings: Settings, requests: int, send: Callable[[Server], object]) -> dict[str, list[float]]:
    def measure(name: str) -> float:
        with passage(name, 0, 0, requests, requests) as through:
            send(through.server)
        return through.cpu_s * 1e6 / requests

    return beside_the_cheapest(settings, measure)


def cpu_per_request(settings: Settings) -> Iterator[Row]:
    few, many = settings.size(20_000, 640), settings.size(64_000, 1280)
    goals = Goal(1.3, "nginx"), Goal(1, "nginx")
    for requests in few, many:
        send = partial(h2load, body=chat_request(PROMPT_BYTES, 1), connections=64, requests=requests)
        work = f"`record`: CPU per request, one 8 KB prompt {requests:,} times"
        yield Row(work, "µs", cpu_of_requests(settings, requests, send), *goals)
    figures = cpu_of_requests(settings, few, lambda server: post_each(server, unshared_requests(PROMPT_BYTES, few), 64))
    yield Row(f"`record`: CPU per request, {few:,} different prompts of 8 KB", "µs", figures, *goals)


def cpu_per_long_request(settings: Settings) -> Iterator[Row]:
    turns = settings.size(50, 3)
    requests = AGENTS * turns
    figures = cpu_of_requests(settings, requests, lambda server: post_each(server, agent_turns(AGENTS, turns), 4))
    work = f"`record`: CPU per request, {AGENTS} agents with 400 KB histories, {turns} turns each"
    yield Row(work, "µs", figures, Goal(2, "nginx"), Goal(1.3, "nginx"))
    figures = cpu_of_requests(settings, requests, lambda server: post_each(server, unshared_requests(400_000, requests), 1))
    yield Row("`record`: CPU per request, 400 KB prompts that share nothing", "µs", figures)


def memory_per_stream(settings: Settings) -> Iterator[Row]:
    streams, tokens = settings.size(8000, 800), settings.size(8, 3)

    def measure(name: str, ramp: list[object]) -> float:
        with passage(name, 50, 500, streams, streams * tokens) as through:
            h2load(through.server, chat_request(PROMPT_BYTES, tokens), streams, streams, *ramp)
        assert through.all_overlapped, f"{name} never held all {streams} streams at once"
        return through.grown_kib / streams

    ramps: dict[str, list[object]] = {"at once": [], "at 5,000 a second": ["-r", 50, "--rate-period", "10ms"]}
    for how, ramp in ramps.items():
        figures = beside_the_cheapest(settings, partial(measure, ramp=ramp))
        yield Row(f"`record`: memory per stream, {streams:,} opened {how}", "KiB", figures, Goal(1.5, "nginx"))


def added_latency(settings: Settings) -> Iterator[Row]:
    # The recorder reuses no connection until it has seen, for 250 ms, that the server keeps one open.
    requests, warm_up = settings.size(15_000, 600), settings.size(5000, 200)

    def measure(name: str) -> tuple[float, float]:
        with passage(name, 0, 0, requests, requests) as through:
            latencies_us = h2load_latencies_us(through.server, chat_request(PROMPT_BYTES, 1), requests)[warm_up:]
        return p99(latencies_us), float(np.median(latencies_us))

    results = settings.alternate([*BUILDS, *PROXIES, DIRECT], measure)
    direct = results.pop(DIRECT)
    added = {name: list(np.subtract(rounds, direct)) for name, rounds in results.items()}
    yield Row("`record`: added latency, p99", "µs", each(added, lambda pair: pair[0]), Goal(1.5, "nginx"), Goal(1, "nginx"))
    yield Row("`record`: added latency, p50", "µs", each(added, lambda pair: pair[1]))


def latency_with_mirrors(settings: Settings) -> Iterator[Row]:
    """At a fixed rate, since mirrors that share the cores would otherwise slow the client itself."""
    requests, warm_up, rate = settings.size(6000, 600), settings.size(1000, 200), 500
    plain = "without mirrors"

    def measure(name: str) -> tuple[float, float]:
        with ExitStack() as stack:
            server, folder = stack.enter_context(fake_server(0, 0)), stack.enter_context(scratch())
            flags: list[object] = ["--threads", 1]
            if name == OURS:
                flags += ["--mirror-out", folder / "mirrors"]
                for side in "baseline", "candidate":
                    flags += ["--mirror", f"{side}={stack.enter_context(fake_server(0, 0)).url}"]
            if name != DIRECT:
                server = stack.enter_context(
                    recorder(server.url, folder / "trace", *flags, binary=BUILDS.get(name, TAILGATE))
                )
            latencies_us = h2load_latencies_us(server, chat_request(PROMPT_BYTES, 1), requests, "--rps", rate)[warm_up:]
        return p99(latencies_us), float(np.median(latencies_us))

    results = settings.alternate([OURS, plain, *list(BUILDS)[1:], DIRECT], measure)
    direct = results.pop(DIRECT)
    added = {name: list(np.subtract(rounds, direct)) for name, rounds in results.items()}
    work = f"`record` with two mirrors of all {rate} requests a second: added latency"
    yield Row(f"{work}, p99", "µs", each(added, lambda pair: pair[0]), Goal(1.1, plain))
    yield Row(f"{work}, p50", "µs", each(added, lambda pair: pair[1]), Goal(1.1, plain))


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

    figures = settings.alternate([*BUILDS, *PROXIES, DIRECT], measure)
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


def storage_per_turn(settings: Settings) -> Iterator[Row]:
    for turns in settings.size(10, 2), settings.size(50, 3):
        requests = AGENTS * turns
        with fake_server(0, 0) as upstream, scratch() as folder:
            with proxy(OURS, upstream, folder) as server:
                post_each(server, agent_turns(AGENTS, turns), 1)
                # A row is written within a second, and the header is a line too.
                time.sleep(1)
                [journal] = [path.read_bytes() for path in folder.glob(".*.journal")]
                assert journal.count(b"\n") == requests + 1
            parquet_bytes = sum(file.stat().st_size for file in folder.glob("*.parquet"))
        work = f"per request, {AGENTS} agents with histories of 350 KB and more, {turns} turns each"
        yield Row(f"`record`: Parquet {work}", "bytes", {OURS: [parquet_bytes / requests]}, Goal(3000), Goal(1000))
        yield Row(f"`record`: journal {work}", "bytes", {OURS: [len(journal) / requests]})
