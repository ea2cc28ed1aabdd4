//! A scheduler driven by hand, for what other schedulers do to it.

use allot_api::job::JobFile;
use allot_api::parse;
use allot_core::cell::Cell;
use allot_core::directive::Report;
use allot_core::job::{Job, WorkerEnd};
use allot_core::scheduler::Request;
use allot_core::{JobId, NodeId, Refusal, Scheduler, Span, Time};

use crate::lab::Lab;

pub struct Rig {
    pub scheduler: Scheduler,
    pub now: Time,
    /// Follows nothing but the change feed.
    shadow: Cell,
    ended: Vec<Job>,
}

pub fn request(keys: &str) -> Request {
    parse::yaml::<JobFile>(&format!("{{{keys}}}"), "the job").unwrap().request("admin", str::parse).unwrap()
}

impl Rig {
    pub fn new(lab: Lab) -> Rig {
        let scheduler = lab.run_to(0).0.scheduler().clone();
        Rig { shadow: scheduler.cell().clone(), scheduler, now: Time(0), ended: Vec::new() }
    }

    pub fn cell(&self) -> &Cell {
        self.scheduler.cell()
    }

    pub fn node(&self, name: &str) -> NodeId {
        self.cell().node_named(name).unwrap()
    }

    /// Does what one step of the server's engine does.
    pub fn settle(&mut self) {
        self.scheduler.plan(self.now);
        self.scheduler.make_offers(self.now);
        let outbox = self.scheduler.take_outbox();
        outbox.changes.into_iter().for_each(|(at, change)| self.shadow.apply(at, change));
        self.ended.extend(outbox.finished.into_iter().map(std::sync::Arc::unwrap_or_clone));
        self.cell().audit().unwrap();
        assert!(self.shadow.jobs().eq(self.cell().jobs()), "the cell changed outside its feed");
    }

    pub fn wait(&mut self, seconds: u64) {
        self.now = self.now + Span::secs(seconds);
        self.settle();
    }

    /// Nothing is planned.
    pub fn enter(&mut self, request: Request) -> Result<JobId, Refusal> {
        self.scheduler.submit(self.now, request, |_| Vec::new())
    }

    pub fn submit(&mut self, keys: &str) -> JobId {
        let id = self.enter(request(keys)).unwrap();
        self.settle();
        id
    }

    pub fn exit(&mut self, id: JobId, code: i32) {
        let signalled = self.cell()[id].attempt().unwrap().stop.is_some();
        for worker in Vec::from_iter(self.cell()[id].live_workers().map(|(worker, _)| worker)) {
            let end = WorkerEnd::Exited { code, signalled, note: None };
            self.scheduler.report(self.now, Report::Ended { worker, at: self.now, end });
        }
        self.settle();
    }

    pub fn job(&self, id: JobId) -> &Job {
        self.cell().job(id).or(self.ended.iter().find(|job| job.id == id)).unwrap()
    }

    pub fn states<const N: usize>(&self, ids: [JobId; N]) -> [&'static str; N] {
        ids.map(|id| self.job(id).state().name())
    }
}
