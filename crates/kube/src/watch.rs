//! Keeping the mirror fresh, and noticing when the API server is away.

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
use crate::client::Trouble;
use crate::executor::KubeState;
use crate::facts::{Claim, Class, Key, Node, Pod, Pool, Volume, attachments};
use crate::{Identity, lock};

/// A watch whose connection died in silence is noticed within about this long.
const WATCH_SECONDS: u32 = 60;
const PAGE: u32 = 250;
/// For each page of a list. The API server gives up on one after a minute.
const LIST_TIMEOUT: Duration = Duration::from_secs(90);
/// After so many failures in a row the mirror is taken to be stale.
const FAILURES_BORNE: u32 = 5;
/// A watch that has lasted this long since its last failure has worked, even if it had nothing to tell.
const STEADY: Duration = Duration::from_secs(10);
/// How often to look again for the PodGroup resource, in a cluster that lacks it.
const ABSENT_PAUSE: Duration = Duration::from_secs(5);
pub const PING: &str = "ping";
const PING_EVERY: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(10);

/// One kind of object, and its place in the mirror.
struct Kind<K> {
    name: &'static str,
    api: Api<K>,
    known: fn(&Cache) -> Vec<Key>,
    set: fn(&mut Cache, &Identity, Key, Option<K>),
}

/// Returns whether the entry changed.
fn put<K: Ord, T: PartialEq>(map: &mut BTreeMap<K, T>, key: K, value: Option<T>) -> bool {
    let old = map.remove(&key);
    let has_changed = old != value;
    map.extend(value.map(|value| (key, value)));
    has_changed
}

fn keys<T>(map: &BTreeMap<Key, T>) -> Vec<Key> {
    map.keys().cloned().collect()
}

fn names<T>(map: &BTreeMap<String, T>) -> Vec<Key> {
    map.keys().map(|name| Key::new("", name)).collect()
}

fn trouble(error: watcher::Error) -> Trouble {
    match error {
        watcher::Error::InitialListFailed(error)
        | watcher::Error::WatchStartFailed(error)
        | watcher::Error::WatchFailed(error) => error.into(),
        watcher::Error::WatchError(status) => kube::Error::Api(status).into(),
        other => Trouble::new(0, other),
    }
}

impl<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static> Kind<K> {
    /// `first` is told how the first list went.
    async fn follow(self, shared: Arc<KubeState>, first: mpsc::Sender<Result<(), String>>) {
        let config = watcher::Config::default().timeout(WATCH_SECONDS).page_size(PAGE);
        let watch = || watcher::watcher(self.api.clone(), config.clone()).boxed();
        let (mut events, mut first) = (watch(), Some(first));
        let (mut is_listing, mut failures, mut pause) = (true, 0, Duration::ZERO);
        let mut listed: FxHashSet<Key> = FxHashSet::default();
        let set = |key, object| (self.set)(&mut lock(&shared.cache), &shared.client.identity, key, object);
        loop {
            let (asked, mut outcome) = (Instant::now(), None);
            let event = tokio::select! {
                Some(event) = events.next() => event.map_err(trouble),
                () = tokio::time::sleep(LIST_TIMEOUT), if is_listing => {
                    events = watch();
                    Err(Trouble::silence())
                }
            };
            if !is_listing && (event.is_ok() || asked.elapsed() > STEADY) {
                (failures, pause) = (0, Duration::ZERO);
            }
            match event {
                Ok(Event::Apply(object)) => set(Key::of(object.meta()), Some(object)),
                Ok(Event::Delete(object)) => set(Key::of(object.meta()), None),
                Ok(Event::Init) => (listed, is_listing) = (FxHashSet::default(), true),
                Ok(Event::InitApply(object)) => {
                    listed.insert(Key::of(object.meta()));
                    set(Key::of(object.meta()), Some(object));
                }
                // What a new list lacks was deleted while we were not watching.
                Ok(Event::InitDone) => {
                    let (known, listed) = ((self.known)(&lock(&shared.cache)), std::mem::take(&mut listed));
                    known.into_iter().filter(|key| !listed.contains(key)).for_each(|key| set(key, None));
                    shared.set_trouble(self.name, None);
                    (outcome, is_listing, failures) = (Some(Ok(())), false, 0);
                }
                Err(Trouble { code: 403 | 404, .. }) if self.name == "podgroups" => {
                    first.take();
                    shared.set_trouble(self.name, None);
                    tokio::time::sleep(ABSENT_PAUSE).await;
                }
                // The watch fell too far behind. Until the new list is whole, the mirror cannot be trusted.
                Err(Trouble { code: 410, .. }) => {
                    shared.set_trouble(self.name, Some(format!("its {} are being listed again", self.name)))
                }
                Err(trouble) => {
                    (failures, pause) = (failures + 1, trouble.pause_after(pause));
                    let cause = format!("its {} cannot be followed: {trouble}", self.name);
                    if first.is_none() && failures >= FAILURES_BORNE {
                        shared.set_trouble(self.name, Some(cause));
                        // A watch that is taken up again says nothing of it, but a new list does.
                        events = watch();
                    } else if trouble.code != 429 || failures >= FAILURES_BORNE {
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
        let trouble = answer.map_or(Some(Trouble::silence()), |answer| answer.err().map(Trouble::from));
        let trouble = trouble.filter(|trouble| trouble.may_pass() && trouble.code != 429);
        shared.set_trouble(PING, trouble.map(|trouble| format!("its API server is away ({trouble})")));
    }
}

/// Returns once the mirror is whole.
pub async fn start(shared: &Arc<KubeState>, url: &str) -> anyhow::Result<()> {
    let (first, mut firsts) = mpsc::channel(1);
    let (client, term) = (|| shared.client.inner.clone(), &shared.client.term);
    macro_rules! follow {
        ($name:literal, $api:expr, $known:expr, $set:expr) => {
            term.spawn(Kind { name: $name, api: $api, known: $known, set: $set }.follow(shared.clone(), first.clone()))
        };
    }
    follow!("nodes", Api::<core::Node>::all(client()), |it| names(&it.nodes), |it, _, key, node| {
        it.set_node(key.name, node.map(Node::of));
    });
    follow!(
        "pods",
        Api::<core::Pod>::all(client()),
        |it| it.pods.keys().cloned().collect(),
        |it, identity, key, pod| {
            it.set_pod(key, pod.map(|pod| Pod::of(pod, identity)));
        }
    );
    follow!(
        "namespaces",
        Api::<core::Namespace>::all(client()),
        |it| names(&it.peers.namespaces),
        |it, _, key, found| {
            let labels = found.map(|namespace| namespace.metadata.labels.unwrap_or_default());
            let is_relabelled = it.peers.namespaces.contains_key(&key.name) && labels.is_some();
            it.changes.terms |= put(&mut it.peers.namespaces, key.name, labels) && is_relabelled;
        }
    );
    follow!("persistentvolumeclaims", Api::all(client()), |it| keys(&it.storage.claims), |it, _, key, claim| {
        it.changes.storage |= put(&mut it.storage.claims, key, claim.map(Claim::of));
    });
    follow!("persistentvolumes", Api::all(client()), |it| keys(&it.storage.volumes), |it, _, key, volume| {
        it.changes.storage |= put(&mut it.storage.volumes, key, volume.map(Volume::of));
    });
    follow!(
        "storageclasses",
        Api::<StorageClass>::all(client()),
        |it| keys(&it.storage.classes),
        |it, _, key, class| {
            it.changes.storage |= put(&mut it.storage.classes, key, class.map(Class::of));
        }
    );
    follow!("csistoragecapacities", Api::all(client()), |it| keys(&it.storage.pools), |it, _, key, pool| {
        it.changes.storage |= put(&mut it.storage.pools, key, pool.map(Pool::of));
    });
    follow!("csinodes", Api::all(client()), |it| names(&it.storage.attach_limits), |it, _, key, node| {
        it.changes.storage |= put(&mut it.storage.attach_limits, key.name, node.and_then(attachments::limits));
    });
    let pod_groups = ApiResource::from_gvk(&GroupVersionKind::gvk("scheduling.x-k8s.io", "v1alpha1", "PodGroup"));
    follow!(
        "podgroups",
        Api::<DynamicObject>::all_with(client(), &pod_groups),
        |it| keys(&it.pod_groups),
        |it, _, key, group| {
            let size =
                group.map(|group| group.data["spec"]["minMember"].as_u64().unwrap_or(1).try_into().unwrap_or(u32::MAX));
            it.changes.gangs.extend(put(&mut it.pod_groups, key.clone(), size).then_some(key));
        }
    );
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
