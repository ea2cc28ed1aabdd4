//! Keeps the scheduler told of other people's processes on this machine's GPUs.

use std::sync::Arc;
use std::time::Duration;

use allot_api::map::DeviceLoad;
use allot_core::cell::ForeignUse;
use allot_local::{Gpus, LocalExecutor};
use tokio::sync::Mutex;

use crate::engine::Handle;

/// NVML has no event for a process that comes or goes.
const LOOK_EVERY: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct GpuWatch {
    gpus: Arc<Gpus>,
    executor: Arc<LocalExecutor>,
    engine: Handle,
    /// Keeps an older sight from overtaking a newer one.
    turn: Arc<Mutex<()>>,
}

impl GpuWatch {
    pub fn new(gpus: Gpus, engine: Handle) -> Option<GpuWatch> {
        Some(GpuWatch { gpus: Arc::new(gpus), executor: engine.runner.local()?.clone(), engine, turn: Arc::default() })
    }

    /// The highest among some GPUs, in percent, if all of them say.
    pub async fn load(&self, devices: Vec<u16>) -> Option<u32> {
        let gpus = self.gpus.clone();
        let loads =
            tokio::task::spawn_blocking(move || devices.iter().map(|&gpu| gpus.load(gpu)).collect::<Option<Vec<_>>>());
        loads.await.ok()??.into_iter().max()
    }

    pub async fn devices(&self) -> Vec<DeviceLoad> {
        let (gpus, count) = (self.gpus.clone(), self.gpus.count);
        let device = move |gpu| {
            let (memory_used, memory_size) = gpus.memory(gpu).unzip();
            DeviceLoad { load: gpus.load(gpu), memory_used, memory_size }
        };
        tokio::task::spawn_blocking(move || (0..count).map(device).collect()).await.unwrap_or_default()
    }

    async fn look(&self) -> Vec<ForeignUse> {
        let (gpus, executor) = (self.gpus.clone(), self.executor.clone());
        tokio::task::spawn_blocking(move || gpus.foreign_use(&executor)).await.unwrap_or_default()
    }

    /// A driver that hangs must not hold up a submission for long.
    pub async fn refresh(&self) {
        let watch = self.clone();
        let refresh = tokio::spawn(async move {
            let _turn = watch.turn.lock().await;
            let foreign = watch.look().await;
            _ = watch
                .engine
                .write(|desk| {
                    desk.record_foreign_use(foreign);
                    Ok(())
                })
                .await;
        });
        _ = tokio::time::timeout(Duration::from_secs(1), refresh).await;
    }

    pub async fn keep_looking(self) {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            // Behind a driver that hangs, looks must not pile up.
            drop(self.turn.lock().await);
            self.refresh().await;
        }
    }
}
