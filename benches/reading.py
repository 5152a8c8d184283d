"""How fast `report` reads a log of short records, beside DuckDB's `read_json` of the same fields."""

import json
import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import duckdb
from harness import ROOT
from metering import scratch
from results import BUILDS, OURS, Goal, Row, Settings
from scaling import reporting

# Each log is the lines of a fixture, again and again, with ids of their own and a tenth of a second later each time.
IDS = r'(?<="id": ")|(?<="traceId": ")|(?<="session\.id": ")'
TIMES = r'(?<=Time": )[\d.]+|(?<=UnixNano": ")\d+|(?<="start_time": ")[^"]+'
STEP_NS = 100_000_000

# DuckDB gets the fields' types, and reads what a row is made of. It merges no spans and hashes no prompt.
LITELLM = """
select count(*), max(columns(*)) from (
  select * exclude (messages, response, metadata), length(messages), length(response), length(metadata)
  from read_json(?, format = 'newline_delimited', columns = {
    id: varchar, call_type: varchar, stream: boolean, startTime: double, completionStartTime: double, endTime: double,
    model_group: varchar, status: varchar, prompt_tokens: integer, completion_tokens: integer, cache_hit: boolean,
    messages: json, response: json, metadata: json}))
"""
ENVOY = """
select count(*), max(columns(*)) from read_json(?, format = 'newline_delimited', columns = {
  start_time: timestamp, duration: integer, response_code: integer, response_flags: varchar,
  "x-envoy-origin-path": varchar, "gen_ai.request.model": varchar, "gen_ai.usage.input_tokens": integer,
  "gen_ai.usage.output_tokens": integer, "session.id": varchar, token_latency_ttft: integer})
"""
OTLP = """
select count(*), max(traceId), max(spanId), max(parentSpanId), max(name), max(startTimeUnixNano), max(endTimeUnixNano),
  max(list_filter(attributes, lambda pair: pair.key like 'gen_ai.usage.%')[1].value.intValue),
  max(list_filter(attributes, lambda pair: pair.key = 'gen_ai.request.model')[1].value.stringValue)
from (
  select unnest(unnest_spans) from (
    select unnest(scope.spans) as unnest_spans from (
      select unnest(resource.scopeSpans) as scope from (
        select unnest(resourceSpans) as resource from read_json(?, format = 'newline_delimited', columns = {
          resourceSpans: 'struct(scopeSpans struct(spans struct(
            traceId varchar, spanId varchar, parentSpanId varchar, name varchar, startTimeUnixNano bigint,
            endTimeUnixNano bigint,
            attributes struct(key varchar, value struct(stringValue varchar, intValue bigint, doubleValue double))[]
          )[])[])[]'})))))
"""
# Each with the requests that its fixture has.
LOGS = {"LiteLLM": ("litellm.jsonl", LITELLM, 4), "Envoy": ("envoy.log", ENVOY, 4), "OTLP": ("otlp.jsonl", OTLP, 3)}


def later(spelled: str, turn: int) -> str:
    if "T" in spelled:
        moment = datetime.fromisoformat(spelled).timestamp() + turn * STEP_NS / 1e9
        return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return str(int(spelled) + turn * STEP_NS) if len(spelled) > 18 else f"{float(spelled) + turn * STEP_NS / 1e9:.3f}"


def write_log(fixture: str, megabytes: int, path: Path) -> int:
    """Gives how many times the fixture was repeated."""
    lines = (ROOT / "fixtures/logs" / fixture).read_text().splitlines(keepends=True)
    text = "".join(line for line in lines if line.startswith("{")).replace("%", "%%")
    times = set(re.findall(TIMES, text))
    template = re.sub(IDS, "%(turn)d-", re.sub(TIMES, lambda found: f"%({found[0]})s", text))
    turns = megabytes * 10**6 // len(text)
    with path.open("w") as file:
        file.writelines(template % {"turn": turn, **{old: later(old, turn) for old in times}} for turn in range(turns))
    return turns


def measure_log(settings: Settings, name: str, megabytes: int) -> Iterator[Row]:
    fixture, query, requests = LOGS[name]
    peaks_mib: dict[str, list[float]] = {build: [] for build in BUILDS}
    with scratch() as folder:
        turns = write_log(fixture, megabytes, folder / "log")

        def measure(tool: str) -> float:
            if tool in BUILDS:
                cost, report = reporting("report", folder / "log", binary=BUILDS[tool])
                assert json.loads(report)["runs"][0]["rows"] == requests * turns
                peaks_mib[tool].append(cost.peak_mib)
                return cost.wall_s
            with duckdb.connect() as database:
                database.execute("set enable_progress_bar = false")
                started = time.perf_counter()
                [figures] = database.execute(query, [str(folder / "log")]).fetchall()
                assert figures[0] >= requests * turns
                return time.perf_counter() - started

        seconds = settings.alternate([*BUILDS, "DuckDB"], measure)
    yield Row(f"`report` of {megabytes:,} MB of {name}, {requests * turns:,} requests", "s", seconds, Goal(2, "DuckDB"))
    yield Row("its peak memory", "MiB", {OURS: peaks_mib[OURS]} | peaks_mib, Goal(150 * 10**6 / 2**20))


def logs(settings: Settings) -> Iterator[Row]:
    for name in LOGS:
        yield from measure_log(settings, name, settings.size(1000, 10))


def large_logs(settings: Settings) -> Iterator[Row]:
    for name in LOGS:
        yield from measure_log(settings, name, settings.size(10_000, 100))
