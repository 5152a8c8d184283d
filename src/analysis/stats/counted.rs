//! Whole numbers, kept as the count of each. A week has billions of gaps between tokens, and few
//! different ones.

/// Each value in rising order, with the number of values up to and including it.
#[derive(Clone, Default)]
pub struct Counted(Vec<(u32, u64)>);

impl FromIterator<(u32, u64)> for Counted {
    /// Takes values with their counts. A value may come more than once.
    fn from_iter<I: IntoIterator<Item = (u32, u64)>>(counts: I) -> Self {
        let mut values: Vec<_> = counts.into_iter().collect();
        values.sort_unstable();
        let mut so_far = 0;
        for (_, count) in &mut values {
            so_far += *count;
            *count = so_far;
        }
        Self(values)
    }
}

impl Counted {
    pub fn counts(&self) -> impl Iterator<Item = (u32, u64)> {
        let mut before = 0;
        self.0.iter().map(move |&(value, up_to)| {
            let count = up_to - before;
            before = up_to;
            (value, count)
        })
    }

    pub fn len(&self) -> usize {
        self.count_while(|_| true)
    }

    /// The number of values before the first for which `holds` is false.
    pub fn count_while(&self, holds: impl Fn(u32) -> bool) -> usize {
        let end = self.0.partition_point(|(value, _)| holds(*value));
        self.0[..end].last().map_or(0, |(_, up_to)| *up_to as usize)
    }

    pub fn at_rank(&self, rank: usize) -> Option<u32> {
        Some(
            self.0
                .get(self.0.partition_point(|(_, up_to)| *up_to <= rank as u64))?
                .0,
        )
    }

    pub fn sum(&self) -> f64 {
        self.counts()
            .map(|(value, count)| f64::from(value) * count as f64)
            .sum()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(128))]
        #[test]
        fn ranks_are_those_of_the_values_written_out(
            counts in prop::collection::vec((0..9u32, 1..4u64), 0..20)
        ) {
            let repeated = |(value, count): &(u32, u64)| vec![*value; *count as usize];
            let mut plain: Vec<u32> = counts.iter().flat_map(repeated).collect();
            plain.sort_unstable();
            let counted: super::Counted = counts.into_iter().collect();
            let small = plain.iter().filter(|value| **value < 4).count();
            prop_assert_eq!(counted.count_while(|value| value < 4), small);
            prop_assert!((0..).map_while(|rank| counted.at_rank(rank)).eq(plain));
        }
    }
}
