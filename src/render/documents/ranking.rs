//! The document of a check of several candidates.

use crate::analysis::{Candidate, Ranking, RankingHeadline, Verdict, wording};
use crate::render::document::{Block, Document, Opening};
use crate::render::grid::{Entry, Grid, left, right, verdict_word};
use crate::units::{change, count, percent, quantity};

const NOTE: &str = "Candidates that pass are ranked by the requests within the SLOs, then by \
                    capacity, then by p95. That is the mean change over all classes and latencies.";

pub fn ranking(ranking: &Ranking) -> Document {
    let mut document = Document::new(Opening {
        word: verdict_word(ranking.verdict),
        verdict: Some(ranking.verdict),
        answer: ranking.headline.to_string(),
        lines: Vec::new(),
        next: next_step(ranking),
    });
    let mut candidates: Vec<&Candidate> = ranking.candidates.iter().collect();
    let is_ranked = matches!(ranking.headline.answer, RankingHeadline::Ranked { .. });
    if is_ranked {
        candidates.sort_by_key(|candidate| candidate.rank.unwrap_or(usize::MAX));
    }
    document.add(Block::Table(table(&candidates)));
    if is_ranked {
        document.add(Block::Note(NOTE.into()));
    }
    for candidate in candidates {
        if candidate
            .verdict
            .is_some_and(|verdict| verdict != Verdict::Pass)
        {
            let why = candidate
                .explanations
                .first()
                .map(|why| format!("; {}", why.summary));
            document.add(Block::Paragraph(format!(
                "{}: {}{}.",
                candidate.name,
                candidate.headline.trim_end_matches('.'),
                why.unwrap_or_default()
            )));
        }
    }
    document
}

fn next_step(ranking: &Ranking) -> String {
    let has =
        |verdict| (ranking.candidates.iter()).find(|candidate| candidate.verdict == Some(verdict));
    if let Some(failed) = has(Verdict::Fail) {
        return format!(
            "Do not roll out those that failed. Each candidate has its own report, such as \
             {}-report.html, and `tailgate shrink` cuts a failure down to a few requests.",
            failed.files
        );
    }
    match has(Verdict::Inconclusive) {
        Some(open) => format!("See {}-report.html for what would settle it.", open.files),
        None => {
            "As far as latency and errors on this traffic go, any that passed can be rolled out."
                .into()
        }
    }
}

fn table(candidates: &[&Candidate]) -> Grid {
    let row = |candidate: &&Candidate| {
        vec![
            Entry::or_dash(candidate.rank, count),
            (&candidate.name).into(),
            match candidate.verdict {
                Some(verdict) => Entry::toned(verdict_word(verdict), verdict),
                None => (&candidate.headline).into(),
            },
            Entry::or_dash(candidate.attainment, percent),
            Entry::or_dash(candidate.capacity, quantity),
            Entry::or_dash(candidate.latency_ratio, change),
            wording::listed(&candidate.differences, 4).into(),
        ]
    };
    let columns = [
        right("rank"),
        left("candidate"),
        left("verdict"),
        right("in SLOs"),
        right("req/s"),
        right("p95"),
        left("differs in"),
    ];
    Grid::new(columns, candidates.iter().map(row))
}
