"""What the tools are given to do: prompts, traces, and large runs."""

import hashlib
import itertools
import json
import os
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]
from harness import ROOT, TOOLS

MOONCAKE = Path(os.environ.get("TAILGATE_PUBLIC_TRACES", ROOT / "../shared/traces")) / "mooncake-conversation.jsonl"
BLOCK_TOKENS = 512


def prose(size_bytes: int) -> str:
    """Has the line breaks, quotes and accents that a JSON reader cannot skip over in real prompts."""
    words, chance = (ROOT / "src/wire/words.txt").read_text().split(), random.Random(0)
    sentences, length = [], 0
    while length < size_bytes:
        sentence = " ".join(chance.choices(words, k=chance.randint(6, 20))).capitalize()
        form = chance.choices(["{}. ", "{}.\n\n", '"{}," she said. ', "{} — naïvely. "], [12, 4, 2, 1])[0]
        sentences.append(form.format(sentence))
        length += len(sentences[-1].encode())
    return "".join(sentences)


def chat_request(prompt_bytes: int, tokens: int) -> bytes:
    messages = [{"role": "user", "content": prose(prompt_bytes)}]
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps({"model": "m", "messages": messages, "max_tokens": tokens, **streaming}, ensure_ascii=False).encode()


def unshared_requests(prompt_bytes: int, requests: int) -> Iterator[bytes]:
    """Prompts that differ from their first word on, so that nothing which a proxy remembers can help it."""
    before, _, after = chat_request(prompt_bytes, 1).partition(b'"content": "')
    return (b'%s"content": "%d %s' % (before, number, after) for number in range(requests))


def agent_turns(agents: int, turns: int) -> Iterator[bytes]:
    """Agents take turns at reading source code. Each begins with 350 KB of history, and each turn adds 2 KB."""
    code = "".join(path.read_text() for path in sorted(ROOT.glob("src/**/*.rs")))
    chance = random.Random(0)

    def step() -> bytes:
        call_id, start = f"call_{chance.getrandbits(96):024x}", chance.randrange(len(code) - 2000)
        function = {"name": "read", "arguments": json.dumps({"path": f"src/{start}.rs"})}
        reply = {"role": "assistant", "content": "Let me look.", "tool_calls": [{"id": call_id, "function": function}]}
        result = {"role": "tool", "tool_call_id": call_id, "content": code[start : start + 1700]}
        return f", {json.dumps(reply)}, {json.dumps(result)}".encode()

    parameters = {"type": "object", "properties": {"path": {"type": "string", "description": "The file to read."}}}
    tool = {"type": "function", "function": {"name": "read", "description": prose(700), "parameters": parameters}}
    fields = {"model": "m", "max_tokens": 1, "stream": True, "stream_options": {"include_usage": True}, "tools": [tool] * 15}
    histories = []
    for agent in range(agents):
        opening = [{"role": "system", "content": prose(12_000)}, {"role": "user", "content": f"Mend fault {agent}."}]
        history = bytearray(json.dumps({**fields, "messages": opening}).removesuffix("]}").encode())
        while len(history) < 350_000:
            history += step()
        histories.append(history)
    for history in histories * turns:
        history += step()
        yield bytes(history) + b"]}"


@dataclass
class Trace:
    """Rows in Mooncake's form, which tailgate, vllm-rs and AIPerf all read. Times are in milliseconds."""

    rows: list[dict[str, Any]]

    @staticmethod
    def even(requests: int, gap_ms: int, input_tokens: int, output_tokens: int) -> "Trace":
        blocks = -(-input_tokens // BLOCK_TOKENS)
        lengths = {"input_length": input_tokens, "output_length": output_tokens}
        return Trace(
            [
                {"timestamp": row * gap_ms, **lengths, "hash_ids": list(range(row * blocks, (row + 1) * blocks))}
                for row in range(requests)
            ]
        )

    @staticmethod
    def mooncake(requests: int, speed: int) -> "Trace":
        """Its clock ticks every three seconds, and tailgate would spread each tick's requests. A millisecond apart,
        they stay a burst for every client."""
        rows = map(json.loads, MOONCAKE.read_text().splitlines()[:requests])
        ticks = itertools.groupby(rows, lambda row: round(row["timestamp"] / speed))
        return Trace([{**row, "timestamp": ms + place} for ms, burst in ticks for place, row in enumerate(burst)])

    def total(self, field: str) -> int:
        return sum(row[field] for row in self.rows)

    def write(self, folder: Path) -> Path:
        path = folder / "trace.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        return path


def large_run(rows: int, input_tokens: int, output_tokens: int, side: int = 0) -> Path:
    """A run at 1,000 requests a second, with these mean lengths. Sides differ only in their timing's noise."""
    step = 100_000
    parts = (run_rows(first, min(step, rows - first), input_tokens, output_tokens, side) for first in range(0, rows, step))
    return kept(f"{rows}-{input_tokens}-{output_tokens}-{side}.parquet", lambda path: write_parquet(path, parts))


def as_recording(run: Path) -> Path:
    file = pq.ParquetFile(run)
    of_runs = {"lag_us", "wait_us", "planned_input_tokens", "planned_output_tokens", "expected_cached_tokens"}
    columns = [name for name in file.schema_arrow.names if name not in of_runs]
    parts = (file.read_row_group(group, columns) for group in range(file.num_row_groups))
    return kept(f"recording-{run.name}", lambda path: write_parquet(path, parts))


def kept(name: str, write: Callable[[Path], None]) -> Path:
    """Large files take long to make, so each is kept until this file changes."""
    version = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    path = TOOLS / "runs" / f"{version}-{name}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        for stale in set(path.parent.iterdir()) - set(path.parent.glob(f"{version}-*")):
            stale.unlink()
        write(path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)
    return path


def write_parquet(path: Path, parts: Iterator[Any]) -> None:
    first = next(parts)
    with pq.ParquetWriter(path, first.schema, compression="zstd", use_dictionary=False) as writer:
        for part in itertools.chain([first], parts):
            writer.write_table(part)


def large_log(rows: int) -> Path:
    """A gateway's log. Each line was written when its request ended, up to a minute after it arrived."""
    lines = f"""
    select strftime(make_timestamp(1767225600000000 + i * 15000 - (hash(i) % 60000000)::bigint), '%Y-%m-%dT%H:%M:%S.%fZ')
      as timestamp, 'model-' || i % 3 as model, 20 + hash(i, 1) % 4000 as input_tokens, 1 + hash(i, 2) % 400 as output_tokens
    from range({rows}) numbers(i)
    """

    def write(path: Path) -> None:
        duckdb.sql("set enable_progress_bar = false")
        duckdb.sql(f"copy ({lines}) to '{path}' (format csv)")

    return kept(f"{rows}.csv", write)


def agent_trace(rows: int) -> Path:
    """200 sessions take turns, 20 requests a second. Each has 100 turns, and a history of 350 to 450 KB."""
    sessions, turns, opening_blocks, blocks_a_turn = 200, 100, 1400, 4

    def turn_of_all(number: int) -> Any:
        generation, turn = divmod(number, turns)
        blocks = opening_blocks + turn * blocks_a_turn
        longest = (sessions, opening_blocks + turns * blocks_a_turn)
        hashes = np.random.default_rng(generation).integers(0, 2**64, longest, np.uint64)
        # All sessions share a system prompt of 100 blocks.
        hashes[:, :100] = np.arange(1, 101)
        numbers = number * sessions + np.arange(sessions)
        part_bytes = [100 * 256, (opening_blocks - 100) * 256] + [256, 768] * turn
        same = {
            "class": "agent",
            "api": "chat",
            "stream": True,
            "input_tokens": blocks * 64,
            "output_tokens": 64,
            "parts": ["system", "user"] + ["assistant", "user"] * turn,
            "part_bytes": part_bytes,
        }
        return pa.table(
            {
                "id": numbers.astype(np.uint64),
                "arrival": pa.array(1_767_225_600_000_000 + 50_000 * numbers, pa.timestamp("us", "UTC")),
                "prefix_hashes": list(hashes[:, :blocks]),
                "reply_hash": hashes[:, blocks],
            }
            | {name: [value] * sessions for name, value in same.items()}
        )

    return kept(f"{rows}-agents.parquet", lambda path: write_parquet(path, map(turn_of_all, range(rows // sessions))))


def run_rows(first: int, rows: int, mean_input: int, mean_output: int, side: int) -> Any:
    shape, noise = np.random.default_rng([0, first]), np.random.default_rng([1 + side, first])

    def lists(lengths: Any, values: Any) -> Any:
        return pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), values)

    def same(value: object, kind: Any) -> Any:
        return pa.repeat(pa.scalar(value, kind), rows)

    classes = shape.choice(4, rows, p=[0.5, 0.25, 0.15, 0.1])
    # Each class has a system prompt of two blocks, and a block of 256 bytes holds about 64 tokens.
    inputs = (129 + shape.gamma(2, (mean_input - 129) / 2, rows)).astype(np.uint32)
    outputs = (2.5 + shape.gamma(2, (mean_output - 2) / 2, rows)).astype(np.uint32)
    blocks, gap_counts = (inputs.astype(np.int64) + 63) // 64, outputs.astype(np.int64) - 1
    hashes = shape.integers(0, 2**64, blocks.sum(), np.uint64)
    for block in range(2):
        hashes[np.cumsum(blocks) - blocks + block] = 1 + classes * 2 + block
    gaps = (20_000 * noise.lognormal(0, 0.2, gap_counts.sum())).astype(np.uint32)
    gap_starts = np.cumsum(gap_counts) - gap_counts
    ttft = ((40_000 + 50.0 * inputs) * noise.lognormal(0, 0.3, rows)).astype(np.int64)
    arrival = 1_767_225_600_000_000 + 1000 * np.arange(first, first + rows) + shape.integers(0, 1000, rows)
    part_bytes = np.column_stack([np.full(rows, 512), (inputs - 128) * 4]).astype(np.uint32).ravel()
    u32, text, flag = pa.uint32(), pa.string(), pa.bool_()
    return pa.table(
        {
            "id": shape.integers(0, 2**64, rows, np.uint64),
            "arrival": pa.array(arrival, pa.timestamp("us", "UTC")),
            "class": pa.array(["chat", "rag", "agent", "batch"]).take(classes),
            "api": same("chat", text),
            "model": same("m", text),
            "stream": same(True, flag),
            **dict.fromkeys(["input_tokens", "planned_input_tokens"], inputs),
            **dict.fromkeys(["output_tokens", "planned_output_tokens"], outputs),
            **dict.fromkeys(["cached_tokens", "expected_cached_tokens"], same(128, u32)),
            **dict.fromkeys(["input_source", "output_source"], same("usage", text)),
            "outcome": same("ok", text),
            "status": same(200, pa.uint16()),
            "lag_us": noise.integers(20, 200, rows),
            "wait_us": same(0, pa.int64()),
            **dict.fromkeys(["ttft_us", "first_text_us"], ttft),
            "e2e_us": ttft + np.add.reduceat(gaps, gap_starts, dtype=np.int64),
            "gaps_us": lists(gap_counts, gaps),
            "max_gap_us": np.maximum.reduceat(gaps, gap_starts).astype(np.int64),
            "max_tokens": same(4096, u32),
            "parts": same(["system", "user"], pa.list_(text)),
            "part_bytes": lists(np.full(rows, 2), part_bytes),
            "prefix_hashes": lists(blocks, hashes),
            "reply_hash": shape.integers(0, 2**64, rows, np.uint64),
            **dict.fromkeys(["copy", "tools"], same(0, u32)),
            **dict.fromkeys(["warmup", "structured", "reasoning", "server_state"], same(False, flag)),
            **dict.fromkeys(["image_widths", "image_heights"], same([], pa.list_(u32))),
            **dict.fromkeys(["reasoning_tokens", "concurrency", "n", "block_tokens"], same(None, u32)),
            **dict.fromkeys(["reason", "tool_choice"], same(None, text)),
            **dict.fromkeys(["session", "parent_id"], same(None, pa.uint64())),
        }
    )
