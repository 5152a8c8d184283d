//! Statistics on plain numbers.

pub mod blocks;
pub mod counted;
pub mod difference;
pub mod distribution;
pub mod interval;
pub mod per_run;
pub mod permutation_test;
pub mod quantile;
pub mod repeated;
