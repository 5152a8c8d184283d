//! Statistics on plain numbers.

pub mod counted;
pub mod distribution;
pub mod interval;
pub mod permutation_test;
pub mod quantile;
