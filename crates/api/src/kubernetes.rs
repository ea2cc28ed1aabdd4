//! The cluster file's settings for the Kubernetes executor.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::value::{Bytes, PriorityName};

/// Settings of the Kubernetes executor.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct KubernetesSettings {
    /// The resource that counts as GPUs. The default is `nvidia.com/gpu`.
    pub gpu_resource: Option<String>,
    /// The log size limit for each worker of each attempt.
    pub log_limit: Option<Bytes>,
    /// The most that is kept of the files which a worker makes in its snapshot's folder, outside `shared_folders`. By
    /// default all are kept.
    pub output_limit: Option<Bytes>,
    /// The folders that every node has at the same path. A job from inside one runs there, as its user's account.
    pub shared_folders: Option<Vec<String>>,
    /// The priority that each PriorityClass stands for, in other people's pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority_classes: Option<BTreeMap<String, PriorityName>>,
    /// The image for jobs that name none.
    pub image: Option<String>,
    /// The `metadata` and `spec` that every worker's pod starts from. Its first container runs the job.
    #[schema(value_type = Option<Object>)]
    pub pod_template: Option<serde_json::Value>,
    /// The pod settings of each workspace, by workspace name.
    pub workspaces: BTreeMap<String, WorkspacePods>,
}

/// The namespace, image and pod template for one workspace's pods.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct WorkspacePods {
    pub namespace: String,
    pub image: Option<String>,
    /// A template that is merged over the common `pod_template`: keys are added, and a list replaces a list.
    #[schema(value_type = Option<Object>)]
    pub pod_template: Option<serde_json::Value>,
}

impl KubernetesSettings {
    /// Returns these settings with every value that `given` sets replaced.
    pub fn overridden(mut self, given: KubernetesSettings) -> KubernetesSettings {
        for (name, WorkspacePods { namespace, image, pod_template }) in given.workspaces {
            let own = self.workspaces.entry(name).or_default();
            own.image = image.or(own.image.take());
            own.pod_template = pod_template.or(own.pod_template.take());
            if !namespace.is_empty() {
                own.namespace = namespace;
            }
        }
        KubernetesSettings {
            gpu_resource: given.gpu_resource.or(self.gpu_resource),
            log_limit: given.log_limit.or(self.log_limit),
            output_limit: given.output_limit.or(self.output_limit),
            shared_folders: given.shared_folders.or(self.shared_folders),
            priority_classes: given.priority_classes.or(self.priority_classes),
            image: given.image.or(self.image),
            pod_template: given.pod_template.or(self.pod_template),
            workspaces: self.workspaces,
        }
    }
}
