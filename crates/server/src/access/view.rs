//! What requests may know without asking the engine: the state as of the last commit.

use std::collections::BTreeSet;
use std::sync::Arc;

use allot_api::budget::Budget;
use allot_api::cluster::Retention;
use allot_api::notebook::NotebookSettings;
use allot_api::notify::NotifySettings;
use allot_api::sso::SsoSettings;
use allot_core::JobId;
use allot_core::layout::Layout;

use super::registry::Registry;

#[derive(Default)]
pub struct View {
    pub layout: Arc<Layout>,
    pub registry: Arc<Registry>,
    pub notebooks: NotebookSettings,
    pub retention: Retention,
    pub notify: NotifySettings,
    pub budgets: Option<Vec<Budget>>,
    pub sso: Option<SsoSettings>,
    /// The live jobs and arrays that have a `max_silence`.
    pub silence_watched: Arc<BTreeSet<JobId>>,
}
