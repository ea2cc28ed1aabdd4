//! A Lease in the cluster, which keeps a server that runs on a copy of a database away from the original's pods.

use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::api::{GetParams, Patch, PatchParams};
use kube::core::Request;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::SCHEDULER;
use crate::client::Client;
use crate::executor::KubeState;

const RENEW_EVERY: Duration = Duration::from_secs(2);
/// A holder that renews nothing for this long has stopped. Watching for a change needs no agreement between clocks.
const DURATION: Duration = Duration::from_secs(5);

impl Client {
    fn lease(&self) -> (Request, String) {
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", self.inner.default_namespace());
        (Request::new(path), format!("{SCHEDULER}-{}", self.identity.instance))
    }

    async fn read_lease(&self) -> Option<LeaseSpec> {
        let (path, name) = self.lease();
        self.call::<Lease>(|| path.get(&name, &GetParams::default())).await.ok()?.spec
    }

    /// Renews the Lease. A failure is left for `doctor` to report, since jobs can run without the Lease.
    async fn renew_lease(&self, holder: &str) {
        let (path, name) = self.lease();
        let now = k8s_openapi::jiff::Timestamp::from_millisecond(allot_executor::now().0 as i64).unwrap_or_default();
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": name},
            "spec": {"holderIdentity": holder, "leaseDurationSeconds": DURATION.as_secs(), "renewTime": format!("{now:.6}")},
        });
        let options = PatchParams::apply(SCHEDULER).force();
        _ = self.call::<IgnoredAny>(|| path.patch(&name, &options, &Patch::Apply(&lease))).await;
    }
}

/// Takes the database's Lease for `holder` and keeps renewing it, unless another holder is still renewing it.
pub async fn acquire(shared: &Arc<KubeState>, holder: String) -> anyhow::Result<()> {
    let client = &shared.client;
    if let Some(first) = client.read_lease().await
        && let Some(other) = first.holder_identity.filter(|other| *other != holder)
    {
        tokio::time::sleep(DURATION).await;
        if client.read_lease().await.is_some_and(|second| second.renew_time != first.renew_time) {
            bail!(
                "this is a copy, and the original in {other} is still serving this cluster, whose jobs would run twice; \
                 stop that server, or give the copy another cluster"
            );
        }
    }
    client.renew_lease(&holder).await;
    let shared = shared.clone();
    client.term.spawn(async move {
        loop {
            tokio::time::sleep(RENEW_EVERY).await;
            shared.client.renew_lease(&holder).await;
        }
    });
    Ok(())
}
