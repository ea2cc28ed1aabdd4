//! Checking a job on its way to the engine.

use allot_api::job::JobFile;
use allot_core::executor::Program;
use allot_core::runs::fingerprint;
use allot_core::{Refusal, refuse};

use crate::access::Caller;
use crate::engine::{Failure, Handle, NewJob};
use crate::gpu_watch::GpuWatch;

impl Handle {
    pub async fn prepare(
        &self,
        caller: &Caller,
        mut file: JobFile,
        gpus: Option<&GpuWatch>,
    ) -> Result<NewJob, Failure> {
        let (runner, cluster) = (&self.runner, self.runner.kubernetes());
        let workspace = caller.workspace(file.workspace.clone())?;
        caller.must_know(file.allocation.as_deref(), None)?;
        if cluster.is_some() {
            file.drop_inheritance();
        }
        if let Some(master) = caller.master() {
            let (its_file, its_environment) = self.reader.submission(master).await?;
            file.take_after(serde_json::from_str(&its_file)?, its_environment);
        }
        let environment = file.take_environment()?;
        let mut program = Program { run_as: caller.view.registry.run_as(&caller.name), ..file.program() };
        let mut request =
            file.request(&caller.name, |id| id.parse().map_err(|unknown: Refusal| Refusal::invalid(unknown.message)))?;
        (request.workspace, request.parent) = (Some(workspace.clone()), caller.master());
        request.command = fingerprint(&program.argv);
        for on in request.after.iter().map(|dependency| dependency.on).filter(|_| caller.scope(true).is_some()) {
            if let Err(Failure::Refused(_)) = self.job_for(caller, on).await {
                refuse!(Invalid, "there is no job `{on}` to wait for; name one already submitted");
            }
        }
        // A job that it waits for may be what makes its program or folder.
        let later = request.held || !request.after.is_empty();
        let mut checked = match cluster.and_then(|cluster| cluster.absence()) {
            Some(cause) => Err(Failure::Cluster(cause)),
            None => tokio::task::block_in_place(|| runner.check(&workspace, &program, &environment, later))
                .map_err(Failure::from),
        };
        if let Some(cluster) = cluster.filter(|_| checked.is_ok() && request.workers > Some(1)) {
            let gang = request.clone();
            let shape = self.read(move |desk| Ok(desk.scheduler.shape(&gang)?)).await?;
            checked = cluster.check_quota(&workspace, &shape).await.map_err(Failure::from).and(checked);
        }
        program.required_paths = checked.clone().unwrap_or_default();
        file.required_paths = Some(program.required_paths.clone());
        if let Some(watch) = gpus.filter(|_| request.size.gpu.is_some() || request.instance_type.is_some()) {
            watch.refresh().await;
        }
        Ok(NewJob {
            request,
            file: serde_json::to_string(&file)?,
            program,
            environment,
            launchable: checked.map(drop),
            idempotency_key: None,
        })
    }
}
