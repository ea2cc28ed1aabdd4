//! The flags for the settings that allocations and queues have in common.

use allot_api::parse;
use allot_api::settings::{LimitsEntry, Settings, Shares};
use allot_api::value::*;
use allot_core::Refusal;
use allot_core::policy::order::ORDERS;
use allot_core::units::listing;
use clap::builder::BoolishValueParser;
use serde::de::DeserializeOwned;

#[derive(clap::Args)]
#[command(next_help_heading = "Settings")]
pub struct SettingFlags {
    /// The workspaces that may use it, in place of the present ones
    #[arg(long, alias = "workspace", value_name = "NAMES", value_delimiter = ',')]
    workspaces: Option<Vec<String>>,
    /// defrag, pack, spread, delay, flow[:BUDGET], dacs[:ALPHA], dacs:auto, least-allocated, elasticfog, tsra, nas or kcss
    #[arg(long, value_name = "POLICY")]
    placement: Option<PolicyName>,
    /// Under `delay`, how long a job may wait for a better place
    #[arg(long, value_name = "TIME")]
    patience: Option<Duration>,
    #[arg(long, help = format!("Inside a priority: {}", listing(ORDERS.iter().map(|(name, _)| name), "or")))]
    order: Option<Order>,
    /// Under `fair`, the time in which past use comes to count half
    #[arg(long, value_name = "TIME")]
    half_life: Option<Duration>,
    /// In place of the present ones, such as '{vision: {weight: 2}}' or '{nlp: {guarantee: 25%, ceiling: 50%}}'
    #[arg(long, value_name = "YAML", value_parser = inline::<Shares>)]
    shares: Option<Shares>,
    /// In place of the present ones, such as '{each_user: {running_gpus: 8, waiting_jobs: 500}}'; '{}' lifts them
    #[arg(long, value_name = "YAML", value_parser = inline::<LimitsEntry>)]
    limits: Option<LimitsEntry>,
    /// Whether later jobs may pass one that cannot start
    #[arg(long, value_name = "true|false", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    backfill: Option<bool>,
    /// Whether jobs that cannot start may run on other queues' idle capacity
    #[arg(long, value_name = "true|false", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    borrow: Option<bool>,
    /// Those that jobs may have
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    priorities: Option<Vec<String>>,
    /// For jobs that state none
    #[arg(long, value_name = "TIME|none")]
    default_time_limit: Option<TimeLimit>,
    /// The longest that a job may state
    #[arg(long, value_name = "TIME|none")]
    max_time_limit: Option<TimeLimit>,
    /// The longest grace that a job gets
    #[arg(long, value_name = "TIME")]
    max_grace: Option<Duration>,
    /// Stop a job whose GPUs have done nothing for so long
    #[arg(long, value_name = "TIME|none")]
    max_idle: Option<TimeLimit>,
    /// How long hardware that is back from quarantine is the last choice of large jobs
    #[arg(long, value_name = "TIME")]
    probation: Option<Duration>,
}

fn inline<T: DeserializeOwned>(text: &str) -> Result<T, Refusal> {
    parse::yaml(text, "the value")
}

pub fn limits_text(limits: &Option<LimitsEntry>) -> Result<String, Refusal> {
    Ok(crate::output::text(&limits.as_ref().map(LimitsEntry::spec).transpose()?))
}

impl SettingFlags {
    pub fn workspaces(&self) -> Option<Words> {
        self.workspaces.clone().map(Words::Many)
    }

    pub fn settings(self) -> Settings {
        Settings {
            placement: self.placement,
            patience: self.patience,
            order: self.order,
            half_life: self.half_life,
            shares: self.shares,
            limits: self.limits,
            backfill: self.backfill,
            borrow: self.borrow,
            priorities: self.priorities.map(Words::Many),
            default_time_limit: self.default_time_limit,
            max_time_limit: self.max_time_limit,
            max_grace: self.max_grace,
            max_idle: self.max_idle,
            probation: self.probation,
        }
    }
}
