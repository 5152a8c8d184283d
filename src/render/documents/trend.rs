//! The document of `trend`.

use crate::analysis::Trend;
use crate::render::document::{Block, Document, IN_BRIEF, ON_THE_PAGE};
use crate::render::trend::{changes, charts, checks};
use crate::render::{opening, sections};

const CHECKS_IN_BRIEF: usize = 12;
/// Two years of weekly checks.
const CHECKS_ON_THE_PAGE: usize = 104;

pub fn trend(trend: &Trend) -> Document {
    let mut document = Document::new(opening::trend(trend));
    for (media, latest) in [
        (IN_BRIEF, CHECKS_IN_BRIEF),
        (ON_THE_PAGE, CHECKS_ON_THE_PAGE),
    ] {
        document.add_section_only(media, "The checks", Block::Table(checks(trend, latest)));
    }
    document.add_charts("Each class against the fixed baseline", charts(trend), &[]);
    for (media, latest) in [
        (IN_BRIEF, CHECKS_IN_BRIEF),
        (ON_THE_PAGE, CHECKS_ON_THE_PAGE),
    ] {
        document.add_section_only(
            media,
            "Change from the fixed baseline",
            Block::Table(changes(trend, latest)),
        );
    }
    document.add(Block::Note(format!(
        "{}, – the runs do not compare. {}",
        sections::MARKS,
        sections::TERMS
    )));
    document.add_caveats(&trend.latest().caveats, 3);
    document
}
