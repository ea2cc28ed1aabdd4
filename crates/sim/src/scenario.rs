//! What a simulation is given: a cluster, what happens to it, and the jobs that arrive.

use std::sync::Arc;

use allot_api::cluster::{AllocationEntry, ClusterFile};
use allot_api::job::{JobFile, SimulatedJob, SimulationKeys};
use allot_api::settings::Settings;
use allot_api::value::Duration;
use allot_core::{Span, Time};
use rustc_hash::FxHashSet;

/// The keys that many jobs of a workload have in common.
#[derive(PartialEq, Eq, Hash)]
pub struct Template {
    pub file: JobFile,
    pub simulation: SimulationKeys,
}

/// One job of a workload. A trace has millions of jobs but few kinds, so all other keys are in a shared template.
#[derive(Clone, PartialEq)]
pub struct Listed {
    pub name: Option<Box<str>>,
    pub at: Time,
    pub duration: Option<Span>,
    pub time_limit: Option<Span>,
    pub template: Arc<Template>,
}

/// The jobs of a scenario, in file order.
#[derive(Clone, Default)]
pub struct Workload {
    pub jobs: Vec<Listed>,
    templates: FxHashSet<Arc<Template>>,
}

impl Workload {
    pub fn push(&mut self, mut job: SimulatedJob) {
        let [at, duration, time_limit] =
            [&mut job.at, &mut job.duration, &mut job.time_limit].map(|time| time.take().map(|Duration(span)| span));
        let name = job.name.take().map(String::into_boxed_str);
        let (file, simulation) = job.split();
        let template = Template { file, simulation };
        let template = self.templates.get(&template).cloned().unwrap_or_else(|| {
            let template = Arc::new(template);
            self.templates.insert(template.clone());
            template
        });
        self.jobs.push(Listed { name, at: Time(at.unwrap_or_default().0), duration, time_limit, template });
    }

    /// Returns the job file of each distinct template, in no particular order.
    pub fn files(&self) -> impl Iterator<Item = &JobFile> {
        self.templates.iter().map(|template| &template.file)
    }

    /// Returns the name of the job at this index, or a generated name if it has none.
    pub fn name(&self, number: usize) -> String {
        self.jobs[number].name.as_deref().map_or_else(|| format!("job-{}", number + 1), str::to_owned)
    }
}

/// The input of a simulation.
#[derive(Clone)]
pub struct Scenario {
    /// The cluster file, with its `jobs` moved to `workload`.
    pub cluster: ClusterFile,
    pub workload: Arc<Workload>,
    /// The workspace of jobs that name none. It is set when the cluster's workspaces were generated for a trace.
    pub default_workspace: Option<String>,
}

impl From<ClusterFile> for Scenario {
    fn from(mut cluster: ClusterFile) -> Scenario {
        let mut workload = Workload::default();
        for job in std::mem::take(&mut cluster.jobs) {
            workload.push(job);
        }
        Scenario { cluster, workload: Arc::new(workload), default_workspace: None }
    }
}

impl Scenario {
    /// Returns the allocations, after adding the default one if the file has none.
    pub(crate) fn allocations(&mut self) -> &mut Vec<AllocationEntry> {
        let allocations = &mut self.cluster.allocations;
        if allocations.is_empty() {
            allocations.push(AllocationEntry {
                name: "main".to_owned(),
                queues: Some(Vec::new()),
                ..AllocationEntry::default()
            });
        }
        allocations
    }

    /// Applies these settings to every allocation and queue, overriding the file.
    pub fn with(mut self, settings: &Settings) -> Scenario {
        for allocation in self.allocations() {
            *allocation = std::mem::take(allocation).with(settings);
            for queue in allocation.queues.iter_mut().flatten() {
                *queue = std::mem::take(queue).without(settings);
            }
        }
        self
    }
}
