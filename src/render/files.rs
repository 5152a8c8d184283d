//! The files in which a result can be stored.

use serde::Serialize;

use super::document::Document;
use super::{csv, documents, html, junit, markdown};
use crate::analysis::capacity::{Choice, Plan, Sweep};
use crate::analysis::{Ranking, Report, Trend};

#[derive(Clone, Copy, PartialEq)]
pub enum FileFormat {
    Json,
    Html,
    Markdown,
    Csv,
    Junit,
}

pub fn json(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).expect("a result is plain data") + "\n"
}

/// The result of a command.
pub trait Reportable: Serialize + Sized {
    /// The name of its files in a results folder, without the extension.
    const NAME: &str;
    const FORMATS: &[FileFormat] = &[
        FileFormat::Json,
        FileFormat::Html,
        FileFormat::Markdown,
        FileFormat::Csv,
    ];

    fn document(&self) -> Document;

    fn csv(&self) -> String;

    /// Only a result that has JUnit among its `FORMATS` has any.
    fn junit(&self) -> Option<String> {
        None
    }

    fn render(&self, format: FileFormat) -> Option<String> {
        match format {
            FileFormat::Json => Some(json(self)),
            FileFormat::Html => Some(html::draw(&self.document())),
            FileFormat::Markdown => Some(markdown::draw(&self.document())),
            FileFormat::Csv => Some(self.csv()),
            FileFormat::Junit => self.junit(),
        }
    }

    fn file_name(format: FileFormat) -> String {
        let extension = match format {
            FileFormat::Json => "json",
            FileFormat::Html => "html",
            FileFormat::Markdown => "md",
            FileFormat::Csv => "csv",
            FileFormat::Junit => return "junit.xml".into(),
        };
        format!("{}.{extension}", Self::NAME)
    }

    fn has_file(name: &str) -> bool {
        Self::FORMATS
            .iter()
            .any(|format| Self::file_name(*format) == name)
    }
}

impl Reportable for Report {
    const NAME: &str = "report";
    const FORMATS: &[FileFormat] = &[
        FileFormat::Json,
        FileFormat::Html,
        FileFormat::Markdown,
        FileFormat::Csv,
        FileFormat::Junit,
    ];

    fn document(&self) -> Document {
        documents::report(self)
    }

    fn csv(&self) -> String {
        csv::report(self)
    }

    fn junit(&self) -> Option<String> {
        Some(junit::render(self))
    }
}

impl Reportable for Ranking {
    const NAME: &str = Report::NAME;
    const FORMATS: &[FileFormat] = Report::FORMATS;

    fn document(&self) -> Document {
        documents::ranking(self)
    }

    fn csv(&self) -> String {
        csv::ranking(self)
    }

    fn junit(&self) -> Option<String> {
        Some(junit::of_ranking(self))
    }
}

impl Reportable for Trend {
    const NAME: &str = "trend";

    fn document(&self) -> Document {
        documents::trend(self)
    }

    fn csv(&self) -> String {
        csv::trend(self)
    }
}

impl Reportable for Sweep {
    const NAME: &str = "sweep";

    fn document(&self) -> Document {
        documents::sweep(self)
    }

    fn csv(&self) -> String {
        csv::sweep(self)
    }
}

impl Reportable for Plan {
    const NAME: &str = "plan";

    fn document(&self) -> Document {
        documents::plan(self)
    }

    fn csv(&self) -> String {
        csv::plan(self)
    }
}

impl Reportable for Choice {
    const NAME: &str = "choice";

    fn document(&self) -> Document {
        documents::choice(self)
    }

    fn csv(&self) -> String {
        csv::choice(self)
    }
}
