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

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Deletion {
    pub asked: Time,
    /// With no grace left, Kubernetes takes the pod to be gone. Only a finalizer keeps its record.
    pub is_final: bool,
}

#[derive(Debug)]
pub struct Pod {
    pub key: Key,
    pub uid: String,
    pub version: String,
    pub created: Time,
    /// The UID of its controller.
    pub owner: Option<String>,
    pub labels: Labels,
    /// Only those that are meant for us.
    annotations: Labels,
    /// Someone else made it, for us to place.
    pub is_outsider: bool,
    /// Set for a pod that this database's servers made.
    pub worker: Option<WorkerId>,
    pub has_finalizer: bool,
    /// Its scheduling gates are closed.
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
    /// By a kubelet.
    pub is_taken_up: bool,
    pub address: Option<String>,
}

pub fn time(time: &meta::Time) -> Time {
    Time(time.0.as_millisecond().try_into().unwrap_or(0))
}

impl Pod {
    pub fn of(pod: core::Pod, identity: &Identity) -> Pod {
        let key = Key::of(&pod.metadata);
        let (metadata, spec, status) = (pod.metadata, pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        let (labels, annotations) = (metadata.labels.unwrap_or_default(), metadata.annotations.unwrap_or_default());
        let worker = labels.get(WORKER_LABEL).and_then(|id| WorkerId::parse(id));
        let worker = worker
            .filter(|&id| key.name == identity.pod_name(id) && annotations.get(SEAL) == Some(&identity.seal(&key)));
        let named = annotations.get(MAIN_CONTAINER).and_then(|name| spec.containers.iter().find(|it| it.name == *name));
        let main = named.or(spec.containers.first());
        let container = main.map(|main| main.name.clone()).unwrap_or_default();
        let seconds = |seconds: i64| Span::secs(seconds.clamp(0, u32::MAX.into()) as u64);
        let grace_left = metadata.deletion_grace_period_seconds.map_or(Span::ZERO, seconds);
        let stated = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        Pod {
            uid: metadata.uid.unwrap_or_default(),
            version: metadata.resource_version.unwrap_or_default(),
            created: metadata.creation_timestamp.as_ref().map_or(Time(0), time),
            owner: metadata
                .owner_references
                .into_iter()
                .flatten()
                .find(|it| it.controller == Some(true))
                .map(|it| it.uid),
            annotations: annotations.into_iter().filter(|(key, _)| key.starts_with("allot/") && key != SEAL).collect(),
            is_outsider: spec.scheduler_name.as_deref() == Some(SCHEDULER) && !labels.contains_key(INSTANCE_LABEL),
            has_finalizer: metadata.finalizers.iter().flatten().any(|name| name == FINALIZER),
            is_gated: spec.scheduling_gates.as_ref().is_some_and(|gates| !gates.is_empty()),
            node: stated(&spec.node_name),
            nominated: stated(&status.nominated_node_name),
            needs: Amounts::needed_by(&spec, Some(&status)),
            constraints: Constraints::of(&key, &spec),
            image: main.and_then(|main| main.image.clone()),
            grace: spec.termination_grace_period_seconds.map(seconds),
            deletion: metadata.deletion_timestamp.map(|due| Deletion {
                asked: Time(time(&due).0.saturating_sub(grace_left.0)),
                is_final: grace_left == Span::ZERO,
            }),
            progress: Progress::of(&status, worker.map(|_| &*container)),
            is_taken_up: status.start_time.is_some(),
            address: stated(&status.pod_ip),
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

    /// A label, or else an annotation.
    pub fn setting(&self, key: &str) -> Option<&str> {
        self.labels.get(key).or(self.annotations.get(key)).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// The keys of its labels and annotations that are meant for us.
    pub fn setting_keys(&self) -> impl Iterator<Item = &str> {
        self.labels.keys().chain(self.annotations.keys()).map(String::as_str).filter(|key| key.starts_with("allot/"))
    }

    pub fn gang(&self) -> Option<GangName<'_>> {
        GANG_LABELS.iter().filter(|_| self.is_outsider).find_map(|(name, size)| {
            Some(GangName { key: Key::new(&self.key.namespace, self.setting(name)?), size: self.setting(size) })
        })
    }

    /// When it was told to go, unless its work was done by then.
    pub fn interruption(&self) -> Option<Time> {
        self.deletion.filter(|_| self.worker.is_none() || !self.annotations.contains_key(DONE)).map(|it| it.asked)
    }

    /// Once it has been warned of its time limit: whether any process took the signal.
    pub fn warned(&self) -> Option<bool> {
        self.annotations.get(WARNED).map(|took_it| took_it == "true")
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.progress, Progress::Ended { .. })
    }

    pub fn awaits_a_node(&self) -> bool {
        self.node.is_none() && self.deletion.is_none() && !self.has_ended()
    }

    /// Where it takes room. A terminating pod does until it has gone, and so does one that another scheduler has
    /// nominated while its victims leave.
    pub fn place(&self) -> Option<&str> {
        let nominated = self.nominated.as_ref().filter(|_| self.awaits_a_node() && !self.is_outsider);
        self.node.as_ref().or(nominated).filter(|_| !self.has_ended()).map(String::as_str)
    }
}
