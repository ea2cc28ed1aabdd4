//! Notebooks (Jupyter Servers): requests, status, and their settings in the cluster file.

use std::collections::BTreeMap;

use allot_core::refusal::quoted;
use allot_core::{Refusal, Span, refuse};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::status::{Amounts, Reason};
use crate::value::*;

/// The rules by which a notebook is paused automatically.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PauseRules {
    /// Pause after this long with no busy kernel, no output in a terminal and nothing saved.
    pub idle: Option<Duration>,
    pub schedule: Option<Cron>,
    pub low_gpu: Option<LowGpu>,
}

/// Pauses a notebook when the load of each of its GPUs has stayed under `below` percent for `period`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LowGpu {
    pub below: Load,
    pub period: Duration,
}

/// Formats the rules as `after 1h idle, or at ...`.
impl std::fmt::Display for PauseRules {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let rules = [
            self.idle.as_ref().map(|idle| format!("after {idle} idle")),
            self.schedule.as_ref().map(|at| format!("at `{at}` UTC")),
            self.low_gpu.as_ref().map(|LowGpu { below, period }| format!("after {period} below {below}% GPU load")),
        ];
        let rules: Vec<String> = rules.into_iter().flatten().collect();
        f.write_str(&if rules.is_empty() {
            "when told to, or at its queue's `max_idle`".to_owned()
        } else {
            rules.join(", or ")
        })
    }
}

impl PauseRules {
    /// Fills each unset rule from `defaults`.
    pub fn or(self, defaults: PauseRules) -> PauseRules {
        let PauseRules { idle, schedule, low_gpu } = defaults;
        PauseRules { idle: self.idle.or(idle), schedule: self.schedule.or(schedule), low_gpu: self.low_gpu.or(low_gpu) }
    }

    pub fn check(&self) -> Result<(), Refusal> {
        match self.idle.iter().chain(self.low_gpu.iter().map(|rule| &rule.period)).find(|time| time.0 < Span::secs(1)) {
            Some(short) => {
                refuse!(Invalid, "{short} would pause a notebook at once; give a longer time, or leave it out")
            }
            None => Ok(()),
        }
    }
}

/// A request to create and start a notebook.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NotebookRequest {
    /// A name that is unique among the owner's notebooks. The default is the notebook's id.
    pub name: Option<String>,
    pub description: Option<String>,
    pub workspace: Option<String>,
    pub allocation: Option<String>,
    pub queue: Option<String>,
    pub gpus: Option<Gpus>,
    pub gpu_model: Option<Words>,
    pub cpus: Option<Cpus>,
    pub memory: Option<Memory>,
    pub instance_type: Option<String>,
    pub image: Option<String>,
    pub pause: PauseRules,
    /// The submitter's environment, in which JupyterLab is looked for.
    pub inherited_env: Option<BTreeMap<String, String>>,
}

/// The options for resuming a paused notebook.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Resumption {
    /// An instance type that replaces the notebook's previous size.
    pub instance_type: Option<String>,
    pub inherited_env: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NotebookPatch {
    pub description: Option<String>,
    /// Rules that replace all the notebook's own pause rules.
    pub pause: Option<PauseRules>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NotebookStatus {
    pub id: String,
    pub name: String,
    pub description: Option<String>,
    pub owner: String,
    pub workspace: String,
    /// `pending`, `starting`, `running`, `pausing`, `paused` or `failed`.
    pub state: String,
    /// Why the notebook waits, failed or is paused. When it is paused, the code is `user`, `idle`, `schedule` or
    /// `low_gpu`.
    pub reason: Option<Reason>,
    /// The job of the notebook's current or last run.
    pub job: String,
    pub allocation: String,
    pub queue: Option<String>,
    #[serde(flatten)]
    pub size: Amounts,
    pub instance_type: Option<String>,
    pub image: Option<String>,
    /// The pause rules in effect: the notebook's own, and its workspace's for any that it does not set.
    pub pause: PauseRules,
    pub created_at: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Ticket {
    /// A single-use link that signs one browser in.
    pub url: String,
    pub expires_at: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NotebookSettings {
    /// The command that starts JupyterLab. The default is `jupyter-lab`.
    pub command: Option<Words>,
    /// The image for notebooks that name none.
    pub image: Option<String>,
    /// The URL at which browsers reach notebooks, with `*` for a notebook's id. The default is `*.localhost`, on the
    /// server's port.
    pub url: Option<String>,
}

impl NotebookSettings {
    /// Returns these settings with every value that `given` sets replaced. An empty string clears a setting.
    pub fn overridden(self, given: NotebookSettings) -> Result<NotebookSettings, Refusal> {
        let text = |given: Option<String>, own| given.or(own).filter(|text| !text.is_empty());
        let command =
            given.command.or(self.command).filter(|words| words.as_slice().iter().any(|word| !word.is_empty()));
        let settings =
            NotebookSettings { command, image: text(given.image, self.image), url: text(given.url, self.url) };
        if let Some(url) = settings.url.as_ref().filter(|_| settings.origin().is_none()) {
            refuse!(
                Invalid,
                "{} cannot be the notebooks' `url`; write one such as https://*.notebooks.example.com",
                quoted(url)
            );
        }
        Ok(settings)
    }

    /// Returns the scheme of `url` and the part after its `*.`.
    pub fn origin(&self) -> Option<(&str, &str)> {
        let (scheme, rest) = self.url.as_ref()?.trim_end_matches('/').split_once("://*.")?;
        let is_plain =
            !rest.is_empty() && rest.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-:".contains(&byte));
        (is_plain && ["http", "https"].contains(&scheme)).then_some((scheme, rest))
    }
}
