//! Text for a terminal. A comparison fits one screen and leads with its verdict.

use unicode_width::UnicodeWidthStr;

use super::grid::{Grid, Tone};
use super::opening::{self, Opening};
use super::{capacity, printable, run_facts, sections, shortened};
use crate::analysis::capacity::{Choice, Plan, Sweep};
use crate::analysis::{Caveat, Effect, Prediction, Report, Summary, Trend};
use crate::units::{counted, quantity};

/// The lines of a comparison. Its details take what the verdict, the classes and the caveats leave.
const SCREEN_LINES: usize = 24;
const MAX_ROWS: usize = 120;

#[derive(Clone, Copy)]
pub struct Style {
    pub width: usize,
    pub colour: bool,
}

struct Screen {
    style: Style,
    lines: Vec<String>,
}

pub fn render(report: &Report, style: Style) -> String {
    let mut screen = Screen::opened(opening::report(report), style);
    if report.is_comparison() {
        screen.comparison(report);
    } else {
        report.runs.iter().for_each(|summary| screen.summary(summary, report.predictions.as_deref()));
        screen.slos(report, MAX_ROWS);
        screen.caveats(&report.caveats, usize::MAX);
    }
    screen.text()
}

pub fn trend(trend: &Trend, style: Style) -> String {
    // The table drops its last columns if it is too wide, and those are the checks that matter most.
    let checks = (style.width.saturating_sub(50) / 10).max(1);
    let mut screen = Screen::opened(opening::trend(trend), style);
    screen.grid(&super::trend::checks(trend, checks));
    screen.grid(&super::trend::changes(trend, checks).at_most(MAX_ROWS));
    screen.note(&format!("{}. {}", sections::MARKS, sections::TERMS));
    screen.caveats(&trend.latest().caveats, 3);
    screen.text()
}

pub fn sweep(sweep: &Sweep, style: Style) -> String {
    let mut screen = Screen::opened(opening::sweep(sweep), style);
    screen.facts(&capacity::findings(sweep));
    screen.grid(&capacity::steps(sweep).at_most(MAX_ROWS));
    screen.note(&format!("{} {}", sections::TERMS, capacity::STEPS_NOTE));
    screen.caveats(&sweep.caveats, usize::MAX);
    screen.text()
}

pub fn plan(plan: &Plan, style: Style) -> String {
    let mut screen = Screen::opened(opening::plan(plan), style);
    if !plan.curves.is_empty() {
        screen.grid(&super::plan::fleets(plan));
        screen.note(super::plan::FLEETS_NOTE);
    }
    screen.grid(&super::plan::confirmations(plan).at_most(12));
    screen.facts(&super::plan::facts(plan));
    screen.caveats(&plan.caveats, 4);
    screen.text()
}

pub fn model(model: &crate::fit::ServerModel, style: Style) -> String {
    let mut screen = Screen::opened(opening::model(model), style);
    screen.facts(&super::plan::model(model));
    screen.text()
}

pub fn choice(choice: &Choice, style: Style) -> String {
    let mut screen = Screen::opened(opening::choice(choice), style);
    screen.grid(&capacity::offers(choice).at_most(MAX_ROWS));
    screen.note(capacity::OFFERS_NOTE);
    screen.text()
}

impl Screen {
    fn new(style: Style) -> Self {
        Self { style, lines: Vec::new() }
    }

    fn text(self) -> String {
        self.lines.iter().map(|line| format!("{}\n", line.trim_end())).collect()
    }

    fn opened(opening: Opening, style: Style) -> Self {
        let mut screen = Self::new(style);
        let tone = opening.verdict.map(Tone::from).unwrap_or_default();
        screen.labelled(&format!("{}  ", opening.word), tone, &opening.answer);
        opening
            .lines
            .iter()
            .for_each(|(label, text)| screen.labelled(&format!("{label:<10}"), Tone::Plain, text));
        screen
    }

    fn note(&mut self, text: &str) {
        self.labelled("", Tone::Plain, text);
    }

    fn facts(&mut self, lines: &[(&str, String)]) {
        if !lines.is_empty() {
            self.gap();
        }
        lines.iter().for_each(|(label, text)| self.labelled(&format!("{label:<11}"), Tone::Plain, text));
    }

    fn gap(&mut self) {
        self.lines.extend(self.lines.last().is_some_and(|last| !last.is_empty()).then(String::new));
    }

    fn paint(&self, text: &str, tone: Tone) -> String {
        let code = match tone {
            Tone::Bad if self.style.colour => "1;31",
            Tone::Good if self.style.colour => "1;32",
            Tone::Doubt if self.style.colour => "33",
            _ => return text.into(),
        };
        format!("\x1b[{code}m{text}\x1b[0m")
    }

    /// Wraps `text` beside its label.
    fn labelled(&mut self, label: &str, tone: Tone, text: &str) {
        let room = self.style.width.saturating_sub(label.width()).max(10);
        let mut line = self.paint(label, tone);
        let mut used = 0;
        for word in printable(text).split(' ').map(|word| shortened(word, room)) {
            if used > 0 && used + word.width() > room {
                self.lines.push(std::mem::replace(&mut line, " ".repeat(label.width())));
                used = 0;
            }
            used += word.width() + 1;
            line += &(word + " ");
        }
        self.lines.push(line);
    }

    fn grid(&mut self, grid: &Grid) {
        if grid.rows.is_empty() {
            return;
        }
        let columns: Vec<(&str, bool)> = grid.columns().collect();
        let heading = columns.iter().map(|(heading, _)| (heading.to_string(), Tone::Plain)).collect();
        let body = grid
            .rows
            .iter()
            .map(|row| row.iter().map(|entry| (printable(&entry.text), entry.tone)).collect());
        let rows: Vec<Vec<(String, Tone)>> = [heading].into_iter().chain(body).collect();
        let mut widths: Vec<usize> = (0..columns.len())
            .map(|column| rows.iter().map(|row| row[column].0.width()).max().unwrap_or(0))
            .collect();
        let total = |widths: &[usize]| widths.iter().sum::<usize>() + 2 * (widths.len() - 1);
        // Long names give way first. If that is not enough, columns go, so that no figure is cut.
        while total(&widths) > self.style.width && widths.len() > 1 {
            match widths.iter_mut().max().filter(|widest| **widest > 16) {
                Some(widest) => *widest = (*widest - 1).min(self.style.width),
                None => drop(widths.pop()),
            }
        }
        self.gap();
        for row in rows {
            let entries =
                row.iter().zip(&widths).zip(&columns).map(|(((text, tone), width), (_, to_the_right))| {
                    let text = shortened(text, *width);
                    let padding = " ".repeat(width.saturating_sub(text.width()));
                    let text = self.paint(&text, *tone);
                    if *to_the_right { padding + &text } else { text + &padding }
                });
            self.lines.push(entries.collect::<Vec<_>>().join("  "));
        }
        self.lines.extend(grid.footnote().map(|note| shortened(&note, self.style.width)));
    }

    fn comparison(&mut self, report: &Report) {
        if let Some(quality) = &report.quality {
            self.labelled("Quality   ", Tone::Plain, &sections::quality(quality));
        }
        self.grid(&sections::overview(report).at_most(8));
        self.note(sections::LEGEND);
        self.note(sections::TERMS);
        let mut rest = Self::new(self.style);
        rest.facts(&super::coverage::facts(report));
        rest.slos(report, 4);
        let doubts = report.caveats.iter().filter(|caveat| caveat.effect != Effect::Note).count();
        rest.caveats(&report.caveats, doubts.clamp(2, 3));
        let cells = sections::notable_cells(report);
        let room = SCREEN_LINES.saturating_sub(self.lines.len() + rest.lines.len() + 4);
        if room > 0 {
            self.grid(&cells.at_most(room));
        }
        if !rest.lines.is_empty() {
            self.gap();
        }
        self.lines.extend(rest.lines);
    }

    fn slos(&mut self, report: &Report, rows: usize) {
        self.grid(&sections::slos(report).at_most(rows));
        if let Some(goodput) = sections::goodput(report) {
            self.note(&goodput);
        }
    }

    /// Caveats past the first `in_full` are only named.
    fn caveats(&mut self, caveats: &[Caveat], in_full: usize) {
        if !caveats.is_empty() {
            self.gap();
        }
        for caveat in caveats.iter().take(in_full) {
            let (label, tone) =
                if caveat.effect == Effect::Note { ("- ", Tone::Plain) } else { ("! ", Tone::Doubt) };
            self.labelled(label, tone, &super::wording::in_full_with_kind(caveat));
        }
        let mut others: Vec<String> = caveats
            .iter()
            .skip(in_full)
            .map(|caveat| {
                caveat.kind().to_string().replace("one_pair", "only one run each").replace('_', " ")
            })
            .collect();
        let number = others.len();
        others.dedup();
        if number > 0 {
            self.labelled(
                "- ",
                Tone::Plain,
                &format!("{} in --json and --html: {}.", counted(number, "more caveat"), others.join(", ")),
            );
        }
    }

    fn summary(&mut self, summary: &Summary, predictions: Option<&[Prediction]>) {
        const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
        self.gap();

        let timeline = &summary.profile.timeline;
        let merged =
            timeline.chunks(timeline.len().div_ceil(self.style.width.saturating_sub(20).max(1)).max(1));
        let rates: Vec<f64> = merged
            .map(|windows| {
                windows.iter().map(|window| window.requests_per_second).sum::<f64>() / windows.len() as f64
            })
            .collect();
        if let Some(highest) = rates.iter().copied().reduce(f64::max).filter(|_| rates.len() > 1) {
            let bars: String =
                rates.iter().map(|rate| BARS[(rate / highest * 8.0).ceil() as usize]).collect();
            self.lines.push(format!("rate {bars} 0–{}/s", quantity(highest)));
        }
        for grid in sections::figures(summary, predictions) {
            self.grid(&grid.at_most(MAX_ROWS));
        }
        if !summary.total.latency_ms.is_empty() {
            self.note(&format!(
                "{} ITL: each gap between chunks. Worst stall: a request's longest gap.",
                sections::TERMS
            ));
        }
        if predictions.is_none() {
            self.facts(&run_facts::audit(summary));
        }
    }
}
