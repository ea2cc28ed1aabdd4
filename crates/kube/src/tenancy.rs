//! Fitting a worker's pod to the rules of its namespace, and to the tools that manage a cluster's nodes.

use std::collections::BTreeSet;

use allot_api::admin::Check;
use allot_api::quantity;
use allot_core::JobId;
use allot_core::resources::{Demand, Resources};
use allot_core::units::WHOLE;
use k8s_openapi::api::core::v1::{Container, LimitRangeItem, Pod, PodSpec, SeccompProfile};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use crate::autoscaler::PROTECTIONS;
use crate::client::ApiResult;
use crate::executor::KubeState;
use crate::facts::{self, Key};
use crate::lock;

const ENFORCED_LEVEL: &str = "pod-security.kubernetes.io/enforce";
const NOBODY: i64 = 65534;

/// What refusals and start errors have shown.
#[derive(Default)]
pub struct Lessons {
    /// The namespaces that a cluster's default holds to PodSecurity's `restricted`, which no label says.
    restricted: BTreeSet<String>,
    /// The images that name no user by number, other than root.
    root_images: BTreeSet<String>,
}

fn containers(spec: &mut PodSpec) -> impl Iterator<Item = &mut Container> {
    spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten())
}

/// Fills in what PodSecurity's `restricted` asks for, wherever the template is silent.
fn restrict(spec: &mut PodSpec, is_root_image: bool) {
    let context = spec.security_context.get_or_insert_default();
    context.run_as_non_root.get_or_insert(true);
    context
        .seccomp_profile
        .get_or_insert(SeccompProfile { type_: "RuntimeDefault".to_owned(), localhost_profile: None });
    if is_root_image {
        context.run_as_user.get_or_insert(NOBODY);
    }
    for container in containers(spec) {
        let context = container.security_context.get_or_insert_default();
        context.allow_privilege_escalation.get_or_insert(false);
        context.capabilities.get_or_insert_default().drop.get_or_insert_with(|| vec!["ALL".to_owned()]);
    }
}

/// States the amounts that a LimitRange would fill in wrongly, or would refuse for being too small.
fn fit_range(container: &mut Container, range: &LimitRangeItem) {
    let resources = container.resources.get_or_insert_default();
    let (requests, limits) = (resources.requests.get_or_insert_default(), resources.limits.get_or_insert_default());
    let amount = |quantity: &Quantity| quantity::kubernetes(&quantity.0, WHOLE).unwrap_or(u64::MAX);
    for name in ["cpu", "memory"] {
        let [least, default, ratio] =
            [&range.min, &range.default, &range.max_limit_request_ratio].map(|all| all.as_ref()?.get(name));
        let Some(request) = requests.get_mut(name) else { continue };
        let stated_limit = limits.get(name).cloned();
        if let Some(least) = least.filter(|&least| amount(least) > amount(request)) {
            *request = least.clone();
        }
        let limit = stated_limit.or(default.cloned());
        if ratio.is_some() && amount(request) == 0 {
            *request = limit.clone().unwrap_or(request.clone());
        }
        if ratio.is_some() || limit.is_some_and(|limit| amount(&limit) < amount(request)) {
            limits.insert(name.to_owned(), request.clone());
        }
    }
}

impl KubeState {
    fn fit_to_namespace(&self, namespace: &str, pod: &mut Pod) {
        let cache = lock(&self.cache);
        let lessons = lock(&self.lessons);
        let spec = pod.spec.get_or_insert_default();
        let level = cache.peers.namespaces.get(namespace).and_then(|labels| labels.get(ENFORCED_LEVEL));
        if level.map_or(lessons.restricted.contains(namespace), |level| level == "restricted") {
            let image = spec.containers.first().and_then(|main| main.image.as_ref());
            restrict(spec, image.is_some_and(|image| lessons.root_images.contains(image)));
        }
        let ranges =
            cache.limit_ranges.range(Key::new(namespace, "")..).take_while(|(key, _)| key.namespace == namespace);
        for range in ranges.flat_map(|(_, items)| items) {
            containers(spec).for_each(|container| fit_range(container, range));
        }
        // `kubectl drain` refuses a pod with no controller. A namespace outlives its pods, and every pod has one.
        let owner = cache.namespace_uids.get(namespace).map(|uid| OwnerReference {
            api_version: "v1".to_owned(),
            kind: "Namespace".to_owned(),
            name: namespace.to_owned(),
            uid: uid.clone(),
            controller: Some(true),
            block_owner_deletion: None,
        });
        pod.metadata.owner_references = owner.map(|owner| vec![owner]);
        for (key, value) in PROTECTIONS {
            pod.metadata.annotations.get_or_insert_default().entry(key.to_owned()).or_insert(value.to_owned());
        }
    }

    /// Creates a pod of ours, as its namespace wants it.
    pub async fn create_pod(&self, namespace: &str, wanted: &Pod, dry_run: bool) -> ApiResult<facts::Pod> {
        loop {
            let mut pod = wanted.clone();
            self.fit_to_namespace(namespace, &mut pod);
            match self.client.create_pod(namespace, &pod, dry_run).await {
                Err(error)
                    if error.message.contains("violates PodSecurity \"restricted")
                        && lock(&self.lessons).restricted.insert(namespace.to_owned()) => {}
                answer => return answer,
            }
        }
    }

    /// Notes an image that a kubelet will not run as it is, and returns whether a new pod would fare better.
    pub fn learn_from_start_error(&self, pod: &facts::Pod, message: &str) -> bool {
        let is_of_image =
            ["image will run as root", "image has non-numeric user"].iter().any(|it| message.contains(it));
        let image = pod.image.clone().filter(|_| is_of_image);
        image.is_some_and(|image| {
            lock(&self.lessons).root_images.insert(image);
            true
        })
    }

    /// Tries a plain pod in each workspace, without making it.
    pub async fn check_workspaces(&self) -> Vec<Check> {
        let settings = self.settings();
        let asked = Demand { size: Resources { cpu: WHOLE, ..Resources::default() }, ..Demand::default() };
        let mut checks = Vec::new();
        for (workspace, site) in &settings.sites {
            let mut pod = site.outline(JobId(0), &asked, &settings.gpu_resource);
            pod.metadata.generate_name = Some("allot-doctor-".to_owned());
            let spec = pod.spec.get_or_insert_default();
            spec.scheduler_name = Some(crate::SCHEDULER.to_owned());
            let main = &mut spec.containers[0];
            main.name = if main.name.is_empty() { "main".to_owned() } else { main.name.clone() };
            main.image = site.image_for(&Default::default()).or(Some("busybox".to_owned()));
            let refusal = self.create_pod(&site.namespace, &pod, true).await.err().map(|error| error.rejection());
            if let Some(refusal) = refusal.filter(|refusal| !refusal.is_temporary) {
                let finding = format!("a job of workspace `{workspace}` would be refused: {}", refusal.cause);
                checks.push(Check::failed("pods", finding, "give its `pod_template` what the namespace asks for"));
            }
        }
        if checks.is_empty() {
            checks.push(Check::ok("pods", "each workspace's namespace accepts a job's pod"));
        }
        checks
    }
}
