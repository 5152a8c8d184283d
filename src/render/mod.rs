//! Formats results, and computes nothing.
//!
//! Each result builds one `Document` in `documents`. The terminal, Markdown and HTML can each draw
//! any document. JSON, CSV and JUnit are written from the result's fields. Class names, models and
//! labels are users' text, and each format keeps them text.

mod axis;
mod capacity;
mod chart;
pub mod coverage;
mod csv;
mod document;
mod documents;
mod explanation;
mod files;
mod grid;
mod html;
mod junit;
mod markdown;
mod next_steps;
mod opening;
mod outlook;
mod plan;
mod plots;
mod reproduction;
mod run_facts;
mod sections;
mod summary;
mod sweep_plots;
mod task_chart;
mod tasks;
pub mod terminal;
mod text;
mod traffic;
mod trend;

pub use csv::write_pairs;
pub use document::Document;
pub use documents::model as model_document;
pub use files::{FileFormat, Reportable, json};
pub use reproduction::Reproduction;
pub use text::printable;
