//! The tokens of application masters. Each names an attempt, and is good for as long as that is open.

use std::sync::Arc;

use allot_core::JobId;
use allot_core::executor::Environment;
use allot_core::job::{Job, JobSpec};

use super::Desk;
use crate::secrets::signed;

pub const MASTER_TOKEN: &str = "allot_job_";

fn claim(job: &Job) -> Option<String> {
    job.attempt().filter(|_| job.spec.is_master).map(|attempt| format!("{MASTER_TOKEN}{}.{}", job.id, attempt.number))
}

impl Desk {
    /// `None` for a job that is no application master.
    pub(super) fn with_token(&self, job: &Job, environment: &Environment) -> Option<Environment> {
        let (token, mut environment) = (signed(&self.key, &claim(job)?), environment.clone());
        let variables = [("ALLOT_URL", self.job_url.clone()), ("ALLOT_TOKEN", token)];
        environment.stated.extend(variables.map(|(name, value)| (name.to_owned(), value)));
        environment.stated.extend(self.fingerprint.clone().map(|pin| ("ALLOT_FINGERPRINT".to_owned(), pin)));
        Some(environment)
    }

    pub fn master_of(&self, claimed: &str) -> Option<(JobId, Arc<JobSpec>)> {
        let (id, _) = claimed.strip_prefix(MASTER_TOKEN)?.split_once('.')?;
        let job = self.scheduler.cell().job(id.parse().ok()?)?;
        (claim(job)? == claimed).then(|| (job.id, job.spec.clone()))
    }
}
