//! The executor's part in admitting a submitted job. External pods are admitted in [`crate::reconcile`].

use allot_core::resources::{Demand, Shape};
use allot_core::units::WHOLE;
use allot_core::{JobId, Refusal, refuse};
use allot_executor::{Candidate, CheckError, Checked, Program};

use crate::executor::KubeState;
use crate::facts::Peers;
use crate::{Settings, lock, setup, template};

impl KubeState {
    pub async fn check(&self, job: Candidate<'_>) -> Result<Checked, CheckError> {
        if let Some(cause) = self.unreachable() {
            return Err(CheckError::Unavailable(cause));
        }
        template::check(job.environment)?;
        let settings = self.settings();
        let shared_folder = job.program.workdir.clone().filter(|folder| settings.is_shared(Some(folder)));
        if shared_folder.is_some() {
            tokio::task::block_in_place(|| setup::account(&job.program.run_as))?;
        }
        let snapshot_base = shared_folder.or_else(|| settings.site(job.workspace).ok()?.lasting_folder());
        if let Ok(site) = settings.site(job.workspace) {
            setup::check_output(&settings, site, job.program)?;
        }
        if let Some(gang) = job.gang {
            self.check_quota(job.workspace, gang).await?;
        }
        Ok(Checked { required_paths: Vec::new(), snapshot_base })
    }

    /// Refuses a gang that its namespace's quotas could never hold. It would otherwise evict others before that showed.
    async fn check_quota(&self, workspace: &str, shape: &Shape) -> Result<(), Refusal> {
        let settings = self.settings();
        let Ok(site) = settings.site(workspace) else { return Ok(()) };
        let pod = site.outline(JobId(0), &shape.groups[0].demand, &settings.gpu_resource);
        match self
            .client
            .shortfall(&site.namespace, &pod, shape.workers(), false)
            .await
            .filter(|shortfall| shortfall.is_permanent)
        {
            Some(shortfall) => refuse!(NeverFits, "{}; ask for less, or have the quota raised", shortfall.cause),
            None => Ok(()),
        }
    }

    /// Returns what each of a job's pods needs. That includes its template's sidecars and constraints.
    pub fn pod_demand(
        &self,
        settings: &Settings,
        workspace: &str,
        id: JobId,
        program: &Program,
        (workers, asked): (u32, &Demand),
    ) -> Result<Demand, Refusal> {
        if !asked.size.gpu.is_multiple_of(WHOLE) {
            refuse!(
                Invalid,
                "Kubernetes gives a pod only whole GPUs, so a fraction of one cannot be had; ask for `gpus: 1`"
            );
        }
        let site = settings.site(workspace)?;
        if !lock(&self.cache).peers.namespaces.contains_key(&site.namespace) {
            refuse!(Invalid, "namespace `{}` of workspace `{workspace}` does not exist; create it", site.namespace);
        }
        if site.image_for(program).is_none() {
            refuse!(
                Invalid,
                "a job on Kubernetes needs an image; name one with --image, or set `kubernetes: {{image: NAME}}` in the cluster file"
            );
        }
        let built_in = ["cpu", "memory", "pods", &settings.gpu_resource];
        if let Some(name) = asked.counters.keys().find(|name| built_in.contains(&name.as_str())) {
            refuse!(Invalid, "`resources` cannot name `{name}`; use `gpus`, `cpus` and `memory`");
        }
        let pod = settings.outline(workspace, id, asked)?;
        let rules = lock(&self.cache).rules(&pod);
        if let Some(cause) = rules.blocked.clone().or_else(|| Peers::gang_conflict([(&rules, workers)].into_iter())) {
            refuse!(Invalid, "the pods of workspace `{workspace}` cannot be placed: {cause}");
        }
        let (size, counters) = pod.needs.split(&settings.gpu_resource);
        Ok(Demand { size, models: asked.models.clone(), counters, rules: Some(rules.into()), is_spread: false })
    }
}
