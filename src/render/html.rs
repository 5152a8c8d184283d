//! One self-contained page: no script, no font, no request to anywhere. Its size is bounded by the limits
//! below, whatever the number of requests.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::grid::{Grid, Tone};
use super::opening::{self, Opening};
use super::{capacity, plots, printable, run_facts, sections, sweep_plots, tasks};
use crate::analysis::capacity::{Choice, Plan, Sweep};
use crate::analysis::{Caveat, Effect, Metric, Report, Summary, Trend};

const MAX_ROWS: usize = 400;
const MAX_CLASSES: usize = 64;
const MAX_CHARTED_CLASSES: usize = 10;
const MAX_DETAILED_RUNS: usize = 6;
const MAX_CHECKS: usize = 104;

fn table(grid: Grid) -> Markup {
    let grid = grid.at_most(MAX_ROWS);
    let class_of = |tone| match tone {
        Tone::Plain => None,
        Tone::Bad => Some("bad"),
        Tone::Good => Some("good"),
        Tone::Doubt => Some("doubt"),
    };
    html! {
        @if !grid.rows.is_empty() {
            div.scroll { table {
                thead { tr { @for (heading, right) in grid.columns() { th.r[right] scope="col" { (heading) } } } }
                tbody { @for row in &grid.rows { tr { @for (entry, (_, right)) in row.iter().zip(grid.columns()) {
                    td.r[right] title=[&entry.detail] { span class=[class_of(entry.tone)] { (printable(&entry.text)) } }
                } } } }
            } }
            @if let Some(note) = grid.footnote() { p.aside { (note) } }
        }
    }
}

/// Sets commands and flags as code. A line must not break between a flag's dashes.
fn prose(text: &str) -> Markup {
    let is_flag = |word: &str| word.starts_with("--") && word.len() < 24;
    html! {
        @for (place, piece) in printable(text).split('`').enumerate() {
            @if place % 2 == 1 { code { (piece) } } @else {
                @for word in piece.split_inclusive(' ') {
                    @if is_flag(word) { code.flag { (word.trim_end()) } (&word[word.trim_end().len()..]) } @else { (word) }
                }
            }
        }
    }
}

fn facts(lines: Vec<(&'static str, String)>) -> Markup {
    html! { dl { @for (label, text) in lines { dt { (label) } dd.code[label == "command"] { @if label == "Next" { (prose(&text)) } @else { (printable(&text)) } } } } }
}

fn run_name(summary: &Summary) -> String {
    printable(&summary.side.map_or(summary.source.clone(), |side| format!("{side}: {}", summary.source)))
}

fn charts(two_sides: bool, title: &str, figures: Markup) -> Markup {
    html! {
        @if !figures.0.is_empty() {
            h2 { (title) }
            @if two_sides {
                p.aside {
                    span.key.baseline {} " baseline " span.key.candidate {} " candidate. Point at a dot for its value."
                }
            }
            div.charts { (figures) }
        }
    }
}

fn comparison(report: &Report) -> Markup {
    html! {
        h2 { "Change by class and metric" }
        div.grid { (table(sections::full_grid(report).at_most(MAX_CLASSES))) }
        p.aside { (sections::MARKS) ". " (sections::TERMS) " Point at a figure for its values." }
        details { summary { "Every figure, with its 95% interval" } (table(sections::all_cells(report))) }
        @if report.coverage.is_some() { h2 { "Capacity, and what the budget covered" } (facts(super::coverage::facts(report))) }
        @if !report.explanations.is_empty() { h2 { "Why" } }
        @for explanation in &report.explanations {
            p { strong { (printable(&explanation.class)) } ": " (explanation.summary) "." }
            @if explanation.metric != Metric::Capacity {
                details { summary { "Which requests lost the most time" } (table(sections::slices(explanation))) (table(sections::worst_requests(explanation))) }
            }
        }
    }
}

fn contents(summary: &Summary) -> Markup {
    html! {

        (table(sections::lengths(summary).at_most(MAX_CLASSES)))
        (table(sections::latencies(summary)))
        (table(tasks::tasks(summary).at_most(MAX_CLASSES)))
        (table(tasks::cached_by_turn(summary).at_most(MAX_CLASSES)))
        (facts(run_facts::audit(summary)))
    }
}

pub fn render(report: &Report) -> String {
    let mut by_size: Vec<_> = report.runs[0].classes.iter().collect();
    by_size.sort_by_key(|class| std::cmp::Reverse(class.requests));
    let charted: Vec<&str> = if report.is_comparison() {
        sections::cells_by_class(report).iter().map(|cells| &*cells[0].class).collect()
    } else {
        by_size.iter().map(|class| &*class.class).collect()
    };

    let runs = &report.runs[..report.runs.len().min(MAX_DETAILED_RUNS)];

    let served = || runs.iter().filter(|run| run.total.error_rate.is_some());
    let tails =
        html! { @for class in charted.iter().take(MAX_CHARTED_CLASSES) { (plots::tails(report, class)) } };
    let has_tasks = runs.iter().any(|run| run.total.tasks.is_some());
    let metrics = Metric::LATENCIES
        .into_iter()
        .filter(|metric| *metric != Metric::Task || has_tasks)
        .chain([Metric::ErrorRate]);
    let definitions = metrics.map(|metric| (metric.label(), metric.definition().into())).collect();
    let two_sides = report.is_comparison();
    let body = html! {
            @if let Some(predictions) = &report.predictions { h2 { "Predicted, not measured" } (table(super::plan::predictions(predictions))) }
            @if two_sides { (comparison(report)) } @else { h2 { "Lengths in tokens, and latencies" } (contents(&report.runs[0])) }
            @if let Some(quality) = &report.quality { h2 { "Quality" } p { (sections::quality(quality)) } }
            @if !report.slos.is_empty() {
                h2 { "SLOs" }
                (table(sections::slos(report)))
                p { (sections::goodput(report).unwrap_or_default()) }
            }
            (caveats(&report.caveats))
            (tasks::timelines(&report.slowest_task))
            @for run in runs.iter().filter(|run| two_sides && run.total.tasks.is_some()) {
                h3 { "Tasks of the " (run_name(run)) }
                (table(tasks::tasks(run).at_most(MAX_CLASSES)))
                (table(tasks::cached_by_turn(run).at_most(MAX_CLASSES)))
            }
            (charts(two_sides, "Latency by percentile", tails))
    @if charted.len() > MAX_CHARTED_CLASSES {
        p.aside { "These are " (MAX_CHARTED_CLASSES) " of " (charted.len()) " classes. The tables have the others." }
    }
            (charts(two_sides, "Over time", plots::over_time(report)))
            (charts(two_sides, "Over time, as the server saw it", plots::server_over_time(report)))
            (charts(two_sides, "By prompt length", plots::by_prompt_length(report)))
            @if served().next().is_some() { h2 { "Throughput and failures" } }
            @for run in served() {
                @if two_sides { h3 { (run_name(run)) } }
                (table(sections::outcomes(run).at_most(MAX_CLASSES)))
            }
            h2 { "How to reproduce" }
            @for (place, run) in report.runs.iter().enumerate() {
                @if two_sides { h3 { (run_name(run)) } }
                (facts(run_facts::provenance(run)))
                @if two_sides && place < MAX_DETAILED_RUNS {
                    details { summary { "This run's own figures" } p { (sections::contents(run)) } (contents(run)) }
                }
            }
            h2 { "Definitions" }
            (facts(definitions))
            p.aside {
                "In a comparison and against an SLO, a failed request ranks as the slowest. "
                "Quantiles interpolate linearly."
            }
        };
    page(opening::report(report), body)
}

pub fn trend(trend: &Trend) -> String {
    let body = html! {
        h2 { "The checks" }
        (table(super::trend::checks(trend, MAX_CHECKS)))
        (charts(false, "Each class against the fixed baseline", super::trend::charts(trend)))
        h2 { "Change from the fixed baseline" }
        (table(super::trend::changes(trend, MAX_CHECKS)))
        p.aside { (sections::MARKS) ", – the runs do not compare. " (sections::TERMS) }
        (caveats(&trend.latest().caveats))
    };
    page(opening::trend(trend), body)
}

pub fn plan(plan: &Plan) -> String {
    let body = html! {
            (facts(super::plan::facts(plan)))
            (caveats(&plan.caveats))
    @if !plan.curves.is_empty() {
    h2 { "Each class's latency, by replicas and router" }
            p.aside {
                span.key.round-robin {} " round-robin " span.key.least-loaded {} " least-loaded " span.key.prefix {} " prefix. "
                "Lines are predicted. A ring is measured: one replica under its share of the load behind a "
                (plan.offer.subject.router.as_deref().unwrap_or_default()) " router. The vertical scale is logarithmic."
            }
            div.charts { (super::plan::tails(plan)) }
            (table(super::plan::fleets(plan)))
            p.aside { (super::plan::FLEETS_NOTE) }
            }
            (charts(false, "Hour by hour", super::plan::hours(plan)))
            @if !plan.confirmations.is_empty() { h2 { "The real run" } (table(super::plan::confirmations(plan))) }
            @if !plan.predictions.is_empty() { h2 { "What to expect of this fleet" } (table(super::plan::predictions(&plan.predictions))) }
        };
    page(opening::plan(plan), body)
}

pub fn sweep(sweep: &Sweep) -> String {
    let subject = &sweep.offer.subject;
    let labels = sweep.setup.labels.iter().map(|(label, value)| ("label", format!("{label}={value}")));
    let swept = [("name", &subject.name), ("trace", &subject.trace), ("target", &sweep.setup.target)];
    let swept = swept
        .map(|(label, text)| (label, text.clone()))
        .into_iter()
        .chain([("SLOs", Vec::from_iter(sweep.offer.slos.clone()).join(", "))]);
    let body = html! {
        (facts(capacity::findings(sweep)))
        (table(capacity::steps(sweep)))
        details { summary { "Each step's reason and files" } (table(capacity::reasons(sweep))) }
        (caveats(&sweep.caveats))
        (charts(false, "Throughput", sweep_plots::throughput(sweep)))
        (charts(false, "Latency by class", sweep_plots::latencies(sweep)))
        (charts(false, "As the server saw it", sweep_plots::server(sweep)))
        h2 { "What was swept" }
        (facts(swept.chain(labels).collect()))
        p.aside {
            "Goodput counts the requests that met every latency limit. The charts show successful requests, and "
            "leave out steps at which the client was the limit. " (sections::TERMS)
        }
    };
    page(opening::sweep(sweep), body)
}

pub fn choice(choice: &Choice) -> String {
    let plots = sweep_plots::cost_against_latency(choice);
    let body = html! {
        (table(capacity::offers(choice)))
        p.aside { (capacity::OFFERS_NOTE) " " (sections::TERMS) }
        (charts(false, "Cost against latency: lower and further left is better", plots))
    };
    page(opening::choice(choice), body)
}

fn caveats(caveats: &[Caveat]) -> Markup {
    html! {
        @if !caveats.is_empty() {
            h2 { "Caveats" }
            ul { @for caveat in caveats.iter().take(MAX_ROWS) { li {
                @match caveat.effect {
                    Effect::NoVerdict => strong.doubt { "No verdict: " },
                    Effect::NoPass => strong.doubt { "Cannot pass: " },
                    Effect::Note => {},
                }
                (printable(&caveat.finding.to_string())) ". " span.aside { (prose(super::wording::remedy(caveat.kind()))) "." }
            } } }
        }
    }
}

fn page(Opening { word, verdict, answer, lines }: Opening, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "tailgate: " (word) }
                style { (PreEscaped(include_str!("report.css"))) }
            }
            body {
                header class=[verdict] { h1 { (word) } p { (printable(&answer)) } (facts(lines)) }
                (body)
            }
        }
    };
    page.into_string()
}
