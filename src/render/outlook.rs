//! What a plan says of its pools, its bill, the loss of a replica and an autoscaler.

use super::document::Facts;
use super::grid::{Entry, Grid, left, right};
use crate::analysis::capacity::{Agreement, Autoscaling, Outlook, Plan, PlanHeadline, Pool};
use crate::analysis::{SloResult, SloStatus};
use crate::units::{count, counted, latency, money, percent, quantity, span};

fn figure(result: &SloResult) -> String {
    let value = result.value.map(|ms| format!(", at {}", latency(ms)));
    let interval = (result.interval_ms)
        .map(|[low, high]| format!(" (90% interval: {} to {})", latency(low), latency(high)));
    format!(
        "{} for {}{}{}",
        result.slo,
        result.class,
        value.unwrap_or_default(),
        interval.unwrap_or_default()
    )
}

fn bill(plan: &Plan) -> Option<String> {
    let gpus = plan.configuration.sizing.as_ref()?.gpus;
    let mut line = format!("{gpus} {}", if gpus == 1.0 { "GPU" } else { "GPUs" });
    if let Some(cost) = plan.bill.monthly_cost {
        line += &format!(", {} a month", money(cost));
    }
    if let Some(cost) = plan.configuration.cost.cost_per_million_tokens {
        line += &format!(", {} per million tokens", money(cost));
    }
    if let Some(cost) = plan.bill.api_monthly_cost {
        line += &format!("; the API would cost {} a month", money(cost));
    }
    if let Some(load) = plan.bill.break_even_load {
        line += &format!(", and breaks even at {} of this traffic", percent(load));
    }
    Some(line)
}

fn split(pools: &[&Pool], unsplit: Option<&Pool>) -> String {
    let Some(unsplit) = unsplit else {
        return "splitting is needed, since no unsplit fleet meets the SLOs in the model".into();
    };
    let costs = pools
        .iter()
        .map(|pool| pool.hourly_cost)
        .sum::<Option<f64>>();
    let gpus = pools.iter().map(|pool| pool.gpus).sum();
    let (own, other) = costs
        .zip(unsplit.hourly_cost)
        .unwrap_or((gpus, unsplit.gpus));
    let verdict = if own < other {
        "is cheaper"
    } else {
        "is not cheaper"
    };
    let cost = unsplit
        .hourly_cost
        .map(|cost| format!(", at {} an hour", money(cost)));
    format!(
        "splitting {verdict}: without it, the model needs {}{}",
        counted(unsplit.replicas, "replica"),
        cost.unwrap_or_default()
    )
}

fn loss(outlook: &Outlook, pools: &[&Pool]) -> Option<String> {
    if pools.iter().any(|pool| pool.replicas == 1) {
        return Some("a pool has one replica, so its loss stops the service".into());
    }
    let worst = (outlook.after_a_loss.iter()).max_by(|a, b| a.strain().total_cmp(&b.strain()))?;
    let outcome = if worst.status == SloStatus::Missed {
        "misses"
    } else {
        "still meets"
    };
    Some(format!(
        "after losing a replica and its cache at the peak, it {outcome} {}",
        figure(worst)
    ))
}

fn autoscaling(scaling: &Autoscaling) -> String {
    let startup = span(scaling.startup_s);
    if !scaling.was_tried {
        return "the trace never makes an autoscaler add a replica; give one with a whole day"
            .into();
    }
    let Some((threshold, mean)) = scaling.threshold.zip(scaling.mean_replicas) else {
        return format!("with replicas that start in {startup}, no threshold holds the SLOs");
    };
    let costs = (scaling.monthly_cost.zip(scaling.fixed_monthly_cost))
        .map(|(own, fixed)| format!(", and {} a month in place of {}", money(own), money(fixed)));
    format!(
        "with replicas that start in {startup}, {threshold} open requests a replica hold the SLOs: {} \
         replicas on average in place of {}{}",
        quantity(mean),
        scaling.most_replicas,
        costs.unwrap_or_default()
    )
}

/// The lines below a plan's headline.
pub fn lines(plan: &Plan) -> Facts {
    let PlanHeadline::Fleet {
        deciding,
        is_sure,
        real_run,
        ..
    } = &plan.headline.answer
    else {
        return Vec::new();
    };
    let mut lines = Vec::from_iter(bill(plan).map(|line| ("Bill", line)));
    lines.extend(deciding.as_ref().map(|result| ("Tightest", figure(result))));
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
        Some(Agreement::Slower) => "a real run on one replica was slower than predicted",
        None => "no real run has confirmed it",
    };
    let error = plan
        .fit_error
        .map(|error| format!("; the model is off by {} on its own runs", percent(error)));
    lines.push((
        "Trust",
        format!(
            "this {sureness}; {confirmation}{}",
            error.unwrap_or_default()
        ),
    ));
    for outlook in &plan.outlooks {
        let pools = Vec::from_iter(plan.pools.iter().filter(|pool| pool.model == outlook.model));
        let name = outlook.model.as_ref().filter(|_| plan.outlooks.len() > 1);
        let name = name.map(|name| format!("{name}: ")).unwrap_or_default();
        let without_priorities = (outlook.replicas_without_priorities).map(|replicas| {
            format!(
                "a server that ignores priorities needs {}",
                counted(replicas, "replica")
            )
        });
        let own = [
            (
                "Split",
                (pools.len() > 1).then(|| split(&pools, outlook.unsplit.as_ref())),
            ),
            ("Priority", without_priorities),
            ("Loss", loss(outlook, &pools)),
            ("Scaling", outlook.autoscaling.as_ref().map(autoscaling)),
        ];
        lines.extend(
            own.into_iter()
                .filter_map(|(label, line)| Some((label, format!("{name}{}", line?)))),
        );
    }
    lines
}

pub fn pools(pools: &[Pool]) -> Grid {
    let rows = pools.iter().map(|pool| {
        vec![
            pool.model.as_deref().unwrap_or("–").into(),
            pool.role.to_string().into(),
            count(pool.replicas).into(),
            count(pool.spares).into(),
            pool.router.as_str().into(),
            pool.gpus.to_string().into(),
            Entry::or_dash(pool.hourly_cost, money),
        ]
    });
    let columns = [
        left("model"),
        left("role"),
        right("replicas"),
        right("of them spare"),
        left("router"),
        right("GPUs"),
        right("an hour"),
    ];
    Grid::new(columns, rows)
}

/// The part of a KEDA `ScaledObject` that a plan knows.
pub fn keda(scaling: &Autoscaling) -> Option<String> {
    // Between single quotes, YAML takes every other character as it stands.
    let query = scaling.query.replace('\'', "''");
    Some(format!(
        "minReplicaCount: {}\nmaxReplicaCount: {}\ntriggers:\n  - type: prometheus\n    metadata:\n      \
         serverAddress: http://prometheus:9090\n      query: '{query}'\n      threshold: \"{}\"",
        scaling.least_replicas, scaling.most_replicas, scaling.threshold?
    ))
}
