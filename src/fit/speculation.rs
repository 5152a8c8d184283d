//! What runs show of their server's speculation, so that a model is fitted to its steps.

use crate::sim::Speculation;
use crate::sim::model::engine::accepted_tokens;
use crate::trace::speculation::{AcceptanceProbe, LEAST_GAIN};
use crate::trace::{CountSource, Row, Table};

/// The steps of a table whose server speculates.
#[derive(Clone, Copy)]
pub struct Steps {
    /// The table's own tokens a step.
    pub mean: f64,
    /// In a run, those of the natural prompts. A recording's own text is natural.
    natural: f64,
    /// What a reply's steps by its chunks are multiplied by, to agree with the server's counters.
    correction: f64,
}

impl Steps {
    /// `None` unless a probe or the replies' own counts show speculation. Otherwise each token
    /// counts as a step, which gives the right times if acceptance does not depend on the text.
    pub fn of(table: &Table) -> Option<Self> {
        let mut probe = None;
        let mut has_counts = false;
        let [mut tokens, mut sequences, mut shown_tokens, mut shown_steps] = [0.0; 4];
        for row in table.rows.iter() {
            probe = probe.or(row.acceptance_probe().filter(|probe| probe.is_certain));
            has_counts |= row.served.steps_source == Some(CountSource::Usage);
            let output = f64::from(row.served.output_tokens.unwrap_or(0));
            tokens += output;
            sequences += output.min(row.served_sequences().into());
            if let Some(steps) = row.served.steps {
                shown_tokens += output;
                shown_steps += f64::from(steps);
            }
        }
        let shown = (shown_steps > 0.0).then(|| shown_tokens / shown_steps);
        let counted = table
            .manifest
            .telemetry()
            .and_then(|telemetry| telemetry.steps_for(tokens, sequences));
        let mean = counted
            .filter(|steps| *steps > 0.0)
            .map(|steps| tokens / steps)
            .or(shown)
            .or(probe.map(AcceptanceProbe::on_made_up_words))?
            .max(1.0);
        let natural = match probe {
            Some(probe) => probe.tokens_per_step(),
            None if has_counts && mean >= LEAST_GAIN => mean,
            None => return None,
        };
        Some(Self {
            mean,
            natural,
            correction: shown.unwrap_or(mean) / mean,
        })
    }

    /// The tokens of each of a reply's sequences that came from drafts.
    pub fn accepted_in(self, row: &Row) -> u32 {
        let tokens = row.served.output_tokens.unwrap_or(0);
        let is_counted = row.served.steps_source == Some(CountSource::Usage);
        let correction = if is_counted { 1.0 } else { self.correction };
        let per_step = row.served.steps.map_or(self.mean, |steps| {
            f64::from(tokens) / (f64::from(steps) * correction)
        });
        accepted_tokens(tokens / row.served_sequences(), per_step.max(1.0))
    }
}

pub fn of_tables(tables: &[Table]) -> Option<Speculation> {
    let all: Vec<Steps> = tables.iter().filter_map(Steps::of).collect();
    let mean = |figure: fn(&Steps) -> f64| {
        (all.iter().map(figure).sum::<f64>() / all.len() as f64 * 1e3).round() / 1e3
    };
    (!all.is_empty()).then(|| Speculation {
        on_natural_text: mean(|steps| steps.natural),
        on_made_up_words: mean(|steps| steps.mean),
    })
}
