//! Limits each outside scheduler, and each workspace's frameworks, to a small part of the engine's time.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};

use crate::engine::{EngineState, Failure};

/// A request is charged this many times the time that it took.
const CHARGE_FACTOR: u32 = 10;
/// The time added to each request for the engine's step, which is not measured.
const OVERHEAD: Duration = Duration::from_micros(100);
/// The charge that an idle client may run up before it has to wait.
const CREDIT: Duration = Duration::from_millis(50);

struct Client {
    permits: Arc<Semaphore>,
    /// When the client will have paid off all its charges.
    paid_by: Arc<tokio::sync::Mutex<Instant>>,
}

/// A client's admission for one request that is in progress.
pub struct Permit {
    _permit: OwnedSemaphorePermit,
    paid_by: Arc<tokio::sync::Mutex<Instant>>,
}

/// The concurrency limit and the time charged for each client, by its name.
#[derive(Default)]
pub struct RateLimiter(Mutex<BTreeMap<String, Client>>);

impl RateLimiter {
    /// Admits a request, unless the client already has `permits` requests in progress.
    pub fn enter(&self, name: &str, permits: usize) -> Result<Permit, Failure> {
        let mut clients = allot_executor::lock(&self.0);
        if !clients.contains_key(name) {
            let owes = |client: &Client| client.paid_by.try_lock().map_or(true, |at| *at > Instant::now());
            clients.retain(|_, client| Arc::strong_count(&client.paid_by) > 1 || owes(client));
        }
        let client = clients.entry(name.to_owned()).or_insert_with(|| Client {
            permits: Semaphore::new(permits).into(),
            paid_by: Arc::new(Instant::now().into()),
        });
        let permit = client.permits.clone().try_acquire_owned().map_err(|_| Failure::SchedulerOverloaded)?;
        Ok(Permit { _permit: permit, paid_by: client.paid_by.clone() })
    }
}

/// The right to give the engine one piece of work.
struct Slot(OwnedMutexGuard<Instant>);

impl Slot {
    fn charge_for<T>(mut self, work: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        let result = work();
        *self.0 = began.max(*self.0) + (began.elapsed() + OVERHEAD) * CHARGE_FACTOR;
        result
    }
}

impl Permit {
    async fn wait_for_slot(&self) -> Slot {
        let paid_by = self.paid_by.clone().lock_owned().await;
        if let Some(debt) = paid_by.checked_duration_since(Instant::now() + CREDIT) {
            tokio::time::sleep(debt).await;
        }
        Slot(paid_by)
    }

    /// Waits until the client may use the engine, and returns the read to give it. The read is charged even if its
    /// caller has gone by then.
    pub async fn reading<T, F: FnOnce(&EngineState) -> T>(
        &self,
        work: F,
    ) -> impl FnOnce(&EngineState) -> T + use<T, F> {
        let slot = self.wait_for_slot().await;
        move |state: &EngineState| slot.charge_for(|| work(state))
    }

    /// Does the same as `reading`, for a write.
    pub async fn writing<T, F: FnOnce(&mut EngineState) -> T>(
        &self,
        work: F,
    ) -> impl FnOnce(&mut EngineState) -> T + use<T, F> {
        let slot = self.wait_for_slot().await;
        move |state: &mut EngineState| slot.charge_for(|| work(state))
    }
}
