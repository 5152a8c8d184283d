"""Sends one workload with tailgate and with `vllm bench serve`, in turn, and prints each run's medians.

Usage: real_agreement.py VLLM TOKENIZER_FOLDER      TAILGATE_MODEL_SERVER should start a vLLM.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import model_server, tailgate

ROUNDS, REQUESTS, INPUT_TOKENS, OUTPUT_TOKENS = 3, 10, 128, 16


def ours(url: str) -> tuple[float, float, float]:
    shape = ["--input-tokens", INPUT_TOKENS, "--output-tokens", OUTPUT_TOKENS, "--requests", REQUESTS]
    run = tailgate("replay", "--target", url, "--api", "completions", "--concurrency", 1, *shape)[1]["runs"][0]
    print(f"  the server counted {run['server']['requests']} requests and {run['server']['output_tokens']} tokens")
    latency = run["total"]["latency_ms"]
    return latency["ttft"]["p50"], latency["tpot"]["p50"], run["total"]["total_input_tokens"] / REQUESTS


def theirs(url: str, vllm: str, tokenizer: str, seed: int) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as folder:
        # A seed for each round, or the server would have its prompts cached from the round before.
        flags = f"--base-url {url} --model smollm2 --backend openai --dataset-name random --seed {seed} --ignore-eos"
        flags += f" --random-input-len {INPUT_TOKENS} --random-output-len {OUTPUT_TOKENS} --num-prompts {REQUESTS}"
        flags += " --max-concurrency 1 --temperature 1 --save-result --result-filename result.json"
        command = [vllm, "bench", "serve", *flags.split(), "--tokenizer", tokenizer, "--result-dir", folder]
        subprocess.run(command, check=True, capture_output=True)
        result = json.loads(Path(folder, "result.json").read_text())
    assert result["completed"] == REQUESTS
    return result["median_ttft_ms"], result["median_tpot_ms"], result["total_input_tokens"] / REQUESTS


def main() -> None:
    vllm, tokenizer = sys.argv[1:]
    with model_server() as server:
        ours(server.url)
        rounds = [(ours(server.url), theirs(server.url, vllm, tokenizer, seed)) for seed in range(1, ROUNDS + 1)]
    for name, runs in zip(["tailgate", "vllm bench serve"], zip(*rounds, strict=True), strict=True):
        for what, values in zip(["TTFT ms", "TPOT ms", "prompt tokens"], zip(*runs, strict=True), strict=True):
            print(f"{name}: {what} {statistics.median(values):.1f} ({', '.join(f'{value:.1f}' for value in values)})")


if __name__ == "__main__":
    main()
