//! Draws a document as text for a terminal.

use anstyle::AnsiColor;
use unicode_width::UnicodeWidthStr;

use super::document::{Block, Document, Medium};
use super::grid::{Alignment, Entry, Grid, ScreenRows, Tone};
use super::text::{printable, shortened};
use crate::analysis::{Caveat, CaveatKind, Effect, wording};
use crate::units::{counted, quantity};

const SCREEN_LINES: usize = 24;
/// Besides its rows, a table takes a heading, a footnote and a blank line on each side.
const LINES_AROUND_A_TABLE: usize = 4;
const MAX_ROWS: usize = 120;
const COLUMN_GAP: &str = "  ";
/// A narrower column may hold figures, which are never cut.
const MIN_CUT_COLUMN: usize = 16;
const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

#[derive(Clone, Copy)]
pub struct Style {
    pub width: usize,
    pub colour: bool,
}

pub fn draw(document: &Document, style: Style) -> String {
    // A first pass shows how many lines are left for a table that takes the rest of the screen.
    let lines_without_it = Screen::of(document, style, 0).lines.len();
    // That pass counts the one blank line that stands in place of the table.
    let spare_rows = (SCREEN_LINES + 1).saturating_sub(lines_without_it + LINES_AROUND_A_TABLE);
    let screen = Screen::of(document, style, spare_rows);
    screen
        .lines
        .iter()
        .map(|line| format!("{}\n", line.trim_end()))
        .collect()
}

struct Screen {
    style: Style,
    lines: Vec<String>,
}

/// A column of a table that has room on the screen.
struct ShownColumn {
    index: usize,
    width: usize,
}

impl Screen {
    fn of(document: &Document, style: Style, spare_rows: usize) -> Self {
        let mut screen = Self {
            style,
            lines: Vec::new(),
        };
        let opening = &document.opening;
        let tone = opening.verdict.map(Tone::from).unwrap_or_default();
        screen.labelled(&format!("{}  ", opening.word), tone, &opening.answer);
        for (label, text) in &opening.lines {
            screen.labelled(&format!("{label:<10}"), Tone::Plain, text);
        }
        screen.labelled("Next      ", Tone::Plain, &opening.next);
        for block in document.blocks_for(Medium::Terminal) {
            screen.block(block, spare_rows);
        }
        screen
    }

    fn block(&mut self, block: &Block, spare_rows: usize) {
        match block {
            Block::Paragraph(text) | Block::Note(text) | Block::Command(text) => {
                self.labelled("", Tone::Plain, text)
            }
            Block::Code(lines) => {
                self.blank_line();
                self.lines.extend(lines.lines().map(String::from));
                self.blank_line();
            }
            Block::Facts(lines) => {
                self.blank_line();
                for (label, text) in lines {
                    self.labelled(&format!("{label:<11}"), Tone::Plain, text);
                }
            }
            Block::Table(grid) => match grid.screen_rows {
                ScreenRows::All => self.table(grid, MAX_ROWS),
                ScreenRows::AtMost(rows) => self.table(grid, rows),
                ScreenRows::RestOfScreen => self.table(grid, spare_rows),
            },
            Block::Caveats { caveats, on_screen } => self.caveats(caveats, *on_screen),
            Block::Rates(rates) => self.rates(rates),
            Block::Heading(_)
            | Block::Subheading(_)
            | Block::Details { .. }
            | Block::Charts { .. }
            | Block::Timelines(_) => {}
        }
    }

    fn blank_line(&mut self) {
        if self.lines.last().is_some_and(|last| !last.is_empty()) {
            self.lines.push(String::new());
        }
    }

    fn paint(&self, text: &str, tone: Tone) -> String {
        if !self.style.colour {
            return text.into();
        }
        let style = match tone {
            Tone::Plain => anstyle::Style::new(),
            Tone::Bad => AnsiColor::Red.on_default().bold(),
            Tone::Good => AnsiColor::Green.on_default().bold(),
            Tone::Warning => AnsiColor::Yellow.on_default(),
        };
        format!("{style}{text}{style:#}")
    }

    /// Wraps `text` beside its label.
    fn labelled(&mut self, label: &str, tone: Tone, text: &str) {
        let width = self.style.width.saturating_sub(label.width()).max(10);
        // A flag or a class's name must not break at its hyphen.
        let options =
            textwrap::Options::new(width).word_splitter(textwrap::WordSplitter::NoHyphenation);
        for (index, line) in textwrap::wrap(&printable(text), options).iter().enumerate() {
            let margin = if index == 0 {
                self.paint(label, tone)
            } else {
                " ".repeat(label.width())
            };
            self.lines.push(margin + line);
        }
    }

    fn table(&mut self, grid: &Grid, max_rows: usize) {
        if max_rows == 0 {
            return;
        }
        let headings: Vec<Entry> = grid
            .columns
            .iter()
            .map(|column| Entry::from(&column.heading))
            .collect();
        let mut rows = vec![&headings];
        rows.extend(grid.rows.iter().take(max_rows));
        let columns = self.columns_that_fit(grid, &rows);
        self.blank_line();
        for row in rows {
            let cells = columns.iter().map(|column| {
                self.table_cell(
                    &row[column.index],
                    column.width,
                    grid.columns[column.index].alignment,
                )
            });
            self.lines.push(Vec::from_iter(cells).join(COLUMN_GAP));
        }
        if let Some(note) = grid.footnote(max_rows) {
            self.lines.push(shortened(&note, self.style.width));
        }
    }

    /// A time series loses its oldest columns first. Then long names are cut, and then the last
    /// columns go.
    fn columns_that_fit(&self, grid: &Grid, rows: &[&Vec<Entry>]) -> Vec<ShownColumn> {
        let mut columns = Vec::new();
        for index in 0..grid.columns.len() {
            let width = rows
                .iter()
                .map(|row| printable(&row[index].text).width())
                .max()
                .unwrap_or(0);
            columns.push(ShownColumn {
                index,
                width: width.min(self.style.width),
            });
        }
        while columns.len() > 1 {
            let gaps = COLUMN_GAP.len() * (columns.len() - 1);
            if columns.iter().map(|column| column.width).sum::<usize>() + gaps <= self.style.width {
                break;
            }
            if let Some(oldest) = grid.first_time_column
                && oldest + 1 < columns.len()
            {
                columns.remove(oldest);
                continue;
            }
            let widest = columns
                .iter_mut()
                .max_by_key(|column| column.width)
                .expect("there are columns");
            if widest.width > MIN_CUT_COLUMN {
                widest.width -= 1;
            } else {
                columns.pop();
            }
        }
        columns
    }

    fn table_cell(&self, entry: &Entry, width: usize, alignment: Alignment) -> String {
        let text = shortened(&printable(&entry.text), width);
        let padding = " ".repeat(width.saturating_sub(text.width()));
        let text = self.paint(&text, entry.tone);
        match alignment {
            Alignment::Left => text + &padding,
            Alignment::Right => padding + &text,
        }
    }

    /// Caveats past the first `in_full` are only named.
    fn caveats(&mut self, caveats: &[Caveat], in_full: usize) {
        self.blank_line();
        let (first, others) = caveats.split_at(in_full.min(caveats.len()));
        for caveat in first {
            let text = wording::in_full_with_kind(caveat);
            if caveat.effect == Effect::Note {
                self.labelled("- ", Tone::Plain, &text);
            } else {
                self.labelled("! ", Tone::Warning, &text);
            }
        }
        if !others.is_empty() {
            let mut names: Vec<String> =
                others.iter().map(|caveat| name_of(caveat.kind())).collect();
            names.dedup();
            let text = format!(
                "{} in --json and --html: {}.",
                counted(others.len(), "more caveat"),
                names.join(", ")
            );
            self.labelled("- ", Tone::Plain, &text);
        }
    }

    fn rates(&mut self, rates: &[f64]) {
        self.blank_line();
        let max_bars = self.style.width.saturating_sub(20).max(1);
        let windows_per_bar = rates.len().div_ceil(max_bars).max(1);
        let means: Vec<f64> = rates
            .chunks(windows_per_bar)
            .map(|rates| rates.iter().sum::<f64>() / rates.len() as f64)
            .collect();
        if means.len() > 1 {
            let highest = means.iter().copied().fold(0.0, f64::max);
            let bars: String = means
                .iter()
                .map(|rate| BARS[(rate / highest * 8.0).ceil() as usize])
                .collect();
            self.lines
                .push(format!("rate {bars} 0–{}/s", quantity(highest)));
        }
    }
}

fn name_of(kind: CaveatKind) -> String {
    match kind {
        CaveatKind::OnePair => "only one run each".into(),
        _ => kind.to_string().replace('_', " "),
    }
}
