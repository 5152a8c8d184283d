"""Runs each load generator on the same work, and checks that it did all of it."""

import json
import selectors
import socket
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peer_tools
from harness import TAILGATE, Server
from metering import Cost, Integers, Served, fake_server, p99, query, run, run_many_processes, scratch
from results import OURS
from workloads import BLOCK_TOKENS, Trace, chat_request

AIPERF = "AIPerf"
TTFT_MS = 50
UNTRUSTED = 3
# When each request was sent, on any clock, and the TTFT in milliseconds that the tool reports for it.
Timings = list[tuple[float, float]]


@dataclass(frozen=True)
class Work:
    trace: Trace
    gap_ms: int
    # A closed loop, in place of the trace's times.
    concurrency: int | None = None


@dataclass
class Outcome:
    work: Work
    cost: Cost
    served: Served
    timings: Timings

    def cpu_per_event_us(self) -> float:
        return self.cost.cpu_s * 1e6 / self.work.trace.total("output_length")

    def first_request_ms(self) -> float:
        return float(self.served.arrival_ns[0] - self.cost.started_ns) / 1e6

    def schedule_error_ms(self) -> float:
        """The server cannot know when a run began, so the most punctual request counts as on time."""
        due_ms = np.sort([row["timestamp"] for row in self.work.trace.rows])
        late_ms = (self.served.arrival_ns - self.served.arrival_ns[0]) / 1e6 - due_ms
        return p99(late_ms - late_ms.min())

    def ttft_error_ms(self) -> float:
        """Requests are paired in the order of sending. A mix-up costs little, as all true TTFTs are alike."""
        true_ms = (self.served.first_token_ns - self.served.arrival_ns) / 1e6
        return p99([ttft_ms for _, ttft_ms in sorted(self.timings)] - true_ms)


def perform(name: str, work: Work) -> Outcome:
    client = {OURS: tailgate, "vllm-rs": vllm_rs, "h2load": h2load_floor, AIPERF: aiperf}[name]
    with fake_server(TTFT_MS, work.gap_ms) as server, scratch() as folder:
        cost, timings = client(work, server, folder)
        served = Served.by(server)
    served.expect(len(work.trace.rows), work.trace.total("output_length"))
    if name == OURS:
        assert served.prompt_tokens.sum() == work.trace.total("input_length")
    assert name == "h2load" or len(timings) == len(work.trace.rows), f"{name} reported {len(timings)} successes"
    return Outcome(work, cost, served, timings)


def tailgate(work: Work, server: Server, folder: Path) -> tuple[Cost, Timings]:
    out, pace = folder / "run.parquet", ["--concurrency", work.concurrency] if work.concurrency else []
    cost = run([TAILGATE, "replay", work.trace.write(folder), "--target", server.url, "--out", out, *pace])
    # A run that was too late to be trusted is still measured: its lateness is the result.
    cost.expect(0, UNTRUSTED)
    return cost, query(f"select epoch_us(arrival) + lag_us, ttft_us / 1e3 from '{out}' where outcome = 'ok'")


def vllm_rs(work: Work, server: Server, folder: Path) -> tuple[Cost, Timings]:
    command = [peer_tools.vllm_rs(), "bench", "serve", "--base-url", server.url, "--model", "m", "--disable-tqdm"]
    command += ["--tokenizer", peer_tools.tokenizer(), "--num-prompts", str(len(work.trace.rows))]
    command += ["--save-result", "--save-detailed", "--result-dir", folder, "--result-filename", "result.json"]
    if work.concurrency:
        # It sends a trace only as token ids to the completions API, so chat needs its own prompts.
        row = work.trace.rows[0]
        command += ["--backend", "openai-chat", "--dataset-name", "random", "--max-concurrency", str(work.concurrency)]
        command += ["--random-input-len", str(row["input_length"]), "--random-output-len", str(row["output_length"])]
    else:
        command += ["--backend", "openai", "--dataset-name", "timed_trace", "--dataset-path", work.trace.write(folder)]
        command += ["--timed-trace-chunk-hash-size", str(BLOCK_TOKENS), "--timed-trace-sec-multiplier", "0.001"]
    cost = run(command).expect(0)
    result = json.loads((folder / "result.json").read_text())
    assert work.concurrency or result["total_input_tokens"] == work.trace.total("input_length")
    requests = zip(result["start_times"], result["ttfts"], result["errors"], strict=True)
    return cost, [(start, ttft_s * 1e3) for start, ttft_s, error in requests if not error]


def aiperf(work: Work, server: Server, folder: Path) -> tuple[Cost, Timings]:
    # The workers that make a trace's prompts load a tokenizer from this cache only, never from a folder.
    tokenizer = peer_tools.cache_tokenizer(folder / "hub")
    command: list[object] = ["env", f"HF_HUB_CACHE={folder}/hub", "HF_HUB_OFFLINE=1", peer_tools.aiperf(), "profile"]
    command += ["--url", server.url, "--model", "m", "--tokenizer", tokenizer]
    command += ["--endpoint-type", "chat", "--streaming", "--use-server-token-count", "--ui-type", "none"]
    command += ["--input-file", work.trace.write(folder), "--custom-dataset-type", "mooncake_trace"]
    command += ["--isl-block-size", str(BLOCK_TOKENS), "--artifact-dir", folder]
    # Without these it probes other ports.
    command += ["--no-gpu-telemetry", "--no-server-metrics"]
    if work.concurrency:
        command += ["--no-fixed-schedule", "--concurrency", str(work.concurrency)]
        command += ["--request-count", str(len(work.trace.rows))]
    else:
        command += ["--fixed-schedule", "--fixed-schedule-auto-offset"]
    cost = run_many_processes(command).expect(0)
    records = map(json.loads, (folder / "profile_export.jsonl").read_text().splitlines())
    return cost, [
        (record["metadata"]["request_start_ns"], record["metrics"]["time_to_first_token"]["value"])
        for record in records
        if not record.get("error")
    ]


def h2load_floor(work: Work, server: Server, _: Path) -> tuple[Cost, Timings]:
    row = work.trace.rows[0]
    body = chat_request(row["input_length"] * 6, row["output_length"])
    return h2load(server, body, work.concurrency or 1, len(work.trace.rows)), []


def h2load(server: Server, body: bytes, connections: int, requests: int, *flags: object) -> Cost:
    with scratch() as folder:
        (folder / "body").write_bytes(body)
        command = [peer_tools.debian("h2load"), "--h1", "-c", connections, "-n", requests, "-d", folder / "body", *flags]
        cost = run([*command, "-H", "content-type: application/json", f"{server.url}/v1/chat/completions"]).expect(0)
    assert f" {requests} succeeded" in cost.output, cost.output
    return cost


def post_each(server: Server, bodies: Iterator[bytes], connections: int) -> None:
    """For bodies that differ, which h2load cannot send. Each connection has one request open at a time."""
    with ExitStack() as stack, selectors.DefaultSelector() as selector:

        def post(connection: socket.socket) -> None:
            if body := next(bodies, None):
                head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: m\r\ncontent-length: %d\r\n\r\n" % len(body)
                connection.sendall(head + body)
            else:
                selector.unregister(connection)

        for _ in range(connections):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(connection, selectors.EVENT_READ, (connection, bytearray()))
            post(connection)
        while selector.get_map():
            ready = selector.select(10)
            assert ready, "a request stalled"
            for key, _ in ready:
                connection, reply = key.data
                data = connection.recv(1 << 16)
                assert data, "a reply was cut"
                reply += data
                if reply.endswith(b"\r\n0\r\n\r\n"):
                    reply.clear()
                    post(connection)


def h2load_latencies_us(server: Server, body: bytes, requests: int, *flags: object) -> Integers:
    with scratch() as folder:
        h2load(server, body, 1, requests, "--log-file", folder / "log", *flags)
        return np.loadtxt(folder / "log", dtype=np.int64, usecols=2)
