//! A scenario built line by line. Times are in seconds.

use allot_api::cluster::ClusterFile;
use allot_api::parse;
use allot_api::status::Reason;
use allot_core::edit::Edit;
use allot_core::layout::Layout;
use allot_core::{JobId, Refusal, Scheduler, Time};
use allot_sim::{SimJob, Simulation};

use crate::invariants;

pub const LONG: u64 = 100_000;

#[derive(Clone)]
pub struct Lab {
    cluster: String,
    jobs: Vec<String>,
    events: Vec<String>,
}

/// `n1:8` is a node with 8 GPUs, 64 CPUs and 512Gi.
pub fn nodes(list: &str) -> String {
    let node = |node: &str| {
        node.split_once(':').map(|(name, gpus)| format!("{{name: {name}, gpus: {gpus}, cpus: 64, memory: 512Gi}}"))
    };
    format!("nodes: [{}]\n", list.split(' ').filter_map(node).collect::<Vec<_>>().join(", "))
}

impl Lab {
    /// One allocation, with queues on.
    pub fn new(list: &str) -> Lab {
        Lab::with(list, "queues: []")
    }

    /// One allocation `main`, with these keys.
    pub fn with(list: &str, keys: &str) -> Lab {
        Lab::of(&format!("{}allocations: [{{name: main, {keys}}}]", nodes(list)))
    }

    pub fn of(cluster: &str) -> Lab {
        Lab { cluster: cluster.to_owned(), jobs: Vec::new(), events: Vec::new() }
    }

    pub fn with_cluster(self, change: impl FnOnce(String) -> String) -> Lab {
        Lab { cluster: change(self.cluster), ..self }
    }

    /// Adds a job that arrives `at` seconds from the start, and runs for `duration` seconds.
    pub fn job(mut self, name: &str, at: u64, duration: u64, keys: &str) -> Lab {
        self.jobs.push(format!("{{name: {name}, at: {at}, duration: {duration}, {keys}}}"));
        self
    }

    /// `NAME0`, `NAME1` and so on, arriving `every` so often.
    pub fn jobs(self, name: &str, count: u64, (first, every): (u64, u64), duration: u64, keys: &str) -> Lab {
        (0..count).fold(self, |lab, n| lab.job(&format!("{name}{n}"), first + n * every, duration, keys))
    }

    pub fn event(mut self, at: u64, keys: &str) -> Lab {
        self.events.push(format!("{{at: {at}, {keys}}}"));
        self
    }

    /// Applies these keys to allocation `main`.
    pub fn edit(self, at: u64, keys: &str) -> Lab {
        self.event(at, &format!("apply: {{allocations: [{{name: main, {keys}}}]}}"))
    }

    pub fn text(&self) -> String {
        format!(
            "{}\njobs: [\n  {}]\nevents: [\n  {}]\n",
            self.cluster,
            self.jobs.join(",\n  "),
            self.events.join(",\n  ")
        )
    }

    pub fn load(&self) -> Result<Simulation, Refusal> {
        Simulation::new(&parse::yaml::<ClusterFile>(&self.text(), "the scenario")?.into())
    }

    /// Why the scenario does not load.
    pub fn refusal(&self) -> String {
        self.load().err().expect("the scenario is refused").message
    }

    pub fn run_to(&self, seconds: u64) -> Run {
        let mut simulation = self.load().unwrap();
        simulation.observe(invariants::observer());
        let mut run = Run(simulation);
        run.to(seconds);
        run
    }

    pub fn run(&self) -> Run {
        self.run_to(u64::MAX)
    }
}

pub struct Run(pub Simulation);

impl Run {
    pub fn to(&mut self, seconds: u64) -> &mut Run {
        self.0.run_to(Time(seconds.saturating_mul(1000)));
        self
    }

    pub fn finish(&mut self) -> &mut Run {
        self.to(u64::MAX)
    }

    /// As a server does after a crash.
    pub fn restart(&mut self) {
        self.0.intervene(|scheduler, _| *scheduler = Scheduler::restore(scheduler.cell().save()));
    }

    pub fn all(&mut self) -> Vec<SimJob> {
        self.0.report(true).jobs.unwrap()
    }

    pub fn job(&mut self, name: &str) -> SimJob {
        self.all().into_iter().find(|job| job.facts.name == name).unwrap_or_else(|| panic!("no job {name}"))
    }

    pub fn id(&mut self, name: &str) -> JobId {
        self.job(name).facts.id.parse().unwrap()
    }

    pub fn state(&mut self, name: &str) -> String {
        self.job(name).facts.state
    }

    /// When each job's first attempt started.
    pub fn starts<const N: usize>(&mut self, names: [&str; N]) -> [u64; N] {
        names.map(|name| self.job(name).attempts.first().unwrap_or_else(|| panic!("{name} never started")).start as u64)
    }

    pub fn start(&mut self, name: &str) -> u64 {
        self.starts([name])[0]
    }

    /// `0-60 preempted, 160- running`
    pub fn story(&mut self, name: &str) -> String {
        let attempts = self.job(name).attempts.into_iter().map(|attempt| {
            let end = attempt.end.map(|end| end.to_string()).unwrap_or_default();
            format!("{}-{end} {}", attempt.start, attempt.facts.outcome.as_deref().unwrap_or("running"))
        });
        attempts.collect::<Vec<_>>().join(", ")
    }

    /// Where the latest attempt's workers are: `n1[0, 1] n2[]`.
    pub fn place(&mut self, name: &str) -> String {
        let workers = self.job(name).attempts.pop().expect("it has started").facts.workers;
        workers
            .into_iter()
            .map(|worker| format!("{}{:?}", worker.node, worker.gpus.unwrap()))
            .collect::<Vec<_>>()
            .join(" ")
    }

    pub fn node(&mut self, name: &str) -> String {
        self.job(name).attempts.pop().expect("it has started").facts.workers.remove(0).node
    }

    pub fn reason(&mut self, name: &str) -> Reason {
        self.job(name).facts.reason.unwrap_or_else(|| panic!("{name} has no reason"))
    }

    pub fn code(&mut self, name: &str) -> String {
        self.reason(name).code
    }

    #[track_caller]
    pub fn assert_refused(&mut self, name: &str, words: &[&str]) {
        assert_eq!(self.state(name), "refused", "{name}");
        assert_says(&self.reason(name).message, words);
    }

    /// The names of the jobs that were evicted, once for each time.
    pub fn victims(&mut self) -> Vec<String> {
        let evictions = |job: SimJob| {
            let count =
                job.attempts.iter().filter(|attempt| attempt.facts.outcome.as_deref() == Some("preempted")).count();
            vec![job.facts.name; count]
        };
        self.all().into_iter().flat_map(evictions).collect()
    }

    pub fn layout(&self) -> &Layout {
        self.0.scheduler().cell().layout()
    }

    /// A queue's capacity in the first allocation: `n1[0, 1]/16`, with the CPUs last.
    pub fn capacity(&self, queue: &str) -> String {
        let layout = self.layout();
        let queue = layout.queue_named(allot_core::AllocationId(0), queue).unwrap();
        let parts = layout
            .parts(queue)
            .map(|(node, part)| format!("{}{:?}/{}", layout[node].machine.name, part.gpus, part.cpu / 1000));
        parts.collect::<Vec<_>>().join(" ")
    }

    pub fn edit(&mut self, edit: Edit, force: bool) -> Result<(), String> {
        let edited = self.0.intervene(|scheduler, now| {
            let layout = scheduler.layout_after(&edit, &[], "admin", now, force)?;
            scheduler.reconfigure(now, layout, force)
        });
        edited.map(drop).map_err(|refusal| refusal.message)
    }

    pub fn apply(&mut self, file: &str, prune: bool, force: bool) -> Result<(), String> {
        self.edit(Edit::Apply { spec: parse::yaml::<ClusterFile>(file, "").unwrap().spec().unwrap(), prune }, force)
    }
}

#[track_caller]
pub fn assert_says(message: &str, words: &[&str]) {
    for word in words {
        assert!(message.contains(word), "{word:?} is not in: {message}");
    }
}
