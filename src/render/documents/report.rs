//! The document of `report`, `replay`, `predict`, `diff` and `check`.

use std::cmp::Reverse;

use crate::analysis::{Effect, Metric, Report, Side, Summary};
use crate::render::document::{Block, Document, EVERYWHERE, IN_BRIEF, IN_FILES, ON_THE_PAGE};
use crate::render::grid::Grid;
use crate::render::{
    coverage, explanation, opening, plan, plots, run_facts, sections, summary, tasks, traffic,
};

// These limits keep the page small, however many classes and runs there are.
const MAX_CLASSES: usize = 64;
const MAX_CHARTED_CLASSES: usize = 10;
const MAX_DETAILED_RUNS: usize = 6;

pub fn report(report: &Report) -> Document {
    let mut document = Document::new(opening::report(report));
    if report.is_comparison() {
        add_explanations(&mut document, report);
        if !report.cells.is_empty() || report.traffic.is_none() {
            add_comparison(&mut document, report);
        }
        add_traffic(&mut document, report);
        add_slos(&mut document, report, sections::slos(report).on_screen(4));
        // A comparison fits one screen, which has room for two or three caveats.
        let blocking = report
            .caveats
            .iter()
            .filter(|caveat| caveat.effect != Effect::Note)
            .count();
        document.add_caveats(&report.caveats, blocking.clamp(2, 3));
    } else {
        add_figures(&mut document, report);
        add_slos(&mut document, report, sections::slos(report));
        document.add_caveats(&report.caveats, usize::MAX);
    }
    document.add_section_only(
        ON_THE_PAGE,
        "The slowest task",
        Block::Timelines(report.slowest_task.clone()),
    );
    add_charts(&mut document, report);
    add_runs(&mut document, report);
    add_definitions(&mut document, report);
    document
}

fn add_traffic(document: &mut Document, report: &Report) {
    let Some(change) = &report.traffic else {
        return;
    };
    let attributions = traffic::attributions(change).at_most(MAX_CLASSES);
    document.add_section_only(IN_FILES, "Whose change it is", Block::Table(attributions));
    let changed = Block::Table(
        traffic::figures(change.changed())
            .at_most(MAX_CLASSES)
            .on_screen(14),
    );
    let media = if report.cells.is_empty() {
        EVERYWHERE
    } else {
        IN_FILES
    };
    document.add_section_only(media, "How the traffic differs", changed);
    let all = traffic::figures(change.figures.iter()).at_most(8 * MAX_CLASSES);
    document.add(Block::Details {
        summary: "Every figure of the traffic",
        blocks: vec![Block::Table(all)],
    });
}

fn add_comparison(document: &mut Document, report: &Report) {
    document.add(Block::Heading("Change by class and metric".into()));
    if report.traffic.is_some() {
        let note = "Each change is the server's part: the candidate's figure is what it would have \
                    been on the baseline's traffic.";
        document.add(Block::Note(note.into()));
    }
    document.add_only(
        IN_BRIEF,
        Block::Table(sections::overview(report).on_screen(8)),
    );
    document.add_only(IN_BRIEF, Block::Note(sections::LEGEND.into()));
    document.add_only(IN_BRIEF, Block::Note(sections::TERMS.into()));
    document.add_only(
        IN_BRIEF,
        Block::Table(
            sections::notable_cells(report)
                .at_most(12)
                .on_rest_of_screen(),
        ),
    );
    document.add_only(
        ON_THE_PAGE,
        Block::Table(sections::full_grid(report).at_most(MAX_CLASSES).compact()),
    );
    let note = format!(
        "{}. {} Point at a figure for its values.",
        sections::MARKS,
        sections::TERMS
    );
    document.add_only(ON_THE_PAGE, Block::Note(note));
    document.add(Block::Details {
        summary: "Every figure, with its 90% interval",
        blocks: vec![Block::Table(sections::all_cells(report))],
    });
    document.add_section(
        "Capacity, and what the budget covered",
        Block::Facts(coverage::facts(report)),
    );
    for explanation in &report.explanations {
        if !explanation.by_time.is_empty() {
            let blocks = vec![
                Block::Paragraph(format!("Class {}", explanation.class)),
                Block::Table(explanation::slices(explanation)),
                Block::Table(explanation::worst_requests(explanation)),
            ];
            document.add_only(
                ON_THE_PAGE,
                Block::Details {
                    summary: "Which requests lost the most time",
                    blocks,
                },
            );
        }
    }
}

fn add_explanations(document: &mut Document, report: &Report) {
    if report.explanations.is_empty() {
        return;
    }
    document.add_only(IN_FILES, Block::Heading("Why".into()));
    for explanation in &report.explanations {
        let text = format!("Class {}: {}.", explanation.class, explanation.summary);
        document.add_only(IN_FILES, Block::Paragraph(text));
    }
    document.add_only(
        ON_THE_PAGE,
        Block::Table(sections::notable_cells(report).at_most(8)),
    );
}

fn add_figures(document: &mut Document, report: &Report) {
    let run = &report.runs[0];
    document.add(Block::Rates(
        run.profile
            .timeline
            .iter()
            .map(|window| window.requests_per_second)
            .collect(),
    ));
    document.add_section("Lengths in tokens", Block::Table(summary::lengths(run)));
    match &report.predictions {
        Some(predictions) => {
            document.add_section(
                "Predicted, not measured",
                Block::Table(plan::predictions(predictions)),
            );
        }
        None => document.add_section("Latencies", Block::Table(summary::latencies(run))),
    }
    document.add(Block::Table(tasks::tasks(run)));
    document.add(Block::Table(tasks::cached_by_turn(run)));
    document.add_section(
        "Throughput and failures",
        Block::Table(summary::outcomes(run)),
    );
    if !run.total.latency_ms.is_empty() {
        let note = format!(
            "{} ITL: each gap between chunks. Worst stall: a request's longest gap.",
            sections::TERMS
        );
        document.add_only(IN_BRIEF, Block::Note(note));
    }
    document.add(Block::Facts(run_facts::audit(run)));
}

fn add_slos(document: &mut Document, report: &Report, table: Grid) {
    document.add_section("SLOs", Block::Table(table));
    if let Some(goodput) = sections::goodput(report) {
        document.add(Block::Paragraph(goodput));
    }
}

fn add_charts(document: &mut Document, report: &Report) {
    let mut legend = Vec::new();
    let classes: Vec<&str> = if report.is_comparison() {
        legend.extend(Side::BOTH.map(|side| side.to_string()));
        sections::cells_by_class(report)
            .iter()
            .map(|cells| &*cells[0].class)
            .collect()
    } else {
        let mut by_size: Vec<_> = report.runs[0].classes.iter().collect();
        by_size.sort_by_key(|class| Reverse(class.requests));
        by_size.iter().map(|class| &*class.class).collect()
    };
    let tails = classes
        .iter()
        .take(MAX_CHARTED_CLASSES)
        .flat_map(|class| plots::tails(report, class));
    document.add_charts("Latency by percentile", tails.collect(), &legend);
    if classes.len() > MAX_CHARTED_CLASSES {
        let note = format!(
            "These are {MAX_CHARTED_CLASSES} of {} classes. The tables have the others.",
            classes.len()
        );
        document.add_only(ON_THE_PAGE, Block::Note(note));
    }
    document.add_charts("Over time", plots::over_time(report), &legend);
    document.add_charts(
        "Over time, as the server saw it",
        plots::server_over_time(report),
        &legend,
    );
    document.add_charts("By prompt length", plots::by_prompt_length(report), &legend);
}

/// Says how each run was made. A comparison also gets the figures of each run.
fn add_runs(document: &mut Document, report: &Report) {
    document.add_only(ON_THE_PAGE, Block::Heading("How to reproduce".into()));
    if let Some(command) = run_facts::command_for_slice(report) {
        document.add_only(ON_THE_PAGE, Block::Command(command));
    }
    for (index, run) in report.runs.iter().enumerate() {
        if let Some(side) = run.side {
            document.add_only(
                ON_THE_PAGE,
                Block::Subheading(format!("{side}: {}", run.source)),
            );
        }
        if let Some(command) = run_facts::command(run)
            && report.coverage.is_none()
        {
            document.add_only(ON_THE_PAGE, Block::Command(command));
        }
        document.add_only(ON_THE_PAGE, Block::Facts(run_facts::provenance(run)));
        if report.is_comparison() && index < MAX_DETAILED_RUNS {
            document.add_only(ON_THE_PAGE, figures_of_run(run));
        }
    }
}

fn figures_of_run(run: &Summary) -> Block {
    let blocks = vec![
        Block::Paragraph(summary::contents(run)),
        Block::Table(summary::lengths(run).at_most(MAX_CLASSES)),
        Block::Table(summary::latencies(run)),
        Block::Table(tasks::tasks(run).at_most(MAX_CLASSES)),
        Block::Table(tasks::cached_by_turn(run).at_most(MAX_CLASSES)),
        Block::Table(summary::outcomes(run).at_most(MAX_CLASSES)),
        Block::Facts(run_facts::audit(run)),
    ];
    Block::Details {
        summary: "This run's lengths, latencies, throughput and failures",
        blocks,
    }
}

fn add_definitions(document: &mut Document, report: &Report) {
    let mut metrics = Metric::LATENCIES.to_vec();
    if report.runs.iter().all(|run| run.total.tasks.is_none()) {
        metrics.retain(|metric| *metric != Metric::Task);
    }
    metrics.push(Metric::ErrorRate);
    let definitions = metrics
        .iter()
        .map(|metric| (metric.label(), metric.definition().into()))
        .collect();
    document.add_section_only(ON_THE_PAGE, "Definitions", Block::Facts(definitions));
    let note = "In a comparison and against an SLO, a failed request ranks as the slowest. \
                Quantiles interpolate linearly.";
    document.add_only(ON_THE_PAGE, Block::Note(note.into()));
}
