//! The rights that the server needs, as the Helm chart grants them.

use futures_util::future::try_join_all;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use kube::Api;
use kube::api::PostParams;
use serde_json::json;

use crate::client::{Answer, Trouble};
use crate::{Connection, Settings};

/// A group, its resources and the verbs on each.
type Rule = (&'static str, &'static str, &'static str);

const EVERYWHERE: [Rule; 4] = [
    ("", "nodes pods namespaces persistentvolumeclaims persistentvolumes", "list watch"),
    ("storage.k8s.io", "storageclasses csinodes csistoragecapacities", "list watch"),
    ("", "persistentvolumes", "patch"),
    ("", "events", "create"),
];
const IN_OWN_NAMESPACE: [Rule; 1] = [("coordination.k8s.io", "leases", "get create patch")];
const IN_WORKSPACES: [Rule; 6] = [
    ("", "pods", "get create patch delete"),
    ("", "pods/binding secrets", "create"),
    ("", "pods/status persistentvolumeclaims", "patch"),
    ("", "pods/log", "get"),
    ("", "pods/portforward pods/exec", "get create"),
    ("", "events resourcequotas", "list"),
];

impl Connection {
    /// Returns the right in words if it is lacking.
    async fn lacks(&self, namespace: Option<&str>, group: &str, path: &str, verb: &str) -> Answer<Option<String>> {
        let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
        let right = json!({
            "namespace": namespace, "group": group, "resource": resource, "subresource": subresource, "verb": verb,
        });
        let review = serde_json::from_value(json!({"spec": {"resourceAttributes": right}}));
        let review: SelfSubjectAccessReview = review.expect("that is a review's shape");
        let answer = Api::all(self.client.clone()).create(&PostParams::default(), &review).await?;
        Ok((!answer.status.is_some_and(|status| status.allowed)).then(|| format!("{verb} {path}")))
    }

    /// For the whole cluster, or else by namespace. An error is in the cluster's words.
    pub async fn missing_rights(&self, settings: &Settings) -> Result<Vec<(Option<String>, Vec<String>)>, String> {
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
            let answers = tokio::time::timeout(crate::client::PATIENCE, try_join_all(reviews)).await;
            let answers = answers.unwrap_or(Err(Trouble::silence())).map_err(|trouble| trouble.message)?;
            let lacking = Vec::from_iter(answers.into_iter().flatten());
            missing.extend((!lacking.is_empty()).then_some((namespace, lacking)));
        }
        Ok(missing)
    }
}
