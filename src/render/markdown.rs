//! Markdown for a pull request, short enough for one comment.

use super::grid::{Grid, Tone};
use super::opening::{self, Opening};
use super::{capacity, printable, run_facts, sections};
use crate::analysis::capacity::{Choice, Plan, Sweep};
use crate::analysis::{Caveat, Report, Trend};

const MAX_ROWS: usize = 100;
const MAX_CHECKS: usize = 12;

fn escaped(text: &str) -> String {
    let mut safe = String::new();
    for c in printable(text).chars() {
        match c {
            '<' => safe += "&lt;",
            '>' => safe += "&gt;",
            '&' => safe += "&amp;",
            // A forge would turn these into a notification of whoever has that name.
            '@' | '#' => safe.extend([c, '\u{200b}']),
            '\\' | '|' | '`' | '*' | '_' | '[' | ']' | '~' | '$' | '!' => safe.extend(['\\', c]),
            _ => safe.push(c),
        }
    }
    safe
}

fn table(grid: Grid) -> String {
    let grid = grid.at_most(MAX_ROWS);
    if grid.rows.is_empty() {
        return String::new();
    }
    let line = |entries: Vec<String>| format!("| {} |\n", entries.join(" | "));
    let mut text = line(grid.columns().map(|(heading, _)| heading.into()).collect());
    text += &line(
        grid.columns().map(|(_, to_the_right)| if to_the_right { "--:" } else { "---" }.into()).collect(),
    );
    for row in &grid.rows {
        text += &line(
            row.iter()
                .map(|entry| {
                    if entry.tone == Tone::Bad {
                        format!("**{}**", escaped(&entry.text))
                    } else {
                        escaped(&entry.text)
                    }
                })
                .collect(),
        );
    }
    text + &grid.footnote().map(|note| format!("\n{note}\n")).unwrap_or_default() + "\n"
}

fn list(items: impl Iterator<Item = String>) -> String {
    let items: String = items.take(MAX_ROWS).map(|item| format!("- {}\n", escaped(&item))).collect();
    if items.is_empty() { items } else { items + "\n" }
}

pub fn render(report: &Report) -> String {
    let mut text = heading(opening::report(report));
    if report.is_comparison() {
        text += &list(
            report
                .explanations
                .iter()
                .skip(1)
                .map(|explanation| format!("Class {}: {}.", explanation.class, explanation.summary)),
        );
        text += &format!(
            "{}{} {}\n\n{}",
            table(sections::overview(report)),
            sections::LEGEND,
            sections::TERMS,
            table(sections::notable_cells(report).at_most(12))
        );
    } else {
        for summary in &report.runs {
            text.extend(sections::figures(summary, report.predictions.as_deref()).map(table));
            text += &facts(run_facts::audit(summary));
        }
    }
    text += &facts(super::coverage::facts(report));
    text += &table(sections::slos(report));
    text.extend(sections::goodput(report).map(|goodput| goodput + "\n\n"));
    text.extend(
        report.quality.iter().map(|quality| format!("Quality {}\n\n", escaped(&sections::quality(quality)))),
    );
    text += &caveats(&report.caveats);
    if report.is_comparison() {
        text += &format!(
            "<details><summary>Every figure</summary>\n\n{}</details>\n",
            table(sections::all_cells(report))
        );
    }
    text
}

pub fn trend(trend: &Trend) -> String {
    let tables = [super::trend::checks(trend, MAX_CHECKS), super::trend::changes(trend, MAX_CHECKS)]
        .map(table)
        .concat();
    let legend = format!("{}. {}\n\n", sections::MARKS, sections::TERMS);
    [heading(opening::trend(trend)), tables, legend, caveats(&trend.latest().caveats)].concat()
}

pub fn sweep(sweep: &Sweep) -> String {
    let body = [facts(capacity::findings(sweep)), table(capacity::steps(sweep)), caveats(&sweep.caveats)];
    heading(opening::sweep(sweep)) + &body.concat()
}

pub fn plan(plan: &Plan) -> String {
    let tables = [super::plan::fleets(plan), super::plan::confirmations(plan)].map(table).concat();
    [heading(opening::plan(plan)), tables, facts(super::plan::facts(plan)), caveats(&plan.caveats)].concat()
}

pub fn choice(choice: &Choice) -> String {
    [
        heading(opening::choice(choice)),
        table(capacity::offers(choice)),
        escaped(capacity::OFFERS_NOTE),
        "\n".into(),
    ]
    .concat()
}

fn heading(opening: Opening) -> String {
    let lines: String =
        opening.lines.iter().map(|(label, line)| format!("**{label}:** {}\n\n", escaped(line))).collect();
    format!("## tailgate: {}\n\n**{}**\n\n{lines}", opening.word, escaped(&opening.answer))
}

fn facts(lines: Vec<(&str, String)>) -> String {
    list(lines.into_iter().map(|(label, line)| format!("{label}: {line}")))
}

fn caveats(caveats: &[Caveat]) -> String {
    let items =
        list(caveats.iter().map(|caveat| format!("({}) {}", caveat.kind(), super::wording::in_full(caveat))));
    if items.is_empty() { items } else { format!("### Caveats\n\n{items}") }
}
