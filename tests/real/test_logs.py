"""Logs that real programs write, each beside our recording of the same traffic."""

import json
import secrets
import shutil
import sys
from pathlib import Path

import pytest
from agents import claude_code, codex
from harness import TAILGATE, dynamo, litellm, model_server, recorder, tailgate
from scripted_server import scripted_server
from support import run, wait_for
from test_agents import count_things, delegate

pytestmark = pytest.mark.isolated

HERE = Path(__file__).parent


def rows(path):
    text = run(TAILGATE, "convert", path, "--sessions", "--format", "jsonl", "--out", "-").stdout
    assert "Zq7" not in text
    return [json.loads(line) for line in text.splitlines()]


def columns(path, *names):
    return sorted([row.get(name) or 0 for name in names] for row in rows(path))


def summary(path):
    return tailgate("report", path)[1]["runs"][0]


def test_litellms_logs_and_opentelemetrys_spans_agree_with_the_recorder(tmp_path):
    key, trace = f"sk-{secrets.token_hex(32)}", tmp_path / "trace"
    shutil.copy(HERE / "litellm_logger.py", tmp_path)
    with model_server() as server, litellm({"small": server}, key, tmp_path / "litellm_logger.py") as gateway:
        with recorder(gateway.url, trace) as proxy:
            run(sys.executable, HERE / "traced_client.py", proxy.url, key, tmp_path / "spans.jsonl")
        wait_for(lambda: len((tmp_path / "payloads.jsonl").read_text().splitlines()) == 12, "LiteLLM's last payload")
    recorded = summary(trace)
    for name in ["payloads.jsonl", "spend.csv", "spans.jsonl"]:
        same = ["input_tokens", "output_tokens", "cached_tokens", "stream", "part_bytes"]
        assert columns(tmp_path / name, *same) == columns(trace, *same), name
        logged = summary(tmp_path / name)
        print(name, logged["rows"], logged["ideal_prefix_reuse"], "recorded", recorded["ideal_prefix_reuse"])
        assert logged["ideal_prefix_reuse"] == pytest.approx(recorded["ideal_prefix_reuse"], abs=0.02)
        assert logged["follow_ups"] == recorded["follow_ups"] == {"requests": 8, "linked": 8}


@pytest.mark.parametrize(
    ("client", "logs", "script"),
    [
        (codex, "codex/sessions", count_things),
        (claude_code, ".claude/projects", count_things),
        (claude_code, ".claude/projects", delegate),
    ],
)
def test_an_agents_session_logs_and_dynamos_trace_agree_with_the_recorder(client, logs, script, tmp_path, monkeypatch):
    trace, logs = tmp_path / "trace", tmp_path / "home" / logs
    (tmp_path / "dynamo").mkdir()
    monkeypatch.setenv("DYN_REQUEST_TRACE", "1")
    monkeypatch.setenv("DYN_REQUEST_TRACE_OUTPUT_PATH", str(tmp_path / "dynamo/requests"))
    with dynamo() as engine:
        with scripted_server(engine.url, script, 20) as server, recorder(server.url, trace) as proxy:
            client(proxy.url, tmp_path / "home", "Delegate Zq7", **({"tools": "Agent,Bash"} if script is delegate else {}))
        recorded = summary(trace)
        wait_for(
            lambda: (
                run(TAILGATE, "convert", tmp_path / "dynamo", "--format", "jsonl", "--out", "-", check=False).stdout.count(
                    "\n"
                )
                == recorded["rows"]
            ),
            "Dynamo's last line",
        )
    tokens = ["input_tokens", "output_tokens"]
    assert columns(tmp_path / "dynamo", *tokens) == columns(trace, *tokens)
    assert columns(logs, *tokens, "cached_tokens", "made_calls") == columns(trace, *tokens, "cached_tokens", "made_calls")
    logged = summary(logs)
    print([each["ideal_prefix_reuse"] for each in (recorded, logged, summary(tmp_path / "dynamo"))])
    print([each["total"]["latency_ms"]["task"]["mean"] for each in (recorded, logged)])
    assert logged["total"]["tasks"]["tasks"] == recorded["total"]["tasks"]["tasks"] == 1
    assert logged["ideal_prefix_reuse"] == pytest.approx(recorded["total"]["cached_share"], abs=0.03)
