//! Samples a Kubernetes cluster: CPU and memory from the Metrics API, and the rest from NVIDIA's DCGM exporter and the
//! node exporter, through Prometheus.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use allot_api::limits;
use allot_api::map::{DeviceLoad, MachineLoad};
use allot_core::WorkerId;
use allot_core::layout::Layout;
use allot_executor::{Cpu, NodeReading, RunningWorker, Sample, Sampler};
use futures_util::future::BoxFuture;

use crate::executor::KubeState;
use crate::health::{GpuHealth, Subjects};
use crate::lock;
use crate::prometheus::{Prometheus, Value};

/// The labels that may name a series' node, as the usual charts set them.
const NODE_LABELS: [&str; 5] = ["node", "kubernetes_node", "Hostname", "hostname", "instance"];
const GPU_FIGURES: &str = r#"{__name__=~"DCGM_FI_DEV_(GPU_UTIL|FB_USED|FB_FREE)"}"#;

type Field = fn(&mut MachineLoad) -> &mut Option<f32>;
const MACHINE_FIGURES: [(&str, Field); 4] = [
    (r#"node_filesystem_size_bytes{mountpoint="/"}"#, |load| &mut load.disk_size),
    (r#"node_filesystem_size_bytes{mountpoint="/"} - node_filesystem_avail_bytes"#, |load| &mut load.disk_used),
    (r#"sum without (device) (rate(node_network_receive_bytes_total{device=~"(en|eth|ib|wl).*"}[2m]))"#, |load| {
        &mut load.received
    }),
    (r#"sum without (device) (rate(node_network_transmit_bytes_total{device=~"(en|eth|ib|wl).*"}[2m]))"#, |load| {
        &mut load.sent
    }),
];

/// A sample that is being taken.
struct Collector<'a> {
    cluster: &'a KubeState,
    /// The workers that are external pods, by namespace and name.
    external_pods: BTreeMap<(String, String), WorkerId>,
    sample: Sample,
}

impl KubeState {
    /// Returns the node that a series is about. If no label names one, it is that of the pod that the series is from or about.
    pub fn node_of(&self, series: &Value, is_node: impl Fn(&str) -> bool) -> Option<String> {
        // `instance` ends in a port.
        let mut named = NODE_LABELS.into_iter().filter_map(|label| series.label(label)?.split(':').next());
        let of_pod = || self.node_and_worker(series.label("namespace")?, series.label("pod")?).0;
        named.find(|name| is_node(name)).map(str::to_owned).or_else(of_pod)
    }
}

impl Subjects for Collector<'_> {
    fn node_of(&self, series: &Value) -> Option<String> {
        self.cluster.node_of(series, |name| self.sample.nodes.contains_key(name))
    }

    fn worker_of(&self, series: &Value) -> Option<WorkerId> {
        // Prometheus renames the exporter's labels where it sets its own.
        let label = |name| series.label(&format!("exported_{name}")).or(series.label(name));
        self.worker(label("namespace")?, label("pod")?)
    }
}

impl Collector<'_> {
    fn worker(&self, namespace: &str, pod: &str) -> Option<WorkerId> {
        let external = || self.external_pods.get(&(namespace.to_owned(), pod.to_owned())).copied();
        self.cluster.node_and_worker(namespace, pod).1.or_else(external)
    }

    fn node(&mut self, series: &Value) -> Option<&mut NodeReading> {
        let name = self.node_of(series)?;
        self.sample.nodes.get_mut(&name)
    }

    async fn ask_metrics_api(&mut self) -> Result<(), String> {
        for node in self.cluster.consumption("nodes").await? {
            if let Some(NodeReading { load, .. }) = self.sample.nodes.get_mut(&node.name) {
                load.cpus = Some(node.cpus as f32);
                load.memory = Some(node.memory as f32);
            }
        }
        for pod in self.cluster.consumption("pods").await? {
            if let Some(worker) = self.worker(&pod.namespace, &pod.name) {
                self.sample.workers.entry(worker).or_default().cpu_and_memory = Some((Cpu::Rate(pod.cpus), pod.memory));
            }
        }
        Ok(())
    }

    fn note_gpu(&mut self, series: &Value) -> Option<()> {
        let gpu = series.label("gpu")?.parse().ok().filter(|&gpu: &u16| u64::from(gpu) < limits::GPUS_PER_NODE)?;
        let number = series.number()?;
        let devices = &mut self.node(series)?.devices;
        devices.resize(devices.len().max(usize::from(gpu) + 1), DeviceLoad::default());
        let device = &mut devices[usize::from(gpu)];
        let bytes = (number as u64).min(limits::BYTES >> 20) << 20;
        match series.label("__name__")? {
            "DCGM_FI_DEV_FB_USED" => device.memory_used = Some(bytes),
            // What is used is added once both are known.
            "DCGM_FI_DEV_FB_FREE" => device.memory_size = Some(bytes),
            _ => {
                let load = *device.load.insert(Some(number as u32).filter(|&load| load <= 100)?);
                let worker = self.worker_of(series)?;
                self.sample.workers.entry(worker).or_default().gpu_loads.push((gpu, load));
            }
        }
        Some(())
    }

    async fn ask_prometheus(&mut self, prometheus: &Prometheus, has_gpus: bool) -> Result<(), String> {
        for series in prometheus.ask(GPU_FIGURES).await? {
            self.note_gpu(&series);
        }
        for device in self.sample.nodes.values_mut().flat_map(|node| &mut node.devices) {
            device.memory_size = device.memory_size.zip(device.memory_used).map(|(free, used)| free + used);
        }
        for (query, field) in MACHINE_FIGURES {
            for series in prometheus.ask(query).await? {
                if let Some(node) = self.node(&series) {
                    *field(&mut node.load) = series.number().map(|number| number as f32);
                }
            }
        }
        let Sample { nodes, unmeasured, .. } = &mut self.sample;
        if has_gpus && nodes.values().all(|node| node.devices.is_empty()) {
            unmeasured
                .push("Prometheus has no GPU figures for these nodes; have it scrape NVIDIA's DCGM exporter".into());
        }
        if nodes.values().all(|node| node.load.disk_size.or(node.load.sent).is_none()) {
            unmeasured.push(
                "Prometheus has no disk or network figures for these nodes; have it scrape the node exporter".into(),
            );
        }
        Ok(())
    }
}

pub struct KubeSampler {
    cluster: Arc<KubeState>,
    health: GpuHealth,
}

impl KubeSampler {
    pub fn new(cluster: Arc<KubeState>) -> KubeSampler {
        if cluster.prometheus.is_none() {
            lock(&cluster.cache).gpu_faults = Some(BTreeMap::new());
        }
        KubeSampler { cluster, health: GpuHealth::default() }
    }

    fn external_pods(&self, workers: &[RunningWorker]) -> BTreeMap<(String, String), WorkerId> {
        let origins = lock(&self.cluster.origins);
        let external_pods = workers.iter().filter_map(|worker| {
            let pod = origins.get(&worker.id.job)?.external_workers().get(worker.id.worker as usize)?;
            Some(((pod.namespace.clone(), pod.name.clone()), worker.id))
        });
        external_pods.collect()
    }

    async fn take(&mut self, layout: &Layout, workers: &[RunningWorker]) -> Sample {
        let nodes = layout.nodes().map(|(_, node)| (node.machine.name.clone(), NodeReading::default())).collect();
        let sample = Sample { nodes, ..Sample::default() };
        let mut collector = Collector { cluster: &self.cluster, external_pods: self.external_pods(workers), sample };
        let from_api = collector.ask_metrics_api().await;
        let has_gpus = layout.nodes().any(|(_, node)| node.machine.gpus > 0);
        let from_prometheus = match &self.cluster.prometheus {
            Some(prometheus) => match collector.ask_prometheus(prometheus, has_gpus).await {
                Ok(()) if has_gpus => self.health.check(&self.cluster, prometheus, &collector).await,
                other => other,
            },
            None => {
                Err("GPU, disk and network figures come from Prometheus; start the server with --prometheus".into())
            }
        };
        collector.sample.unmeasured.extend([from_api, from_prometheus].into_iter().filter_map(Result::err));
        collector.sample
    }
}

impl Sampler for KubeSampler {
    fn sample<'a>(&'a mut self, layout: &'a Layout, workers: &'a [RunningWorker]) -> BoxFuture<'a, Sample> {
        Box::pin(self.take(layout, workers))
    }

    /// The sources renew their figures a few times a minute, and a large cluster's lists are long. The time taken does
    /// not count, since one slow answer would then stop all measuring for minutes.
    fn rest_after(&self, _: Duration) -> Duration {
        let cache = lock(&self.cluster.cache);
        let listed = (cache.nodes.len() + cache.pods.len()) as u32;
        (Duration::from_millis(5) * listed).clamp(Duration::from_secs(10), Duration::from_secs(120))
    }

    /// Other schedulers' pods load the nodes too.
    fn is_idle(&self) -> bool {
        false
    }
}
