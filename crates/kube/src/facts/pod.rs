//! What we keep of a pod.

use allot_core::job::ExternalWorker;
use allot_core::rules::Labels;
use allot_core::{Span, Time, WorkerId};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;
use serde::Deserialize;
use serde_json::Value;

use super::{Amounts, Constraints, Key, Peer, Progress};
use crate::{DONE, FINALIZER, INSTANCE_LABEL, Identity, MAIN_CONTAINER, SCHEDULER, SEAL, WARNED, WORKER_LABEL};

/// Where the size of a gang is found, unless its pods have `allot/gang-size`.
#[derive(Clone, Copy)]
pub enum GangSize {
    Label(&'static str),
    PodGroup,
    VolcanoPodGroup,
    Nowhere,
}

/// Stands for the fields by which Kubernetes 1.35 and later name a pod's gang. No annotation can have this key.
const GANG_IN_SPEC: &str = "gang in spec";
/// The labels and annotations that name a pod's gang.
const GANG_KEYS: [(&str, GangSize); 9] = [
    ("allot/gang", GangSize::PodGroup),
    ("scheduling.x-k8s.io/pod-group", GangSize::PodGroup),
    ("pod-group.scheduling.sigs.k8s.io/name", GangSize::Label("pod-group.scheduling.sigs.k8s.io/min-available")),
    ("kueue.x-k8s.io/pod-group-name", GangSize::Label("kueue.x-k8s.io/pod-group-total-count")),
    ("scheduling.k8s.io/group-name", GangSize::VolcanoPodGroup),
    ("scheduling.volcano.sh/group-name", GangSize::VolcanoPodGroup),
    ("pod-group-name", GangSize::Nowhere),
    ("yunikorn.apache.org/task-group-name", GangSize::Nowhere),
    (GANG_IN_SPEC, GangSize::Nowhere),
];

pub struct GangName<'a> {
    pub key: Key,
    pub size: Option<&'a str>,
    pub source: GangSize,
}

fn is_of_gang(key: &str) -> bool {
    GANG_KEYS.iter().any(|&(name, size)| name == key || matches!(size, GangSize::Label(label) if label == key))
}

/// A pod as the API server sends it, with the fields of later versions that bear on gangs.
#[derive(Clone, Debug, Deserialize)]
pub struct PodObject {
    metadata: meta::ObjectMeta,
    spec: Option<Spec>,
    status: Option<core::PodStatus>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    scheduling_group: Option<Value>,
    workload_ref: Option<Value>,
    #[serde(flatten)]
    rest: core::PodSpec,
}

impl k8s_openapi::Resource for PodObject {
    const API_VERSION: &str = core::Pod::API_VERSION;
    const GROUP: &str = core::Pod::GROUP;
    const KIND: &str = core::Pod::KIND;
    const VERSION: &str = core::Pod::VERSION;
    const URL_PATH_SEGMENT: &str = core::Pod::URL_PATH_SEGMENT;
    type Scope = k8s_openapi::NamespaceResourceScope;
}

impl k8s_openapi::Metadata for PodObject {
    type Ty = meta::ObjectMeta;

    fn metadata(&self) -> &meta::ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut meta::ObjectMeta {
        &mut self.metadata
    }
}

impl From<PodObject> for core::Pod {
    fn from(PodObject { mut metadata, spec, status }: PodObject) -> core::Pod {
        let group = spec.as_ref().and_then(|spec| spec.scheduling_group.as_ref().or(spec.workload_ref.as_ref()));
        if let Some(fields) = group.and_then(Value::as_object) {
            let name = Vec::from_iter(fields.values().filter_map(Value::as_str)).join("-");
            metadata.annotations.get_or_insert_default().insert(GANG_IN_SPEC.to_owned(), name);
        }
        core::Pod { metadata, spec: spec.map(|spec| spec.rest), status }
    }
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
    /// Whether that is a Job, which may delete the pod as soon as it has ended.
    pub is_of_job: bool,
    pub priority_class: Option<String>,
    pub labels: Labels,
    /// The pod's `allot/` annotations, and those about its gang.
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
    /// The name of each of its ResourceClaims, or `None` until that has been made from its template.
    pub claim_names: Vec<Option<String>>,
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
    /// When the main container started.
    pub started: Option<Time>,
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

fn claim_names(spec: &core::PodSpec, status: &core::PodStatus) -> Vec<Option<String>> {
    let names = spec.resource_claims.iter().flatten().filter_map(|claim| {
        match status.resource_claim_statuses.iter().flatten().find(|made| made.name == claim.name) {
            // With no name, the claim has turned out not to be needed.
            Some(made) => made.resource_claim_name.clone().map(Some),
            None => Some(claim.resource_claim_name.clone()),
        }
    });
    names.collect()
}

fn start_of(status: &core::PodStatus, container: &str) -> Option<Time> {
    let state = status.container_statuses.as_ref()?.iter().find(|status| status.name == container)?.state.as_ref()?;
    let running = state.running.as_ref().map(|running| &running.started_at);
    running.or(state.terminated.as_ref().map(|end| &end.started_at))?.as_ref().map(time)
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
            is_of_job: metadata.owner_references.iter().flatten().any(|owner| owner.kind == "Job"),
            priority_class: non_empty(&spec.priority_class_name),
            owner: metadata
                .owner_references
                .into_iter()
                .flatten()
                .find(|owner| owner.controller == Some(true))
                .map(|owner| owner.uid),
            annotations: annotations
                .into_iter()
                .filter(|(key, _)| key.starts_with("allot/") && key != SEAL || is_of_gang(key))
                .collect(),
            is_external: spec.scheduler_name.as_deref() == Some(SCHEDULER) && !labels.contains_key(INSTANCE_LABEL),
            has_finalizer: metadata.finalizers.iter().flatten().any(|name| name == FINALIZER),
            is_gated: spec.scheduling_gates.as_ref().is_some_and(|gates| !gates.is_empty()),
            node: non_empty(&spec.node_name),
            nominated: non_empty(&status.nominated_node_name),
            needs: Amounts::needed_by(&spec, Some(&status)),
            constraints: Constraints::of(&key, &labels, &spec),
            claim_names: claim_names(&spec, &status),
            image: main.and_then(|main| main.image.clone()),
            grace: spec.termination_grace_period_seconds.map(seconds),
            deletion: metadata.deletion_timestamp.map(|due| Deletion {
                asked: Time(time(&due).0.saturating_sub(grace_left.0)),
                is_final: grace_left == Span::ZERO,
            }),
            progress: Progress::of(&status, worker.map(|_| &*container)),
            is_accepted: status.start_time.is_some(),
            lines_printed: lines_printed(&status),
            started: start_of(&status, &container),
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
        GANG_KEYS.iter().filter(|_| self.is_external).find_map(|&(name, source)| {
            let key = Key::new(&self.key.namespace, self.setting(name)?);
            let own_size = if let GangSize::Label(label) = source { self.setting(label) } else { None };
            Some(GangName { key, size: own_size.or(self.setting("allot/gang-size")), source })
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

    /// Whether its place waits to be decided, and depends on where other pods are.
    pub fn awaits_others(&self) -> bool {
        self.is_external && self.awaits_a_node() && !self.constraints.topology.is_empty()
    }

    pub fn device_claims(&self) -> Result<Vec<Key>, String> {
        let keys = self.claim_names.iter().map(|name| Some(Key::new(&self.key.namespace, name.as_ref()?)));
        let keys: Option<std::collections::BTreeSet<Key>> = keys.collect();
        keys.map(Vec::from_iter).ok_or_else(|| "its ResourceClaim has not been made from its template yet".to_owned())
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_fields_of_later_versions_name_a_gang() {
        for (key, value, name) in [
            ("schedulingGroup", json!({"podGroupName": "train"}), "train"),
            ("workloadRef", json!({"name": "train", "podGroup": "workers"}), "train-workers"),
        ] {
            let spec = json!({"schedulerName": "allot", "containers": [{"name": "main"}], key: value});
            let object: PodObject = serde_json::from_value(json!({"metadata": {"name": "p"}, "spec": spec})).unwrap();
            let pod = Pod::of(object.into(), &Identity::default());
            assert_eq!((pod.gang().map(|gang| gang.key.name).as_deref(), &*pod.container), (Some(name), "main"));
        }
    }
}
