//! Levenberg–Marquardt, for residuals that come from a simulation and so are not quite smooth.

/// The step of a finite difference. It is wide, so that a derivative sees the trend and not the
/// jitter of single steps.
const PROBE: f64 = 0.06;
/// No parameter moves further than this at once.
const LONGEST_MOVE: f64 = 1.0;
const DAMPINGS: [f64; 4] = [1e-4, 3e-3, 1e-1, 3.0];

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Solves a positive definite system whose rows end in their right sides, by Gauss–Jordan
/// elimination.
fn solve(mut rows: Vec<Vec<f64>>) -> Vec<f64> {
    let size = rows.len();
    for index in 0..size {
        let pivot = rows[index].clone();
        for (other, row) in rows.iter_mut().enumerate() {
            if other == index {
                continue;
            }
            let factor = row[index] / pivot[index];
            row.iter_mut()
                .zip(&pivot)
                .for_each(|(value, above)| *value -= factor * above);
        }
    }
    (0..size)
        .map(|index| rows[index][size] / rows[index][index])
        .collect()
}

/// The best parameters that so many rounds find, and their sum of squares.
pub fn minimise(
    start: &[f64],
    rounds: usize,
    residuals: impl Fn(&[f64]) -> Vec<f64>,
) -> (Vec<f64>, f64) {
    let mut best = start.to_vec();
    let mut best_residuals = residuals(start);
    let mut rounds_in_vain = 0;
    for round in 0..rounds {
        let at = best.clone();
        let here = best_residuals.clone();
        let probe = if round % 2 == 0 { PROBE } else { -PROBE } * f64::from(1 + rounds_in_vain);
        let slopes: Vec<Vec<f64>> = Vec::from_iter((0..at.len()).map(|index| {
            let mut moved = at.clone();
            moved[index] += probe;
            residuals(&moved)
                .iter()
                .zip(&here)
                .map(|(there, here)| (there - here) / probe)
                .collect()
        }));
        let normal: Vec<Vec<f64>> = slopes
            .iter()
            .map(|slope| {
                slopes
                    .iter()
                    .map(|other| dot(slope, other))
                    .chain([-dot(slope, &here)])
                    .collect()
            })
            .collect();
        rounds_in_vain += 1;
        for damping in DAMPINGS {
            let mut rows = normal.clone();
            rows.iter_mut()
                .enumerate()
                .for_each(|(index, row)| row[index] += damping);
            let moves = solve(rows)
                .into_iter()
                .map(|own| own.clamp(-LONGEST_MOVE, LONGEST_MOVE));
            let tried = Vec::from_iter(moves.zip(&at).map(|(own, at)| at + own));
            let there = residuals(&tried);
            if dot(&there, &there) < dot(&best_residuals, &best_residuals) {
                best = tried;
                best_residuals = there;
                rounds_in_vain = 0;
            }
        }
        if rounds_in_vain > 2 {
            break;
        }
    }
    let loss = dot(&best_residuals, &best_residuals);
    (best, loss)
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_finds_the_bottom_of_a_curved_valley() {
        let (minimum, _) = super::minimise(&[-1.0, 2.0], 60, |at| {
            vec![1.0 - at[0], 3.0 * (at[1] - at[0] * at[0])]
        });
        assert!(
            minimum.iter().all(|value| (value - 1.0).abs() < 0.02),
            "{minimum:?}"
        );
    }
}
