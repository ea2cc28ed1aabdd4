//! Forecasts, which run on a copy of the cell and are kept to a small part of the machine's time.

mod edits;
mod estimate;
mod submission;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_api::overview::Prospect;
use allot_api::status::{JobStatus, timestamp};
use allot_core::job::State;
use allot_core::units::WHOLE;
use allot_core::{JobId, QueueId, Time};
use allot_sim::forecast::{Forecast, Forecaster};
use jiff::Timestamp;
use tokio::sync::{Mutex, watch};

use crate::engine::{EngineState, Failure, Handle};

/// For the futures of one forecast. Making the copy comes on top.
const BUDGET: Duration = Duration::from_millis(800);
/// Work is followed by a rest that makes it one part in so many of the time.
const CHARGE: u32 = 25;
/// The charge that may be run up before any rest is due: for estimates, and for dry runs.
const CREDIT: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(20)];
/// A request waits this long for a rest to end, and otherwise gets the last forecast.
const SHORT_REST: Duration = Duration::from_millis(100);
/// A user gets that no more often than this, since a client that asks in a loop costs the engine an explanation each time.
const PAUSE: Duration = Duration::from_millis(40);
/// A request waits this long for a forecast that another has asked for.
const BRIEFLY: Duration = Duration::from_millis(15);
/// A dry run that has not had its turn by then is told to come back.
const LONGEST_WAIT: Duration = Duration::from_secs(25);
/// Jobs that run on change a forecast even while the cell stays the same.
const FRESH: Duration = Duration::from_secs(1);

/// When all that has been charged is paid.
struct Ration(Instant);

impl Default for Ration {
    fn default() -> Ration {
        Ration(Instant::now())
    }
}

impl Ration {
    fn rest(&self, credit: Duration) -> Duration {
        self.0.saturating_duration_since(Instant::now() + credit)
    }

    /// Once begun, work is charged even if its caller has gone.
    async fn spend<T>(&mut self, engine: &Handle, work: impl FnOnce(EngineState) -> T) -> Result<T, Failure> {
        let (copier, copying) = engine.read(|state| Ok(timed(|| state.copier()))).await?;
        let (result, working) = timed(|| tokio::task::block_in_place(|| work(copier())));
        self.0 = self.0.max(Instant::now()) + (copying + working) * CHARGE;
        Ok(result)
    }
}

fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let began = Instant::now();
    (work(), began.elapsed())
}

#[derive(Clone)]
struct Kept {
    forecast: Arc<Forecast>,
    /// It knows nothing of this job and later ones.
    next_id: JobId,
    version: (u64, u64),
    at: Instant,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    Patient,
    /// Makes do with the last forecast where the next is slow to come.
    AtHand,
}

#[derive(Default)]
struct Estimates {
    ration: Arc<Mutex<Ration>>,
    kept: watch::Sender<Option<Kept>>,
}

pub struct Forecasts {
    engine: Handle,
    estimates: Arc<Estimates>,
    /// When each user who has just had an old forecast may have it again.
    next_turns: std::sync::Mutex<BTreeMap<String, Instant>>,
    submissions: Mutex<Ration>,
    edits: Mutex<Ration>,
}

impl Estimates {
    /// `ration` is its own.
    async fn renew(&self, ration: &mut Ration, engine: &Handle) -> Result<Kept, Failure> {
        let version = *engine.versions.borrow();
        let rest = ration.rest(CREDIT[0]);
        if !rest.is_zero() {
            tokio::time::sleep(rest).await;
        }
        let made = ration.spend(engine, |state| {
            let forecaster = Forecaster::new(&state.scheduler, state.now);
            let forecast = forecaster.forecast(&forecaster.waiting(), Some(BUDGET)).into();
            Kept { forecast, next_id: state.scheduler.cell().next_id(), version, at: Instant::now() }
        });
        made.await.inspect(|kept| _ = self.kept.send_replace(Some(kept.clone())))
    }
}

impl Forecasts {
    pub fn new(engine: Handle) -> Forecasts {
        let (estimates, next_turns, submissions, edits) = Default::default();
        Forecasts { engine, estimates, next_turns, submissions, edits }
    }

    async fn pace(&self, user: &str) {
        let turn = {
            let (mut turns, now) = (allot_executor::lock(&self.next_turns), Instant::now());
            turns.retain(|_, at| *at > now);
            let turn = turns.get(user).map(|&at| at.min(now + PAUSE));
            turns.insert(user.to_owned(), turn.unwrap_or(now) + PAUSE);
            turn
        };
        if let Some(turn) = turn {
            tokio::time::sleep_until(turn.into()).await;
        }
    }

    async fn latest(&self, user: &str) -> Result<Kept, Failure> {
        let last = self.estimates.kept.borrow().clone();
        let mut ration = tokio::select! {
            ration = self.estimates.ration.clone().lock_owned() => ration,
            Some(last) = async { tokio::time::sleep(BRIEFLY).await; last } => return Ok(last),
        };
        let (rest, version) = (ration.rest(CREDIT[0]), *self.engine.versions.borrow());
        let kept = self.estimates.kept.borrow().clone();
        if let Some(kept) = kept.filter(|it| rest > SHORT_REST || it.version == version && it.at.elapsed() < FRESH) {
            drop(ration);
            if rest > SHORT_REST {
                self.pace(user).await;
            }
            return Ok(kept);
        }
        // On a task of its own, so that it is kept even if its caller has not waited.
        let (estimates, engine) = (self.estimates.clone(), self.engine.clone());
        tokio::spawn(async move { estimates.renew(&mut ration, &engine).await }).await.map_err(|_| Failure::Stopping)?
    }

    async fn kept(&self, user: &str, freshness: Freshness) -> Result<Option<Kept>, Failure> {
        if freshness == Freshness::Patient {
            return self.latest(user).await.map(Some);
        }
        let fresh = tokio::time::timeout(SHORT_REST, self.latest(user)).await.ok().transpose()?;
        Ok(fresh.or_else(|| self.estimates.kept.borrow().clone()))
    }

    /// With the moment at which it was cut short, if it was.
    pub async fn course_of(&self, user: &str, queue: QueueId) -> Result<(Vec<Prospect>, Option<Timestamp>), Failure> {
        let Some(Kept { forecast, .. }) = self.kept(user, Freshness::AtHand).await? else {
            return Ok((Vec::new(), None));
        };
        let mut course = Vec::from_iter(forecast.likely.course.iter().filter_map(|(at, queues)| {
            let it = queues.get(queue.index())?;
            Some(Prospect { at: timestamp(*at), gpus_used: it.gpu as f64 / WHOLE as f64, jobs_waiting: it.waiting })
        }));
        course.dedup_by_key(|it| (it.gpus_used, it.jobs_waiting));
        Ok((course, forecast.likely.horizon.map(timestamp)))
    }

    /// Adds when those that wait should start.
    pub async fn add_to(&self, user: &str, statuses: &mut [JobStatus], freshness: Freshness) -> Result<(), Failure> {
        let waits = |status: &JobStatus| status.facts.is(State::Pending) && !status.hidden;
        if !statuses.iter().any(waits) {
            return Ok(());
        }
        let is_blind = self.engine.executor.unavailable().is_some();
        let Some(Kept { forecast, next_id, .. }) = (if is_blind { None } else { self.kept(user, freshness).await? })
        else {
            let unknown = estimate::unknown(match is_blind {
                true => "nothing is placed while the cluster cannot be seen",
                false => "the first forecast is being made",
            });
            statuses.iter_mut().filter(|status| waits(status)).for_each(|status| status.start = unknown.clone());
            return Ok(());
        };
        let now = allot_executor::now();
        for status in statuses.iter_mut().filter(|status| waits(status)) {
            let own: JobId = status.facts.id.parse()?;
            let members = forecast.likely.starts.iter().filter(|(id, _)| id.root() == own);
            let first = status.array.as_ref().and_then(|_| members.min_by_key(|(id, start)| (start.at, **id)));
            let id = first.map_or(own, |(id, _)| *id);
            let since = status
                .attempts
                .last()
                .and_then(|last| last.ended_at)
                .map_or(Time(0), |at| Time(at.as_millisecond() as u64));
            if own >= next_id || since > forecast.made_at {
                status.start = estimate::unknown("it is newer than the last forecast; ask again in some seconds");
                continue;
            }
            status.start = estimate::of(&forecast, id, status.facts.reason.as_ref(), now);
            status.estimated_victims = estimate::victims(forecast.likely.starts.get(&id));
        }
        Ok(())
    }

    /// Dry runs take turns.
    async fn try_out<T>(
        &self,
        ration: &Mutex<Ration>,
        work: impl FnOnce(EngineState) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let rested = async {
            let ration = ration.lock().await;
            tokio::time::sleep(ration.rest(CREDIT[1])).await;
            ration
        };
        let mut ration = tokio::time::timeout(LONGEST_WAIT, rested).await.map_err(|_| Failure::Overloaded)?;
        ration.spend(&self.engine, work).await?
    }
}
