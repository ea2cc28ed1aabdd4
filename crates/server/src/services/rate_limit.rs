//! Keeps each outside scheduler, and each workspace's frameworks, to a small part of the engine's time, whatever it sends.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};

use crate::engine::{EngineState, Failure};

/// A request is charged this many times what it took.
const CHARGE: u32 = 10;
/// For the engine's turn, which is not timed.
const OVERHEAD: Duration = Duration::from_micros(100);
/// What may be used in one go after a rest.
const CREDIT: Duration = Duration::from_millis(50);

struct Client {
    permits: Arc<Semaphore>,
    /// When all that it has been charged is paid.
    paid_by: Arc<tokio::sync::Mutex<Instant>>,
}

/// A request in hand.
pub struct Permit {
    _permit: OwnedSemaphorePermit,
    paid_by: Arc<tokio::sync::Mutex<Instant>>,
}

#[derive(Default)]
pub struct RateLimiter(Mutex<BTreeMap<String, Client>>);

impl RateLimiter {
    /// It may have so many `places` at once.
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
        let permit = client.permits.clone().try_acquire_owned().map_err(|_| Failure::Flooding)?;
        Ok(Permit { _permit: permit, paid_by: client.paid_by.clone() })
    }
}

/// The right to give the engine one piece of work.
struct Turn(OwnedMutexGuard<Instant>);

impl Turn {
    fn charge_for<T>(mut self, work: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        let result = work();
        *self.0 = began.max(*self.0) + (began.elapsed() + OVERHEAD) * CHARGE;
        result
    }
}

impl Permit {
    async fn wait_for_turn(&self) -> Turn {
        let paid_by = self.paid_by.clone().lock_owned().await;
        if let Some(debt) = paid_by.checked_duration_since(Instant::now() + CREDIT) {
            tokio::time::sleep(debt).await;
        }
        Turn(paid_by)
    }

    /// Waits for its turn, and returns the read to give the engine. That is charged even if its caller has gone by then.
    pub async fn reading<T, F: FnOnce(&EngineState) -> T>(
        &self,
        work: F,
    ) -> impl FnOnce(&EngineState) -> T + use<T, F> {
        let turn = self.wait_for_turn().await;
        move |state: &EngineState| turn.charge_for(|| work(state))
    }

    /// Does the same for a write.
    pub async fn writing<T, F: FnOnce(&mut EngineState) -> T>(
        &self,
        work: F,
    ) -> impl FnOnce(&mut EngineState) -> T + use<T, F> {
        let turn = self.wait_for_turn().await;
        move |state: &mut EngineState| turn.charge_for(|| work(state))
    }
}
