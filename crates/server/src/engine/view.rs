//! What requests may know without asking the engine: the state as of the last commit.

use std::collections::BTreeSet;
use std::sync::Arc;

use allot_api::cluster::Retention;
use allot_api::notebook::NotebookSettings;
use allot_core::JobId;
use allot_core::layout::Layout;
use tokio::sync::watch;

use super::{Desk, ServerSettings};
use crate::registry::Registry;

#[derive(Default)]
pub struct View {
    pub layout: Arc<Layout>,
    pub registry: Arc<Registry>,
    pub notebooks: NotebookSettings,
    pub retention: Retention,
    /// The live jobs and arrays that have a `max_silence`.
    pub must_speak: Arc<BTreeSet<JobId>>,
}

impl Desk {
    pub(super) fn publish(&self, to: &watch::Sender<Arc<View>>) {
        let (layout, ServerSettings { notebooks, retention, .. }) = (self.scheduler.cell().layout(), &self.settings);
        to.send_if_modified(|view| {
            let is_same = Arc::ptr_eq(&view.layout, layout)
                && Arc::ptr_eq(&view.registry, &self.registry)
                && Arc::ptr_eq(&view.must_speak, &self.must_speak)
                && (&view.notebooks, &view.retention) == (notebooks, retention);
            if !is_same {
                let (registry, must_speak) = (self.registry.clone(), self.must_speak.clone());
                let (notebooks, retention) = (notebooks.clone(), retention.clone());
                *view = View { layout: layout.clone(), notebooks, retention, registry, must_speak }.into();
            }
            !is_same
        });
    }
}
