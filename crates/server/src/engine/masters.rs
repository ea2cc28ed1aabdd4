//! The tokens of application masters and of batch jobs. Each token names an attempt, and is valid while that attempt is open.

use std::sync::Arc;

use allot_api::job::Environment;
use allot_core::JobId;
use allot_core::job::{Job, JobSpec};

use super::EngineState;
use crate::access::secrets::signed;

pub const MASTER_TOKEN: &str = "allot_job_";
pub const BATCH_TOKEN: &str = "allot_batch_";

pub(super) fn claim(kind: &str, job: &Job) -> Option<String> {
    job.attempt().map(|attempt| format!("{kind}{}.{}", job.id, attempt.number))
}

/// How jobs reach the server.
#[derive(Default)]
pub struct ServerAddress {
    pub url: String,
    pub fingerprint: Option<String>,
}

impl ServerAddress {
    /// Returns the environment with the job's token and the server's address added, or `None` if the job is not an
    /// application master.
    pub(super) fn with_token(&self, key: &str, job: &Job, environment: &Environment) -> Option<Environment> {
        let token = signed(key, &claim(MASTER_TOKEN, job).filter(|_| job.spec.is_master)?);
        let mut environment = environment.clone();
        let variables = [("ALLOT_URL", self.url.clone()), ("ALLOT_TOKEN", token)];
        environment.stated.extend(variables.map(|(name, value)| (name.to_owned(), value)));
        environment.stated.extend(self.fingerprint.clone().map(|pin| ("ALLOT_FINGERPRINT".to_owned(), pin)));
        Some(environment)
    }
}

impl EngineState {
    /// Returns the job that a verified token claim names, if the claimed attempt is still open.
    pub fn claimant(&self, kind: &str, claimed: &str) -> Option<(JobId, Arc<JobSpec>)> {
        let (id, _) = claimed.strip_prefix(kind)?.split_once('.')?;
        let job = self.scheduler.cell().job(id.parse().ok()?)?;
        (claim(kind, job)? == claimed).then(|| (job.id, job.spec.clone()))
    }
}
