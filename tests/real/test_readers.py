"""Our files in other programs' hands: DuckDB, pandas, numpy, an XML parser and a browser."""

from xml.etree import ElementTree

import duckdb
import numpy as np
import pandas as pd
import pytest
from browser import dom
from harness import sim, tailgate


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("run"), np.random.default_rng(1)
    log = {"started_at": pd.date_range("2026-01-05", periods=300, freq="7ms", tz="Europe/Berlin")}
    log |= {"prompt_tokens": rng.integers(20, 900, 300), "completion_tokens": rng.integers(2, 30, 300).astype(float)}
    pd.DataFrame(log).to_parquet(folder / "log.parquet")
    with sim("--step", "20ms", "--error-rate", "3%") as server:
        tailgate("replay", folder / "log.parquet", "--target", server.url, "--out", folder / "run.parquet")
    return folder / "run.parquet"


@pytest.mark.quick
def test_quantiles_equal_numpys(run):
    rows = pd.read_parquet(run).query("outcome == 'ok'")
    samples = {
        "ttft": rows.ttft_us,
        "e2e": rows.e2e_us,
        "tpot": (rows.e2e_us - rows.ttft_us) / (rows.output_tokens - 1),
        "itl": np.concatenate(rows.gaps_us.to_list()),
    }
    ours = tailgate("report", run)[1]["runs"][0]["total"]["latency_ms"]
    for metric, values in samples.items():
        theirs = np.percentile(np.asarray(values, float) / 1000, [50, 90, 95, 99])
        assert [ours[metric][name] for name in ("p50", "p90", "p95", "p99")] == pytest.approx(theirs, rel=1e-12)


@pytest.mark.quick
def test_a_run_that_duckdb_or_pandas_wrote_back_reads_the_same(run, tmp_path):
    duckdb.sql(f"copy (from '{run}' order by id) to '{tmp_path}/duckdb.parquet'")
    duckdb.sql(f"copy (from '{run}') to '{tmp_path}/duckdb.csv'")
    frame = pd.read_parquet(run).astype({"class": "category", "copy": "int8"})
    frame.assign(arrival=frame.arrival.dt.as_unit("ns")).to_parquet(tmp_path / "pandas.parquet", compression="gzip")
    original = tailgate("report", run)[1]["runs"][0]
    for copy in tmp_path.iterdir():
        assert tailgate("report", copy)[1]["runs"][0]["classes"] == original["classes"], copy
        assert {cell["ratio"] for cell in tailgate("diff", run, copy)[1]["cells"]} == {1, None}


def test_a_million_requests_make_a_small_page_that_a_browser_shows_as_text(needs, tmp_path):
    for name, factor in (("old", 1), ("new", 2)):
        duckdb.sql(
            f"""copy (select i as id, make_timestamp(1800000000000000 + i * 3000) as arrival, 'ok' as outcome, 9 as lag_us,
                    ['<script>document.title="run"</script>', '=1+1', 'a|b'][i % 3 + 1] as class,
                    10 + hash(i) % 9000 as input_tokens, 20 as output_tokens,
                    (20000 + hash(i, {factor}) % 50000) * {factor} as ttft_us, ttft_us + 400000 as e2e_us
                from range(1000000) t(i)) to '{tmp_path}/{name}.parquet'"""
        )
    page, junit = tmp_path / "diff.html", tmp_path / "junit.xml"
    assert tailgate("diff", tmp_path / "old.parquet", tmp_path / "new.parquet", "--html", page, "--junit", junit)[0] == 1
    print(f"the page has {page.stat().st_size:,} bytes")
    assert page.stat().st_size < 2_000_000
    assert '<script>document.title="run"</script>' in {
        case.get("classname") for case in ElementTree.parse(junit).iter("testcase")
    }

    shown = dom(needs("chromium"), page)
    assert "<title>tailgate: FAIL</title>" in shown and "<polyline" in shown and "&lt;script&gt;" in shown
    assert not any(text in shown for text in ('<script>document.title="run"</script><', " src=", " href=", "NaN"))
