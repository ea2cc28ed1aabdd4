//! Getting a pod its DRA devices: its claims are allocated and reserved for it before it is bound.

use std::time::{Duration, Instant};

use allot_core::job::WorkerEnd;
use allot_core::machine::Machine;
use k8s_openapi::api::core::v1 as core;
use kube::api::{Patch, PatchParams, PostParams};
use kube::core::Request;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::Worker;
use crate::client::{ApiResult, retry};
use crate::facts::{Key, Pod};
use crate::lock;

const PROTECTION: &str = "resource.kubernetes.io/delete-protection";
/// The name of a worker's claim within its pod.
const GPUS: &str = "allot-gpus";
/// Kubernetes frees a claim a moment after its pod has ended, which is when the next pod is placed.
const DEVICES_TIMEOUT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(100);

fn claims(namespace: &str) -> Request {
    Request::new(format!("/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims"))
}

/// Has a worker's pod take its GPUs from a claim that has the pod's name.
pub fn take_gpus_by_claim(pod: &mut core::Pod, gpu_resource: &str) {
    let spec = pod.spec.get_or_insert_default();
    let resources = spec.containers[0].resources.get_or_insert_default();
    for amounts in [&mut resources.requests, &mut resources.limits].into_iter().flatten() {
        amounts.remove(gpu_resource);
    }
    resources.claims = Some(vec![core::ResourceClaim { name: GPUS.to_owned(), request: None }]);
    let claim = core::PodResourceClaim {
        name: GPUS.to_owned(),
        resource_claim_name: pod.metadata.name.clone(),
        ..Default::default()
    };
    spec.resource_claims = Some(vec![claim]);
}

impl Worker {
    /// Creates the claim for a worker's GPUs, unless it exists. Kubernetes deletes it with its pod.
    pub(super) async fn create_claim(&self, pod: &Pod, (class, count): &(String, u64)) -> Result<(), WorkerEnd> {
        let Key { namespace, name } = &self.key;
        let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": name, "uid": pod.uid, "controller": true});
        let request = json!({"name": "gpus", "exactly": {"deviceClassName": class, "count": count}});
        let claim = json!({"metadata": {"name": name, "ownerReferences": [owner]}, "spec": {"devices": {"requests": [request]}}});
        let build = || claims(namespace).create(&PostParams::default(), claim.to_string().into_bytes());
        match retry(|| self.shared.client.call::<IgnoredAny>(build)).await {
            Err(error) if error.code != 409 => Err(WorkerEnd::Refused(error.rejection())),
            _ => Ok(()),
        }
    }

    async fn reserve(&self, Key { namespace, name }: &Key, pod: &Pod, allocation: Option<Value>) -> ApiResult<()> {
        let client = &self.shared.client;
        let mut status = json!({"reservedFor": [{"resource": "pods", "name": pod.key.name, "uid": pod.uid}]});
        if let Some(allocation) = allocation {
            retry(|| client.patch(claims(namespace), name, json!({"metadata": {"finalizers": [PROTECTION]}}))).await?;
            status["allocation"] = allocation;
        }
        // The API server refuses to change an allocation that someone else has written meanwhile.
        let patch = Patch::Strategic(json!({"status": status}));
        let build = || claims(namespace).patch_subresource("status", name, &PatchParams::default(), &patch);
        retry(|| client.call::<IgnoredAny>(build)).await.map(drop)
    }

    pub(super) async fn claim_devices(&self, pod: &Pod, machine: &Machine) -> Result<(), WorkerEnd> {
        let keys = pod.device_claims().map_err(WorkerEnd::LaunchFault)?;
        let deadline = Instant::now() + DEVICES_TIMEOUT;
        let allocations = loop {
            let found = lock(&self.shared.cache).dra.allocate(&keys, machine);
            match found {
                Ok(Some(allocations)) => break allocations,
                _ if Instant::now() < deadline => tokio::time::sleep(POLL).await,
                Ok(None) => {
                    return Err(WorkerEnd::LaunchFault(format!("the devices of `{}` were not free", machine.name)));
                }
                Err(cause) => return Err(WorkerEnd::LaunchFault(cause)),
            }
        };
        let mut outcome = Ok(());
        for (key, allocation) in keys.iter().zip(allocations) {
            if outcome.is_ok() {
                outcome = self.reserve(key, pod, allocation).await;
            }
            if outcome.is_err() {
                lock(&self.shared.cache).dra.give_up(key);
            }
        }
        outcome.map_err(|error| WorkerEnd::LaunchFault(format!("its claim could not be allocated: {error}")))
    }
}
