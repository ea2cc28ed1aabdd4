//! Showing cluster-autoscaler and Karpenter the nodes that jobs wait for. Both act on pods that are marked unschedulable,
//! so each such node has a *placeholder*: a pod that would fill it, and is never bound.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allot_core::cell::Ask;
use allot_core::runs::fingerprint;
use k8s_openapi::api::core::v1 as core;
use kube::api::{DeleteParams, ListParams, ObjectList};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::client::{ApiResult, path};
use crate::executor::KubeState;
use crate::facts::{HOST_LABEL, Key};
use crate::{INSTANCE_LABEL, JOB_LABEL, PLACEHOLDER, SCHEDULER, lock};

/// Keep each autoscaler from removing a node under a worker.
pub const PROTECTIONS: [(&str, &str); 2] =
    [("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"), ("karpenter.sh/do-not-disrupt", "true")];
/// How often placeholders are looked at, in case someone has deleted one or a request has failed.
const CHECK_INTERVAL: Duration = Duration::from_secs(15);
const REMOVAL_WAIT: Duration = Duration::from_secs(5);

fn spec(Ask { pool, demand, .. }: &Ask, gpu_resource: &str) -> Value {
    let mut amounts = json!({"cpu": format!("{}m", demand.size.cpu), "memory": demand.size.memory.to_string()});
    if demand.size.gpu > 0 {
        amounts[gpu_resource] = pool.machine.gpus.to_string().into();
    }
    let tolerations = demand.rules.iter().flat_map(|rules| &rules.tolerations).map(|toleration| {
        let operator = if toleration.value.is_some() { "Equal" } else { "Exists" };
        json!({"key": toleration.key, "operator": operator, "value": toleration.value, "effect": toleration.effect})
    });
    // An autoscaler adds nothing for a pod that fits a node, and the room on one that is in use may be another queue's.
    let apart_from = |label| {
        let selector = json!({"matchExpressions": [{"key": label, "operator": "Exists"}]});
        json!({"labelSelector": selector, "namespaceSelector": {}, "topologyKey": HOST_LABEL})
    };
    json!({
        "schedulerName": SCHEDULER,
        "nodeSelector": pool.machine.labels,
        "tolerations": tolerations.collect::<Vec<_>>(),
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": ([JOB_LABEL, PLACEHOLDER].map(apart_from))}},
        "automountServiceAccountToken": false,
        "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{
            "name": "placeholder", "image": "pause", "resources": {"requests": amounts, "limits": amounts},
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        }],
    })
}

impl KubeState {
    /// Waits for the placeholders of a job that has started to go. Beside its pod one would no longer fit its node, and
    /// would be given another.
    pub async fn await_placeholders(&self) {
        let mut are_current = self.placeholders_are_current.subscribe();
        _ = tokio::time::timeout(REMOVAL_WAIT, are_current.wait_for(|are_current| *are_current)).await;
    }

    /// Returns each ask's placeholder by name. An ask that stays keeps its name.
    fn placeholders(&self, asks: &[Ask]) -> BTreeMap<String, Value> {
        let instance = &self.client.identity.instance;
        let mut alike: BTreeMap<u32, usize> = BTreeMap::new();
        let pods = asks.iter().map(|ask| {
            let spec = spec(ask, &self.settings().gpu_resource);
            let kind = fingerprint((ask.queue, spec.to_string()));
            let number = alike.entry(kind).and_modify(|number| *number += 1).or_default();
            let name = format!("allot-placeholder-{kind:08x}-{number}-{instance}");
            let labels = json!({INSTANCE_LABEL: instance, PLACEHOLDER: instance});
            (name.clone(), json!({"metadata": {"name": name, "labels": labels}, "spec": spec}))
        });
        pods.collect()
    }

    /// They are in the server's own namespace, where they count against no team's quota.
    async fn show(&self, mut wanted: BTreeMap<String, Value>) -> ApiResult<()> {
        let client = &self.client;
        let namespace = client.inner.default_namespace();
        let own = ListParams::default().labels(&format!("{PLACEHOLDER}={}", client.identity.instance));
        let mut unmarked = Vec::new();
        for pod in client.call::<ObjectList<core::Pod>>(|| path("pods", namespace).list(&own)).await? {
            let name = pod.metadata.name.unwrap_or_default();
            if wanted.remove(&name).is_none() {
                client.call::<IgnoredAny>(|| path("pods", namespace).delete(&name, &DeleteParams::default())).await?;
            } else if pod.status.and_then(|status| status.conditions).is_none() {
                unmarked.push(name);
            }
        }
        // All are made before any is marked, so that a gang's nodes are asked for together.
        for (name, pod) in wanted {
            client.create("pods", namespace, &pod, false).await?;
            unmarked.push(name);
        }
        let condition = json!({
            "type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "jobs wait for a new node",
            "lastTransitionTime": allot_api::status::timestamp(allot_executor::now()),
        });
        let keys = Vec::from_iter(unmarked.iter().map(|name| Key::new(namespace, name)));
        let marks = keys.iter().map(|key| client.set_condition(key, json!({}), condition.clone()));
        futures_util::future::try_join_all(marks).await.map(drop)
    }
}

/// Keeps the placeholders in line with the asks.
pub async fn keep_showing(shared: Arc<KubeState>, mut asks: watch::Receiver<Option<Vec<Ask>>>) {
    let mut is_settled = true;
    loop {
        tokio::select! {
            changed = asks.changed() => if changed.is_err() { return },
            () = tokio::time::sleep(CHECK_INTERVAL), if !is_settled => {}
        }
        let wanted = shared.placeholders(asks.borrow_and_update().as_deref().unwrap_or_default());
        let is_empty = wanted.is_empty();
        let error = shared.show(wanted).await.err().map(|error| format!("nodes cannot be asked for: {error}"));
        if !asks.has_changed().unwrap_or(false) {
            shared.placeholders_are_current.send_replace(true);
        }
        is_settled = is_empty && error.is_none();
        if std::mem::replace(&mut *lock(&shared.autoscaler_error), error.clone()) != error
            && let Some(error) = error
        {
            tracing::warn!("{error}");
        }
    }
}
