//! Keeps each outside scheduler, and each workspace's frameworks, to a small part of the engine's time, whatever it sends.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::engine::{Desk, Failure};

/// A request is charged this many times what it took.
const CHARGE: u32 = 10;
/// For the engine's turn, which is not timed.
const OVERHEAD: Duration = Duration::from_micros(100);
/// What may be used in one go after a rest.
const CREDIT: Duration = Duration::from_millis(50);

struct Lane {
    places: Arc<Semaphore>,
    /// When all that it has been charged is paid.
    paid_by: Arc<tokio::sync::Mutex<Instant>>,
}

/// A request in hand.
pub struct Place {
    _permit: OwnedSemaphorePermit,
    paid_by: Arc<tokio::sync::Mutex<Instant>>,
}

#[derive(Default)]
pub struct Pacing(Mutex<BTreeMap<String, Lane>>);

impl Pacing {
    /// It may have so many `places` at once.
    pub fn enter(&self, name: &str, places: usize) -> Result<Place, Failure> {
        let mut lanes = crate::lock(&self.0);
        if !lanes.contains_key(name) {
            let owes = |lane: &Lane| lane.paid_by.try_lock().map_or(true, |at| *at > Instant::now());
            lanes.retain(|_, lane| Arc::strong_count(&lane.paid_by) > 1 || owes(lane));
        }
        let lane = lanes.entry(name.to_owned()).or_insert_with(|| Lane {
            places: Semaphore::new(places).into(),
            paid_by: Arc::new(Instant::now().into()),
        });
        let permit = lane.places.clone().try_acquire_owned().map_err(|_| Failure::Flooding)?;
        Ok(Place { _permit: permit, paid_by: lane.paid_by.clone() })
    }
}

impl Place {
    /// Waits for its turn, and returns the work to give the engine. That is charged even if its caller has gone by then.
    pub async fn turn<T, F: FnOnce(&mut Desk) -> T>(&self, work: F) -> impl FnOnce(&mut Desk) -> T + use<T, F> {
        let mut paid_by = self.paid_by.clone().lock_owned().await;
        if let Some(debt) = paid_by.checked_duration_since(Instant::now() + CREDIT) {
            tokio::time::sleep(debt).await;
        }
        move |desk: &mut Desk| {
            let (began, result) = (Instant::now(), work(desk));
            *paid_by = began.max(*paid_by) + (began.elapsed() + OVERHEAD) * CHARGE;
            result
        }
    }
}
