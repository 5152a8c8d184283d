//! A plan's answer, in one sentence.

use std::fmt::{self, Display, Formatter};

use crate::analysis::capacity::{Agreement, PlanHeadline};
use crate::units::{counted, latency, money};

impl Display for PlanHeadline {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Caveat(detail) => detail.fmt(out),
            Self::NoFleet(missed) => write!(
                out,
                "no number of replicas will do: the model predicts that {} misses {} even on idle \
                 ones ({})",
                missed.class, missed.slo, missed.reason
            ),
            Self::Failing(missed) => write!(
                out,
                "no number of such replicas will do: in a real run {} misses {} ({})",
                missed.class, missed.slo, missed.reason
            ),
            Self::Fleet {
                replicas,
                spares,
                router,
                hourly_cost,
                deciding,
                is_sure,
                real_run,
                without_refused,
            } => {
                write!(
                    out,
                    "{}",
                    counted(u64::from(*replicas) + u64::from(*spares), "replica")
                )?;
                if *spares > 0 {
                    write!(out, " ({replicas} needed and {spares} spare)")?;
                }
                write!(out, " behind a {router} router")?;
                if let Some(cost) = hourly_cost {
                    write!(out, ", at {} an hour", money(*cost))?;
                }
                if let Some(fewer) = without_refused {
                    write!(
                        out,
                        ", or {fewer} if the refused requests were only retries"
                    )?;
                }
                if let Some(result) = deciding {
                    write!(
                        out,
                        "; the tightest SLO is {} for {}",
                        result.slo, result.class
                    )?;
                    if let (Some(ms), Some([low, high])) = (result.value, result.interval_ms) {
                        write!(
                            out,
                            ", predicted at {} (90% interval: {} to {})",
                            latency(ms),
                            latency(low),
                            latency(high)
                        )?;
                    }
                }
                let sureness = if *is_sure {
                    "holds even allowing for the model's error"
                } else {
                    "is likely to hold, but the model's error is large enough for a miss"
                };
                let confirmation = match real_run {
                    Some(Agreement::Agrees) => "a real run on one replica agreed",
                    Some(Agreement::Faster) => {
                        "a real run on one replica was faster than predicted, so fewer may do"
                    }
                    Some(Agreement::Slower) => {
                        "a real run on one replica was slower than predicted"
                    }
                    None => "no real run has confirmed it",
                };
                write!(out, "; this {sureness}; {confirmation}")
            }
        }
    }
}
