"""Runs `tailgate check` on twins and on degraded servers that we did not write, and prints each verdict.

Usage: real_verdicts.py llama [TIMES], or inside scripts/isolated.sh: real_verdicts.py dynamo [AT_ONCE]
"""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import TAILGATE, Server, dynamo, model_server, tailgate

# The fewest requests that can be judged, kept short so that many checks take minutes.
SERIAL_TRACE = "time_s,input_tokens,output_tokens\n" + "".join(f"{second},{34 + second % 5},3\n" for second in range(20))
AN_HOUR = """
requests = 18000
rate = 5
[[class]]
name = "chat"
weight = 6
prefix_tokens = 1500
turns = 2
input_tokens = { median = 100, sigma = 0.7 }
output_tokens = { median = 100, sigma = 0.6 }
[[class]]
name = "rag"
weight = 4
input_tokens = { median = 1200, sigma = 0.5 }
output_tokens = { median = 80, sigma = 0.5 }
[[class]]
name = "rare"
weight = 0.3
input_tokens = { median = 600, sigma = 0.5 }
output_tokens = { median = 30, sigma = 0.5 }
"""
USUAL_WORKER = ["--max-num-seqs", "24"]
DEGRADED_WORKERS = {
    "40% slower": ["--speedup-ratio", "0.714"],
    "decode 20% slower": ["--decode-speedup-ratio", "0.833"],
    "no prefix cache": ["--no-enable-prefix-caching"],
    "batches of 256 tokens": ["--max-num-batched-tokens", "256"],
    "15 running requests in place of 24": ["--max-num-seqs", "15"],
}
TWINS = 10


def check(name: str, trace: Path, baseline: Server, candidate: Server, *flags: object) -> None:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as out:
        report = tailgate("check", trace, "--baseline", baseline.url, "--candidate", candidate.url, "--out", out, *flags)[1]
    why = "".join(f"; {found['summary']}" for found in report["explanations"][:1])
    print(f"| {name} | {report['verdict']} | {time.monotonic() - began:.0f} s | {report['headline']}{why} |", flush=True)


def on_llama(folder: Path, times: int = 10) -> None:
    trace = folder / "trace.csv"
    trace.write_text(SERIAL_TRACE)
    with model_server() as baseline:
        for name, flags in (("twin", []), ("slower", ["--no-cache-prompt", "--ubatch-size", "16"])):
            with model_server(*flags) as candidate:
                for _ in range(times):
                    check(name, trace, baseline, candidate, "--concurrency", 1)


def on_dynamo(folder: Path, at_once: int = 1) -> None:
    (folder / "hour.toml").write_text(AN_HOUR)

    def one(seed: int, name: str) -> None:
        trace = folder / f"{seed}.parquet"
        made = [TAILGATE, "synth", str(folder / "hour.toml"), "--seed", str(seed), "--out", str(trace)]
        subprocess.run(made, check=True, capture_output=True)
        with dynamo(*USUAL_WORKER) as baseline, dynamo(*USUAL_WORKER, *DEGRADED_WORKERS.get(name, [])) as candidate:
            check(name, trace, baseline, candidate, "--budget", "4m")

    names = [*DEGRADED_WORKERS, *["twin"] * TWINS]
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(one, range(len(names)), names))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"llama": on_llama, "dynamo": on_dynamo}[sys.argv[1]](Path(scratch), *map(int, sys.argv[2:]))
