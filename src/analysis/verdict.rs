//! The three answers, and the two sides that they are about.

use crate::keyword::keywords;

keywords! {
    Verdict, "verdict" {
        Pass = "pass",
        Fail = "fail",
        Inconclusive = "inconclusive",
    }
}

keywords! {
    Side, "side" {
        Baseline = "baseline",
        Candidate = "candidate",
    }
}
