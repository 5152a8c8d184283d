//! Draws a document as one self-contained page, with no script, no font and no request to anywhere.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::document::{Block, Document, Facts, Medium};
use super::grid::{Alignment, Grid, Tone};
use super::task_chart;
use super::text::printable;
use crate::analysis::{Caveat, Effect, wording};

const MAX_ROWS: usize = 400;
/// A longer word that starts with two dashes is no flag of ours.
const MAX_FLAG_BYTES: usize = 24;

pub fn draw(document: &Document) -> String {
    let opening = &document.opening;
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy"
                    content="default-src 'none'; style-src 'unsafe-inline'";
                title { "tailgate: " (opening.word) }
                style { (PreEscaped(include_str!("report.css"))) }
            }
            body {
                header class=[opening.verdict] {
                    h1 { (opening.word) }
                    p { (printable(&opening.answer)) }
                    dl { (facts(&opening.lines)) dt { "Next" } dd { (advice(&opening.next)) } }
                }
                @for block in document.blocks_for(Medium::Html) { (draw_block(block)) }
            }
        }
    };
    page.into_string()
}

fn draw_block(block: &Block) -> Markup {
    match block {
        Block::Heading(text) => html! { h2 { (printable(text)) } },
        Block::Subheading(text) => html! { h3 { (printable(text)) } },
        Block::Paragraph(text) => html! { p { (printable(text)) } },
        Block::Note(text) => html! { p.aside { (printable(text)) } },
        Block::Facts(lines) => html! { dl { (facts(lines)) } },
        Block::Command(text) => html! { dl { dt { "command" } dd.code { (printable(text)) } } },
        Block::Code(lines) => html! { pre { (lines) } },
        Block::Table(grid) if grid.rows.is_empty() => html! {},
        Block::Table(grid) if grid.is_compact => html! { div.grid { (table(grid)) } },
        Block::Table(grid) => table(grid),
        Block::Caveats { caveats, .. } => html! {
            ul { @for item in caveats.iter().take(MAX_ROWS) { li { (caveat(item)) } } }
        },
        Block::Details { summary, blocks } => html! {
            details { summary { (summary) } @for block in blocks { (draw_block(block)) } }
        },
        Block::Charts { charts, legend } => html! {
            @if !legend.is_empty() {
                p.aside {
                    @for name in legend { span class={ "key " (name) } {} " " (name) " " }
                    "· Point at a dot for its value."
                }
            }
            div.charts { @for chart in charts { (chart) } }
        },
        Block::Timelines(timelines) => task_chart::draw_all(timelines),
        Block::Rates(_) => html! {},
    }
}

fn facts(lines: &Facts) -> Markup {
    html! { @for (label, text) in lines { dt { (label) } dd { (printable(text)) } } }
}

fn css_class(tone: Tone) -> Option<&'static str> {
    match tone {
        Tone::Plain => None,
        Tone::Bad => Some("bad"),
        Tone::Good => Some("good"),
        Tone::Warning => Some("doubt"),
    }
}

fn table(grid: &Grid) -> Markup {
    html! {
        div.scroll { table {
            thead { tr { @for column in &grid.columns {
                th.r[column.alignment == Alignment::Right] scope="col" { (column.heading) }
            } } }
            tbody { @for row in grid.rows.iter().take(MAX_ROWS) {
                tr { @for (entry, column) in row.iter().zip(&grid.columns) {
                    td.r[column.alignment == Alignment::Right] title=[&entry.detail] {
                        span class=[css_class(entry.tone)] { (printable(&entry.text)) }
                    }
                } }
            } }
        } }
        @if let Some(note) = grid.footnote(MAX_ROWS) { p.aside { (note) } }
    }
}

fn caveat(caveat: &Caveat) -> Markup {
    html! {
        @match caveat.effect {
            Effect::NoVerdict => strong.doubt { "No verdict: " },
            Effect::NoPass => strong.doubt { "Cannot pass: " },
            Effect::Note => {},
        }
        (printable(&caveat.detail.to_string())) ". "
        span.aside { (advice(wording::remedy(&caveat.detail))) "." }
    }
}

/// Sets the commands between backticks, and the flags, as code.
fn advice(text: &str) -> Markup {
    html! {
        @for (index, segment) in printable(text).split('`').enumerate() {
            @if index % 2 == 1 {
                code { (segment) }
            } @else {
                @for word in segment.split_inclusive(' ') { (word_or_flag(word)) }
            }
        }
    }
}

/// A flag gets a class of its own, so that no line breaks between its dashes.
fn word_or_flag(word: &str) -> Markup {
    if word.starts_with("--") && word.len() < MAX_FLAG_BYTES {
        let (flag, space) = word.split_at(word.trim_end().len());
        html! { code.flag { (flag) } (space) }
    } else {
        html! { (word) }
    }
}
