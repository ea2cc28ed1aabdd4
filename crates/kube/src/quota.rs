//! Whether a namespace's ResourceQuotas have room for all of a gang. A dry run of one pod cannot tell.

use allot_api::quantity;
use allot_core::units::{WHOLE, decimal};
use k8s_openapi::api::core::v1::{Pod, ResourceQuota};
use kube::api::{ListParams, ObjectList};

use crate::client::{Client, path};

/// A ResourceQuota's lack of room for a gang.
pub struct Shortfall {
    pub cause: String,
    /// Whether the quota would be too small even if nothing else used it.
    pub is_permanent: bool,
}

/// Returns, in thousandths, what one pod and its Secret count against a key of a quota. Init containers count only if
/// they are sidecars.
fn charge(pod: &Pod, key: &str, has_secret: bool) -> u64 {
    let (is_limit, resource) = match key.split_once('.') {
        _ if ["pods", "count/pods"].contains(&key) => return WHOLE,
        _ if ["secrets", "count/secrets"].contains(&key) => return u64::from(has_secret) * WHOLE,
        Some(("limits", resource)) => (true, resource),
        Some(("requests", resource)) => (false, resource),
        _ => (false, key),
    };
    let amounts = pod.spec.iter().flat_map(|spec| {
        let sidecars = spec.init_containers.iter().flatten().filter(|container| container.restart_policy.is_some());
        spec.containers.iter().chain(sidecars).filter_map(|container| {
            let resources = container.resources.as_ref()?;
            let request = resources.requests.as_ref().and_then(|all| all.get(resource)).filter(|_| !is_limit);
            quantity::kubernetes(&request.or_else(|| resources.limits.as_ref()?.get(resource))?.0, WHOLE)
        })
    });
    amounts.fold(0, u64::saturating_add)
}

impl Client {
    /// Returns a quota's lack of room for `workers` such pods. Quotas that have scopes or cannot be read are skipped,
    /// and the API server still enforces them.
    pub async fn shortfall(&self, namespace: &str, pod: &Pod, workers: u32, has_secret: bool) -> Option<Shortfall> {
        let list =
            self.call::<ObjectList<ResourceQuota>>(|| path("resourcequotas", namespace).list(&ListParams::default()));
        let mut shortfalls = Vec::new();
        for quota in list.await.ok()? {
            let spec = quota.spec.unwrap_or_default();
            let name = quota.metadata.name.unwrap_or_default();
            let used = quota.status.and_then(|status| status.used).unwrap_or_default();
            for (key, hard) in
                spec.hard.iter().flatten().filter(|_| spec.scopes.is_none() && spec.scope_selector.is_none())
            {
                let most = quantity::kubernetes(&hard.0, WHOLE).unwrap_or(u64::MAX);
                let taken = used.get(key).and_then(|used| quantity::kubernetes(&used.0, WHOLE)).unwrap_or(0);
                let needed = charge(pod, key, has_secret).saturating_mul(workers.into());
                if needed > most.saturating_sub(taken) {
                    let [needs, taken] = [needed, taken].map(|amount| decimal(amount.into(), 3));
                    let cause = format!(
                        "its pods need {needs} of `{key}`, and ResourceQuota `{name}` allows {}, with {taken} in use",
                        hard.0
                    );
                    shortfalls.push(Shortfall { cause, is_permanent: needed > most });
                }
            }
        }
        shortfalls.into_iter().max_by_key(|shortfall| shortfall.is_permanent)
    }
}
