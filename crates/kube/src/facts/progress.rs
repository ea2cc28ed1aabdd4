//! Reading a pod's status: how far it has come, and how it ended.

use allot_core::Time;
use allot_core::job::WorkerEnd;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, PodStatus};

use super::pod::time;

/// The exit code of `docker run` when it cannot run a container at all.
const NO_CONTAINER: i32 = 125;
/// A pull error that contains any of these words is permanent.
const PERMANENT_PULL_ERRORS: [&str; 5] =
    ["not found", "denied", "unauthorized", "manifest unknown", "no match for platform"];

/// A container that cannot start for any of these causes would start on a sound node. They are what NVIDIA's runtime
/// and the kubelet's device manager say.
const NODE_FAULTS: [&str; 9] = [
    "driver/library version mismatch",
    "nvml error",
    "failed to initialize nvml",
    "nvidia-container-cli: initialization error",
    "nvidia-container-cli: detection error",
    "nvidia-container-cli: device error",
    "unresolvable cdi devices",
    "no healthy devices present",
    "error gathering device information",
];

fn node_fault(message: &str) -> Option<WorkerEnd> {
    let lower_case = message.to_lowercase();
    // These errors quote the job's own words.
    let is_of_job = ["exec: \"", "chdir to cwd"].iter().any(|words| lower_case.contains(words));
    (!is_of_job && NODE_FAULTS.iter().any(|words| lower_case.contains(words)))
        .then(|| WorkerEnd::NodeFault(message.to_owned()))
}

/// A pod's phase, with what we need to know about each.
#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    Waiting(Option<StartError>),
    /// The pod runs. The value is the end of the worker's own container, if only containers added to its pod still run.
    Running(Option<WorkerEnd>),
    Ended {
        at: Option<Time>,
        end: WorkerEnd,
    },
}

/// An error in starting a container, which the kubelet keeps retrying.
#[derive(Clone, Debug, PartialEq)]
pub struct StartError {
    pub message: String,
    is_permanent: bool,
}

impl StartError {
    /// Returns how the worker ends, if the error is permanent.
    pub fn permanent_end(&self) -> Option<WorkerEnd> {
        let unlaunchable = || WorkerEnd::Unlaunchable { code: NO_CONTAINER, cause: self.message.clone() };
        node_fault(&self.message).or_else(|| self.is_permanent.then(unlaunchable))
    }
}

fn describe(reason: &Option<String>, message: &Option<String>) -> String {
    let parts = [reason, message].into_iter().flatten().map(|part| part.trim()).filter(|part| !part.is_empty());
    parts.collect::<Vec<_>>().join(": ").chars().map(|c| if c.is_control() { ' ' } else { c }).take(1000).collect()
}

fn termination(status: &ContainerStatus) -> Option<(&str, &ContainerStateTerminated)> {
    Some((&status.name, status.state.as_ref()?.terminated.as_ref()?))
}

fn start_error(status: &ContainerStatus) -> Option<StartError> {
    let waiting = status.state.as_ref()?.waiting.as_ref()?;
    let message = describe(&waiting.reason, &waiting.message);
    let is_permanent = match waiting.reason.as_deref()? {
        "ContainerCreating" | "PodInitializing" => return None,
        "InvalidImageName" | "ErrImageNeverPull" => true,
        "ErrImagePull" | "ImagePullBackOff" => {
            PERMANENT_PULL_ERRORS.iter().any(|fault| message.to_lowercase().contains(fault))
        }
        _ => false,
    };
    Some(StartError { message, is_permanent })
}

fn exit((name, exit): (&str, &ContainerStateTerminated), is_main: bool) -> WorkerEnd {
    let message = describe(&exit.reason, &exit.message);
    let note = match exit.reason.as_deref() {
        Some("ContainerStatusUnknown" | "Unknown") => return WorkerEnd::Lost(message),
        Some("StartError" | "ContainerCannotRun") if let Some(fault) = node_fault(&message) => return fault,
        Some("StartError" | "ContainerCannotRun") => {
            let is_missing = message.contains("not found") || message.contains("no such file");
            return WorkerEnd::Unlaunchable { code: if is_missing { 127 } else { 126 }, cause: message };
        }
        Some("OOMKilled") => Some(format!("container `{name}` ran out of memory ({message})")),
        _ => (!is_main && exit.exit_code != 0).then(|| format!("container `{name}` failed ({message})")),
    };
    WorkerEnd::Exited { code: exit.exit_code, signalled: false, note }
}

/// Returns the amount that follows `prefix` in a kubelet's message.
fn amount_after(message: &str, prefix: &str) -> Option<u64> {
    let amount = message.split_once(prefix)?.1.split([',', ' ']).next()?;
    allot_api::quantity::kubernetes(amount.trim_end_matches('.'), 1)
}

/// Whether a node-pressure eviction's message shows that the pod's own use, beyond its request, caused the shortage. A
/// kubelet names every container that is above its request, and any is above a request of 0.
fn is_the_culprit(message: &str) -> bool {
    let shortage = amount_after(message, "Threshold quantity: ").zip(amount_after(message, "available: "));
    let threshold = shortage.map_or(u64::MAX, |(needed, left)| needed.saturating_sub(left)).clamp(1 << 20, 1 << 30);
    let excesses = message.split("Container ").skip(1).filter_map(|part| {
        let request = amount_after(part, "request is ").or_else(|| amount_after(part, "request of "))?;
        Some(amount_after(part, " was using ")?.saturating_sub(request))
    });
    excesses.sum::<u64>() >= threshold
}

impl Progress {
    /// Reads a pod's status. `main` names the container whose exit alone decides the result, if there is one.
    pub fn of(status: &PodStatus, main: Option<&str>) -> Progress {
        let [init, containers] =
            [&status.init_container_statuses, &status.container_statuses].map(|all| all.iter().flatten());
        let own = containers.clone().filter_map(termination).find(|(name, _)| Some(*name) == main);
        match status.phase.as_deref() {
            Some("Succeeded" | "Failed") => {}
            Some("Running") => return Progress::Running(own.map(|own| exit(own, true))),
            _ => return Progress::Waiting(init.chain(containers).find_map(start_error)),
        }
        let exits = containers.chain(init).filter_map(termination);
        let has_run =
            |(_, exit): &(&str, &ContainerStateTerminated)| exit.reason.as_deref() != Some("ContainerStatusUnknown");
        let failed = exits.clone().filter(has_run).find(|(_, exit)| exit.exit_code != 0);
        let message = describe(&status.reason, &status.message);
        let plain = |code, note| WorkerEnd::Exited { code, signalled: false, note };
        let end = match (status.reason.as_deref().filter(|reason| !reason.is_empty()), own.filter(has_run).or(failed)) {
            (None, Some(found)) => exit(found, main.is_none_or(|main| main == found.0)),
            _ if status.phase.as_deref() == Some("Succeeded") && message.is_empty() => plain(0, None),
            (None, None) => WorkerEnd::Lost("its pod failed, and its kubelet does not know how".to_owned()),
            // The pod passed a limit of its own.
            (Some(reason), _)
                if reason == "DeadlineExceeded"
                    || message.contains(" exceeds the ")
                    || message.contains("exceeded its local") =>
            {
                plain(137, Some(message))
            }
            (Some("Evicted"), _) if is_the_culprit(&message) => plain(137, Some(message)),
            // It may be a bystander, or use a resource that the kubelet does not account for. So it is tried again, but
            // with a backoff and not for ever.
            (Some("Evicted"), _) if message.contains("The node was low on") => WorkerEnd::LaunchFault(message),
            (Some(_), _) if exits.clone().any(|exit| has_run(&exit)) => WorkerEnd::Lost(message),
            (Some("Evicted" | "Terminated" | "Preempting"), _) if !message.contains("rejected") => {
                WorkerEnd::Lost(message)
            }
            (Some(_), _) => {
                let cause = format!("the kubelet rejected its pod: {message}");
                node_fault(&cause).unwrap_or(WorkerEnd::LaunchFault(cause))
            }
        };
        let at = own
            .into_iter()
            .chain(exits.filter(|_| own.is_none()))
            .filter_map(|(_, exit)| exit.finished_at.as_ref().map(time))
            .max();
        Progress::Ended { at, end }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn ended(name: &str, code: i32, reason: &str) -> Value {
        json!({"name": name, "state": {"terminated": {"exitCode": code, "reason": reason}}})
    }

    fn read(status: Value, main: Option<&str>) -> String {
        format!("{:?}", Progress::of(&serde_json::from_value(status).unwrap(), main))
    }

    #[test]
    fn only_a_jobs_own_faults_count_against_it() {
        let killed = [ended("main", 137, "Error")];
        let unknown = [ended("main", 137, "ContainerStatusUnknown")];
        let short_of = |resource: &str, used: &str| {
            let message = format!(
                "The node was low on resource: {resource}. Threshold quantity: 1Gi, available: 524288Ki. Container \
                 main was using {used}, request is 0, has larger consumption of {resource}. "
            );
            json!({"reason": "Evicted", "message": message, "containerStatuses": killed})
        };
        let not_started = |message: &str| {
            let state = json!({"terminated": {"exitCode": 128, "reason": "StartError", "message": message}});
            json!({"containerStatuses": [{"name": "main", "state": state}]})
        };
        for (mut status, expected) in [
            (json!({"reason": "OutOfcpu", "message": "Pod was rejected: no room"}), "LaunchFault"),
            (short_of("memory", "9Gi"), "code: 137"),
            (short_of("ephemeral-storage", "614400Ki"), "code: 137"),
            (short_of("ephemeral-storage", "48Ki"), "LaunchFault"),
            (
                json!({"reason": "Evicted", "message": "Pod was rejected: The node had condition: [DiskPressure]."}),
                "LaunchFault",
            ),
            (json!({"reason": "Evicted", "message": "Usage of EmptyDir volume exceeds the limit"}), "code: 137"),
            (
                json!({"reason": "Terminated", "message": "node shutdown", "containerStatuses": [ended("main", 0, "")]}),
                "Lost",
            ),
            (json!({"containerStatuses": unknown}), "Lost"),
            (
                not_started("nvidia-container-cli: initialization error: nvml error: driver/library version mismatch"),
                "NodeFault",
            ),
            (not_started("error gathering device information: /dev/nvidia3: no such file or directory"), "NodeFault"),
            (not_started(r#"exec: "nvml error": executable file not found in $PATH"#), "code: 127"),
            (not_started("nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13"), "code: 126"),
            (
                json!({"reason": "UnexpectedAdmissionError", "message": "Allocate failed due to no healthy devices present"}),
                "NodeFault",
            ),
            (
                json!({"containerStatuses": unknown, "initContainerStatuses": [ended("fetch", 3, "Error")]}),
                "`fetch` failed",
            ),
            (json!({"containerStatuses": [ended("proxy", 143, "Error"), ended("main", 0, "Completed")]}), "code: 0"),
        ] {
            status["phase"] = "Failed".into();
            let found = read(status, Some("main"));
            assert!(found.contains(expected), "{found}");
        }
    }

    #[test]
    fn a_workers_end_is_seen_while_an_injected_container_runs_on() {
        let status = json!({"phase": "Running", "containerStatuses": [ended("main", 4, "Error"), {"name": "proxy"}]});
        assert!(read(status.clone(), Some("main")).starts_with("Running(Some(Exited { code: 4"));
        assert_eq!(read(status, None), "Running(None)");
    }

    #[test]
    fn an_image_that_does_not_exist_is_told_from_a_registry_that_is_away() {
        for (message, is_permanent) in [("a/b:c: not found", true), ("dial tcp: i/o timeout", false)] {
            let waiting = json!({"name": "main", "state": {"waiting": {"reason": "ErrImagePull", "message": message}}});
            assert!(
                read(json!({"containerStatuses": [waiting]}), None).contains(&format!("is_permanent: {is_permanent}"))
            );
        }
    }
}
