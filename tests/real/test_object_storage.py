"""s3:// paths on a real MinIO: every command, bad input, and a recorder through outages and kills."""

import json
import os
import random
import signal
import statistics
import threading
import time
from collections import Counter, defaultdict
from contextlib import contextmanager

import pyarrow.parquet as pq
import pytest
from harness import TAILGATE, free_port, recorder, sim, tailgate
from support import chat, metric, run, synth, wait_for

BUCKET = "s3://tailgate"
TRACES = f"{BUCKET}/traces"


def test_every_command_reads_and_writes_the_store_without_a_local_disk(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    trace, criteria = f"{BUCKET}/trace.parquet", f"{BUCKET}/criteria.toml"
    store.write(criteria, b'slos = ["errors<1%"]')
    synth(trace)
    run(TAILGATE, "convert", trace, "--out", f"{BUCKET}/log.csv")
    assert len(store.read(f"{BUCKET}/log.csv").splitlines()) == 31
    run(TAILGATE, "report", f"{BUCKET}/log.csv", "--json", f"{BUCKET}/report.json")
    assert json.loads(store.read(f"{BUCKET}/report.json"))["runs"][0]["rows"] == 30

    # A busy machine can withhold a verdict, so the exit codes are not the subject here.
    with sim("--step", "20ms") as server:
        for side in ("old", "new"):
            tailgate("replay", trace, "--target", server.url, "--out", f"{BUCKET}/runs/{side}.parquet")
        sides = ("--baseline", f"{BUCKET}/runs/old.parquet", "--candidate", server.url)
        checked = tailgate("check", trace, *sides, "--repeats", 1, "--out", f"{BUCKET}/check")[1]
    assert Counter(row["outcome"] for row in store.rows(f"{BUCKET}/runs")) == {"ok": 60}
    assert json.loads(store.read(f"{BUCKET}/check/report.json"))["verdict"] == checked["verdict"]

    runs = (f"{BUCKET}/runs/old.parquet", f"{BUCKET}/runs/new.parquet")
    compared = tailgate("diff", *runs, "--config", criteria, "--html", f"{BUCKET}/diff.html")[1]
    assert compared["cells"] and compared["slos"]
    assert b"<title>tailgate" in store.read(f"{BUCKET}/diff.html")
    assert not os.listdir(tmp_path)


def test_an_object_is_replaced_only_with_force(store):
    trace, taken = f"{BUCKET}/trace.parquet", f"{BUCKET}/taken.parquet"
    synth(trace, requests=3)
    with sim() as server:
        for command in (
            ("convert", trace, "--out", taken),
            ("report", trace, "--html", taken),
            ("replay", trace, "--target", server.url, "--out", taken),
        ):
            store.write(taken, b"precious")
            refused = run(TAILGATE, *command, check=False)
            assert refused.returncode == 2 and taken in refused.stderr and "--force" in refused.stderr
            assert store.read(taken) == b"precious"
            run(TAILGATE, *command, "--force", check=False)
            assert store.read(taken) != b"precious"


def test_a_missing_bucket_or_key_and_bad_credentials_are_named_without_the_secret(store):
    trace, wrong = f"{BUCKET}/trace.parquet", "not-the-secret-0123456789"
    synth(trace, requests=3)
    for command, secret, named in (
        (("report", f"{BUCKET}/absent.parquet"), store.secret, f"{BUCKET}/absent.parquet"),
        (("report", "s3://absent/trace.parquet"), store.secret, "s3://absent"),
        (("convert", trace, "--out", "s3://absent/copy.parquet"), store.secret, "s3://absent"),
        (("report", trace), wrong, "AWS_"),
    ):
        failed = run(TAILGATE, *command, check=False, env=os.environ | {"AWS_SECRET_ACCESS_KEY": secret})
        print(failed.stderr, end="")
        assert failed.returncode == 2 and named in failed.stderr
        assert secret not in failed.stdout + failed.stderr


class Traffic:
    """One client's requests, back to back, in the class `phase`."""

    def __init__(self, phase):
        self.phase, self.seconds, self.error, self.stopped = phase, defaultdict(list), None, False

    def send(self, url):
        try:
            for _ in range(10_000):
                if self.stopped:
                    return
                phase, began = self.phase, time.monotonic()
                chat(url, name=phase)
                self.seconds[phase].append(time.monotonic() - began)
        except Exception as error:
            self.error = error

    def serve(self, phase, requests):
        self.phase = phase
        wait_for(lambda: self.error or len(self.seconds[phase]) >= requests, f"{requests} replies")
        assert not self.error


@contextmanager
def traffic(url, phase):
    client = Traffic(phase)
    thread = threading.Thread(target=client.send, args=(url,))
    thread.start()
    try:
        yield client
    finally:
        client.stopped = True
        thread.join()


def spooling(server, spool, admin, *flags):
    return recorder(server.url, TRACES, "--spool", spool, "--admin", admin, "--rotate-every", "200ms", *flags)


def test_a_dead_or_frozen_store_neither_slows_traffic_nor_loses_a_row(store, tmp_path):
    admin = free_port()
    with sim("--step", "5ms") as server, spooling(server, tmp_path, admin) as proxy:
        with traffic(proxy.url, "up") as client:
            client.serve("up", 50)
            wait_for(lambda: metric(admin, "files_uploaded_total"), "an upload")
            store.process.send_signal(signal.SIGSTOP)
            try:
                client.serve("frozen", 50)
            finally:
                store.kill()
            client.serve("dead", 50)
            wait_for(lambda: metric(admin, "upload_failures_total"), "a failed upload")
            waiting = len(list(tmp_path.glob("*.parquet")))
            assert waiting >= 3
            client.phase = "back"
            store.start()
        back = time.monotonic()
        wait_for(lambda: not list(tmp_path.glob("*.parquet")), "the backlog to be uploaded")
        print(f"{waiting:.0f} files waited, and were stored {time.monotonic() - back:.1f} s after the store was back")
    assert not client.error and proxy.process.returncode == 0

    medians = {phase: statistics.median(client.seconds[phase]) for phase in ("up", "frozen", "dead")}
    for phase, median in medians.items():
        print(f"store {phase}: median {median * 1000:.1f} ms, slowest {max(client.seconds[phase]) * 1000:.1f} ms")
    assert max(medians.values()) < 2 * medians["up"] + 0.05
    rows = store.rows(TRACES)
    print(f"{len(rows)} rows in {len(store.names(TRACES))} objects")
    assert Counter(row["class"] for row in rows) == Counter({phase: len(each) for phase, each in client.seconds.items()})
    assert len({row["id"] for row in rows}) == len(rows) == tailgate("report", TRACES)[1]["runs"][0]["rows"]
    assert not list(tmp_path.glob("*.parquet"))


def test_the_backlog_shows_in_the_metrics_while_an_upload_hangs(store, tmp_path):
    admin = free_port()
    with sim() as server, spooling(server, tmp_path, admin) as proxy:
        store.process.send_signal(signal.SIGSTOP)
        try:
            wait_for(lambda: chat(proxy.url) and len(list(tmp_path.glob("*.parquet"))) >= 8, "eight finished files")
            # The newest may not be counted yet.
            assert metric(admin, "files_awaiting_upload") >= 4
        finally:
            store.process.send_signal(signal.SIGCONT)
        wait_for(lambda: not metric(admin, "files_awaiting_upload"), "the backlog to be uploaded")


def test_kills_lose_no_finished_file_and_double_no_row(store, tmp_path):
    rng, finished, written, sent = random.Random(1), set(), {}, {}
    with sim("--step", "2ms") as server:
        for number in range(8):
            # Two of the recorders start, and die, while the store is down.
            if number == 3:
                store.kill()
            if number == 5:
                store.start()
            name, admin = f"round-{number}", free_port()
            with spooling(server, tmp_path, admin) as proxy, traffic(proxy.url, name) as client:
                client.serve(name, rng.randrange(25, 60))
                written[name] = metric(admin, "rows_written_total")
                proxy.process.kill()
            sent[name] = len(client.seconds[name])
            finished |= {id for path in tmp_path.glob("*.parquet") for id in pq.read_table(path)["id"].to_pylist()}

        # As if a kill had come between an upload and the removal of its file.
        uploaded = store.names(TRACES)[0]
        (tmp_path / uploaded).write_bytes(store.read(f"{TRACES}/{uploaded}"))
        with spooling(server, tmp_path, free_port()) as proxy:
            chat(proxy.url, name="last")
    assert not [*tmp_path.glob("*.parquet"), *tmp_path.glob(".*.journal")]

    rows = store.rows(TRACES)
    ids, kept = {row["id"] for row in rows}, Counter(row["class"] for row in rows)
    print(f"8 kills left {len(finished)} rows in finished files; {len(rows) - 1} rows stored of {sum(sent.values())} served")
    assert finished and finished <= ids and len(ids) == len(rows)
    assert all(written[name] <= kept[name] <= sent[name] + 1 for name in sent)


@pytest.mark.parametrize("outage", ["dead", "frozen"])
def test_a_recorder_that_is_stopped_during_an_outage_leaves_its_files_to_the_next(store, tmp_path, outage):
    with sim() as server:
        store.process.send_signal(signal.SIGKILL if outage == "dead" else signal.SIGSTOP)
        try:
            with spooling(server, tmp_path, free_port(), "--upload-timeout", "1s") as proxy:
                chat(proxy.url)
                proxy.process.terminate()
                assert proxy.process.wait(9) == 0
        finally:
            store.kill()
        left = [path.name for path in tmp_path.glob("*.parquet")]
        store.start()
        admin = free_port()
        with spooling(server, tmp_path, admin):
            wait_for(lambda: metric(admin, "files_uploaded_total"), "the upload")
    assert store.names(TRACES) == left and len(store.rows(TRACES)) == 1
