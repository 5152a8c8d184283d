"""Several processes as one: the shards of a replay, and recorders behind the example proxies."""

import secrets
import shutil
import socket
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import datetime

import duckdb
import pytest
from harness import TAILGATE, free_port, program, recorder, sim, tailgate
from support import EXAMPLES, chat, envoy, metric, nginx, open_stream, run, time_from_now, user, wait_for

REQUESTS = 120
QUICK = ("--step", "1ms", "--step-per-request", 0, "--prefill-per-token", "1us")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One trace and one salt, replayed on a new server by one process and on another by three."""
    folder = tmp_path_factory.mktemp("shards")
    trace = folder / "trace.parquet"
    run(TAILGATE, "synth", EXAMPLES / "mixtures/chat.toml", "--requests", REQUESTS, "--rate", 20, "--out", trace)
    replay = ("replay", trace, "--salt", "fleet", "--max-gap", "50ms")
    with sim(*QUICK) as server:
        tailgate(*replay, "--target", server.url, "--out", folder / "whole.parquet")
    with sim(*QUICK) as server, ThreadPoolExecutor() as pool:
        start = time_from_now(5)
        flags = ("--target", server.url, "--out", f"{folder}/shards/", "--start-at", start)
        list(pool.map(lambda index: tailgate(*replay, *flags, "--shard", f"{index}/3"), range(3)))
    return folder / "whole.parquet", folder / "shards", datetime.fromisoformat(start)


def shard_caveats(report):
    return " ".join(caveat["message"] for caveat in report["caveats"] if caveat["kind"] == "shards")


def test_three_shards_give_the_rows_schedule_and_cache_share_of_one_process(runs):
    whole, shards, start = runs
    assert sorted(path.name for path in shards.iterdir()) == [f"shard-{index}-of-3.parquet" for index in range(3)]
    sizes = duckdb.sql(f"select shard, shards, count(*) from '{shards}/*.parquet' group by all order by all").fetchall()
    assert [size[:2] for size in sizes] == [(0, 3), (1, 3), (2, 3)]

    # A turn's wait for its parent depends on the server; the schedule is what is left.
    scheduled = "epoch_us(arrival) - wait_us"
    same = "id, copy, class, outcome, planned_input_tokens, planned_output_tokens, input_tokens, output_tokens"
    one, three = (
        duckdb.sql(f"select {scheduled} - min({scheduled}) over (), {same} from '{path}' order by id, copy").fetchall()
        for path in (whole, shards / "*.parquet")
    )
    assert len(one) == REQUESTS and [row[1:] for row in one] == [row[1:] for row in three]
    drift_us = max(abs(ours[0] - theirs[0]) for ours, theirs in zip(one, three, strict=True))
    offset_us = duckdb.sql(f"select min({scheduled}) from '{shards}/*.parquet'").fetchall()[0][0] - start.timestamp() * 1e6

    reports = [tailgate("report", path)[1] for path in (whole, shards)]
    assert len(reports[1]["runs"]) == 1 and not shard_caveats(reports[1])
    expected, reported = (
        [report["runs"][0]["audit"][f"{kind}_cached_share"] for report in reports] for kind in ("expected", "reported")
    )
    print(f"{REQUESTS} equal rows, split {[size[2] for size in sizes]}")
    print(f"the schedules differ by at most {drift_us} µs, and the shards' starts {offset_us:.0f} µs from --start-at")
    print(f"cached: one process {reported[0]:.2%}, three {reported[1]:.2%}; expected {expected[0]:.2%}, {expected[1]:.2%}")
    assert drift_us < 1000 and abs(offset_us) < 10_000
    assert reported[0] > 0.3 and reported[1] == pytest.approx(reported[0], abs=0.02)
    assert expected[1] == pytest.approx(expected[0])


@pytest.mark.parametrize("fault", ["missing", "doubled", "late"])
def test_a_faulty_shard_is_named_and_there_is_no_verdict(runs, tmp_path, fault):
    whole, shards, start = runs
    second = shutil.copytree(shards, tmp_path / "shards") / "shard-1-of-3.parquet"
    if fault == "doubled":
        shutil.copy(second, second.with_name("again.parquet"))
    else:
        second.unlink()
    if fault == "late":
        with sim(*QUICK) as server:
            flags = ("--salt", "fleet", "--max-gap", "50ms", "--shard", "1/3", "--start-at", start.isoformat())
            tailgate("replay", whole.with_name("trace.parquet"), "--target", server.url, "--out", second, *flags)
    code, report = tailgate("diff", shards, second.parent)
    print(shard_caveats(report))
    assert code == 3 and "shard 1/3" in shard_caveats(report)


def talk(url, conversations, turns):
    for conversation in range(conversations):
        messages = [{"role": "system", "content": "be brief " * 200}]
        for turn in range(turns):
            messages.append(user(f"question {turn} of conversation {conversation} " * 10))
            messages.append(chat(url, messages, name=f"turn-{turn}"))


def test_three_recorders_behind_nginx_give_one_trace_with_linked_conversations(needs, store, tmp_path):
    conversations, turns, traces, key = 12, 3, "s3://tailgate/traces", tmp_path / "key"
    key.write_text(secrets.token_hex(32))
    with sim() as server:
        with ExitStack() as fleet:
            flags = [("--spool", tmp_path / f"spool-{index}", "--hash-key-file", key) for index in range(3)]
            ports = [fleet.enter_context(recorder(server.url, traces, *own)).port for own in flags]
            talk(fleet.enter_context(nginx(needs("nginx"), tmp_path, ports, server.port)).url, conversations, turns)
        # At this speed a turn is scheduled before its parent can end, so exactly the linked ones wait.
        tailgate("replay", traces, "--target", server.url, "--speed", 10_000, "--out", tmp_path / "run.parquet")

    # nginx takes the recorders in turn, so none of them saw two turns of one conversation.
    for name in store.names(traces):
        classes = tailgate("report", f"{traces}/{name}")[1]["runs"][0]["classes"]
        assert [each["requests"] for each in classes] == [conversations]
    report = tailgate("report", traces)[1]
    [(linked,)] = duckdb.sql(f"select count(*) from '{tmp_path}/run.parquet' where wait_us > 0").fetchall()
    trace = report["runs"][0]
    print(f"{trace['rows']} rows from 3 recorders; {linked} of {conversations * (turns - 1)} follow-ups linked")
    assert trace["rows"] == conversations * turns and trace["manifest"]["key_fingerprint"] and not report["caveats"]
    assert linked == conversations * (turns - 1)


@contextmanager
def front(name, folder, recorder_port, admin_port, server_port):
    path = program(name) or pytest.skip(f"{name} is not on the PATH")
    if name == "nginx":
        started = nginx(path, folder, [recorder_port], server_port)
    else:
        started = envoy(path, folder, recorder_port, admin_port, server_port)
    with started as server:
        yield server


@pytest.mark.parametrize("name", ["nginx", "envoy"])
def test_the_proxy_bypasses_a_draining_recorder(name, tmp_path):
    admin = free_port()
    with (
        sim() as server,
        recorder(server.url, tmp_path / "traces", "--admin", admin) as proxy,
        front(name, tmp_path, proxy.port, admin, server.port) as gateway,
    ):
        wait_for(lambda: chat(gateway.url) and metric(admin, "requests_total"), "traffic to pass the recorder")
        with open_stream(gateway.url, tokens=200) as stream:
            assert metric(admin, "requests_in_flight") == 1, "the proxy held the stream back"
            proxy.process.terminate()
            wait_for(lambda: not listens(proxy.port), "the drain")
            for _ in range(10):
                chat(gateway.url, name="bypassed")
            assert stream.read().endswith(b"data: [DONE]\n\n")
        assert proxy.process.wait(30) == 0
        chat(gateway.url, name="bypassed")
    assert duckdb.sql(f"select distinct class, outcome from '{tmp_path}/traces/*.parquet'").fetchall() == [("chat", "ok")]


def listens(port):
    try:
        socket.create_connection(("127.0.0.1", port)).close()
    except ConnectionError:
        return False
    return True


@pytest.mark.parametrize("name", ["nginx", "envoy"])
def test_the_proxy_does_not_resend_what_a_killed_recorder_had_passed_on(name, tmp_path):
    admin, counter = free_port(), free_port()
    with (
        sim() as server,
        # A second recorder counts what reaches the server by either way.
        recorder(server.url, tmp_path / "server", "--admin", counter) as counted,
        recorder(counted.url, tmp_path / "traces", "--admin", admin) as proxy,
        front(name, tmp_path, proxy.port, admin, counted.port) as gateway,
        ThreadPoolExecutor() as pool,
    ):
        wait_for(lambda: chat(gateway.url) and metric(admin, "requests_total"), "traffic to pass the recorder")
        before = metric(counter, "requests_total")
        doomed = pool.submit(chat, gateway.url, tokens=2000)
        wait_for(lambda: metric(counter, "requests_total") > before, "the request to reach the server")
        proxy.process.kill()
        with pytest.raises(urllib.error.HTTPError, match="50[23]"):
            doomed.result()
        for _ in range(10):
            chat(gateway.url)
        assert metric(counter, "requests_total") == before + 1 + 10
