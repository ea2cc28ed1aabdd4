//! The executor that connects the engine to the simulated world.

use std::sync::Arc;

use allot_api::admin::Check;
use allot_core::cell::Cell;
use allot_core::layout::Layout;
use allot_core::machine::Machine;
use allot_core::{JobId, Refusal, Span, WorkerId};
use allot_executor::*;
use futures_util::future::BoxFuture;

use super::world;

pub struct SimulatedExecutor;

impl Executor for SimulatedExecutor {
    fn capabilities(&self) -> Capabilities {
        Capabilities { name: "simulated", allows_pretend_nodes: true, ..Capabilities::default() }
    }

    fn status(&self) -> ExecutorStatus {
        ExecutorStatus::default()
    }

    fn configure(&self, _: &Arc<ExecutorSettings>, _: &Layout) {}

    fn diagnose(self: Arc<Self>) -> BoxFuture<'static, Vec<Check>> {
        Box::pin(async { Vec::new() })
    }

    fn machines(&self, _: &Arc<ExecutorSettings>, _: &Cell) -> Result<Vec<Machine>, Refusal> {
        Ok(Vec::new())
    }

    fn check<'a>(&'a self, _: Candidate<'a>) -> BoxFuture<'a, Result<allot_executor::Checked, CheckError>> {
        Box::pin(async { Ok(Default::default()) })
    }

    fn ensure_running(&self, launch: Launch) {
        world(|world| world.launch(&launch));
    }

    fn probe(&self, launch: Launch) {
        unreachable!("{:?} was never refused", launch.job.id);
    }

    fn adopted_workers(&self) -> Option<Vec<WorkerId>> {
        Some(world(|world| world.known(|_| true)))
    }

    fn knows(&self, worker: WorkerId) -> bool {
        world(|world| world.processes.get(&worker).is_some_and(|process| process.is_known))
    }

    fn ensure_stopped(&self, worker: WorkerId, grace: Span, _: StopIntent) {
        world(|world| {
            if world.accepts_directive() {
                world.stop(worker, grace);
            }
        });
    }

    fn ensure_warned(&self, _: WorkerId) {}

    fn forget(&self, worker: WorkerId) {
        world(|world| {
            if world.accepts_directive() {
                world.forget(worker);
            }
        });
    }

    // Its workers print nothing, and listen on no port.

    fn log_limit(&self) -> u64 {
        0
    }

    fn log_length(&self, _: WorkerId) -> BoxFuture<'_, anyhow::Result<u64>> {
        Box::pin(async { Ok(0) })
    }

    fn read_log(&self, _: WorkerId, _: u64) -> BoxFuture<'_, anyhow::Result<Vec<u8>>> {
        Box::pin(async { Ok(Vec::new()) })
    }

    fn remove_some_logs(&self, _: JobId) -> BoxFuture<'_, anyhow::Result<bool>> {
        Box::pin(async { Ok(false) })
    }

    fn connect(&self, _: WorkerId, _: Option<u16>, _: RunAs) -> BoxFuture<'_, anyhow::Result<Box<dyn Stream>>> {
        Box::pin(async { anyhow::bail!("the connection was refused") })
    }
}
