//! What we keep of a pod.

use allot_core::job::ExternalWorker;
use allot_core::rules::Labels;
use allot_core::{Span, Time, WorkerId};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;

use super::{Amounts, Constraints, Key, Peer, Progress};
use crate::{DONE, FINALIZER, INSTANCE_LABEL, Identity, MAIN_CONTAINER, SCHEDULER, SEAL, WARNED, WORKER_LABEL};

/// The labels that name a pod's gang, each with the one that gives its size. Without that, a PodGroup does.
const GANG_LABELS: [(&str, &str); 3] = [
    ("allot/gang", "allot/gang-size"),
    ("scheduling.x-k8s.io/pod-group", "allot/gang-size"),
    ("pod-group.scheduling.sigs.k8s.io/name", "pod-group.scheduling.sigs.k8s.io/min-available"),
];

pub struct GangName<'a> {
    pub key: Key,
    pub size: Option<&'a str>,
}

/// A request to delete a pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Deletion {
    pub asked: Time,
    /// Whether no grace is left. Kubernetes then takes the pod to be gone, and only a finalizer keeps its record.
    pub is_final: bool,
}

#[derive(Debug)]
pub struct Pod {
    pub key: Key,
    pub uid: String,
    pub version: String,
    pub created: Time,
    /// The UID of the pod's controller.
    pub owner: Option<String>,
    pub labels: Labels,
    /// The pod's `allot/` annotations.
    annotations: Labels,
    /// Whether the pod is external: someone else created it, and named us as its scheduler.
    pub is_external: bool,
    /// The pod's worker, if a server of this database created the pod.
    pub worker: Option<WorkerId>,
    pub has_finalizer: bool,
    /// Whether the pod still has scheduling gates.
    pub is_gated: bool,
    pub node: Option<String>,
    nominated: Option<String>,
    pub needs: Amounts,
    pub constraints: Constraints,
    /// The main container's name and image.
    pub container: String,
    pub image: Option<String>,
    pub grace: Option<Span>,
    pub deletion: Option<Deletion>,
    pub progress: Progress,
    /// Whether a kubelet has accepted the pod.
    pub is_accepted: bool,
    /// Whether the container that a snapshot is unpacked in runs.
    pub awaits_snapshot: bool,
    /// How many lines the job's command has printed, if `relay.sh` has counted them.
    pub lines_printed: u64,
    pub address: Option<String>,
}

pub fn time(time: &meta::Time) -> Time {
    Time(time.0.as_millisecond().try_into().unwrap_or(0))
}

fn lines_printed(status: &core::PodStatus) -> u64 {
    let ends =
        status.container_statuses.iter().flatten().filter_map(|status| status.state.as_ref()?.terminated.as_ref());
    let reports = ends.filter_map(|end| end.message.as_deref()).flat_map(str::lines);
    reports.filter_map(|line| line.strip_prefix("allot-lines ")?.parse().ok()).fold(0, u64::saturating_add)
}

impl Pod {
    pub fn of(pod: core::Pod, identity: &Identity) -> Pod {
        let key = Key::of(&pod.metadata);
        let metadata = pod.metadata;
        let spec = pod.spec.unwrap_or_default();
        let status = pod.status.unwrap_or_default();
        let labels = metadata.labels.unwrap_or_default();
        let annotations = metadata.annotations.unwrap_or_default();
        let worker = labels.get(WORKER_LABEL).and_then(|id| WorkerId::parse(id));
        let worker = worker
            .filter(|&id| key.name == identity.pod_name(id) && annotations.get(SEAL) == Some(&identity.seal(&key)));
        let named = annotations
            .get(MAIN_CONTAINER)
            .and_then(|name| spec.containers.iter().find(|container| container.name == *name));
        let main = named.or(spec.containers.first());
        let container = main.map(|main| main.name.clone()).unwrap_or_default();
        let seconds = |seconds: i64| Span::secs(seconds.clamp(0, u32::MAX.into()) as u64);
        let grace_left = metadata.deletion_grace_period_seconds.map_or(Span::ZERO, seconds);
        let non_empty = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        Pod {
            uid: metadata.uid.unwrap_or_default(),
            version: metadata.resource_version.unwrap_or_default(),
            created: metadata.creation_timestamp.as_ref().map_or(Time(0), time),
            owner: metadata
                .owner_references
                .into_iter()
                .flatten()
                .find(|owner| owner.controller == Some(true))
                .map(|owner| owner.uid),
            annotations: annotations.into_iter().filter(|(key, _)| key.starts_with("allot/") && key != SEAL).collect(),
            is_external: spec.scheduler_name.as_deref() == Some(SCHEDULER) && !labels.contains_key(INSTANCE_LABEL),
            has_finalizer: metadata.finalizers.iter().flatten().any(|name| name == FINALIZER),
            is_gated: spec.scheduling_gates.as_ref().is_some_and(|gates| !gates.is_empty()),
            node: non_empty(&spec.node_name),
            nominated: non_empty(&status.nominated_node_name),
            needs: Amounts::needed_by(&spec, Some(&status)),
            constraints: Constraints::of(&key, &spec),
            image: main.and_then(|main| main.image.clone()),
            grace: spec.termination_grace_period_seconds.map(seconds),
            deletion: metadata.deletion_timestamp.map(|due| Deletion {
                asked: Time(time(&due).0.saturating_sub(grace_left.0)),
                is_final: grace_left == Span::ZERO,
            }),
            progress: Progress::of(&status, worker.map(|_| &*container)),
            is_accepted: status.start_time.is_some(),
            lines_printed: lines_printed(&status),
            awaits_snapshot: worker.is_some()
                && status.init_container_statuses.iter().flatten().any(|init| {
                    init.name == crate::setup::UNPACKER
                        && init.state.as_ref().is_some_and(|state| state.running.is_some())
                }),
            address: non_empty(&status.pod_ip),
            key,
            labels,
            worker,
            container,
        }
    }

    pub fn reference(&self) -> ExternalWorker {
        ExternalWorker { namespace: self.key.namespace.clone(), name: self.key.name.clone(), uid: self.uid.clone() }
    }

    pub fn peer(&self) -> Peer<'_> {
        Peer { namespace: &self.key.namespace, labels: &self.labels, constraints: &self.constraints }
    }

    /// Returns the value of a label, or else of an annotation with that key.
    pub fn setting(&self, key: &str) -> Option<&str> {
        self.labels.get(key).or(self.annotations.get(key)).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Returns the keys of the pod's `allot/` labels and annotations.
    pub fn setting_keys(&self) -> impl Iterator<Item = &str> {
        self.labels.keys().chain(self.annotations.keys()).map(String::as_str).filter(|key| key.starts_with("allot/"))
    }

    pub fn gang(&self) -> Option<GangName<'_>> {
        GANG_LABELS.iter().filter(|_| self.is_external).find_map(|(name, size)| {
            Some(GangName { key: Key::new(&self.key.namespace, self.setting(name)?), size: self.setting(size) })
        })
    }

    /// Returns when the pod's deletion was requested, unless its work was done by then.
    pub fn interruption(&self) -> Option<Time> {
        self.deletion
            .filter(|_| self.worker.is_none() || !self.annotations.contains_key(DONE))
            .map(|deletion| deletion.asked)
    }

    /// Returns whether any process received the time-limit warning, or `None` if the pod has not been warned.
    pub fn warned(&self) -> Option<bool> {
        self.annotations.get(WARNED).map(|took_it| took_it == "true")
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.progress, Progress::Ended { .. })
    }

    pub fn awaits_a_node(&self) -> bool {
        self.node.is_none() && self.deletion.is_none() && !self.has_ended()
    }

    /// Returns the node whose resources the pod occupies. A terminating pod occupies them until it has gone, and so
    /// does a pod that another scheduler has nominated while its victims leave.
    pub fn occupied_node(&self) -> Option<&str> {
        let nominated = self.nominated.as_ref().filter(|_| self.awaits_a_node() && !self.is_external);
        self.node.as_ref().or(nominated).filter(|_| !self.has_ended()).map(String::as_str)
    }
}
