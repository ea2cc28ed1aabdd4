//! What a pod takes of a node, as the kubelet and kube-scheduler count it.

use std::collections::BTreeMap;

use allot_api::{limits, quantity};
use allot_core::resources::{Counters, Resources, WORKER_SLOTS};
use allot_core::units::WHOLE;
use k8s_openapi::api::core::v1::{Container, PodSpec, PodStatus};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

type Quantities = BTreeMap<String, Quantity>;

/// Resource amounts by their Kubernetes names, with CPUs in thousandths. Amounts of 0 are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Amounts(Vec<(String, u64)>);

impl Amounts {
    pub fn of(quantities: Option<&Quantities>) -> Amounts {
        let amount = |(name, quantity): (&String, &Quantity)| {
            // Past the limit nothing fits anyway, and sums must not overflow.
            let amount = quantity::kubernetes(&quantity.0, if name == "cpu" { WHOLE } else { 1 });
            (name.clone(), amount.unwrap_or(u64::MAX).min(limits::BYTES))
        };
        Amounts(quantities.into_iter().flatten().map(amount).filter(|(_, amount)| *amount > 0).collect())
    }

    fn merge(mut self, other: &Amounts, combine: impl Fn(u64, u64) -> u64) -> Amounts {
        for (name, amount) in &other.0 {
            match self.0.iter_mut().find(|(known, _)| known == name) {
                Some((_, own)) => *own = combine(*own, *amount),
                None => self.0.push((name.clone(), *amount)),
            }
        }
        self
    }

    fn plus(self, other: &Amounts) -> Amounts {
        self.merge(other, u64::saturating_add)
    }

    /// Converts the amounts to the core's resources and counters.
    pub fn split(&self, gpu_resource: &str) -> (Resources, Counters) {
        let mut size = Resources::default();
        let mut counters = Counters::new();
        for (name, amount) in &self.0 {
            match &**name {
                "cpu" => size.cpu = *amount,
                "memory" => size.memory = *amount,
                name if name == gpu_resource => size.gpu = amount.min(&limits::GPUS) * WHOLE,
                _ => _ = counters.insert(name.clone(), *amount),
            }
        }
        (size, counters)
    }

    /// Returns the most that a pod needs at any point of its life, with its overhead and its slot.
    pub fn needed_by(spec: &PodSpec, status: Option<&PodStatus>) -> Amounts {
        let statuses = status
            .into_iter()
            .flat_map(|status| status.container_statuses.iter().chain(&status.init_container_statuses));
        let statuses = statuses.flatten();
        let mut conditions = status.into_iter().flat_map(|status| status.conditions.iter().flatten());
        let cannot_grow = conditions.any(|condition| {
            condition.type_ == "PodResizePending" && condition.reason.as_deref() == Some("Infeasible")
        });
        let asked = |container: &Container| {
            let given = container.resources.as_ref();
            // The API server fills a request in from its limit, which a template has not been through.
            let [limits, requests] = [
                given.and_then(|resources| resources.limits.clone()),
                given.and_then(|resources| resources.requests.clone()),
            ];
            let wanted = Amounts::of(Some(&limits.into_iter().chain(requests).flatten().collect()));
            // While a container is resized in place, it holds the larger of its two sizes.
            let Some(status) = statuses.clone().find(|status| status.name == container.name) else { return wanted };
            let held = Amounts::of(status.resources.as_ref().and_then(|resources| resources.requests.as_ref()));
            let held = held.merge(&Amounts::of(status.allocated_resources.as_ref()), u64::max);
            wanted.merge(&held, |wanted, held| if cannot_grow { held } else { wanted.max(held) })
        };

        // Each init container runs beside the sidecars that are listed before it.
        let mut sidecars = Amounts::default();
        let mut peak = Amounts::default();
        for container in spec.init_containers.iter().flatten() {
            let together = sidecars.clone().plus(&asked(container));
            peak = peak.merge(&together, u64::max);
            if is_sidecar(container) {
                sidecars = together;
            }
        }
        let running = spec.containers.iter().fold(sidecars, |sum, container| sum.plus(&asked(container)));
        let of_the_pod = Amounts::of(spec.resources.as_ref().and_then(|resources| resources.requests.as_ref()));
        let needs = running.merge(&peak, u64::max).merge(&of_the_pod, |_, given| given);
        needs.plus(&Amounts::of(spec.overhead.as_ref())).plus(&Amounts(vec![(WORKER_SLOTS.to_owned(), 1)]))
    }
}

pub fn is_sidecar(container: &Container) -> bool {
    container.restart_policy.as_deref() == Some("Always")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn container(cpu: &str) -> Value {
        json!({"name": cpu, "resources": {"requests": {"cpu": cpu}}})
    }

    fn sidecar(cpu: &str) -> Value {
        json!({"name": cpu, "restartPolicy": "Always", "resources": {"requests": {"cpu": cpu}}})
    }

    fn milli_cpus(spec: Value, status: Value) -> u64 {
        let spec = serde_json::from_value(spec).unwrap();
        let status = serde_json::from_value(status).unwrap();
        Amounts::needed_by(&spec, Some(&status)).split("gpu").0.cpu
    }

    #[test]
    fn init_containers_sidecars_overhead_and_pod_requests_count_as_kubernetes_says() {
        let main = [container("1")];
        for (spec, expected) in [
            (json!({"containers": [container("1"), container("250m")]}), 1250),
            (json!({"containers": main, "initContainers": [container("3"), container("2")]}), 3000),
            (json!({"containers": main, "initContainers": [sidecar("2")], "overhead": {"cpu": "500m"}}), 3500),
            (json!({"containers": main, "initContainers": [sidecar("2"), container("4")]}), 6000),
            (json!({"containers": main, "initContainers": [container("4"), sidecar("2")]}), 4000),
            (json!({"containers": main, "resources": {"requests": {"cpu": "5"}}, "overhead": {"cpu": "1"}}), 6000),
            (json!({"containers": [{"name": "a", "resources": {"limits": {"cpu": "7"}}}]}), 7000),
        ] {
            assert_eq!(milli_cpus(spec.clone(), json!({})), expected, "{spec}");
        }
    }

    #[test]
    fn a_container_being_resized_holds_the_larger_size_unless_that_can_never_come() {
        let statuses = |cpu: &str| json!([{"name": "2", "resources": {"requests": {"cpu": cpu}}}]);
        let spec = json!({"containers": [container("2")]});
        assert_eq!(milli_cpus(spec.clone(), json!({"containerStatuses": statuses("3")})), 3000);
        assert_eq!(milli_cpus(spec.clone(), json!({"containerStatuses": statuses("1")})), 2000);
        let conditions = json!([{"type": "PodResizePending", "reason": "Infeasible"}]);
        assert_eq!(milli_cpus(spec, json!({"containerStatuses": statuses("1"), "conditions": conditions})), 1000);
    }

    #[test]
    fn quantities_are_read_exactly_and_rounded_up() {
        let read = |text| quantity::kubernetes(text, 1);
        let texts = ["1Gi", "1G", "129e6", "1500m", "1.5Ki", "2k", "100n", "1E", "x"];
        let amounts = [1 << 30, 1_000_000_000, 129_000_000, 2, 1536, 2000, 1, 10u64.pow(18)];
        assert_eq!(texts.map(read).as_slice(), amounts.map(Some).into_iter().chain([None]).collect::<Vec<_>>());
    }
}
