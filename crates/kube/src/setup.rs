//! What a pod needs so that its job runs as it would on the submitter's machine: their folders, account and environment,
//! a snapshot of their code, and its streams.

use std::collections::BTreeMap;
use std::path::Path;

use allot_api::job::{POD_FOLDER, SignalTo};
use allot_core::{Refusal, refuse};
use allot_executor::host::Ids;
use allot_executor::{Launch, MASTER_ADDRESSES, Program, RANK_VARIABLES, RunAs, STORAGE_IN_CONTAINER, agent, archives};
use k8s_openapi::api::core::v1::*;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::Settings;
use crate::settings::Site;
use crate::template::is_variable_name;

pub const SHELL: &str = "/bin/sh";
/// A folder of the pod's own, through which the server and our scripts signal each other.
pub const CONTROL_FOLDER: &str = "/allot/control";
/// The init container that waits while the server unpacks a snapshot in it.
pub const UNPACKER: &str = "allot-unpack";
/// The container that outlives the job's, until the server has taken the outputs from its folder.
pub const KEEPER: &str = "allot-outputs";
/// How long a pod with a keeper outlasts its job's grace period, at most.
pub const KEEPER_SECONDS: i64 = 24 * 3600;
/// Starts each line of standard error in a pod's log. No byte is in it twice.
pub const STDERR_TAG: &str = "\x1f\x02\x1e\x03";

/// These annotations let any server see a pod through. They give the name of its snapshot, the folder that this is
/// unpacked in, and the size of its terminal.
pub const SNAPSHOT: &str = "allot/snapshot";
pub const FOLDER: &str = "allot/folder";
pub const TERMINAL: &str = "allot/terminal";
/// Marks a pod that is to be given allot's own binary.
pub const AGENT: &str = "allot/agent";
/// The shared folder that each command enters by itself.
pub const WORKDIR: &str = "allot/workdir";
/// The submitter's umask, if it is not the usual one.
pub const UMASK: &str = "allot/umask";
/// The label of a pod that reads the files of a worker which has ended.
pub const READER: &str = "allot/reader";
/// Marks a pod that could do without its shell.
pub const OPTIONAL_SHELL: &str = "allot/optional-shell";

/// The variables that describe the submitter's machine or session, and would mislead a job on another.
const OF_THE_MACHINE: [&str; 9] = [
    "HOSTNAME",
    "TMPDIR",
    "XDG_RUNTIME_DIR",
    "SSH_AUTH_SOCK",
    "DISPLAY",
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "MASTER_PORT",
    "TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
];

/// What all the pods of one attempt have in common, beyond their template.
pub struct Setup {
    /// The variables that go into each pod's Secret.
    pub variables: BTreeMap<String, String>,
    /// The account and the folders of a job that runs in a shared folder.
    shared: Option<(Ids, Vec<String>)>,
    may_use_shell: bool,
}

/// Returns the account that a job in a shared folder runs as.
pub fn account(run_as: &RunAs) -> Result<Ids, Refusal> {
    match run_as {
        RunAs::Server => Ok(Ids::own()),
        RunAs::Account(name) => Ids::of(name),
        RunAs::Unmapped(user) => refuse!(
            Forbidden,
            "a job in a shared folder runs as its user's Unix account, and `{user}` has none; a server administrator \
             maps one with `allot user set {user} --account UID:GID`"
        ),
    }
}

impl Site {
    fn main_container(&self) -> Option<&Container> {
        self.template.spec.as_ref()?.containers.first()
    }

    pub fn path_in_container(&self, program: &Program, path: &str) -> String {
        let folder = program.workdir.as_deref().or(self.main_container().and_then(|main| main.working_dir.as_deref()));
        Path::new(folder.unwrap_or("/")).join(path).to_string_lossy().into_owned()
    }

    /// Whether a path is on a volume of the template's that can be written, and that does not go with the pod.
    fn is_on_lasting_volume(&self, path: &str) -> bool {
        let mounts = self.main_container().and_then(|main| main.volume_mounts.as_ref()).into_iter().flatten();
        let mounts = mounts.filter(|mount| Path::new(path).starts_with(&mount.mount_path));
        let Some(mount) = mounts.max_by_key(|mount| mount.mount_path.len()) else { return false };
        let mut volumes = self.template.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
        let lasts = |volume: &Volume| {
            volume.persistent_volume_claim.is_some()
                || volume.nfs.is_some()
                || volume.host_path.is_some()
                || volume.csi.is_some()
        };
        mount.read_only != Some(true) && volumes.any(|volume| volume.name == mount.name && lasts(volume))
    }

    /// Returns the folder on a volume in which snapshots run, so that no output is too large to be kept.
    pub fn lasting_folder(&self) -> Option<String> {
        let folders = self.main_container()?.working_dir.as_deref().into_iter().chain([STORAGE_IN_CONTAINER]);
        folders.into_iter().find(|folder| self.is_on_lasting_volume(folder)).map(str::to_owned)
    }
}

pub fn outlasts_pod(settings: &Settings, site: &Site, program: &Program, path: &str) -> bool {
    site.is_on_lasting_volume(path) || settings.is_shared(program.workdir.as_deref()) && settings.is_shared(Some(path))
}

/// Returns a pod that only waits, with the account and the volumes that a job had.
pub fn reader_pod(settings: &Settings, site: &Site, program: &Program, node: String) -> Result<Pod, Refusal> {
    let mut spec = site.template.spec.clone().unwrap_or_default();
    spec.containers.resize(1, Container::default());
    spec.containers[0].image = site.image_for(program);
    if settings.is_shared(program.workdir.as_deref()) {
        share_folders(&mut spec, &account(&program.run_as)?, &settings.shared_folders);
    }
    let spec = PodSpec {
        containers: vec![helper(&spec.containers[0], "main", "exit", "never")],
        node_name: Some(node),
        restart_policy: Some("Never".to_owned()),
        // A server that dies cannot delete it.
        active_deadline_seconds: Some(6 * 3600),
        automount_service_account_token: Some(false),
        tolerations: spec.tolerations,
        volumes: spec.volumes,
        security_context: spec.security_context,
        image_pull_secrets: spec.image_pull_secrets,
        service_account_name: spec.service_account_name,
        ..PodSpec::default()
    };
    let mut pod = Pod { spec: Some(spec), ..Pod::default() };
    pod.metadata.generate_name = Some("allot-reader-".to_owned());
    pod.metadata.labels = Some([(READER.to_owned(), "true".to_owned())].into());
    Ok(pod)
}

/// Refuses an `output` that could not be written, or would go with the pod.
pub fn check_output(settings: &Settings, site: &Site, program: &Program) -> Result<(), Refusal> {
    let Some(output) = &program.output else { return Ok(()) };
    if program.terminal.is_some() || program.signalling.to == SignalTo::Main && !program.is_agent {
        refuse!(Invalid, "on Kubernetes `output` goes with neither `pty` nor `signal_to: main`; leave one out");
    }
    // A snapshot's folder is kept, wherever it is.
    let is_in_snapshot = program.snapshot.is_some() && program.workdir.is_none() && !output.starts_with('/');
    let is_kept = is_in_snapshot || outlasts_pod(settings, site, program, &site.path_in_container(program, output));
    if !is_kept && output != "/dev/null" {
        refuse!(
            Invalid,
            "the `output` file would be lost with the pod; submit from a shared folder, give --snapshot, or name a file on a volume"
        );
    }
    Ok(())
}

fn mount(spec: &mut PodSpec, path: &str, volume: Volume) {
    let mount = VolumeMount { name: volume.name.clone(), mount_path: path.to_owned(), ..VolumeMount::default() };
    spec.containers[0].volume_mounts.get_or_insert_default().push(mount);
    spec.volumes.get_or_insert_default().push(volume);
}

fn mount_empty(spec: &mut PodSpec, path: &str) {
    let name = path[1..].replace('/', "-");
    mount(spec, path, Volume { name, empty_dir: Some(Default::default()), ..Volume::default() });
}

/// Returns a container of ours that waits for a file, with the image, rights and mounts of the job's.
fn helper(main: &Container, name: &str, on_term: &str, file: &str) -> Container {
    let script = format!("trap '{on_term}' TERM; until [ -e {CONTROL_FOLDER}/{file} ]; do sleep 0.2; done");
    // It takes nothing from the node, and a quota may demand that it says so.
    let amounts = |cpu: &str, memory: &str| {
        BTreeMap::from(
            [("cpu", cpu), ("memory", memory)].map(|(name, amount)| (name.to_owned(), Quantity(amount.to_owned()))),
        )
    };
    let mut limits = amounts("1", "128Mi");
    limits.retain(|name, _| {
        main.resources.iter().flat_map(|resources| &resources.limits).any(|all| all.contains_key(name))
    });
    let no_gpus =
        EnvVar { name: "NVIDIA_VISIBLE_DEVICES".to_owned(), value: Some("void".to_owned()), value_from: None };
    Container {
        name: name.to_owned(),
        image: main.image.clone(),
        image_pull_policy: main.image_pull_policy.clone(),
        command: Some([SHELL, "-c", &script].map(str::to_owned).into()),
        env: Some(vec![no_gpus]),
        resources: Some(ResourceRequirements { requests: Some(amounts("0", "0")), limits: Some(limits), claims: None }),
        security_context: main.security_context.clone(),
        volume_mounts: main.volume_mounts.clone(),
        ..Container::default()
    }
}

impl Setup {
    pub fn new(settings: &Settings, launch: &Launch, has_shell: bool) -> Result<Setup, Refusal> {
        let Launch { program, environment, .. } = launch;
        let mut variables = BTreeMap::new();
        let mut shared = None;
        if settings.is_shared(program.workdir.as_deref()) {
            shared = Some((account(&program.run_as)?, settings.shared_folders.clone()));
            variables = environment.inherited.clone().unwrap_or_default();
            if program.is_agent {
                // Exported shell functions are among these.
                let more: BTreeMap<_, _> = variables.iter().filter(|(name, _)| !is_variable_name(name)).collect();
                let more = serde_json::to_string(&more).unwrap_or_default();
                variables.insert(agent::MORE_VARIABLES.to_owned(), more);
            }
            let unwanted = [&OF_THE_MACHINE[..], &RANK_VARIABLES, &MASTER_ADDRESSES].concat();
            variables.retain(|name, _| {
                is_variable_name(name)
                    && !unwanted.contains(&&**name)
                    && !name.starts_with("PET_")
                    && !name.starts_with("KUBERNETES_")
            });
            variables.extend(program.workdir.clone().map(|folder| ("PWD".to_owned(), folder)));
        }
        variables.extend(environment.stated.clone());
        if program.is_agent {
            let own = [(agent::SCRATCH, format!("{CONTROL_FOLDER}/agent")), (agent::OWN_HOSTS, "1".to_owned())];
            variables.extend(own.map(|(name, value)| (name.to_owned(), value)));
            variables.insert(agent::MAY_TUNNEL.to_owned(), "1".to_owned());
        }
        // A shell would drop a variable with such a name, and would be the process that `main` means.
        let is_plain = |name: &String| !name.contains(['.', '-']);
        let may_use_shell = has_shell
            && variables.keys().all(is_plain)
            && (program.signalling.to != SignalTo::Main || program.is_agent);
        // It would also hold a progress bar back, which `max_silence` would take for silence.
        Ok(Setup { variables, shared, may_use_shell: may_use_shell && launch.job.spec.silence.is_none() })
    }

    /// Gives the job's container its folders, its account and its streams. Returns the pod's annotations for them.
    pub fn add_to(&self, spec: &mut PodSpec, launch: &Launch, worker: u32) -> Vec<(&'static str, String)> {
        let program = launch.program;
        let mut annotations = Vec::new();
        if let Some((ids, folders)) = &self.shared {
            share_folders(spec, ids, folders);
        }
        let reads_input = program.reads_input && worker == 0;
        if reads_input || program.snapshot.is_some() || program.is_agent {
            mount_empty(spec, CONTROL_FOLDER);
        }
        if program.is_agent {
            mount_empty(spec, agent::FOLDER);
            annotations.push((AGENT, "true".to_owned()));
        }
        if let Some((id, folder)) = program.snapshot.as_ref().zip(program.workdir.clone()) {
            if folder == POD_FOLDER {
                mount_empty(spec, POD_FOLDER);
            }
            annotations.extend([(SNAPSHOT, archives::snapshot_name(&launch.job.spec.user, id)), (FOLDER, folder)]);
        }

        let main = &mut spec.containers[0];
        let mut prefix: Vec<String> = Vec::new();
        let mut first_steps = String::new();
        if let Some(folder) = main.working_dir.take_if(|_| self.shared.is_some()) {
            // A container runtime would enter it, or make it, as root.
            first_steps += r#"cd -- "$0" || exit 127; "#;
            main.working_dir = Some("/".to_owned());
            annotations.push((WORKDIR, folder));
        }
        if let Some(mask) = program.umask.filter(|&mask| mask != 0o022) {
            first_steps += &format!("umask {mask:03o}; ");
            annotations.push((UMASK, format!("{mask:03o}")));
        }
        if let Some(size) = program.terminal {
            // The command waits until the server is attached, or its first output would be missed.
            first_steps += "read -r _; ";
            (main.stdin, main.stdin_once, main.tty) = (Some(true), None, Some(true));
            annotations.push((TERMINAL, format!("{}x{}", size.rows, size.columns)));
        }
        if !first_steps.is_empty() {
            prefix.extend(
                [SHELL, "-c", &format!("{first_steps}exec \"$@\""), program.workdir.as_deref().unwrap_or("allot")]
                    .map(str::to_owned),
            );
        }
        let needs_relay = reads_input || program.output.is_some();
        if needs_relay || program.separate_stderr && program.terminal.is_none() && self.may_use_shell {
            let script = crate::stop::compact(include_str!("relay.sh"));
            let (file, pipes) =
                (program.output.as_deref().unwrap_or(""), if reads_input { CONTROL_FOLDER } else { "" });
            let report = main.termination_message_path.as_deref().unwrap_or("/dev/termination-log");
            let signals = format!("TERM {}", program.signalling.signal.name());
            prefix
                .extend([SHELL, "-c", &script, "allot", STDERR_TAG, file, pipes, &signals, report].map(str::to_owned));
            annotations.extend((!needs_relay).then(|| (OPTIONAL_SHELL, "true".to_owned())));
        }
        // Kubernetes would expand `$(NAME)`, and make `$$` one `$`.
        main.command = Some(prefix.iter().chain(&program.argv).map(|word| word.replace('$', "$$")).collect());
        annotations
    }

    /// Adds the containers that a snapshot or an agent needs. They are no sidecars of the job's, so they come last.
    pub fn add_helpers(spec: &mut PodSpec, program: &Program) {
        if program.snapshot.is_none() && !program.is_agent {
            return;
        }
        let unpacker = helper(&spec.containers[0], UNPACKER, "exit 143", "unpacked");
        spec.init_containers.get_or_insert_default().push(unpacker);
        if program.workdir.as_deref() == Some(POD_FOLDER) {
            let keeper = helper(&spec.containers[0], KEEPER, "", "collected");
            spec.containers.push(Container { working_dir: Some(POD_FOLDER.to_owned()), ..keeper });
            *spec.termination_grace_period_seconds.get_or_insert(0) += KEEPER_SECONDS;
        }
        if program.is_agent {
            // The agent adds the job's nodes to this copy, under any account.
            let mounts = spec.containers[0].volume_mounts.get_or_insert_default();
            let control = mounts.iter().find(|mount| mount.mount_path == CONTROL_FOLDER).cloned().unwrap_or_default();
            mounts.retain(|mount| mount.mount_path != "/etc/hosts");
            mounts.push(VolumeMount { mount_path: "/etc/hosts".into(), sub_path: Some("hosts".into()), ..control });
        }
    }
}

fn share_folders(spec: &mut PodSpec, ids: &Ids, folders: &[String]) {
    for (number, folder) in folders.iter().enumerate() {
        // The template may mount it from elsewhere, as from an NFS server.
        if spec.containers[0].volume_mounts.iter().flatten().all(|mount| Path::new(&mount.mount_path) != folder) {
            let host_path = Some(HostPathVolumeSource { path: folder.clone(), type_: Some("Directory".to_owned()) });
            mount(spec, folder, Volume { name: format!("allot-shared-{number}"), host_path, ..Volume::default() });
        }
    }
    let groups = ids.groups.iter().skip(1).map(|&group| i64::from(group));
    spec.security_context.get_or_insert_default().supplemental_groups.get_or_insert_default().extend(groups);
    let context = spec.containers[0].security_context.get_or_insert_default();
    context.run_as_user = Some(ids.uid.into());
    context.run_as_group = ids.groups.first().map(|&group| group.into());
    // The user chooses the image, and a setuid program in it would open everyone's files.
    context.allow_privilege_escalation = Some(context.privileged == Some(true));
}
