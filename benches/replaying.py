"""`replay` beside vllm-rs, h2load and AIPerf, and the most load that it holds."""

from collections.abc import Iterator
from dataclasses import replace

from clients import AIPERF, TTFT_MS, UNTRUSTED, Outcome, Work, perform
from harness import FILE_LIMIT, TAILGATE
from metering import Served, fake_server, run, scratch
from results import BEST_PEER, OURS, Goal, Row, Settings, each, line, met
from workloads import MOONCAKE, Trace

MEMORY_GOALS = Goal(0.5, "vllm-rs"), Goal(0.25, "vllm-rs")
SCHEDULE_GOALS = Goal(0.5, BEST_PEER), Goal(0.2)
TTFT_GOALS = Goal(0.25, "vllm-rs"), Goal(1)


def compare(settings: Settings, work: Work, aiperf_rows: int, *more_peers: str) -> dict[str, list[Outcome]]:
    outcomes = settings.alternate([OURS, "vllm-rs", *more_peers], lambda name: perform(name, work))
    if settings.with_aiperf:
        # All of the work would take it minutes. Less of it can only flatter its timing and its memory.
        head = Trace(work.trace.rows[:aiperf_rows])
        outcomes[f"{AIPERF} (once, {len(head.rows):,} requests)"] = [perform(AIPERF, replace(work, trace=head))]
    return outcomes


def peak_mib(outcome: Outcome) -> float:
    return outcome.cost.peak_mib


def many_streams(settings: Settings) -> Iterator[Row]:
    streams = 256
    trace = Trace.even(streams * settings.size(6, 2), 1, 128, settings.size(128, 16))
    outcomes = compare(settings, Work(trace, 10, streams), streams, "h2load")
    # On its smaller share of the work, AIPerf's CPU would be nearly all start-up.
    cpu = each({name: outcomes[name] for name in (OURS, "vllm-rs", "h2load")}, Outcome.cpu_per_event_us)
    yield Row(f"`replay`: CPU per event, {streams} streams", "µs", cpu, Goal(0.85, "vllm-rs"), Goal(1.1, "h2load"))
    yield Row(f"`replay`: peak memory, {streams} streams", "MiB", each(outcomes, peak_mib), *MEMORY_GOALS)
    yield Row(f"`replay`: time to the first request, {streams} streams", "ms", each(outcomes, Outcome.first_request_ms))
    del outcomes["h2load"]
    errors = each(outcomes, Outcome.ttft_error_ms)
    yield Row(f"`replay`: p99 of reported minus true TTFT, {streams} streams", "ms", errors, *TTFT_GOALS)


def steady_rate(settings: Settings) -> Iterator[Row]:
    outcomes = compare(settings, Work(Trace.even(settings.size(4000, 500), 1, 128, 16), 10), 1000)
    errors = each(outcomes, Outcome.schedule_error_ms)
    yield Row("`replay`: p99 schedule error seen by the server, 1,000 a second", "ms", errors, *SCHEDULE_GOALS)
    errors = each(outcomes, Outcome.ttft_error_ms)
    yield Row("`replay`: p99 of reported minus true TTFT, 1,000 a second", "ms", errors, *TTFT_GOALS)


def mooncake(settings: Settings) -> Iterator[Row | str]:
    if not MOONCAKE.exists():
        yield line("`replay`: Mooncake at 20×", f"**SKIPPED**: no {MOONCAKE.name} in TAILGATE_PUBLIC_TRACES")
        return
    # Its longest replies have 2,000 tokens, which at a wider gap would outlast the whole schedule.
    outcomes = compare(settings, Work(Trace.mooncake(settings.size(1000, 40), 20), 2), 150)
    yield Row("`replay`: peak memory, Mooncake at 20×", "MiB", each(outcomes, peak_mib), *MEMORY_GOALS)
    errors = each(outcomes, Outcome.schedule_error_ms)
    yield Row("`replay`: p99 schedule error seen by the server, Mooncake at 20×", "ms", errors, *SCHEDULE_GOALS)
    yield Row("`replay`: time to the first request, Mooncake at 20×", "ms", each(outcomes, Outcome.first_request_ms))


def trusted(requests: int, rate: int, output_tokens: int, gap_ms: int) -> tuple[Served, float] | None:
    """What the server saw and the peak MiB, if the replay trusts its own run and every request was served."""
    with fake_server(TTFT_MS, gap_ms) as server, scratch() as folder:
        trace, pace = Trace.even(requests, 1, 128, output_tokens).write(folder), ["--rate", rate]
        command = [TAILGATE, "replay", trace, "--target", server.url, "--out", folder / "run.parquet", *pace]
        cost = run([*command, "--max-in-flight", requests]).expect(0, UNTRUSTED)
        served = Served.by(server)
    return (served, cost.peak_mib) if cost.exit_code == 0 and len(served.arrival_ns) == requests else None


def highest_rate(settings: Settings) -> Iterator[str]:
    seconds, rates = settings.size(2, 1), [1000, 2000, 4000, 6000, 8000, 12_000, 16_000, 24_000, 32_000]

    def holds(rate: int) -> bool:
        held = trusted(rate * seconds, rate, 4, 10)
        # The replay's word is not enough: the server must have seen that rate.
        return held is not None and bool(held[0].arrival_ns[-1] - held[0].arrival_ns[0] < 1.05e9 * seconds)

    highest, next_step = 0, "the highest tried"
    for rate in rates[: settings.size(len(rates), 2)]:
        # One stall of the machine should not end the climb.
        if not (holds(rate) or holds(rate)):
            next_step = f"not {rate:,}"
            break
        highest = rate
    yield line("`replay`: highest rate still trusted, 128 tokens in and 4 out", f"{highest:,} a second ({next_step})")


def most_streams(settings: Settings) -> Iterator[str]:
    rate, wanted, most, said = 2500, 10_000, 0, "none"
    steps = [500] if settings.quick else [19_000, 14_000, wanted, 5000]
    for streams in (step for step in steps if step + 100 < FILE_LIMIT):
        # At a token a second, the first stream is still open when the last has begun.
        held = trusted(streams, rate, streams // rate + 2, 1000)
        if held and held[0].all_overlapped():
            most, said = streams, f"{streams:,} in {held[1]:,.0f} MiB" + " (the most tried)" * (streams == steps[0])
            break
    must = "" if settings.quick else f"{wanted:,}: {met(most >= wanted)}"
    yield line(f"`replay`: most streams at once still trusted, opened at {rate:,} a second", said, must=must)
