"""A sweep, the server's metrics and a quality check, on a real server."""

import json

from harness import ROOT, model_server, tailgate


def test_a_sweep_finds_where_llama_cpp_runs_out_of_slots_and_its_metrics_agree(tmp_path):
    shape = ["--input-tokens", 36, "--output-tokens", 6, "--requests", 16, "--metrics-every", "200ms"]
    with model_server("--metrics", "--parallel", 1, "--ctx-size", 4096) as server:
        serial = tailgate("replay", "--target", server.url, "--concurrency", 1, *shape)[1]["runs"][0]
        # With one slot, eight at a time take eight times as long each.
        slo = f"e2e:p50<{3 * serial['total']['latency_ms']['e2e']['p50']:.0f}ms"
        search = ["--over", "concurrency", "--levels", "1,8", "--slo", slo, "--hourly-cost", 1]
        code, sweep = tailgate("sweep", "--target", server.url, *search, *shape, "--out", tmp_path)
    print(sweep["headline"])
    assert (code, sweep["max_passing"], sweep["lower_bound"], sweep["binding"]["metric"]) == (0, 1, False, "e2e")
    light, heavy = (step["server"] for step in sweep["steps"])
    assert light["output_tokens"] == heavy["output_tokens"] == {"server": 96, "client": 96}
    assert light["peak_waiting"] <= 1 and heavy["peak_waiting"] >= 6 and heavy["foreign_share"] == 0
    assert "Waiting, peak" in (tmp_path / "sweep.html").read_text()


def test_the_example_questions_are_answered_and_a_garbled_model_loses_them(tmp_path):
    trace, questions = tmp_path / "trace.jsonl", ROOT / "examples/quality.jsonl"
    trace.write_text(json.dumps({"time_s": 0, "input_tokens": 40, "output_tokens": 2}))
    with model_server() as good, model_server("--rope-freq-scale", 50) as garbled:
        sides = ["--baseline", good.url, "--candidate", garbled.url]
        code, report = tailgate("check", trace, *sides, "--quality", questions, "--repeats", 1, "--out", tmp_path / "out")
    print(report["headline"])
    assert code == 1 and report["quality"]["status"] == "regressed" and "line 1" in report["quality"]["lost"]
