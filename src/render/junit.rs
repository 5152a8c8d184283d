//! JUnit XML: a test case for the verdict, and one for each cell and each SLO.

use maud::html;

use super::sections;
use super::text::printable;
use crate::analysis::{Caveat, Ranking, Report, SloStatus, Status, Verdict, wording};

struct Case {
    class: String,
    name: String,
    /// The name of the element that says why the case did not pass.
    result: Option<&'static str>,
    message: String,
}

/// HTML's escapes for text and quoted attributes are XML's too.
fn escaped(text: &str) -> String {
    html! { (printable(text)) }.into_string()
}

fn result_of(status: Status) -> Option<&'static str> {
    match status {
        Status::Regressed => Some("failure"),
        Status::Unknown => Some("skipped"),
        Status::Improved | Status::Unchanged => None,
    }
}

impl Case {
    fn to_xml(&self) -> String {
        let message = escaped(&self.message);
        let inside = match self.result {
            Some(result) => format!("<{result} message=\"{message}\"/>"),
            None => format!("<system-out>{message}</system-out>"),
        };
        format!(
            "<testcase classname=\"{}\" name=\"{}\">{inside}</testcase>\n",
            escaped(&self.class),
            escaped(&self.name)
        )
    }
}

fn cases(report: &Report) -> Vec<Case> {
    // A missing verdict counts as an error, so that a CI which reads only this file does not show
    // green.
    let result = match report.verdict {
        Some(Verdict::Fail) => Some("failure"),
        Some(Verdict::Inconclusive) => Some("error"),
        None if report.is_in_doubt() => Some("error"),
        Some(Verdict::Pass) | None => None,
    };
    let mut cases = vec![Case {
        class: "tailgate".into(),
        name: "verdict".into(),
        result,
        message: report.headline.to_string(),
    }];
    cases.extend(report.cells.iter().map(|cell| {
        let result = result_of(cell.status);
        Case {
            class: cell.class.to_string(),
            name: cell.name(),
            result,
            message: format!("{}: {}", cell.describe(), sections::reason_of(cell)),
        }
    }));
    cases.extend(report.quality.iter().map(|quality| Case {
        class: "tailgate".into(),
        name: "quality".into(),
        result: result_of(quality.status),
        message: quality.describe(),
    }));
    cases.extend(report.slos.iter().map(|slo| {
        let result = match slo.status {
            SloStatus::Missed => Some("failure"),
            SloStatus::Unknown => Some("skipped"),
            SloStatus::Met => None,
        };
        Case {
            class: slo.class.to_string(),
            name: format!("SLO {}", slo.slo),
            result,
            message: slo.reason.to_string(),
        }
    }));
    cases
}

pub fn render(report: &Report) -> String {
    suite(&cases(report), &report.caveats)
}

/// A test case for each candidate.
pub fn of_ranking(ranking: &Ranking) -> String {
    let cases = ranking.candidates.iter().map(|candidate| Case {
        class: "tailgate".into(),
        name: candidate.name.clone(),
        result: match candidate.verdict {
            Some(Verdict::Pass) => None,
            Some(Verdict::Fail) => Some("failure"),
            Some(Verdict::Inconclusive) => Some("error"),
            None => Some("skipped"),
        },
        message: candidate.headline.clone(),
    });
    suite(&Vec::from_iter(cases), &[])
}

fn suite(cases: &[Case], caveats: &[Caveat]) -> String {
    let [failures, errors, skipped] = ["failure", "error", "skipped"].map(|result| {
        cases
            .iter()
            .filter(|case| case.result == Some(result))
            .count()
    });
    let counts = format!(
        r#"name="tailgate" tests="{}" failures="{failures}" errors="{errors}" skipped="{skipped}""#,
        cases.len()
    );
    let mut xml = format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {counts}>\n<testsuite {counts}>\n"
    );
    for case in cases {
        xml += &case.to_xml();
    }
    let caveats: String = caveats
        .iter()
        .map(|caveat| {
            format!(
                "{}: {}\n",
                caveat.kind(),
                escaped(&wording::in_full(caveat))
            )
        })
        .collect();
    xml + &format!("<system-out>{caveats}</system-out>\n</testsuite>\n</testsuites>\n")
}
