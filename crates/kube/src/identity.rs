//! Telling the pods that this database's servers made from all others.

use allot_core::WorkerId;
use sha2::{Digest, Sha256};

use crate::facts::Key;

/// What identifies the pods of one database's servers.
#[derive(Clone, Default)]
pub struct Identity {
    /// The database's name, which is part of each pod's name.
    pub instance: String,
    pub secret: String,
}

impl Identity {
    /// Returns the name of a worker's pod. It is deterministic, so that a repeated launch creates no second pod.
    pub(crate) fn pod_name(&self, worker: WorkerId) -> String {
        let member = worker.job.array_index().map(|index| format!("m{index}")).unwrap_or_default();
        format!("allot-{}{member}-{}-{}-{}", worker.job.serial(), worker.attempt, worker.worker, self.instance)
    }

    /// Returns a keyed hash that proves that a pod is ours. Anyone can guess a pod's name and labels, and a pod that
    /// passed for a worker's would be given its Secret.
    pub(crate) fn seal(&self, key: &Key) -> String {
        hex::encode(&Sha256::digest(format!("{key} {}", self.secret))[..16])
    }
}
