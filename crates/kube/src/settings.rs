//! The cluster file's `kubernetes` section, checked and resolved for each workspace.

use std::collections::BTreeMap;
use std::path::Path;

use allot_api::kubernetes::{KubernetesSettings, WorkspacePods};
use allot_api::limits;
use allot_core::refusal::quoted;
use allot_core::resources::Demand;
use allot_core::{JobId, Priority, Refusal, refuse};
use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde_json::{Value, json};

use crate::Identity;
use crate::facts::Pod;

const DEFAULT: &str = "default";

/// Where and how one workspace's pods are made.
pub struct Site {
    pub namespace: String,
    pub image: Option<String>,
    pub template: PodTemplateSpec,
}

/// The checked `kubernetes` section of the cluster file.
#[derive(Default)]
pub struct Settings {
    pub(crate) gpu_resource: String,
    pub(crate) log_limit: u64,
    pub(crate) output_limit: Option<u64>,
    pub(crate) shared_folders: Vec<String>,
    pub(crate) priority_classes: BTreeMap<String, Priority>,
    pub(crate) sites: BTreeMap<String, Site>,
    /// The workspace that each namespace belongs to.
    pub(crate) workspaces: BTreeMap<String, String>,
}

/// Returns the path of a key that reading a template would drop.
fn unknown_key(given: &Value, kept: &Value) -> Option<String> {
    match given {
        Value::Object(keys) => {
            keys.iter().filter(|(_, value)| !value.is_null()).find_map(|(key, value)| match kept.get(key) {
                None => Some(format!(".{key}")),
                Some(kept) => unknown_key(value, kept).map(|rest| format!(".{key}{rest}")),
            })
        }
        Value::Array(items) => {
            (0..items.len()).find_map(|at| unknown_key(&items[at], &kept[at]).map(|rest| format!("[{at}]{rest}")))
        }
        _ => None,
    }
}

/// Turns quantities that are bare numbers into strings. The API server accepts bare numbers, and people write them so.
fn quote_quantities(value: &mut Value, is_quantity: bool) {
    match value {
        Value::Number(number) if is_quantity => *value = number.to_string().into(),
        Value::Array(items) => {
            for item in items {
                quote_quantities(item, false);
            }
        }
        Value::Object(keys) => {
            for (key, value) in keys {
                quote_quantities(
                    value,
                    is_quantity || ["requests", "limits", "overhead", "sizeLimit"].contains(&&**key),
                );
            }
        }
        _ => {}
    }
}

fn template(mut given: Value, title: &str) -> Result<PodTemplateSpec, Refusal> {
    quote_quantities(&mut given, false);
    let template: PodTemplateSpec = serde_path_to_error::deserialize(&given).map_err(|error| {
        Refusal::invalid(format!("{title}, key `{}`: {}; write it as in a pod's manifest", error.path(), error.inner()))
    })?;
    if let Some(path) = unknown_key(&given, &json!(template)) {
        refuse!(
            Invalid,
            "{title} has the unknown key {}; write it as in a pod's manifest, under `metadata` or `spec`",
            quoted(&path[1..])
        );
    }
    let spec = template.spec.as_ref();
    if spec.is_some_and(|spec| spec.node_name.is_some() || spec.scheduling_gates.is_some()) {
        refuse!(Invalid, "{title} has a `nodeName` or `schedulingGates`, but allot places its pods; remove it");
    }
    Ok(template)
}

impl Settings {
    pub fn new(given: &KubernetesSettings) -> Result<Settings, Refusal> {
        let mut settings = Settings {
            gpu_resource: given.gpu_resource.clone().unwrap_or_else(|| "nvidia.com/gpu".to_owned()),
            log_limit: given.log_limit.as_ref().map_or(limits::DEFAULT_POD_LOG_BYTES, |limit| limit.0),
            output_limit: given.output_limit.as_ref().map(|limit| limit.0),
            shared_folders: given.shared_folders.clone().unwrap_or_default(),
            priority_classes: given.priority_classes.iter().flatten().map(|(name, it)| (name.clone(), it.0)).collect(),
            ..Settings::default()
        };
        for folder in &mut settings.shared_folders {
            if !folder.starts_with('/')
                || folder.split('/').any(|part| part == "..")
                || Path::new(folder).parent().is_none()
            {
                refuse!(Invalid, "{} cannot be in `shared_folders`; give a full path such as /home", quoted(folder));
            }
            folder.truncate(folder.trim_end_matches('/').len());
        }
        if !settings.gpu_resource.contains('/') {
            refuse!(
                Invalid,
                "`gpu_resource` {} is no device's resource; write one such as amd.com/gpu",
                quoted(&settings.gpu_resource)
            );
        }
        let common = given.pod_template.clone().unwrap_or_else(|| json!({}));
        template(common.clone(), "the `pod_template`")?;
        let mut all = given.workspaces.clone();
        if all.values().all(|pods| pods.namespace != DEFAULT) {
            all.entry(DEFAULT.to_owned()).or_insert(WorkspacePods {
                namespace: DEFAULT.to_owned(),
                image: None,
                pod_template: None,
            });
        }
        for (name, WorkspacePods { namespace, image, pod_template }) in all {
            if namespace.is_empty() {
                refuse!(Invalid, "workspace {} has no `namespace` under `kubernetes`; give it one", quoted(&name));
            }
            let is_plain = namespace.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
            if !is_plain || !(1..=63).contains(&namespace.len()) {
                refuse!(
                    Invalid,
                    "{} cannot name a namespace; use up to 63 lower-case letters, digits or `-`",
                    quoted(&namespace)
                );
            }
            if let Some(other) = settings.workspaces.insert(namespace.clone(), name.clone()) {
                refuse!(
                    Invalid,
                    "workspaces `{other}` and `{name}` both have namespace `{namespace}`; give each its own"
                );
            }
            let mut merged = common.clone();
            if let Some(own) = &pod_template {
                json_patch::merge(&mut merged, own);
            }
            let template = template(merged, &format!("the `pod_template` of workspace {}", quoted(&name)))?;
            settings.sites.insert(name, Site { namespace, image: image.or(given.image.clone()), template });
        }
        Ok(settings)
    }

    /// Returns the parts of a worker's pod that decide where it would fit, if it were created now.
    pub(crate) fn outline(&self, workspace: &str, job: JobId, asked: &Demand) -> Result<Pod, Refusal> {
        let mut pod = self.site(workspace)?.outline(job, asked, &self.gpu_resource);
        // The claims of ephemeral volumes are created with the pod, so they do not exist yet.
        if let Some(volumes) = pod.spec.as_mut().and_then(|spec| spec.volumes.as_mut()) {
            volumes.retain(|volume| volume.ephemeral.is_none());
        }
        Ok(Pod::of(pod, &Identity::default()))
    }

    pub(crate) fn is_shared(&self, path: Option<&str>) -> bool {
        // A workspace's storage is the template's own volume, although its path is below /home.
        let is_storage = |path: &str| Path::new(path).starts_with(allot_executor::STORAGE_IN_CONTAINER);
        let holds = |folder: &str, path| Path::new(path).starts_with(folder) && is_storage(folder) == is_storage(path);
        path.is_some_and(|path| self.shared_folders.iter().any(|folder| holds(folder, path)))
    }

    pub(crate) fn site(&self, workspace: &str) -> Result<&Site, Refusal> {
        self.sites.get(workspace).ok_or_else(|| {
            let remedy = format!("`kubernetes: {{workspaces: {{{workspace}: {{namespace: NAME}}}}}}`");
            Refusal::invalid(format!(
                "workspace `{workspace}` has no namespace; an administrator gives it one by applying {remedy}"
            ))
        })
    }
}
