//! Keeping the cache fresh, and noticing when the API server is unreachable.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;
use futures_util::StreamExt;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use rustc_hash::FxHashSet;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use crate::cache::Cache;
use crate::client::ApiError;
use crate::executor::KubeState;
use crate::facts::budgets::Budget;
use crate::facts::{Claim, Class, Key, Node, Pod, PodObject, Pool, Volume, attachments};
use crate::{Identity, lock};

/// A watch whose connection died in silence is noticed within about this long.
const WATCH_SECONDS: u32 = 60;
const PAGE: u32 = 250;
/// The timeout for each page of a list. The API server gives up on one after a minute.
const LIST_TIMEOUT: Duration = Duration::from_secs(90);
/// After this many failures in a row, the cache is taken to be stale.
const MAX_FAILURES: u32 = 5;
/// A watch that has lasted this long since its last failure has worked, even if it had nothing to tell.
const STEADY: Duration = Duration::from_secs(10);
/// A cluster may lack these kinds, and an older role the right to them.
const OPTIONAL: [&str; 7] = [
    "podgroups",
    "Volcano podgroups",
    "poddisruptionbudgets",
    "limitranges",
    "resourceslices",
    "deviceclasses",
    "resourceclaims",
];
/// How often to look again for one of those.
const ABSENT_PAUSE: Duration = Duration::from_secs(5);
pub const PING: &str = "ping";
const PING_EVERY: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(10);

/// One kind of object, with the functions that list and update it in the cache.
struct Kind<K> {
    name: &'static str,
    api: Api<K>,
    known: fn(&Cache) -> Vec<Key>,
    set: fn(&mut Cache, &Identity, Key, Option<K>),
}

/// Sets or removes an entry, and returns whether it changed.
fn update_entry<K: Ord, T: PartialEq>(map: &mut BTreeMap<K, T>, key: K, value: Option<T>) -> bool {
    let old = map.remove(&key);
    let has_changed = old != value;
    if let Some(value) = value {
        map.insert(key, value);
    }
    has_changed
}

fn keys<T>(map: &BTreeMap<Key, T>) -> Vec<Key> {
    map.keys().cloned().collect()
}

fn names<T>(map: &BTreeMap<String, T>) -> Vec<Key> {
    map.keys().map(|name| Key::new("", name)).collect()
}

fn min_member(pod_group: DynamicObject) -> u32 {
    pod_group.data["spec"]["minMember"].as_u64().unwrap_or(1).try_into().unwrap_or(u32::MAX)
}

fn to_api_error(error: watcher::Error) -> ApiError {
    match error {
        watcher::Error::InitialListFailed(error)
        | watcher::Error::WatchStartFailed(error)
        | watcher::Error::WatchFailed(error) => error.into(),
        watcher::Error::WatchError(status) => kube::Error::Api(status).into(),
        other => ApiError::new(0, other),
    }
}

impl<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static> Kind<K> {
    /// Keeps this kind up to date in the cache. The outcome of the first list is sent to `first`.
    async fn follow(self, shared: Arc<KubeState>, first: mpsc::Sender<Result<(), String>>) {
        let config = watcher::Config::default().timeout(WATCH_SECONDS).page_size(PAGE);
        let watch = || watcher::watcher(self.api.clone(), config.clone()).boxed();
        let mut events = watch();
        let mut first = Some(first);
        let mut is_listing = true;
        let mut failures = 0;
        let mut pause = Duration::ZERO;
        let mut listed: FxHashSet<Key> = FxHashSet::default();
        let set = |key, object| (self.set)(&mut lock(&shared.cache), &shared.client.identity, key, object);
        loop {
            let asked = Instant::now();
            let mut outcome = None;
            let event = tokio::select! {
                Some(event) = events.next() => event.map_err(to_api_error),
                () = tokio::time::sleep(LIST_TIMEOUT), if is_listing => {
                    events = watch();
                    Err(ApiError::no_answer())
                }
            };
            if !is_listing && (event.is_ok() || asked.elapsed() > STEADY) {
                failures = 0;
                pause = Duration::ZERO;
            }
            match event {
                Ok(Event::Apply(object)) => set(Key::of(object.meta()), Some(object)),
                Ok(Event::Delete(object)) => set(Key::of(object.meta()), None),
                Ok(Event::Init) => {
                    listed = FxHashSet::default();
                    is_listing = true;
                }
                Ok(Event::InitApply(object)) => {
                    listed.insert(Key::of(object.meta()));
                    set(Key::of(object.meta()), Some(object));
                }
                // What a new list lacks was deleted while we were not watching.
                Ok(Event::InitDone) => {
                    let known = (self.known)(&lock(&shared.cache));
                    let listed = std::mem::take(&mut listed);
                    for key in known.into_iter().filter(|key| !listed.contains(key)) {
                        set(key, None);
                    }
                    shared.set_outage(self.name, None);
                    outcome = Some(Ok(()));
                    is_listing = false;
                    failures = 0;
                }
                Err(ApiError { code: 403 | 404, .. }) if OPTIONAL.contains(&self.name) => {
                    first.take();
                    shared.set_outage(self.name, None);
                    tokio::time::sleep(ABSENT_PAUSE).await;
                }
                // The watch fell too far behind. Until the new list is complete, the cache cannot be trusted.
                Err(ApiError { code: 410, .. }) => {
                    shared.set_outage(self.name, Some(format!("its {} are being listed again", self.name)))
                }
                Err(error) => {
                    failures += 1;
                    pause = error.pause_after(pause);
                    let cause = format!("its {} cannot be followed: {error}", self.name);
                    if first.is_none() && failures >= MAX_FAILURES {
                        shared.set_outage(self.name, Some(cause));
                        // A resumed watch gives no sign of its recovery, but a new list does.
                        events = watch();
                    } else if error.code != 429 || failures >= MAX_FAILURES {
                        outcome = Some(Err(cause));
                    }
                    tokio::time::sleep(pause).await;
                }
            }
            if let Some((outcome, first)) = outcome.and_then(|outcome| Some((outcome, first.take()?))) {
                _ = first.send(outcome).await;
            }
            if lock(&shared.cache).changes.any() {
                shared.changed.notify_one();
            }
        }
    }
}

async fn keep_pinging(shared: Arc<KubeState>) {
    loop {
        tokio::time::sleep(PING_EVERY).await;
        let answer = tokio::time::timeout(PING_TIMEOUT, shared.client.inner.apiserver_version()).await;
        let error = answer.map_or(Some(ApiError::no_answer()), |answer| answer.err().map(ApiError::from));
        let error = error.filter(|error| error.is_transient() && error.code != 429);
        shared.set_outage(PING, error.map(|error| format!("its API server is away ({error})")));
    }
}

/// Starts all the watches, and returns once the cache is complete.
pub async fn start(shared: &Arc<KubeState>, url: &str) -> anyhow::Result<()> {
    let (first, mut firsts) = mpsc::channel(1);
    let client = || shared.client.inner.clone();
    let term = &shared.client.term;
    macro_rules! follow {
        ($name:literal, $api:expr, $known:expr, $set:expr) => {
            term.spawn(Kind { name: $name, api: $api, known: $known, set: $set }.follow(shared.clone(), first.clone()))
        };
    }
    follow!("nodes", Api::<core::Node>::all(client()), |cache| names(&cache.nodes), |cache, _, key, node| {
        cache.set_node(key.name, node.map(Node::of));
    });
    follow!(
        "pods",
        Api::<PodObject>::all(client()),
        |cache| cache.pods.keys().cloned().collect(),
        |cache, identity, key, pod| {
            cache.set_pod(key, pod.map(|pod| Pod::of(pod.into(), identity)));
        }
    );
    follow!(
        "namespaces",
        Api::<core::Namespace>::all(client()),
        |cache| names(&cache.peers.namespaces),
        |cache, _, key, found| {
            let uid = found.as_ref().and_then(|namespace| namespace.metadata.uid.clone());
            update_entry(&mut cache.namespace_uids, key.name.clone(), uid);
            let labels = found.map(|namespace| namespace.metadata.labels.unwrap_or_default());
            let is_relabelled = cache.peers.namespaces.contains_key(&key.name) && labels.is_some();
            if update_entry(&mut cache.peers.namespaces, key.name, labels) && is_relabelled {
                cache.changes.terms = true;
            }
        }
    );
    follow!(
        "persistentvolumeclaims",
        Api::all(client()),
        |cache| keys(&cache.storage.claims),
        |cache, _, key, claim| {
            if update_entry(&mut cache.storage.claims, key, claim.map(Claim::of)) {
                cache.changes.storage = true;
            }
        }
    );
    follow!("persistentvolumes", Api::all(client()), |cache| keys(&cache.storage.volumes), |cache, _, key, volume| {
        if update_entry(&mut cache.storage.volumes, key, volume.map(Volume::of)) {
            cache.changes.storage = true;
        }
    });
    follow!(
        "storageclasses",
        Api::<StorageClass>::all(client()),
        |cache| keys(&cache.storage.classes),
        |cache, _, key, class| {
            if update_entry(&mut cache.storage.classes, key, class.map(Class::of)) {
                cache.changes.storage = true;
            }
        }
    );
    follow!("csistoragecapacities", Api::all(client()), |cache| keys(&cache.storage.pools), |cache, _, key, pool| {
        if update_entry(&mut cache.storage.pools, key, pool.map(Pool::of)) {
            cache.changes.storage = true;
        }
    });
    follow!("csinodes", Api::all(client()), |cache| names(&cache.storage.attach_limits), |cache, _, key, node| {
        if update_entry(&mut cache.storage.attach_limits, key.name, node.and_then(attachments::limits)) {
            cache.changes.storage = true;
        }
    });
    let pod_groups = ApiResource::from_gvk(&GroupVersionKind::gvk("scheduling.x-k8s.io", "v1alpha1", "PodGroup"));
    follow!(
        "podgroups",
        Api::<DynamicObject>::all_with(client(), &pod_groups),
        |cache| keys(&cache.pod_groups),
        |cache, _, key, group| {
            if update_entry(&mut cache.pod_groups, key.clone(), group.map(min_member)) {
                cache.changes.gangs.insert(key);
            }
        }
    );
    let pod_groups = ApiResource::from_gvk(&GroupVersionKind::gvk("scheduling.volcano.sh", "v1beta1", "PodGroup"));
    follow!(
        "Volcano podgroups",
        Api::<DynamicObject>::all_with(client(), &pod_groups),
        |cache| keys(&cache.volcano_pod_groups),
        |cache, _, key, group| {
            if update_entry(&mut cache.volcano_pod_groups, key.clone(), group.map(min_member)) {
                cache.changes.gangs.insert(key);
            }
        }
    );
    follow!("poddisruptionbudgets", Api::all(client()), |cache| keys(&cache.budgets), |cache, _, key, budget| {
        cache.set_budget(key, budget.and_then(Budget::of));
    });
    follow!(
        "limitranges",
        Api::<core::LimitRange>::all(client()),
        |cache| keys(&cache.limit_ranges),
        |cache, _, key, range| {
            let items = range.and_then(|range| range.spec).map(|spec| spec.limits.into_iter());
            update_entry(
                &mut cache.limit_ranges,
                key,
                items.map(|all| all.filter(|it| it.type_ == "Container").collect()),
            );
        }
    );
    follow!("resourceslices", Api::all(client()), |cache| cache.dra.slice_keys(), |cache, _, key, slice| {
        cache.dra.set_slice(key, slice);
        cache.note_devices();
    });
    follow!("deviceclasses", Api::all(client()), |cache| keys(&cache.dra.classes), |cache, _, key, class| {
        if update_entry(&mut cache.dra.classes, key, class) {
            cache.note_devices();
        }
    });
    follow!("resourceclaims", Api::all(client()), |cache| keys(&cache.dra.claims), |cache, _, key, claim| {
        cache.set_claim(key, claim);
    });
    drop(first);
    while let Some(outcome) = firsts.recv().await {
        if let Err(cause) = outcome {
            bail!(
                "the cluster at {url} cannot be used: {cause}; check that it is up, and that this account has the rights that the Helm chart grants"
            );
        }
    }
    term.spawn(keep_pinging(shared.clone()));
    Ok(())
}
