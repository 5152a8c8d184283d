//! Draws a document as Markdown that is short enough for one comment on a pull request.

use super::document::{Block, Document, Medium};
use super::grid::{Alignment, Entry, Grid, Tone};
use super::text::printable;
use crate::analysis::wording;

const MAX_ROWS: usize = 100;

pub fn draw(document: &Document) -> String {
    let opening = &document.opening;
    let mut text = format!(
        "## tailgate: {}\n\n**{}**\n\n",
        opening.word,
        escaped(&opening.answer)
    );
    for (label, line) in &opening.lines {
        text += &format!("**{label}:** {}\n\n", escaped(line));
    }
    text += &format!("**Next:** {}\n\n", escaped(&opening.next));
    text.extend(document.blocks_for(Medium::Markdown).map(draw_block));
    text
}

fn draw_block(block: &Block) -> String {
    match block {
        Block::Heading(text) => format!("### {}\n\n", escaped(text)),
        Block::Subheading(text) => format!("#### {}\n\n", escaped(text)),
        Block::Paragraph(text) | Block::Note(text) | Block::Command(text) => {
            format!("{}\n\n", escaped(text))
        }
        Block::Code(lines) => format!("```\n{lines}\n```\n\n"),
        Block::Facts(lines) => list(lines.iter().map(|(label, line)| format!("{label}: {line}"))),
        Block::Table(grid) => table(grid),
        Block::Caveats { caveats, .. } => list(
            caveats
                .iter()
                .map(|caveat| format!("({}) {}", caveat.kind(), wording::in_full(caveat))),
        ),
        Block::Details { summary, blocks } => {
            let content: String = blocks.iter().map(draw_block).collect();
            format!("<details><summary>{summary}</summary>\n\n{content}</details>\n\n")
        }
        Block::Rates(_) | Block::Charts { .. } | Block::Timelines(_) => String::new(),
    }
}

pub(super) fn escaped(text: &str) -> String {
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

pub(super) fn table(grid: &Grid) -> String {
    if grid.rows.is_empty() {
        return String::new();
    }
    let mut text = table_line(grid.columns.iter().map(|column| column.heading.clone()));
    text += &table_line(grid.columns.iter().map(|column| match column.alignment {
        Alignment::Left => "---".into(),
        Alignment::Right => "--:".into(),
    }));
    for row in grid.rows.iter().take(MAX_ROWS) {
        text += &table_line(row.iter().map(table_cell));
    }
    if let Some(note) = grid.footnote(MAX_ROWS) {
        text += &format!("\n{note}\n");
    }
    text + "\n"
}

fn table_line(cells: impl Iterator<Item = String>) -> String {
    format!("| {} |\n", Vec::from_iter(cells).join(" | "))
}

fn table_cell(entry: &Entry) -> String {
    if entry.tone == Tone::Bad {
        format!("**{}**", escaped(&entry.text))
    } else {
        escaped(&entry.text)
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    let items: String = items
        .take(MAX_ROWS)
        .map(|item| format!("- {}\n", escaped(&item)))
        .collect();
    items + "\n"
}
