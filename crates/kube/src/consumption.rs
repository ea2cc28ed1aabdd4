//! What pods and nodes really use, from the Metrics API.

use std::collections::BTreeMap;

use allot_api::quantity;
use allot_core::WorkerId;
use allot_core::units::WHOLE;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::ListParams;
use kube::core::Request;
use serde::Deserialize;

use crate::executor::KubeState;
use crate::facts::Key;
use crate::lock;

/// The page size of a list. metrics-server itself ignores it, and sends everything at once.
const PAGE: u32 = 2000;

#[derive(Deserialize)]
struct Container {
    usage: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Metrics {
    metadata: ObjectMeta,
    /// A node has `usage`, and a pod has `containers`.
    usage: Option<BTreeMap<String, String>>,
    containers: Option<Vec<Container>>,
}

#[derive(Deserialize)]
struct Page {
    metadata: kube::core::ListMeta,
    items: Option<Vec<Metrics>>,
}

/// The CPU and memory use of a pod or a node. A node's namespace is empty.
pub struct Consumption {
    pub namespace: String,
    pub name: String,
    pub cpus: f64,
    pub memory: u64,
}

impl Consumption {
    fn of(Metrics { metadata, usage, containers }: Metrics) -> Option<Consumption> {
        let parts: Vec<_> =
            usage.into_iter().chain(containers.into_iter().flatten().map(|container| container.usage)).collect();
        let sum = |name: &str, unit| {
            let amounts = parts.iter().map(|usage| quantity::kubernetes(usage.get(name)?, unit));
            amounts.reduce(|a, b| Some(a?.saturating_add(b?)))?
        };
        let Key { namespace, name } = Key::of(&metadata);
        Some(Consumption { namespace, name, cpus: sum("cpu", WHOLE)? as f64 / WHOLE as f64, memory: sum("memory", 1)? })
    }
}

impl KubeState {
    /// Lists the use of all `pods` or all `nodes`, as `kind` says. The error names the cause and the remedy.
    pub async fn consumption(&self, kind: &str) -> Result<Vec<Consumption>, String> {
        let mut all = Vec::new();
        let mut options = ListParams::default().limit(PAGE);
        loop {
            let list = || Request::new(format!("/apis/metrics.k8s.io/v1beta1/{kind}")).list(&options);
            let page: Page = self.client.call(list).await.map_err(|error| match error.code {
                404 => "the cluster has no Metrics API; install metrics-server".to_owned(),
                403 => "the server may not list `pods` and `nodes` in metrics.k8s.io; grant it that".to_owned(),
                _ => format!("the Metrics API failed ({error}); check metrics-server"),
            })?;
            all.extend(page.items.into_iter().flatten().filter_map(Consumption::of));
            options.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if options.continue_token.is_none() {
                return Ok(all);
            }
        }
    }

    /// Returns a pod's node, and its worker if the pod is one of ours.
    pub fn node_and_worker(&self, namespace: &str, name: &str) -> (Option<String>, Option<WorkerId>) {
        let cache = lock(&self.cache);
        cache.pods.get(&Key::new(namespace, name)).map_or((None, None), |pod| (pod.node.clone(), pod.worker))
    }
}
