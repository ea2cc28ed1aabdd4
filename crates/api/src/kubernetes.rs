//! The cluster file's settings for the Kubernetes executor.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::value::Bytes;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct KubernetesSettings {
    /// The resource that counts as GPUs. The default is `nvidia.com/gpu`.
    pub gpu_resource: Option<String>,
    /// For each worker of each attempt.
    pub log_limit: Option<Bytes>,
    /// For jobs that name none.
    pub image: Option<String>,
    /// The `metadata` and `spec` that every worker's pod starts from. Its first container runs the job.
    #[schema(value_type = Option<Object>)]
    pub pod_template: Option<serde_json::Value>,
    /// By name.
    pub workspaces: BTreeMap<String, WorkspacePods>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct WorkspacePods {
    pub namespace: String,
    pub image: Option<String>,
    /// Merged over the common one: keys are added, and a list replaces a list.
    #[schema(value_type = Option<Object>)]
    pub pod_template: Option<serde_json::Value>,
}

impl KubernetesSettings {
    /// With what is stated in place of its own.
    pub fn overridden(mut self, stated: KubernetesSettings) -> KubernetesSettings {
        for (name, WorkspacePods { namespace, image, pod_template }) in stated.workspaces {
            let own = self.workspaces.entry(name).or_default();
            (own.image, own.pod_template) = (image.or(own.image.take()), pod_template.or(own.pod_template.take()));
            if !namespace.is_empty() {
                own.namespace = namespace;
            }
        }
        KubernetesSettings {
            gpu_resource: stated.gpu_resource.or(self.gpu_resource),
            log_limit: stated.log_limit.or(self.log_limit),
            image: stated.image.or(self.image),
            pod_template: stated.pod_template.or(self.pod_template),
            workspaces: self.workspaces,
        }
    }
}
