"""Two real agents, the Codex CLI and Claude Code, recorded and then replayed on Dynamo and on llama.cpp."""

import json
import runpy

import duckdb
import pytest
from agents import claude_code, codex
from harness import ROOT, TAILGATE, dynamo, model_server, recorder, tailgate
from scripted_server import scripted_server
from support import run

pytestmark = pytest.mark.isolated

CLIENTS = [codex, claude_code]
RESULTS_IN_A_TASK = 5


def shell(tools, number):
    command = f"sleep 0.{number + 1}; seq 1 {20 * (number + 1)} # Zq7Argument"
    has_bash = any(tool.get("name") == "Bash" for tool in tools)
    return ("Bash", {"command": command}) if has_bash else ("exec_command", {"cmd": command})


def count_things(messages, tools):
    """One call in each reply, but two in the second."""
    results = sum(message["role"] == "tool" for message in messages)
    calls = 0 if results >= RESULTS_IN_A_TASK else 2 if results == 1 else 1
    return [shell(tools, results + place) for place in range(calls)]


def record(client, engine, folder, tasks, tokens):
    """Gives the figures of the recording, after checking that nothing private is in it."""
    with scripted_server(engine.url, count_things, tokens) as server, recorder(server.url, folder / "trace") as proxy:
        for task in range(tasks):
            client(proxy.url, folder / "home", f"Count to {task}")
    stored = run(TAILGATE, "convert", folder / "trace", "--sessions", "--format", "jsonl", "--out", "-").stdout
    private = {"Zq7Argument", "Bash", "exec_command"}
    for request in server.seen:
        private |= {call_id for call_id, *_ in request["calls"]}
        private |= {value for name, value in request["headers"].items() if name.endswith("session-id")}
    assert len(private) == 3 + tasks * (RESULTS_IN_A_TASK + 1)
    summary = tailgate("report", folder / "trace")[1]["runs"][0]
    assert not [word for word in private if word in stored + json.dumps(summary)]
    assert summary["follow_ups"] == {"requests": 4 * tasks, "linked": 4 * tasks}
    assert summary["total"]["tasks"]["tasks"] == tasks
    return summary["total"]


def replay(folder, engine, *flags):
    summary = tailgate(
        "replay", folder / "trace", "--target", engine.url, "--out", folder / "run.parquet", "--force", *flags
    )
    summary = summary[1]["runs"][0]
    assert not [what for what in summary["manifest"]["replay"]["not_reproduced"] if what.startswith("tool")]
    return summary["total"]


def task_ms(total):
    return total["latency_ms"]["task"]["mean"]


def assert_same_work(recorded, replayed):
    for name, total in [("recorded", recorded), ("replayed", replayed)]:
        print(name, total["total_input_tokens"], total["total_output_tokens"], total["cached_share"], task_ms(total))
    assert replayed["total_input_tokens"] == pytest.approx(recorded["total_input_tokens"], rel=0.01)
    assert replayed["total_output_tokens"] == pytest.approx(recorded["total_output_tokens"], rel=0.01)
    assert replayed["cached_share"] == pytest.approx(recorded["cached_share"], abs=0.02)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_replay_on_dynamo_has_the_real_agents_tokens_and_cache_hits_in_each_api(client, tmp_path):
    with dynamo("--speedup-ratio", 0.5) as usual, dynamo("--speedup-ratio", 0.25) as slower:
        recorded = record(client, usual, tmp_path / "usual", tasks=3, tokens=40)
        met_by_the_client = record(client, slower, tmp_path / "slower", tasks=3, tokens=40)
        # First in the client's own API, and then across APIs.
        replayed = replay(tmp_path / "usual", usual)
        assert_same_work(recorded, replayed)
        assert_same_work(recorded, replay(tmp_path / "usual", usual, "--api", "chat"))
        on_the_slower = replay(tmp_path / "usual", slower)
    real_loss, shown_loss = task_ms(met_by_the_client) - task_ms(recorded), task_ms(on_the_slower) - task_ms(replayed)
    print("task", task_ms(recorded), task_ms(replayed), "loss", real_loss, shown_loss)
    # Times are only printed, since a busy machine slows the real client and its tools.
    assert on_the_slower["tasks"]["tasks"] == 3


@pytest.mark.parametrize("client", CLIENTS)
def test_a_replay_on_llama_cpp_has_the_real_agents_tokens_and_cache_hits(client, tmp_path):
    template = runpy.run_path(str(ROOT / "scripts/make_dynamo_model.py"))["TEMPLATE"]
    with model_server("--chat-template", template, "--parallel", 1, "--ctx-size", 8192) as engine:
        recorded = record(client, engine, tmp_path, tasks=1, tokens=24)
        assert_same_work(recorded, replay(tmp_path, engine, "--api", "chat"))


def delegate(messages, tools):
    """The main agent starts two sub-agents, each of which runs one command."""
    asked = " ".join(message["content"] for message in messages if message["role"] == "user")
    if any(message["role"] == "tool" for message in messages):
        return []
    if "Delegate" not in asked:
        return [shell(tools, 3 if "far" in asked else 0)]
    job = {"description": "Count", "subagent_type": "general-purpose", "run_in_background": False}
    return [("Agent", job | {"prompt": f"Count {how}"}) for how in ["a little", "far"]]


def test_claude_codes_sub_agents_fan_out_and_join(tmp_path):
    with dynamo() as engine:
        with scripted_server(engine.url, delegate, 20) as server, recorder(server.url, tmp_path / "trace") as proxy:
            claude_code(proxy.url, tmp_path / "home", "Delegate", tools="Bash,Agent")
        replayed = replay(tmp_path, engine)
    run(TAILGATE, "convert", tmp_path / "trace", "--sessions", "--out", tmp_path / "linked.parquet")
    children = f"select count(*) as n from '{tmp_path}/linked.parquet' where parent_id is not null group by parent_id"
    assert duckdb.sql(f"{children} order by n").fetchall() == [(1,), (1,), (3,)]
    assert (replayed["tasks"]["tasks"], replayed["tasks"]["turns_per_task"]["max"]) == (1, 6)
    due = (
        "select max(epoch_us(arrival)) filter (agent_hash is null), max(epoch_us(arrival) + e2e_us) filter (agent_hash > 0)"
    )
    [(last_turn_due, sub_agents_ended)] = duckdb.sql(f"{due} from '{tmp_path}/run.parquet'").fetchall()
    assert last_turn_due >= sub_agents_ended
