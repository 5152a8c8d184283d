#!/usr/bin/env python3
"""Shows that one LLM server is slower than another on a few made-up requests.

Usage: python3 repro.py BASELINE_URL CANDIDATE_URL

It exits with 1 if the loss shows, with 0 if it does not, and with 2 if it cannot tell.
Set TAILGATE_API_KEY if the servers need a key, MODEL to choose a model, and ADAPTER to name an adapter.
EXTRA_BODY may hold a JSON object of further fields for each request.
"""

from __future__ import annotations

import base64
import http.client
import json
import math
import os
import random
import re
import string
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

ROUNDS = 3
TIMEOUT_S = 600
OUTPUT_FIELDS = {"content", "text", "reasoning", "reasoning_content", "thinking", "delta", "response", "text_output"}
OUTPUT_FIELDS |= {"arguments", "partial_json"}


def send(url: str, path: str, body: bytes | None, headers: dict[str, str]) -> http.client.HTTPResponse:
    parts = urlsplit(url if "://" in url else "http://" + url)
    connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = connect(parts.hostname or "", parts.port, timeout=TIMEOUT_S)
    key = os.environ.get("TAILGATE_API_KEY")
    if key:
        headers = {"Authorization": "Bearer " + key, **headers}
    prefix = re.sub(r"(/v1)?/*$", "", parts.path)
    connection.request("GET" if body is None else "POST", prefix + path, body, headers)
    return connection.getresponse()


def models_of(url: str) -> list[str]:
    if "MODEL" in os.environ:
        return [os.environ["MODEL"]]
    reply = send(url, "/v1/models", None, {})
    if reply.status != 200:
        raise OSError(f"the list of models gave HTTP {reply.status}; set MODEL or TAILGATE_API_KEY")
    return [model["id"] for model in json.load(reply)["data"]]


class Wording:
    """New words for each round, so that no server has them in its cache. Shared prefixes stay shared."""

    def __init__(self, words: list[str], models: list[str]) -> None:
        shuffled = random.sample(words, len(words))
        self.words = {word: shuffled[index] for index, word in enumerate(words)}
        self.names: dict[str, str] = {}
        self.models = models

    def of_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.of_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.of_json(item) for item in value]
        if isinstance(value, str) and len(value.split()) > 2 and all(w in self.words for w in value.split()[:-1]):
            return re.sub(r"\S+", lambda word: self.words.get(word[0], word[0]), value)
        return value

    def with_names(self, text: bytes) -> bytes:
        def model(match: re.Match[bytes]) -> bytes:
            return self.models[min(int(match[1]), len(self.models) - 1)].encode()

        adapter = os.environ.get("ADAPTER", "adapter").encode()
        return re.sub(rb"LISTED_MODEL_(\d+)", model, text).replace(b"ADAPTER_NAME", adapter)

    def body_of(self, request: dict[str, Any]) -> bytes:
        if request["json"] is None:
            return self.with_names(base64.b64decode(request["base64"]))
        extra = json.loads(os.environ.get("EXTRA_BODY", "{}"))
        fields = {**self.of_json(request["json"]), **extra}
        text = json.dumps({name: value for name, value in fields.items() if value is not None})
        name = request["made_up_name"]
        if name:
            letters = "".join(random.choices(string.ascii_lowercase, k=len(name) - 1))
            text = text.replace(name, self.names.setdefault(name, name[0] + letters))
        return self.with_names(text.encode())


def has_output(event: Any) -> bool:
    if isinstance(event, list):
        return any(has_output(item) for item in event)
    if not isinstance(event, dict):
        return False
    is_text = any(isinstance(event.get(field), str) and event[field] for field in OUTPUT_FIELDS)
    return is_text or any(has_output(item) for item in event.values())


def measure(url: str, request: dict[str, Any], path: str, body: bytes, start: float) -> dict[str, float]:
    """One request's times in milliseconds, and whether it failed."""
    due = start + request["at_s"]
    time.sleep(max(0.0, due - time.monotonic()))
    headers = {"Content-Type": request["content_type"]}
    if "gzip" in (request["accept_encoding"] or ""):
        headers["Accept-Encoding"] = "gzip"
    if path.endswith("/messages"):
        headers["anthropic-version"] = "2023-06-01"
    began = time.monotonic()
    outputs, rest = [], b""
    try:
        reply = send(url, path, body, headers)
        failed = reply.status != 200
        unzip = zlib.decompressobj(31) if reply.getheader("Content-Encoding") == "gzip" else None
        while chunk := reply.read1(65536):
            *lines, rest = (rest + (unzip.decompress(chunk) if unzip else chunk)).split(b"\n")
            for line in lines:
                text = re.sub(rb"^data:\s*", b"", line).strip()
                if text.startswith(b"{") and text.endswith(b"}"):
                    event = json.loads(text)
                    failed = failed or bool(event.get("error"))
                    if has_output(event):
                        outputs.append(time.monotonic())
    except (ConnectionResetError, http.client.HTTPException):
        failed = True
    if failed:
        return {"error_rate": 1}
    ended = time.monotonic()
    times = [*outputs, ended]
    seconds = {
        "ttft": times[0] - began,
        "tpot": (ended - times[0]) / max(1, request["output_tokens"] - 1),
        "e2e": ended - began,
        "stall": max(times[index] - times[max(0, index - 1)] for index in range(len(times))),
    }
    return {"error_rate": 0, **{metric: value * 1e3 for metric, value in seconds.items()}}


def run(url: str, requests: list[dict[str, Any]], wording: Wording) -> list[dict[str, float]]:
    paths = [wording.with_names(request["path"].encode()).decode() for request in requests]
    bodies = [wording.body_of(request) for request in requests]
    start = time.monotonic() + 0.05
    with ThreadPoolExecutor(max(1, len(requests))) as pool:
        return list(pool.map(measure, [url] * len(requests), requests, paths, bodies, [start] * len(requests)))


def judge(pairs: list[tuple[float, float]], test: dict[str, Any]) -> tuple[float, float, bool]:
    """Both sides' figures over the requests that lost most, and whether they show the loss."""

    def mean(some: list[tuple[float, float]]) -> tuple[float, float]:
        return sum(pair[0] for pair in some) / len(some), sum(pair[1] for pair in some) / len(some)

    if test["metric"] == "error_rate":
        before, after = mean(pairs)
        return before, after, after > before
    pairs = sorted(pairs, key=lambda pair: pair[0] - pair[1])
    worst = math.ceil(test["worst_share"] * len(pairs))
    before, after = mean(pairs[:worst])
    # By chance some requests are slower, and as many are quicker by as much.
    slow, quick = mean(pairs[-worst:])
    least_ms = max(test["least_added_ms"], 2 * (slow - quick))
    return before, after, after > before * test["least_ratio"] and after - before > least_ms


def compare(urls: list[str], case: dict[str, Any]) -> bool:
    metric = case["test"]["metric"]
    unit = "" if metric == "error_rate" else " ms"
    models = [models_of(url) for url in urls]
    shown = 0
    for number in range(ROUNDS):
        results: list[list[dict[str, float]]] = [[], []]
        for side in (0, 1) if number % 2 == 0 else (1, 0):
            requests = case["sides"][side % len(case["sides"])]
            wording = Wording(case["words"].split(), models[side])
            run(urls[side], requests["history"], wording)
            results[side] = run(urls[side], requests["measured"], wording)
        both = [(before, results[1][index]) for index, before in enumerate(results[0])]
        pairs = [(before[metric], after[metric]) for before, after in both if metric in before and metric in after]
        if not pairs:
            raise OSError("no request succeeded on both servers")
        before_ms, after_ms, shows = judge(pairs, case["test"])
        if not shows and len(pairs) < len(both):
            raise OSError(f"{len(both) - len(pairs)} of {len(both)} requests failed, and the loss may lie in them")
        print(f"round {number + 1}: {metric} {before_ms:.2f}{unit} on the baseline, {after_ms:.2f}{unit} on the candidate")
        shown += shows
    print(f"The loss shows in {shown} of {ROUNDS} rounds.")
    return shown * 2 > ROUNDS


def main() -> int:
    if len(sys.argv) != 3:
        print(__doc__, file=sys.stderr)
        return 2
    try:
        return int(compare(sys.argv[1:], json.loads(CASE)))
    # Python's own exit code for an error is 1, which would read as a loss.
    except Exception as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


CASE = r"""THE_CASE"""

if __name__ == "__main__":
    sys.exit(main())
