"""The examples and the release files, in the hands of the programs that read them."""

import http.server
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tarfile
import tomllib
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import duckdb
import pytest
import yaml
from harness import ROOT, TAILGATE, free_port, get, recorder, serving, sim, tailgate
from support import EXAMPLES, chat, chat_request, metric, nginx, open_stream, replaced, run, user, wait_for

RELEASE = ROOT / ".github/workflows/release.yml"
PACKAGE = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]


@pytest.mark.quick
def test_actionlint_accepts_the_workflows(needs):
    run(needs("actionlint"), RELEASE, EXAMPLES / "github-actions.yml")


@pytest.mark.quick
def test_every_dependency_has_an_allowed_licence(needs):
    run(needs("cargo-deny"), "--locked", "check", "licenses", cwd=ROOT)


@pytest.fixture(scope="module")
def release(needs, tmp_path_factory):
    """The unpacked archive that the workflow's own step makes of the binary under test."""
    needs("jq")
    folder, tag = tmp_path_factory.mktemp("release"), f"v{PACKAGE['version']}"
    target = run("rustc", "--print", "host-tuple").stdout.strip()
    for path in ROOT.iterdir():
        if path.name not in ("target", ".git"):
            (folder / path.name).symlink_to(path)
    (folder / f"target/{target}/release").mkdir(parents=True)
    (folder / f"target/{target}/release/tailgate").symlink_to(Path(TAILGATE).resolve())
    (step,) = (step for step in yaml.safe_load(RELEASE.read_text())["jobs"]["build"]["steps"] if step.get("name") == "Pack")
    variables = os.environ | {"TARGET": target, "GITHUB_REF_NAME": tag}
    run("bash", "-eo", "pipefail", "-c", step["run"], cwd=folder, env=variables)
    with tarfile.open(folder / f"dist/tailgate-{tag}-{target}.tar.gz") as archive:
        archive.extractall(folder / "unpacked", filter="data")
    return folder / f"unpacked/tailgate-{tag}-{target}"


def test_the_release_archive_has_the_binary_and_the_licences(release):
    assert run(release / "tailgate", "--version").stdout == f"tailgate {PACKAGE['version']}\n"
    assert "Apache License" in (release / "LICENSE").read_text()
    assert re.search(r"==== tokio-[\d.]+ ====\s+MIT License", (release / "THIRD-PARTY-LICENSES").read_text())
    assert (release / "completions/_tailgate").read_text().startswith("#compdef tailgate")
    assert "complete -c tailgate" in (release / "completions/tailgate.fish").read_text()


def test_the_source_distribution_holds_what_pip_needs_to_build_the_wheel(tmp_path):
    run(sys.executable, "-m", "maturin", "sdist", "--out", tmp_path, cwd=ROOT)
    with tarfile.open(tmp_path / f"tailgate_llm-{PACKAGE['version']}.tar.gz") as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"pyproject.toml", "Cargo.lock", "LICENSE", "src/main.rs", "src/render/report.css"} <= names


def test_bash_completes_a_flag(release):
    script = """source "$0"; COMP_WORDS=(tailgate record --hash-k) COMP_CWORD=2
        $(complete -p tailgate | grep -oP -- '-F \\K\\S+') tailgate --hash-k record; echo "${COMPREPLY[@]}" """
    assert run("bash", "-c", script, release / "completions/tailgate.bash").stdout == "--hash-key-file\n"


def test_every_command_has_a_man_page_that_renders(needs, release):
    commands = set(re.findall(r"^  ([a-z]+)  ", run(TAILGATE, "--help").stdout, re.M)) - {"help"}
    assert {"record", "replay"} <= commands
    for page in ("tailgate", *(f"tailgate-{command}" for command in commands)):
        shown = run(needs("man"), "--warnings", "-l", release / f"man/{page}.1", env=os.environ | {"LC_ALL": "C.UTF-8"})
        assert "SYNOPSIS" in shown.stdout and not shown.stderr, page
    assert run(TAILGATE, "man").stdout == (release / "man/tailgate.1").read_text()


@pytest.mark.quick
def test_the_docker_context_holds_what_the_build_reads(tmp_path):
    assert f"FROM rust:{PACKAGE['rust-version']}-" in (ROOT / "Dockerfile").read_text()
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    run("cargo", "metadata", "--no-deps", "--offline", "--format-version", 1, cwd=tmp_path)
    for source in set(tmp_path.glob("src/**/*.rs")) - set(tmp_path.glob("src/**/tests.rs")):
        product = source.read_text().split("#[cfg(test)]\nmod ")[0]
        for included in re.findall(r'include_(?:str|bytes)!\(\s*"(.+?)"', product):
            assert (source.parent / included).exists(), included


@pytest.mark.quick
def test_the_queries_agree_with_the_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with sim("--step", "2ms", "--error-rate", "20%") as server, recorder(server.url, "traces", "--inject-usage") as proxy:
        for number in range(30):
            messages, name = [user("the same words " * 50 + str(number))], ("search", "rag", "rag")[number % 3]
            request = chat_request(proxy.url, messages, name=name, stream=True)
            with suppress(urllib.error.HTTPError), urllib.request.urlopen(request, timeout=30) as reply:
                reply.read()
    for side, step in (("baseline", "2ms"), ("candidate", "100ms")):
        with sim("--step", step) as server:
            tailgate("replay", "traces", "--target", server.url, "--out", f"{side}.parquet")
    answers = {path.stem: duckdb.sql(path.read_text()).df() for path in (EXAMPLES / "queries").glob("*.sql")}
    assert not [name for name, answer in answers.items() if answer.empty]

    trace = tailgate("report", "traces")[1]["runs"][0]
    for ours in trace["classes"]:
        theirs, cache = (answers[name].set_index("class").loc[ours["class"]] for name in ("classes", "cache"))
        assert theirs.requests == ours["requests"]
        assert theirs.ttft_p95_ms == pytest.approx(ours["latency_ms"]["ttft"]["p95"])
        assert cache.cached_share == pytest.approx(ours["cached_share"])
    assert answers["failures"].requests.sum() == sum(trace["total"]["failures"].values())
    assert answers["busiest-minutes"].requests.sum() == 30
    assert answers["slowed-requests"].added_ttft_ms.max() > 50


def test_the_dashboard_asks_valid_questions_about_every_metric_of_a_real_recorder(needs, store, tmp_path):
    admin = free_port()
    with sim() as server, recorder(server.url, "s3://tailgate/traces", "--spool", tmp_path, "--admin", admin) as proxy:
        with open_stream(proxy.url, tokens=2) as stream:
            stream.read()
        wait_for(lambda: metric(admin, "rows_written_total"), "the row")
        exposed = get(f"http://127.0.0.1:{admin}/metrics")
    run(needs("promtool"), "check", "metrics", input=exposed)
    series = re.findall(r"^(tailgate_\w+)(\S*) ", exposed, re.M)
    labels = {name: {"instance", *re.findall(r'(\w+)="', rest)} for name, rest in series}

    panels = json.loads((EXAMPLES / "grafana/recorder.json").read_text())["panels"]
    targets, shown = [target for panel in panels for target in panel["targets"]], set()
    for target in targets:
        name, matchers = re.search(r"(tailgate_\w+)\{(.*?)\}", target["expr"]).groups()
        grouped = "".join(re.findall(r"by \((.*?)\)", target["expr"]))
        used = (
            re.findall(r"(\w+)[=!]", matchers) + re.findall(r"\w+", grouped) + re.findall(r"{{(\w+)", target["legendFormat"])
        )
        assert set(used) <= labels[name], target
        shown.add(name)
    assert shown == {name for name in labels if not name.endswith(("_sum", "_count"))}
    rules = [{"alert": "Panel", "expr": target["expr"].replace("$__rate_interval", "1m")} for target in targets]
    (tmp_path / "rules.json").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    run(needs("promtool"), "check", "rules", "--lint=none", tmp_path / "rules.json")


def unit():
    return replaced((EXAMPLES / "systemd/tailgate-record.service").read_text(), {"/usr/local/bin/tailgate": TAILGATE})


def test_systemd_accepts_the_unit(needs, tmp_path):
    (tmp_path / "tailgate-record.service").write_text(unit())
    shutil.copy(EXAMPLES / "systemd/tailgate-record.socket", tmp_path)
    assert "tailgate-record" not in run(needs("systemd-analyze"), "verify", tmp_path / "tailgate-record.service").stderr


def test_the_units_command_records_and_stops_in_time(tmp_path):
    command, port = re.search(r"^ExecStart=(.*)", unit().replace("\\\n", ""), re.M)[1], free_port()
    assert int(re.search(r"--drain-timeout (\d+)s", command)[1]) < int(re.search(r"TimeoutStopSec=(\d+)", unit())[1])
    (tmp_path / "hash-key").write_text(secrets.token_hex(32))
    with sim() as server:
        ports = {":8080": f":{port}", ":9090": f":{free_port()}", ":8000": f":{server.port}"}
        folders = {"${STATE_DIRECTORY}": tmp_path, "${CREDENTIALS_DIRECTORY}": tmp_path}
        with serving(replaced(command, ports | folders).split(), port) as proxy:
            chat(proxy.url)
    assert proxy.process.returncode == 0
    assert tailgate("report", tmp_path / "traces")[1]["runs"][0]["total"]["ok"] == 1


def test_a_restart_on_systemds_socket_refuses_nothing(tmp_path):
    with sim() as server, socket.create_server(("127.0.0.1", 0)) as held, ThreadPoolExecutor() as pool:
        port = held.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        record = f"{TAILGATE} record --listen {port} --upstream {server.url} --out {tmp_path}"
        command = ["sh", "-c", f"exec 3<&0; LISTEN_FDS=1 LISTEN_PID=$$ exec {record}"]
        with subprocess.Popen(command, stdin=held) as old, open_stream(url, 100) as stream:
            old.terminate()
            waiting = pool.submit(chat, url)
            assert stream.read().endswith(b"[DONE]\n\n")
        with subprocess.Popen(command, stdin=held) as new:
            waiting.result()
            new.terminate()
    assert tailgate("report", tmp_path)[1]["runs"][0]["total"]["ok"] == 2


def test_the_server_sees_one_host_through_the_recorder_and_past_it(needs, tmp_path):
    hosts = []

    class Server(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            hosts.append(self.headers["Host"])
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Server) as server, ThreadPoolExecutor() as pool:
        pool.submit(server.serve_forever)
        try:
            with (
                recorder(f"http://127.0.0.1:{server.server_port}", tmp_path / "trace") as proxy,
                nginx(needs("nginx"), tmp_path, [proxy.port], server.server_port) as front,
            ):
                request = urllib.request.Request(front.url, headers={"Host": "api.example"})
                urllib.request.urlopen(request).close()
                proxy.process.kill()
                proxy.process.wait()
                urllib.request.urlopen(request).close()
        finally:
            server.shutdown()
    assert hosts == [f"127.0.0.1:{server.server_port}"] * 2
