"""Every kind of page in a browser: with one class and with thirty, on a phone and on a desk."""

import json

import duckdb
import pytest
from browser import layout_faults
from harness import ROOT, sim, tailgate

WIDTHS = [320, 700, 1400]
# Two limits that lie close together, so that their lines do too.
SLOS = ["--slo", "ttft:p95<9s", "--slo", "ttft:p90<8900ms", "--slo", "tpot:p95<900ms"]


def write_run(path, classes, week, slowness):
    """Long names, and figures of up to seven digits."""
    duckdb.sql(
        f"""copy (select i as id, make_timestamp(1800000000000000 + {week} * 604800000000 + i * 20000) as arrival,
                'ok' as outcome, 9 as lag_us, 'customer-support-retrieval-' || i % {classes} as class, true as stream,
                (8 << hash(i) % 15)::int as input_tokens, 20 as output_tokens,
                ((20000 + hash(i) % 50000) * {slowness} * (1 + 30000 * (i % {classes} = 1)::int))::bigint as ttft_us,
                ttft_us + 400000 as e2e_us
            from range(9000) t(i)) to '{path}'"""
    )


@pytest.mark.parametrize("classes", [1, 30])
def test_no_text_overlaps_or_is_cut_off(classes, needs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weeks = [tmp_path / f"week-{week}" for week in range(1, 15)]
    for week, folder in enumerate(weeks, 1):
        folder.mkdir()
        write_run(folder / "baseline-1.parquet", classes, week, 1.04 ** (week - 1))
        write_run(folder / "candidate-1.parquet", classes, week, 1.04**week)
    tailgate("trend", *weeks, "--html", "trend.html")
    tailgate("report", weeks[0] / "baseline-1.parquet", *SLOS, "--html", "report.html")
    tailgate("diff", weeks[0] / "baseline-1.parquet", weeks[-1] / "candidate-1.parquet", "--html", "diff.html")

    duckdb.sql(
        f"""copy (select make_timestamp(1800000000000000 + i * 2500) as arrival,
                'customer-support-retrieval-' || i % {classes} as class,
                20 as input_tokens, 3 as output_tokens from range(660) t(i)) to 'trace.parquet'"""
    )
    priced = ["trace.parquet", *SLOS, "--hourly-cost", 4.2]
    with sim("--step", "20ms", "--slots", 16) as server:
        tailgate("sweep", *priced, "--target", server.url, "--over", "concurrency", "--levels", "15,16,64", "--out", "sweep")
    tailgate("plan", *priced, "--server", ROOT / "fixtures/v1/model.json", "--out", "plan")
    sweep = json.loads((tmp_path / "sweep/sweep.json").read_text())
    for number in range(classes):
        sizing = sweep["sizing"] | {"hourly_cost": 20 + number / 3}
        (tmp_path / f"{number}.json").write_text(json.dumps(sweep | {"name": f"H100-WMW-fp8-{number}", "sizing": sizing}))
    tailgate("compare", *(f"{number}.json" for number in range(classes)), "--html", "choice.html")

    pages = sorted(tmp_path.glob("**/*.html"))
    assert len(pages) == 6 and all("<svg" in page.read_text() and "<dt>Next</dt>" in page.read_text() for page in pages)
    labels, faults = layout_faults(needs("chromium"), pages, WIDTHS, tmp_path)
    assert labels > 2000 and faults == []


def test_the_browser_finds_text_that_does_overlap(needs, tmp_path):
    (tmp_path / "page.html").write_text('<svg><text x="20" y="20">knee</text><text x="30" y="24">passes</text></svg>')
    assert layout_faults(needs("chromium"), [tmp_path / "page.html"], [320], tmp_path) == (
        2,
        ['page.html at 320: "knee" overlaps "passes"'],
    )
