//! Delta debugging: tries smaller and plainer cases, and keeps each one that still shows the loss.

use std::collections::BTreeSet;

use super::case::{Case, SIMPLIFICATIONS, halve_prompt, halve_reply};
use crate::error::{Error, Result};
use crate::trace::Row;

/// Sends cases to both servers.
pub trait Oracle {
    /// Gives `Error::Interrupted` if the time is up.
    async fn shows_the_loss(&mut self, case: &Case) -> Result<bool>;
    /// False once the time that is left is needed to confirm the result.
    fn has_time(&self) -> bool;
}

pub struct Shrunk {
    pub case: Case,
    /// False if the time was up before all had been tried.
    pub is_smallest: bool,
}

struct Search<'a, O> {
    oracle: &'a mut O,
    /// Every case that showed the loss, the smallest last.
    kept: Vec<Case>,
    /// The smaller cases that did not show it.
    refused: Vec<Case>,
}

/// Starts from the first of `starts` that shows the loss; `None` if none does.
pub async fn shrink(starts: Vec<Case>, oracle: &mut impl Oracle) -> Result<Option<Shrunk>> {
    let mut search = Search {
        oracle,
        kept: Vec::new(),
        refused: Vec::new(),
    };
    for start in starts {
        let is_smallest = match search.run(start).await {
            Ok(()) => true,
            Err(Error::Interrupted) if !search.kept.is_empty() => false,
            Err(error) => return Err(error),
        };
        // Of many cases that were tried, one may have shown the loss by chance.
        while let Some(case) = search.kept.pop() {
            match search.oracle.shows_the_loss(&case).await {
                Ok(false) => {}
                Ok(true) | Err(Error::Interrupted) => {
                    return Ok(Some(Shrunk { case, is_smallest }));
                }
                Err(error) => return Err(error),
            }
        }
    }
    Ok(None)
}

impl<O: Oracle> Search<'_, O> {
    async fn run(&mut self, start: Case) -> Result<()> {
        self.keeps(start).await?;
        let mut earlier = 0;
        while self.kept.len() > earlier {
            earlier = self.kept.len();
            self.keeps(self.best().at_once()).await?;
            self.drop_rows(|case| &mut case.requests, 1).await?;
            self.drop_rows(|case| &mut case.history, 0).await?;
            for halve in [halve_reply, halve_prompt] {
                while self.keeps(self.best().with_each(halve)).await? {}
            }
            self.simplify().await?;
        }
        Ok(())
    }

    fn best(&self) -> &Case {
        self.kept.last().expect("a start has shown the loss")
    }

    async fn keeps(&mut self, case: Case) -> Result<bool> {
        if self.kept.last() == Some(&case) || self.refused.contains(&case) {
            return Ok(false);
        }
        if !self.oracle.has_time() {
            return Err(Error::Interrupted);
        }
        let shows = self.oracle.shows_the_loss(&case).await?;
        if shows {
            self.kept.push(case);
        } else {
            self.refused.push(case);
        }
        Ok(shows)
    }

    /// Drops ever smaller runs of rows, and leaves at least `least`.
    async fn drop_rows(
        &mut self,
        rows_of: fn(&mut Case) -> &mut Vec<Row>,
        least: usize,
    ) -> Result<()> {
        // Where every request is needed, as to fill a batch, trying each would use up the time.
        const MOST_REFUSALS: usize = 6;
        let mut size = rows_of(&mut self.best().clone()).len().next_power_of_two();
        while size > 0 {
            let (mut start, mut refusals) = (0, 0);
            while refusals < MOST_REFUSALS {
                let mut case = self.best().clone();
                let rows = rows_of(&mut case);
                if start >= rows.len() {
                    break;
                }
                rows.drain(start..rows.len().min(start + size));
                if rows.len() < least || !self.keeps(case).await? {
                    start += size;
                    refusals += 1;
                }
            }
            size /= 2;
        }
        Ok(())
    }

    async fn simplify(&mut self) -> Result<()> {
        for simplify in SIMPLIFICATIONS {
            self.keeps(self.best().with_each(|row| simplify(&mut row.shape)))
                .await?;
        }
        self.keeps(self.best().with_each(|row| row.shape.parameters.clear()))
            .await?;
        let options = self.best().rows().flat_map(|row| &row.shape.parameters);
        for field in BTreeSet::from_iter(options.map(|option| option.field)) {
            let without =
                |row: &mut Row| row.shape.parameters.retain(|option| option.field != field);
            self.keeps(self.best().with_each(without)).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::trace::{Parameter, Time};

    struct Known {
        shows: fn(&Case) -> bool,
        trials_left: usize,
    }

    impl Oracle for Known {
        async fn shows_the_loss(&mut self, case: &Case) -> Result<bool> {
            self.trials_left = self.trials_left.saturating_sub(1);
            Ok((self.shows)(case))
        }

        fn has_time(&self) -> bool {
            self.trials_left > 0
        }
    }

    /// Forty long requests with tools, of which the eighteenth has two options.
    fn shrunk(shows: fn(&Case) -> bool, trials_left: usize) -> Option<Shrunk> {
        let row = |number: i64| {
            let mut row = Row {
                arrival: Time(number * 1000),
                ..Row::default()
            };
            (row.served.input_tokens, row.served.output_tokens) = (Some(4096), Some(512));
            row.shape.tools = 3;
            if number == 17 {
                row.shape.parameters = vec![Parameter::greedy(), "top_k=5".parse().unwrap()];
            }
            row
        };
        let case = Case {
            history: (40..44).map(row).collect(),
            requests: (0..40).map(row).collect(),
        };
        let mut oracle = Known { shows, trials_left };
        shrink(vec![case], &mut oracle)
            .now_or_never()
            .unwrap()
            .unwrap()
    }

    #[test]
    fn a_loss_that_needs_one_option_comes_down_to_one_short_request_with_that_option() {
        let has_top_k = |case: &Case| {
            (case.requests.iter())
                .any(|row| Parameter::find(&row.shape.parameters, "top_k").is_some())
        };
        let Shrunk { case, is_smallest } = shrunk(has_top_k, 40).unwrap();
        let [row] = &Vec::from_iter(case.rows())[..] else {
            panic!("{case:?}")
        };
        assert!(is_smallest && row.shape.tools == 0 && row.served.input_tokens == Some(32));
        assert_eq!(row.shape.parameters, ["top_k=5".parse().unwrap()]);
    }

    #[test]
    fn a_loss_that_needs_a_full_batch_or_a_history_keeps_just_that() {
        let sizes = |shows| {
            let case = shrunk(shows, 100).unwrap().case;
            (case.history.len(), case.requests.len())
        };
        assert_eq!(sizes(|case| case.requests.len() > 12), (0, 13));
        assert_eq!(sizes(|case| !case.history.is_empty()), (1, 1));
    }

    #[test]
    fn the_end_of_the_time_gives_the_smallest_so_far_and_no_loss_gives_nothing() {
        let early = shrunk(|_| true, 3).unwrap();
        assert!(!early.is_smallest && early.case.requests.len() == 8);
        assert!(shrunk(|_| false, 100).is_none());
    }
}
