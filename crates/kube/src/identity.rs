//! Telling the pods that this database's servers made from all others.

use allot_core::WorkerId;
use sha2::{Digest, Sha256};

use crate::facts::Key;

#[derive(Clone, Default)]
pub struct Identity {
    /// Shows in the pods' names.
    pub instance: String,
    pub secret: String,
}

impl Identity {
    /// The same each time, so that a launch which is repeated makes no second pod.
    pub(crate) fn pod_name(&self, worker: WorkerId) -> String {
        let member = worker.job.array_index().map(|index| format!("m{index}")).unwrap_or_default();
        format!("allot-{}{member}-{}-{}-{}", worker.job.serial(), worker.attempt, worker.worker, self.instance)
    }

    /// Anyone can guess a pod's name and labels, and a pod that passed for a worker's would be given its Secret.
    pub(crate) fn seal(&self, key: &Key) -> String {
        hex::encode(&Sha256::digest(format!("{key} {}", self.secret))[..16])
    }
}
