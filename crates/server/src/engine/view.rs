//! What requests may know without asking the engine: the state as of the last commit.

use std::collections::BTreeSet;
use std::sync::Arc;

use allot_api::notebook::NotebookSettings;
use allot_core::JobId;
use allot_core::layout::Layout;
use tokio::sync::watch;

use super::Desk;
use crate::registry::Registry;

#[derive(Default)]
pub struct View {
    pub layout: Arc<Layout>,
    pub registry: Arc<Registry>,
    pub notebooks: NotebookSettings,
    /// The live jobs and arrays that have a `max_silence`.
    pub must_speak: Arc<BTreeSet<JobId>>,
}

impl Desk {
    pub(super) fn publish(&self, to: &watch::Sender<Arc<View>>) {
        let (layout, notebooks) = (self.scheduler.cell().layout(), &self.settings.notebooks);
        to.send_if_modified(|view| {
            let is_same = Arc::ptr_eq(&view.layout, layout)
                && Arc::ptr_eq(&view.registry, &self.registry)
                && Arc::ptr_eq(&view.must_speak, &self.must_speak)
                && view.notebooks == *notebooks;
            if !is_same {
                let (registry, must_speak) = (self.registry.clone(), self.must_speak.clone());
                *view = View { layout: layout.clone(), notebooks: notebooks.clone(), registry, must_speak }.into();
            }
            !is_same
        });
    }
}
