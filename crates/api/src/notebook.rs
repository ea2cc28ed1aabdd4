//! Jupyter Servers: asking for one, what is said of one, and the cluster file's settings for them.

use std::collections::BTreeMap;

use allot_core::refusal::quoted;
use allot_core::{Refusal, Span, refuse};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::status::{Amounts, Reason};
use crate::value::*;

/// When a notebook is paused by itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PauseRules {
    /// After so long with no busy kernel, no output in a terminal and nothing saved.
    pub idle: Option<Duration>,
    pub schedule: Option<Cron>,
    pub low_gpu: Option<LowGpu>,
}

/// Each of its GPUs has stayed below this load, in percent, for so long.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LowGpu {
    pub below: Load,
    pub period: Duration,
}

/// `after 1h idle, or at ...`
impl std::fmt::Display for PauseRules {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let rules = [
            self.idle.as_ref().map(|idle| format!("after {idle} idle")),
            self.schedule.as_ref().map(|at| format!("at `{at}` UTC")),
            self.low_gpu.as_ref().map(|LowGpu { below, period }| format!("after {period} below {below}% GPU load")),
        ];
        let rules: Vec<String> = rules.into_iter().flatten().collect();
        f.write_str(&if rules.is_empty() { "only when told to".to_owned() } else { rules.join(", or ") })
    }
}

impl PauseRules {
    /// With `usual` for those that it leaves out.
    pub fn or(self, usual: PauseRules) -> PauseRules {
        let PauseRules { idle, schedule, low_gpu } = usual;
        PauseRules { idle: self.idle.or(idle), schedule: self.schedule.or(schedule), low_gpu: self.low_gpu.or(low_gpu) }
    }

    pub fn check(&self) -> Result<(), Refusal> {
        match self.idle.iter().chain(self.low_gpu.iter().map(|it| &it.period)).find(|it| it.0 < Span::secs(1)) {
            Some(short) => {
                refuse!(Invalid, "{short} would pause a notebook at once; give a longer time, or leave it out")
            }
            None => Ok(()),
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NotebookRequest {
    /// No other notebook of the same owner may have it. The default is its id.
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

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Resumption {
    /// In place of the size that it had.
    pub instance_type: Option<String>,
    pub inherited_env: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NotebookPatch {
    pub description: Option<String>,
    /// In place of all its own.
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
    /// Why it waits or failed. For one that is paused, the code is `user`, `idle`, `schedule` or `low_gpu`.
    pub reason: Option<Reason>,
    /// Its present or last run.
    pub job: String,
    pub allocation: String,
    pub queue: Option<String>,
    #[serde(flatten)]
    pub size: Amounts,
    pub instance_type: Option<String>,
    pub image: Option<String>,
    /// Its own, with its workspace's for those that it lacks.
    pub pause: PauseRules,
    pub created_at: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Ticket {
    /// Lets one browser in, once.
    pub url: String,
    pub expires_at: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NotebookSettings {
    /// What starts JupyterLab. The default is `jupyter-lab`.
    pub command: Option<Words>,
    /// For notebooks that name none.
    pub image: Option<String>,
    /// Where browsers reach them, with `*` for a notebook's id. The default is `*.localhost`, on the server's port.
    pub url: Option<String>,
}

impl NotebookSettings {
    /// With what is stated in place of its own. An empty text clears a setting.
    pub fn overridden(self, stated: NotebookSettings) -> Result<NotebookSettings, Refusal> {
        let text = |stated: Option<String>, own| stated.or(own).filter(|text| !text.is_empty());
        let command = stated.command.or(self.command).filter(|it| it.as_slice().iter().any(|word| !word.is_empty()));
        let settings =
            NotebookSettings { command, image: text(stated.image, self.image), url: text(stated.url, self.url) };
        if let Some(url) = settings.url.as_ref().filter(|_| settings.origin().is_none()) {
            refuse!(
                Invalid,
                "{} cannot be the notebooks' `url`; write one such as https://*.notebooks.example.com",
                quoted(url)
            );
        }
        Ok(settings)
    }

    /// The scheme of `url`, and what follows its `*.`.
    pub fn origin(&self) -> Option<(&str, &str)> {
        let (scheme, rest) = self.url.as_ref()?.trim_end_matches('/').split_once("://*.")?;
        let is_plain =
            !rest.is_empty() && rest.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-:".contains(&byte));
        (is_plain && ["http", "https"].contains(&scheme)).then_some((scheme, rest))
    }
}
