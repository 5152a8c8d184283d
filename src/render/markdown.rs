//! Markdown for a pull request, short enough for one comment.

use super::grid::{Grid, Tone};
use super::{capacity, printable, run_facts, sections, verdict_word};
use crate::analysis::capacity::{Choice, Plan, Sweep};
use crate::analysis::{Caveat, Report};

const MAX_ROWS: usize = 100;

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
    let mut text = match report.verdict {
        Some(verdict) => heading(verdict_word(verdict), &report.headline.to_string()),
        None => "## tailgate report\n\n".into(),
    };
    if report.is_comparison() {
        text += &list(
            report
                .explanations
                .iter()
                .map(|explanation| format!("Class {}: {}.", explanation.class, explanation.summary)),
        );
        text += &format!(
            "{}{}\n\n{}",
            table(sections::overview(report)),
            sections::LEGEND,
            table(sections::notable_cells(report).at_most(12))
        );
    } else {
        for summary in &report.runs {
            text += &format!("{}\n\n", escaped(&sections::contents(summary)));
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
            "<details><summary>Every cell</summary>\n\n{}</details>\n",
            table(sections::all_cells(report))
        );
    }
    text
}

pub fn sweep(sweep: &Sweep) -> String {
    let heading = heading(capacity::title(sweep.verdict, "CAPACITY"), &sweep.headline.to_string());
    [heading, table(capacity::steps(sweep)), facts(capacity::findings(sweep)), caveats(&sweep.caveats)]
        .concat()
}

pub fn plan(plan: &Plan) -> String {
    let heading = heading(capacity::title(plan.offer.verdict, "PLAN"), &plan.headline.to_string());
    let tables = [super::plan::fleets(plan), super::plan::confirmations(plan)].map(table).concat();
    [heading, tables, facts(super::plan::facts(plan)), caveats(&plan.caveats)].concat()
}

pub fn choice(choice: &Choice) -> String {
    heading(capacity::title(choice.verdict, "CHEAPEST"), &choice.headline.to_string())
        + &table(capacity::offers(choice))
}

fn heading(word: &str, headline: &str) -> String {
    format!("## tailgate: {word}\n\n**{}**\n\n", escaped(headline))
}

fn facts(lines: Vec<(&str, String)>) -> String {
    list(lines.into_iter().map(|(label, line)| format!("{label}: {line}")))
}

fn caveats(caveats: &[Caveat]) -> String {
    let items =
        list(caveats.iter().map(|caveat| format!("({}) {}", caveat.kind(), sections::caveat(caveat))));
    if items.is_empty() { items } else { format!("### Caveats\n\n{items}") }
}
