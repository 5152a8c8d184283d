"""The recorder under outside load, outside readers and SIGKILL."""

import http.client
import random
import subprocess
import threading
import time

import duckdb
import pytest
from harness import FILE_LIMIT, chat_body, free_port, get, h2load, recorder, sim


@pytest.mark.quick
def test_8000_streams_at_once_all_succeed_and_all_have_rows(needs, tmp_path):
    needs("h2load")
    if FILE_LIMIT < 17_000:
        pytest.skip("the hard limit on open files is below 17,000")
    # Streams last eight seconds, so all are open together.
    flags = ("--slots", 8000, "--step", "1s", "--step-per-request", 0, "--prefill-per-token", 0, "--batch-tokens", 10**8)
    with sim(*flags) as server, recorder(server.url, tmp_path) as proxy:
        assert h2load(proxy.url, chat_body(8000, 8), 8000, 8000) == 8000
        print(f"peak memory {proxy.memory_kib('VmHWM') / 1024:.0f} MiB")
    rows = duckdb.sql(
        f"""select count(distinct id), min(outcome), max(outcome), min(output_tokens),
                   max(epoch_us(arrival)) < min(epoch_us(arrival) + e2e_us) from '{tmp_path}/*.parquet'"""
    ).fetchall()[0]
    assert rows == (8000, "ok", "ok", 8, True)


@pytest.mark.quick
def test_promtool_accepts_the_metrics(needs, tmp_path):
    promtool, admin = needs("promtool"), free_port()
    with sim() as server, recorder(server.url, tmp_path, "--admin", admin) as proxy:
        h2load(proxy.url, chat_body(100, 2), 2, 4)
        for _ in range(500):
            if "tailgate_rows_written_total 4" in (metrics := get(f"http://127.0.0.1:{admin}/metrics")):
                break
            time.sleep(0.02)
    assert 'tailgate_ttft_seconds_count{class="chat-short"} 4' in metrics
    checked = subprocess.run([promtool, "check", "metrics"], input=metrics, capture_output=True, text=True, check=False)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


def send_until_refused(port, name, finished):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        for _ in range(100_000):
            connection.request("POST", "/v1/chat/completions", chat_body(500, 2), {"x-tailgate-class": name})
            connection.getresponse().read()
            finished.append(time.monotonic())
    except (OSError, http.client.HTTPException):
        connection.close()


def test_twenty_kills_lose_at_most_the_last_second_and_leave_only_valid_parquet(tmp_path):
    rng, rounds = random.Random(1), {}
    with sim("--step", "1ms") as server:
        for name in (f"round-{number}" for number in range(20)):
            # Files rotate all the time, so that some kills land while one is being sealed.
            with recorder(server.url, tmp_path, "--rotate-every", "100ms") as proxy:
                finished = []
                client = threading.Thread(target=send_until_refused, args=(proxy.port, name, finished))
                client.start()
                time.sleep(rng.uniform(1.1, 2.0))
                proxy.process.kill()
                rounds[name] = (finished, time.monotonic())
                client.join()
        with recorder(server.url, tmp_path) as proxy:
            get(f"{proxy.url}/health")
            assert {path.suffix for path in tmp_path.iterdir()} == {".parquet"}
    everything = f"read_parquet('{tmp_path}/*')"
    kept = duckdb.sql(f"select class, count(*), count(distinct id) from {everything} group by class").fetchall()
    assert len(kept) == 20
    oldest_lost = 0
    for name, rows, distinct in kept:
        finished, killed_at = rounds[name]
        assert rows == distinct <= len(finished) + 1
        oldest_lost = max([oldest_lost, *(killed_at - at for at in finished[rows:])])
    print(f"the oldest lost request had ended {oldest_lost * 1000:.0f} ms before its kill")
    assert oldest_lost < 1
