use super::looks::Looks;
use crate::analysis::BySide;

#[test]
fn the_looks_of_a_watch_share_one_error_rate_however_often_it_asks() {
    let mut looks = Looks::default();
    let each_second = (0..86_400).map(|second| BySide {
        baseline: 9 * second,
        candidate: second,
    });
    let shares = Vec::from_iter(each_second.filter_map(|requests| looks.next(requests)));
    assert!(shares.len() < 100 && shares.iter().all(|share| *share > 0.0));
    assert!((shares.iter().sum::<f64>() + looks.last() - 1.0).abs() < 1e-9);
}
