//! Settings that an allocation gives all its queues, and that each may override.

use std::collections::BTreeMap;
use std::fmt;

use crate::refusal::quoted;
use crate::units::{WHOLE, count, decimal, listing, milli};
use crate::{Priority, Refusal, Span, refuse};

/// A whole queue, in the millionths that guarantees and ceilings are counted in.
pub const WHOLE_QUEUE: u64 = 1_000_000;

/// The settings of an allocation or a queue. A field that is `None` is inherited or takes its default.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policies {
    /// The placement policy, such as `pack` or `dacs:0.25`.
    pub placement: Option<String>,
    pub patience: Option<Span>,
    pub order: Option<String>,
    pub backfill: Option<bool>,
    pub borrow: Option<bool>,
    pub max_grace: Option<Span>,
    /// `Span::FOREVER` means no limit.
    pub max_idle: Option<Span>,
    pub probation: Option<Span>,
    pub half_life: Option<Span>,
    /// Each workspace's share, by name.
    pub shares: Option<BTreeMap<String, Share>>,
    /// Here and in `max_time_limit`, `Span::FOREVER` means no limit.
    pub default_time_limit: Option<Span>,
    pub max_time_limit: Option<Span>,
    pub priorities: Option<Vec<Priority>>,
    /// Limits are not inherited. An allocation's limits count across all its queues, and a queue's own apply as well.
    pub limits: Option<Limits>,
}

/// A workspace's weight, guarantee and ceiling in a queue's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    /// The weight, in thousandths.
    pub weight: u64,
    pub guarantee: u64,
    pub ceiling: u64,
}

impl Default for Share {
    fn default() -> Share {
        Share { weight: WHOLE, guarantee: 0, ceiling: WHOLE_QUEUE }
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [guarantee, ceiling] = [self.guarantee, self.ceiling].map(percent);
        write!(f, "(weight {}, guarantee {guarantee}, ceiling {ceiling})", decimal(self.weight.into(), 3))
    }
}

pub fn percent(millionths: u64) -> String {
    decimal(millionths.into(), 4) + "%"
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limit {
    /// The most GPUs in use at once, in thousandths.
    pub running_gpus: Option<u64>,
    pub waiting_jobs: Option<u64>,
}

/// The limit on each workspace, or on each user, and the exceptions by name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LimitsByName {
    pub each: Limit,
    pub named: BTreeMap<String, Limit>,
}

impl LimitsByName {
    pub fn on(&self, name: &str) -> Limit {
        let named = self.named.get(name).copied().unwrap_or_default();
        Limit {
            running_gpus: named.running_gpus.or(self.each.running_gpus),
            waiting_jobs: named.waiting_jobs.or(self.each.waiting_jobs),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub workspaces: LimitsByName,
    pub users: LimitsByName,
}

impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::new();
        for (noun, limits) in [("workspace", &self.workspaces), ("user", &self.users)] {
            let named = limits.named.iter().map(|(name, limit)| (format!("{noun} {}", quoted(name)), limit));
            for (who, limit) in [(format!("each {noun}"), &limits.each)].into_iter().chain(named) {
                parts.extend(limit.running_gpus.map(|gpus| format!("{} running for {who}", milli(gpus, "GPU"))));
                parts.extend(
                    limit.waiting_jobs.map(|jobs| format!("{} waiting for {who}", count(jobs as usize, "job"))),
                );
            }
        }
        f.write_str(&listing(parts, "and"))
    }
}

impl Policies {
    /// Overrides each setting that is set in `given`. `title` names the allocation or queue in errors.
    pub(crate) fn override_with(&mut self, given: &Policies, title: &str) -> Result<(), Refusal> {
        let old = std::mem::take(self);
        let given = given.clone();
        *self = Policies {
            placement: given.placement.or(old.placement),
            patience: given.patience.or(old.patience),
            order: given.order.or(old.order),
            backfill: given.backfill.or(old.backfill),
            borrow: given.borrow.or(old.borrow),
            max_grace: given.max_grace.or(old.max_grace),
            max_idle: given.max_idle.or(old.max_idle),
            probation: given.probation.or(old.probation),
            half_life: given.half_life.or(old.half_life),
            shares: given.shares.or(old.shares),
            default_time_limit: given.default_time_limit.or(old.default_time_limit),
            max_time_limit: given.max_time_limit.or(old.max_time_limit),
            priorities: given.priorities.or(old.priorities),
            limits: given.limits.or(old.limits).filter(|limits| *limits != Limits::default()),
        };
        self.check(title)
    }

    fn check(&self, title: &str) -> Result<(), Refusal> {
        if let Some((default, longest)) = self.default_time_limit.zip(self.max_time_limit)
            && default > longest
            && default != Span::FOREVER
        {
            refuse!(
                Invalid,
                "{title} has a `default_time_limit` of {default}, above its `max_time_limit` of {longest}; lower the first"
            );
        }
        let mut shares = self.shares.iter().flatten();
        let guaranteed: u64 = shares.clone().map(|(_, share)| share.guarantee).sum();
        if guaranteed > WHOLE_QUEUE {
            refuse!(Invalid, "the guarantees of {title} add up to {}; keep them within 100%", percent(guaranteed));
        }
        if let Some((name, _)) = shares.find(|(_, share)| share.guarantee > share.ceiling) {
            refuse!(Invalid, "workspace `{name}` has a guarantee above its ceiling in {title}; raise the ceiling");
        }
        Ok(())
    }

    /// Returns the workspaces that the shares and limits name.
    pub(crate) fn workspaces(&self) -> impl Iterator<Item = &String> {
        let limited = self.limits.iter().flat_map(|limits| limits.workspaces.named.keys());
        self.shares.iter().flat_map(BTreeMap::keys).chain(limited)
    }
}
