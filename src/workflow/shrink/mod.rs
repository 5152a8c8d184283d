//! Cuts a failed check down to the fewest and plainest requests that still show its loss.

pub mod case;
pub mod failure;
pub mod search;
pub mod starts;
pub mod trial;
