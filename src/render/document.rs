//! What a report says, apart from how a format draws it.

use super::chart::Chart;
use super::grid::Grid;
use crate::analysis::{Caveat, TaskTimeline, Verdict};

/// Lines of a label and a text.
pub type Facts = Vec<(&'static str, String)>;

/// The top of every report.
pub struct Opening {
    /// The first word, such as PASS or PLAN.
    pub word: &'static str,
    pub verdict: Option<Verdict>,
    pub answer: String,
    pub lines: Facts,
    /// What the reader should do next.
    pub next: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Medium {
    Terminal,
    Markdown,
    Html,
}

pub const EVERYWHERE: &[Medium] = &[Medium::Terminal, Medium::Markdown, Medium::Html];
/// A terminal and a comment on a pull request have little room.
pub const IN_BRIEF: &[Medium] = &[Medium::Terminal, Medium::Markdown];
pub const IN_FILES: &[Medium] = &[Medium::Markdown, Medium::Html];
pub const ON_THE_PAGE: &[Medium] = &[Medium::Html];

pub enum Block {
    /// A terminal leaves out headings and subheadings.
    Heading(String),
    Subheading(String),
    Paragraph(String),
    /// A remark on the table or the charts beside it.
    Note(String),
    Facts(Facts),
    Command(String),
    /// Lines to copy. They are tailgate's own, with nothing of the user's in them.
    Code(String),
    Table(Grid),
    /// A terminal spells out only the first `on_screen` caveats, and names the rest.
    Caveats {
        caveats: Vec<Caveat>,
        on_screen: usize,
    },
    /// Blocks that stay folded until the reader opens them. A terminal leaves them out.
    Details {
        summary: &'static str,
        blocks: Vec<Block>,
    },
    /// The requests a second in each window of a table. Only a terminal draws it, as a row of bars.
    Rates(Vec<f64>),
    /// Only the page draws charts. `legend` names the series that need a key.
    Charts {
        charts: Vec<Chart>,
        legend: Vec<String>,
    },
    /// Only the page draws timelines.
    Timelines(Vec<TaskTimeline>),
}

impl Block {
    fn is_empty(&self) -> bool {
        match self {
            Self::Facts(facts) => facts.is_empty(),
            Self::Table(grid) => grid.rows.is_empty(),
            Self::Caveats { caveats, .. } => caveats.is_empty(),
            Self::Charts { charts, .. } => charts.iter().all(Chart::is_empty),
            Self::Timelines(timelines) => timelines.is_empty(),
            _ => false,
        }
    }
}

pub struct Document {
    pub opening: Opening,
    blocks: Vec<(&'static [Medium], Block)>,
}

impl Document {
    pub fn new(opening: Opening) -> Self {
        Self {
            opening,
            blocks: Vec::new(),
        }
    }

    pub fn add(&mut self, block: Block) {
        self.add_only(EVERYWHERE, block);
    }

    /// An empty table, list or chart is left out.
    pub fn add_only(&mut self, media: &'static [Medium], block: Block) {
        if !block.is_empty() {
            self.blocks.push((media, block));
        }
    }

    pub fn add_section(&mut self, heading: &str, block: Block) {
        self.add_section_only(EVERYWHERE, heading, block);
    }

    /// If the block is empty, its heading is left out too.
    pub fn add_section_only(&mut self, media: &'static [Medium], heading: &str, block: Block) {
        if !block.is_empty() {
            self.blocks.push((media, Block::Heading(heading.into())));
            self.blocks.push((media, block));
        }
    }

    pub fn add_charts(&mut self, heading: &str, charts: Vec<Chart>, legend: &[String]) {
        self.add_section_only(
            ON_THE_PAGE,
            heading,
            Block::Charts {
                charts,
                legend: legend.into(),
            },
        );
    }

    pub fn add_caveats(&mut self, caveats: &[Caveat], on_screen: usize) {
        self.add_section(
            "Caveats",
            Block::Caveats {
                caveats: caveats.into(),
                on_screen,
            },
        );
    }

    pub fn blocks_for(&self, medium: Medium) -> impl Iterator<Item = &Block> {
        self.blocks
            .iter()
            .filter(move |(media, _)| media.contains(&medium))
            .map(|(_, block)| block)
    }
}
