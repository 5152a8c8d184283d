//! The documents of `sweep`, `plan`, `compare` and `fit`.

use crate::analysis::capacity::{Choice, Plan, Sweep};
use crate::fit::ServerModel;
use crate::render::document::{Block, Document, IN_FILES, ON_THE_PAGE};
use crate::render::{self, capacity, opening, sections, sweep_plots};

pub fn sweep(sweep: &Sweep) -> Document {
    let mut document = Document::new(opening::sweep(sweep));
    document.add(Block::Facts(capacity::answer_lines(sweep)));
    document.add(Block::Table(capacity::steps(sweep)));
    document.add(Block::Note(format!(
        "{} {}",
        sections::TERMS,
        capacity::STEPS_NOTE
    )));
    document.add(Block::Details {
        summary: "Each step's reason and files",
        blocks: vec![Block::Table(capacity::reasons(sweep))],
    });
    document.add_caveats(&sweep.caveats, usize::MAX);
    document.add_charts("Throughput", sweep_plots::throughput(sweep), &[]);
    document.add_charts("Latency by class", sweep_plots::latencies(sweep), &[]);
    document.add_charts("As the server saw it", sweep_plots::server(sweep), &[]);
    let note = "The charts show successful requests, and leave out steps at which the client was \
                the limit.";
    document.add_only(ON_THE_PAGE, Block::Note(note.into()));

    let subject = &sweep.configuration.subject;
    let mut setup = vec![
        ("name", subject.name.clone()),
        ("trace", subject.trace.clone()),
        ("target", sweep.setup.target.clone()),
        (
            "SLOs",
            Vec::from_iter(sweep.configuration.slos.clone()).join(", "),
        ),
    ];
    for (label, value) in &sweep.setup.labels {
        setup.push(("label", format!("{label}={value}")));
    }
    document.add_section_only(ON_THE_PAGE, "What was swept", Block::Facts(setup));
    document
}

pub fn plan(plan: &Plan) -> Document {
    let mut document = Document::new(opening::plan(plan));
    if plan.pools.len() > 1 {
        document.add_section("Pools", Block::Table(render::outlook::pools(&plan.pools)));
    }
    let by_model = || plan.curves.chunk_by(|a, b| a.model == b.model);
    for curves in by_model() {
        document.add_section(
            "Fleets, by replicas and router",
            Block::Table(render::plan::fleets(curves)),
        );
        let model = curves[0]
            .model
            .as_ref()
            .map(|name| format!("The model is {name}. "));
        document.add(Block::Note(
            model.unwrap_or_default() + render::plan::FLEETS_NOTE,
        ));
    }
    for scaling in plan
        .outlooks
        .iter()
        .filter_map(|own| own.autoscaling.as_ref())
    {
        if let Some(lines) = render::outlook::keda(scaling) {
            document.add_section("For KEDA's ScaledObject", Block::Code(lines));
        }
    }
    document.add_section(
        "The real run",
        Block::Table(render::plan::confirmations(plan).on_screen(12)),
    );
    document.add(Block::Facts(render::plan::facts(plan)));
    document.add_caveats(&plan.caveats, 4);

    for (name, model) in &plan.models {
        let mut facts = render::plan::model(model);
        facts.splice(0..0, name.iter().map(|name| ("model", name.to_string())));
        document.add_section_only(IN_FILES, "What was fitted", Block::Facts(facts));
        document.add_only(IN_FILES, Block::Table(render::plan::fitted_runs(model)));
    }
    let tails = Vec::from_iter(by_model().flat_map(|curves| render::plan::tails(plan, curves)));
    if let Some(curves) = by_model().next().filter(|_| !tails.is_empty()) {
        let routers = curves
            .chunk_by(|a, b| a.router == b.router)
            .map(|points| points[0].router.clone());
        document.add_charts(
            "Each class's latency, by replicas and router",
            tails,
            &Vec::from_iter(routers),
        );
        let note = format!(
            "Lines are predicted. A ring is measured: one replica under its share of the load \
             behind a {} router. The vertical scale is logarithmic.",
            plan.configuration
                .subject
                .router
                .as_deref()
                .unwrap_or_default()
        );
        document.add_only(ON_THE_PAGE, Block::Note(note));
    }
    document.add_charts("Hour by hour", render::plan::hours(plan), &[]);
    let predictions = Block::Table(render::plan::predictions(&plan.predictions));
    document.add_section_only(IN_FILES, "What to expect of this fleet", predictions);
    document
}

pub fn choice(choice: &Choice) -> Document {
    let mut document = Document::new(opening::choice(choice));
    document.add(Block::Table(capacity::configurations(choice)));
    document.add(Block::Note(capacity::CONFIGURATIONS_NOTE.into()));
    for configuration in &choice.sweeps {
        let differences = choice.differences_of(configuration).join(", ");
        if !differences.is_empty() {
            let name = &configuration.subject.name;
            document.add(Block::Paragraph(format!("{name} has {differences}.")));
        }
    }
    document.add_only(IN_FILES, Block::Note(sections::TERMS.into()));
    let charts = sweep_plots::cost_against_latency(choice);
    document.add_charts(
        "Cost against latency: lower and further left is better",
        charts,
        &[],
    );
    document
}

pub fn model(model: &ServerModel) -> Document {
    let mut document = Document::new(opening::model(model));
    let others = model
        .other_models
        .iter()
        .map(|(name, other)| (Some(name), other));
    for (name, model) in [(model.name.as_ref(), model)].into_iter().chain(others) {
        let mut facts = render::plan::model(model);
        facts.splice(0..0, name.map(|name| ("model", name.to_string())));
        document.add(Block::Facts(facts));
        document.add(Block::Table(render::plan::fitted_runs(model)));
    }
    document
}
