//! The scheduling settings that allocations and queues have in common.

use std::collections::BTreeMap;

use allot_core::layout::{Limit, Limits, LimitsByName, Policies, Share};
use allot_core::{Refusal, Span, refuse};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::limits;
use crate::value::*;

/// Declares a struct with the settings after its own fields. Serde cannot flatten a struct and refuse unknown keys too.
macro_rules! with_settings {
    ($(#[$about:meta])* pub struct $name:ident { $($own:tt)* }) => {
        with_settings! {
            @fields $(#[$about])* $name { $($own)* }
            placement: PolicyName,
            /// Under placement `delay`, how long a job may wait for a better place.
            patience: Duration,
            order: Order,
            /// Under order `fair`, the time after which past use counts half as much.
            half_life: Duration,
            /// The share of each workspace. These replace all current shares.
            shares: $crate::settings::Shares,
            /// Limits that replace the current ones. An allocation's limits apply across all its queues.
            limits: $crate::settings::LimitsEntry,
            backfill: bool,
            /// Whether jobs that cannot start may run on other queues' idle capacity.
            borrow: bool,
            /// The priorities that jobs may have.
            priorities: Words,
            default_time_limit: TimeLimit,
            max_time_limit: TimeLimit,
            max_grace: Duration,
            /// How long a job's GPUs may do nothing before it is stopped.
            max_idle: TimeLimit,
            /// How long hardware that is back from quarantine is the last choice of large jobs.
            probation: Duration,
        }
    };
    (@fields $(#[$about:meta])* $name:ident { $($own:tt)* } $($(#[$doc:meta])* $key:ident: $value:ty,)*) => {
        $(#[$about])*
        #[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($own)*
            $($(#[$doc])* pub $key: Option<$value>,)*
        }

        impl $name {
            pub fn settings(&self) -> $crate::settings::Settings {
                $crate::settings::Settings { $($key: self.$key.clone(),)* }
            }

            /// Replaces each setting that `given` sets.
            pub fn with(mut self, given: &$crate::settings::Settings) -> Self {
                $(self.$key = given.$key.clone().or(self.$key);)*
                self
            }

            /// Clears each setting that `given` sets.
            pub fn without(mut self, given: &$crate::settings::Settings) -> Self {
                $(self.$key.take_if(|_| given.$key.is_some());)*
                self
            }
        }
    };
}

pub(crate) use with_settings;

with_settings! {
    pub struct Settings {}
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Shares(pub BTreeMap<String, ShareEntry>);

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ShareEntry {
    /// The workspace's weight under order `fair`. The default is 1.
    pub weight: Option<Weight>,
    /// The part of the queue that the workspace is guaranteed under order `capacity`.
    pub guarantee: Option<Percent>,
    /// The largest part of the queue that the workspace may use under order `capacity`.
    pub ceiling: Option<Percent>,
}

/// Limits on the running GPUs and waiting jobs of each workspace and user.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LimitsEntry {
    pub each_workspace: LimitEntry,
    pub each_user: LimitEntry,
    /// Exceptions to `each_workspace`, by workspace name.
    pub workspaces: BTreeMap<String, LimitEntry>,
    /// Exceptions to `each_user`, by user name.
    pub users: BTreeMap<String, LimitEntry>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LimitEntry {
    pub running_gpus: Option<Gpus>,
    pub waiting_jobs: Option<JobCount>,
}

fn convert<A, B>(by_name: &BTreeMap<String, A>, convert: impl Fn(&A) -> B) -> BTreeMap<String, B> {
    by_name.iter().map(|(name, value)| (name.clone(), convert(value))).collect()
}

impl Shares {
    pub fn of(shares: &BTreeMap<String, Share>) -> Shares {
        Shares(convert(shares, |share| ShareEntry {
            weight: Some(Weight(share.weight)),
            guarantee: Some(Percent(share.guarantee)),
            ceiling: Some(Percent(share.ceiling)),
        }))
    }

    pub fn spec(&self) -> Result<BTreeMap<String, Share>, Refusal> {
        check_entries("shares", self.0.len(), limits::NAMED_SETTINGS)?;
        let default = Share::default();
        Ok(convert(&self.0, |entry| Share {
            weight: entry.weight.as_ref().map_or(default.weight, |weight| weight.0),
            guarantee: entry.guarantee.as_ref().map_or(default.guarantee, |part| part.0),
            ceiling: entry.ceiling.as_ref().map_or(default.ceiling, |part| part.0),
        }))
    }
}

impl LimitsEntry {
    pub fn of(Limits { workspaces, users }: &Limits) -> LimitsEntry {
        let entry = |limit: &Limit| LimitEntry {
            running_gpus: limit.running_gpus.map(Gpus),
            waiting_jobs: limit.waiting_jobs.map(JobCount),
        };
        LimitsEntry {
            each_workspace: entry(&workspaces.each),
            each_user: entry(&users.each),
            workspaces: convert(&workspaces.named, entry),
            users: convert(&users.named, entry),
        }
    }

    pub fn spec(&self) -> Result<Limits, Refusal> {
        check_entries("limits", self.workspaces.len() + self.users.len(), limits::NAMED_SETTINGS)?;
        let limit = |entry: &LimitEntry| Limit {
            running_gpus: entry.running_gpus.as_ref().map(|gpus| gpus.0),
            waiting_jobs: entry.waiting_jobs.as_ref().map(|jobs| jobs.0),
        };
        let by_name = |each, named| LimitsByName { each: limit(each), named: convert(named, limit) };
        Ok(Limits {
            workspaces: by_name(&self.each_workspace, &self.workspaces),
            users: by_name(&self.each_user, &self.users),
        })
    }
}

impl Settings {
    pub(crate) fn of(policies: &Policies) -> Settings {
        Settings {
            placement: policies.placement.clone().map(PolicyName),
            patience: policies.patience.map(Duration),
            order: policies.order.clone().map(Order),
            half_life: policies.half_life.map(Duration),
            shares: policies.shares.as_ref().map(Shares::of),
            limits: policies.limits.as_ref().map(LimitsEntry::of),
            backfill: policies.backfill,
            borrow: policies.borrow,
            priorities: policies
                .priorities
                .as_ref()
                .map(|all| Words::Many(all.iter().map(ToString::to_string).collect())),
            default_time_limit: policies.default_time_limit.map(TimeLimit),
            max_time_limit: policies.max_time_limit.map(TimeLimit),
            max_grace: policies.max_grace.map(Duration),
            max_idle: policies.max_idle.map(TimeLimit),
            probation: policies.probation.map(Duration),
        }
    }

    pub(crate) fn spec(self) -> Result<Policies, Refusal> {
        if self.half_life == Some(Duration(Span::ZERO)) {
            refuse!(Invalid, "a `half_life` of 0s is not a rate of decay; give a time such as 1h or 7d");
        }
        let priorities = self.priorities.map(|words| words.as_slice().iter().map(|word| word.parse()).collect());
        Ok(Policies {
            placement: self.placement.map(|name| name.0),
            patience: self.patience.map(|time| time.0),
            order: self.order.map(|name| name.0),
            half_life: self.half_life.map(|time| time.0),
            shares: self.shares.as_ref().map(Shares::spec).transpose()?,
            limits: self.limits.as_ref().map(LimitsEntry::spec).transpose()?,
            backfill: self.backfill,
            borrow: self.borrow,
            priorities: priorities.transpose()?,
            default_time_limit: self.default_time_limit.map(|limit| limit.0),
            max_time_limit: self.max_time_limit.map(|limit| limit.0),
            max_grace: self.max_grace.map(|grace| grace.0),
            max_idle: self.max_idle.map(|limit| limit.0),
            probation: self.probation.map(|length| length.0),
        })
    }
}
