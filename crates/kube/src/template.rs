//! Making a worker's pod from its workspace's template.

use std::collections::BTreeMap;

use allot_api::job::Environment;
use allot_core::refusal::quoted;
use allot_core::resources::Demand;
use allot_core::units::WHOLE;
use allot_core::{JobId, Refusal, refuse};
use allot_executor::{
    Launch, LaunchWorker, MASTER_ADDRESSES, MASTER_PORTS, Program, STORAGE_IN_CONTAINER, STORAGE_VARIABLE,
};
use k8s_openapi::api::core::v1::*;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::facts::Key;
use crate::settings::Site;
use crate::setup::Setup;
use crate::{FINALIZER, INSTANCE_LABEL, Identity, JOB_LABEL, MAIN_CONTAINER, SCHEDULER, SEAL, WORKER_LABEL, stop};

/// NVIDIA's images set this to `all`, which shows a pod with no GPU every GPU of its node.
const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
const SHARED_MEMORY: &str = "/dev/shm";

/// Returns an attempt's `MASTER_PORT`. It differs from job to job, since pods on the host's network share its ports.
pub fn master_port(id: allot_core::WorkerId) -> u16 {
    let mixed = id.job.serial() * 31 + u64::from(id.job.array_index().unwrap_or(0)) + u64::from(id.attempt);
    MASTER_PORTS.start + (mixed % MASTER_PORTS.len() as u64) as u16
}

/// Refuses a job that a pod could not run as it is written.
pub fn check(environment: &Environment) -> Result<(), Refusal> {
    if environment.stated.contains_key(VISIBLE_DEVICES) {
        refuse!(Invalid, "allot sets `{VISIBLE_DEVICES}` itself; leave it out of `env`, and ask for `gpus`");
    }
    if let Some(name) = environment.stated.keys().find(|name| !is_variable_name(name)) {
        refuse!(
            Invalid,
            "{} cannot name a variable on Kubernetes; use letters, digits, `_`, `-` and `.`",
            quoted(name)
        );
    }
    Ok(())
}

/// Whether a Secret can hold a variable of this name.
pub fn is_variable_name(name: &str) -> bool {
    name.len() <= 253
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte))
}

fn variable(name: &str, value: String) -> EnvVar {
    EnvVar { name: name.to_owned(), value: Some(value), value_from: None }
}

/// Sets a container's variable, replacing any that has the same name.
fn set_variable(container: &mut Container, variable: EnvVar) {
    let all = container.env.get_or_insert_default();
    all.retain(|other| other.name != variable.name);
    all.push(variable);
}

fn tolerate(spec: &mut PodSpec, key: &str, effect: &str) {
    let [key, operator, effect] = [key, "Exists", effect].map(|word| Some(word.to_owned()));
    spec.tolerations.get_or_insert_default().push(Toleration { key, operator, effect, ..Toleration::default() });
}

impl Site {
    pub fn image_for(&self, program: &Program) -> Option<String> {
        let in_template = || self.template.spec.as_ref()?.containers.first()?.image.clone();
        program.image.clone().or_else(|| self.image.clone()).or_else(in_template)
    }

    /// Builds the parts of a worker's pod that decide where it fits.
    pub fn outline(&self, job: JobId, asked: &Demand, gpu_resource: &str) -> Pod {
        let PodTemplateSpec { metadata, spec } = self.template.clone();
        let metadata = metadata.unwrap_or_default();
        let mut spec = spec.unwrap_or_default();
        let mut labels = metadata.labels.unwrap_or_default();
        labels.insert(JOB_LABEL.to_owned(), job.root().to_string());
        if spec.containers.is_empty() {
            spec.containers.push(Container::default());
        }
        let gpus = (gpu_resource.to_owned(), asked.size.gpu / WHOLE);
        let capped = asked.counters.clone().into_iter().chain([gpus, ("memory".to_owned(), asked.size.memory)]);
        let capped: BTreeMap<String, Quantity> = capped
            .filter(|(_, amount)| *amount > 0)
            .map(|(name, amount)| (name, Quantity(amount.to_string())))
            .collect();
        let resources = spec.containers[0].resources.get_or_insert_default();
        let requests = resources.requests.get_or_insert_default();
        let limits = resources.limits.get_or_insert_default();
        // CPUs are a share and not a cap, as on one machine. Whatever else the job does not state is the template's.
        requests.insert("cpu".to_owned(), Quantity(format!("{}m", asked.size.cpu)));
        limits.remove(gpu_resource);
        // A quota may demand a limit. One below the request would be refused.
        if let Some(limit) = limits.get_mut("cpu")
            && allot_api::quantity::kubernetes(&limit.0, WHOLE).is_none_or(|most| most < asked.size.cpu)
        {
            *limit = requests["cpu"].clone();
        }
        requests.remove(gpu_resource);
        requests.extend(capped.clone());
        limits.extend(capped);
        if asked.size.gpu > 0 {
            tolerate(&mut spec, gpu_resource, "NoSchedule");
        }
        let namespace = Some(self.namespace.clone());
        let annotations = metadata.annotations;
        Pod {
            metadata: ObjectMeta { namespace, labels: Some(labels), annotations, ..ObjectMeta::default() },
            spec: Some(spec),
            status: None,
        }
    }

    /// Builds a worker's pod. With `has_secret`, the pod takes its variables from a Secret that has the pod's name.
    pub fn pod(
        &self,
        launch: &Launch,
        worker: &LaunchWorker,
        setup: &Setup,
        identity: &Identity,
        gpu_resource: &str,
        has_secret: bool,
    ) -> Pod {
        let id = launch.id(worker);
        let program = launch.program;
        let job_variables = &setup.variables;
        let name = identity.pod_name(id);
        let asked = launch.job.spec.asked.as_deref().unwrap_or(worker.demand);
        let Pod { mut metadata, spec, .. } = self.outline(id.job, asked, gpu_resource);
        let mut spec = spec.unwrap_or_default();

        spec.scheduler_name = Some(SCHEDULER.to_owned());
        spec.restart_policy = Some("Never".to_owned());
        spec.termination_grace_period_seconds = Some(launch.grace.0.div_ceil(1000).max(1) as i64);
        spec.enable_service_links.get_or_insert(false);
        spec.automount_service_account_token.get_or_insert(spec.service_account_name.is_some());
        // It is for the core to say when a silent node's workers are lost.
        tolerate(&mut spec, "node.kubernetes.io/not-ready", "NoExecute");
        tolerate(&mut spec, "node.kubernetes.io/unreachable", "NoExecute");
        for container in spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten()) {
            let limits = container.resources.iter().flat_map(|resources| resources.limits.iter().flatten());
            let has_gpus =
                limits.map(|(name, _)| name).any(|name| name == gpu_resource || name.starts_with("nvidia.com/"));
            if !has_gpus {
                set_variable(container, variable(VISIBLE_DEVICES, "void".to_owned()));
            } else if let Some(env) = &mut container.env {
                env.retain(|variable| variable.name != VISIBLE_DEVICES);
            }
        }

        let main = &mut spec.containers[0];
        if main.name.is_empty() {
            main.name = "main".to_owned();
        }
        main.image = self.image_for(program);
        main.args = None;
        main.working_dir = program.workdir.clone().or(main.working_dir.take());
        if main.volume_mounts.iter().flatten().any(|mount| mount.mount_path == STORAGE_IN_CONTAINER) {
            set_variable(main, variable(STORAGE_VARIABLE, STORAGE_IN_CONTAINER.to_owned()));
        }
        let mounts = main.volume_mounts.get_or_insert_default();
        if mounts.iter().all(|mount| mount.mount_path != SHARED_MEMORY) {
            // A container's own is 64 MiB, which PyTorch's data loaders soon fill. This is bounded by the pod's memory.
            let name = "allot-shm".to_owned();
            let in_memory = EmptyDirVolumeSource { medium: Some("Memory".to_owned()), size_limit: None };
            mounts.push(VolumeMount {
                name: name.clone(),
                mount_path: SHARED_MEMORY.to_owned(),
                ..VolumeMount::default()
            });
            spec.volumes.get_or_insert_default().push(Volume { name, empty_dir: Some(in_memory), ..Volume::default() });
        }

        for (name, value) in launch.torch_variables(worker, master_port(id)) {
            set_variable(main, variable(name, value));
        }
        for name in MASTER_ADDRESSES.into_iter().filter(|_| worker.number == 0) {
            let field_ref = Some(ObjectFieldSelector { field_path: "status.podIP".to_owned(), api_version: None });
            set_variable(
                main,
                EnvVar {
                    name: name.to_owned(),
                    value: None,
                    value_from: Some(EnvVarSource { field_ref, ..EnvVarSource::default() }),
                },
            );
        }
        for (name, value) in launch.default_variables(worker, true) {
            if main.env.iter().flatten().all(|existing| existing.name != name) {
                set_variable(main, variable(name, value));
            }
        }
        // What is in `env` would win over the Secret.
        if let Some(env) = &mut main.env {
            env.retain(|variable| !job_variables.contains_key(&variable.name));
        }
        for (name, value) in launch.identity(worker) {
            set_variable(main, variable(name, value));
        }
        if has_secret {
            let secret_ref = Some(SecretEnvSource { name: name.clone(), optional: None });
            main.env_from.get_or_insert_default().push(EnvFromSource { secret_ref, ..EnvFromSource::default() });
        }

        let labels = [(INSTANCE_LABEL, identity.instance.clone()), (WORKER_LABEL, id.to_string())];
        metadata.labels.get_or_insert_default().extend(labels.map(|(key, value)| (key.to_owned(), value)));
        let seal = identity.seal(&Key::new(&self.namespace, &name));
        let annotations =
            [(SEAL, seal), (MAIN_CONTAINER, main.name.clone()), ("allot/name", launch.job.spec.name.clone())];
        metadata.annotations.get_or_insert_default().extend(annotations.map(|(key, value)| (key.to_owned(), value)));
        let annotations = setup.add_to(&mut spec, launch, worker.number).into_iter();
        metadata.annotations.get_or_insert_default().extend(annotations.map(|(key, value)| (key.to_owned(), value)));
        stop::add_stop_hook(&mut spec, program.signalling, launch.grace);
        Setup::add_helpers(&mut spec, program);
        metadata.name = Some(name);
        metadata.finalizers = Some(vec![FINALIZER.to_owned()]);
        Pod { metadata, spec: Some(spec), status: None }
    }
}
