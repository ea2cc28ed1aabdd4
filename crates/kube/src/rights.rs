//! The rights that the server needs, as the Helm chart grants them.

use allot_api::admin::Check;
use futures_util::future::try_join_all;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use kube::Api;
use kube::api::PostParams;
use serde_json::json;

use crate::client::{ApiError, ApiResult};
use crate::{Connection, Settings};

/// A group, its resources and the verbs on each.
type Rule = (&'static str, &'static str, &'static str);

const EVERYWHERE: [Rule; 6] = [
    ("resource.k8s.io", "resourceslices deviceclasses resourceclaims", "list watch"),
    ("policy", "poddisruptionbudgets", "list watch"),
    ("", "nodes pods namespaces persistentvolumeclaims persistentvolumes limitranges", "list watch"),
    ("storage.k8s.io", "storageclasses csinodes csistoragecapacities", "list watch"),
    ("", "persistentvolumes", "patch"),
    ("", "events", "create"),
];
const IN_OWN_NAMESPACE: [Rule; 1] = [("coordination.k8s.io", "leases", "get create patch")];
const IN_WORKSPACES: [Rule; 8] = [
    ("resource.k8s.io", "resourceclaims", "create patch"),
    ("resource.k8s.io", "resourceclaims/status", "patch"),
    ("", "pods", "get create patch delete"),
    ("", "pods/binding secrets", "create"),
    ("", "pods/status persistentvolumeclaims", "patch"),
    ("", "pods/log", "get"),
    ("", "pods/portforward pods/exec pods/attach", "get create"),
    ("", "events resourcequotas", "list"),
];

impl Connection {
    /// Checks one permission, and returns it in words if the account lacks it.
    async fn lacks(&self, namespace: Option<&str>, group: &str, path: &str, verb: &str) -> ApiResult<Option<String>> {
        let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
        let right = json!({
            "namespace": namespace, "group": group, "resource": resource, "subresource": subresource, "verb": verb,
        });
        let review = serde_json::from_value(json!({"spec": {"resourceAttributes": right}}));
        let review: SelfSubjectAccessReview = review.expect("that is a review's shape");
        let answer = Api::all(self.client.clone()).create(&PostParams::default(), &review).await?;
        Ok((!answer.status.is_some_and(|status| status.allowed)).then(|| format!("{verb} {path}")))
    }

    /// Checks the account's permissions, as the executor's part of `allot doctor`.
    pub async fn check_rights(&self, settings: &Settings) -> Vec<Check> {
        let failed = |finding, remedy: &str| Check::failed("kubernetes", finding, remedy);
        let lack = |(namespace, rights): (Option<String>, Vec<String>)| match namespace {
            Some(name) if rights.iter().all(|right| right.ends_with("leases")) => Check::warning(
                "kubernetes",
                format!("in namespace {name} this account may not {}", rights.join(", ")),
                "grant that, or a server on a copy of this database will not notice this one",
            ),
            Some(name) => failed(
                format!("in namespace {name} this account may not {}", rights.join(", ")),
                "add the namespace to the Helm chart's `extraNamespaces`, or bind the chart's workspace role there",
            ),
            None => failed(
                format!("across the cluster this account may not {}", rights.join(", ")),
                "grant it the cluster role in the Helm chart's rbac.yaml",
            ),
        };
        match self.missing_rights(settings).await {
            Ok(all) if all.is_empty() => {
                vec![Check::ok("kubernetes", format!("{} grants every right needed", self.url))]
            }
            Ok(all) => all.into_iter().map(lack).collect(),
            Err(cause) => vec![failed(format!("{}: {cause}", self.url), "check that it is up, and KUBECONFIG")],
        }
    }

    /// Lists the missing permissions, first for the whole cluster and then by namespace. An error is the cluster's own
    /// message.
    async fn missing_rights(&self, settings: &Settings) -> Result<Vec<(Option<String>, Vec<String>)>, String> {
        let namespaces = settings.workspaces.keys().map(|namespace| (Some(namespace.clone()), &IN_WORKSPACES[..]));
        let mut missing = Vec::new();
        let own = (Some(self.client.default_namespace().to_owned()), &IN_OWN_NAMESPACE[..]);
        for (namespace, rules) in [(None, &EVERYWHERE[..]), own].into_iter().chain(namespaces) {
            let mut reviews = Vec::new();
            for (group, paths, verbs) in rules {
                for path in paths.split(' ') {
                    reviews.extend(verbs.split(' ').map(|verb| self.lacks(namespace.as_deref(), group, path, verb)));
                }
            }
            let answers = tokio::time::timeout(crate::client::TIMEOUT, try_join_all(reviews)).await;
            let answers = answers.unwrap_or(Err(ApiError::no_answer())).map_err(|error| error.message)?;
            let lacking: Vec<_> = answers.into_iter().flatten().collect();
            if !lacking.is_empty() {
                missing.push((namespace, lacking));
            }
        }
        Ok(missing)
    }
}
