//! Runs a trace through the engine with no clock and no sockets, and gives the run that a perfect client
//! would have recorded. Turns do not wait for their parents here.

use std::time::Duration;

use super::Settings;
use super::cache::BLOCK_TOKENS;
use super::engine::{Engine, Job};
use crate::seed;
use crate::trace::{CountSource, Outcome, Row, prefix};
use crate::units::{from_micros, micros};

fn blocks(row: &Row) -> Vec<u64> {
    let (blocks, input) = (prefix::blocks(row), row.input_tokens.unwrap_or(0));
    let per_block = (input / BLOCK_TOKENS) as usize / blocks.len().max(1);
    blocks.iter().flat_map(|block| (0..per_block as u64).map(|place| seed::mix(block.hash, place))).collect()
}

pub fn run(trace: &[Row], settings: Settings) -> Vec<Row> {
    let stop_at = settings.faults.stop_at;
    let mut engine = Engine::new(settings);
    let blank = |row: &Row| Row {
        arrival: row.arrival,
        input_tokens: row.input_tokens,
        planned_input_tokens: row.input_tokens,
        planned_output_tokens: row.output_tokens,
        input_source: Some(CountSource::Usage),
        output_source: Some(CountSource::Usage),
        lag_us: Some(0),
        id: row.id,
        class: row.class.clone(),
        stream: true,
        ..Row::default()
    };
    let mut rows: Vec<Row> = trace.iter().map(blank).collect();
    let (mut now, mut next) = (Duration::ZERO, 0);
    loop {
        while let Some(row) = trace.get(next).filter(|row| from_micros(row.arrival.0) <= now) {
            let output_tokens = (f64::from(row.output_tokens.unwrap_or(1)) * stop_at).ceil() as u32;
            if !engine.submit(Job {
                client: next,
                prompt_tokens: row.input_tokens.unwrap_or(1),
                output_tokens,
                blocks: blocks(row),
            }) {
                (rows[next].outcome, rows[next].e2e_us) = (Some(Outcome::HttpError), Some(0));
            }
            next += 1;
        }
        match (engine.begin_step(now), trace.get(next)) {
            (Some(length), _) => now += length,
            (None, Some(row)) => now = from_micros(row.arrival.0),
            (None, None) => return rows,
        }
        engine.end_step(|running| {
            let row = &mut rows[running.job.client];
            let at_us = micros(now) - row.arrival.0;
            row.ttft_us.get_or_insert(at_us);
            row.max_gap_us = row.max_gap_us.max(row.e2e_us.replace(at_us).map(|previous| at_us - previous));
            (row.output_tokens, row.cached_tokens, row.outcome) =
                (Some(running.generated), Some(running.cached_tokens), Some(Outcome::Ok));
        });
    }
}

mod tests {
    use super::*;
    use crate::trace::Time;

    fn request(at_ms: i64, input: u32, output: u32) -> Row {
        Row {
            arrival: Time(at_ms * 1000),
            input_tokens: Some(input),
            output_tokens: Some(output),
            ..Row::default()
        }
    }

    fn exact() -> Settings {
        Settings {
            noise: 0.0,
            step: Duration::from_millis(10),
            step_per_request: Duration::ZERO,
            prefill_per_token: Duration::from_micros(100),
            ..Settings::default()
        }
    }

    fn millis(us: Option<i64>) -> i64 {
        (us.unwrap() + 500) / 1000
    }

    #[test]
    fn a_new_prompt_joins_the_batch_and_stalls_its_neighbour() {
        let rows = run(&[request(0, 100, 10), request(25, 1000, 1)], exact());
        assert_eq!(
            [rows[0].ttft_us, rows[0].max_gap_us, rows[0].e2e_us, rows[1].ttft_us].map(millis),
            [20, 110, 210, 115]
        );
    }

    #[test]
    fn requests_queue_for_a_slot_and_a_full_queue_refuses() {
        let rows = run(
            &[request(0, 100, 5), request(0, 100, 5), request(0, 100, 5)],
            Settings { slots: 1, max_queue: 1, ..exact() },
        );
        assert_eq!([rows[0].ttft_us, rows[1].ttft_us].map(millis), [20, 80]);
        assert_eq!(rows[2].outcome, Some(Outcome::HttpError));
    }

    #[test]
    fn a_cached_prefix_is_not_computed_again() {
        let shared = |at_ms, last| Row {
            block_tokens: Some(160),
            prefix_hashes: vec![1, last],
            ..request(at_ms, 320, 1)
        };
        let rows = run(&[shared(0, 2), shared(1000, 3)], exact());
        assert_eq!(
            (rows[1].cached_tokens, millis(rows[0].ttft_us), millis(rows[1].ttft_us)),
            (Some(160), 42, 26)
        );
    }
}
