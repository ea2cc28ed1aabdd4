//! Forecasts, which run on a copy of the cell and are limited to a small part of the machine's time.

mod edits;
mod estimate;
mod submission;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allot_api::overview::{Interruption, Prospect, Timeline};
use allot_api::status::{JobStatus, timestamp};
use allot_core::job::State;
use allot_core::units::WHOLE;
use allot_core::{JobId, QueueId, Time};
use allot_sim::forecast::{Forecast, Forecaster};
use tokio::sync::{Mutex, watch};

use crate::engine::{EngineState, Failure, Handle, Version};

/// The time allowed for the simulations of one forecast. Copying the cell comes on top.
const BUDGET: Duration = Duration::from_millis(800);
/// Work is followed by a pause, so that it takes only one part in this many of the time.
const CHARGE_FACTOR: u32 = 25;
/// The charge that estimates may run up before they have to pause.
const ESTIMATE_CREDIT: Duration = Duration::from_secs(2);
/// The charge that dry runs may run up before they have to pause.
const DRY_RUN_CREDIT: Duration = Duration::from_secs(20);
/// A request waits this long for a pause to end, and otherwise gets the last forecast.
const SHORT_DELAY: Duration = Duration::from_millis(100);
/// A user gets an old forecast no more often than this, since a client that asks in a loop costs the engine an
/// explanation each time.
const STALE_REPLY_INTERVAL: Duration = Duration::from_millis(40);
/// A request waits this long for a forecast that another request has started.
const IN_FLIGHT_WAIT: Duration = Duration::from_millis(15);
/// A dry run that has not started within this time is told to try again.
const DRY_RUN_TIMEOUT: Duration = Duration::from_secs(25);
/// A forecast is reused for this long at most, since running jobs change it even while the cell stays the same.
const MAX_FORECAST_AGE: Duration = Duration::from_secs(1);

/// A forecast of more jobs than this is not waited for in a list.
const FEW_JOBS: usize = 200;
/// A list gives no estimates rather than older ones.
const MAX_LISTED_AGE: Duration = Duration::from_secs(60);

/// Limits the time spent on forecasts. It holds the moment at which all charges so far are paid off.
struct Throttle(Instant);

impl Default for Throttle {
    fn default() -> Throttle {
        Throttle(Instant::now())
    }
}

impl Throttle {
    /// Returns how long to wait before more work may start.
    fn delay(&self, credit: Duration) -> Duration {
        self.0.saturating_duration_since(Instant::now() + credit)
    }

    /// Runs `work` on a copy of the engine's state. Once begun, the work is charged even if its caller has gone.
    async fn spend<T>(&mut self, engine: &Handle, work: impl FnOnce(EngineState) -> T) -> Result<T, Failure> {
        let (copier, copying) = engine.read(|state| Ok(timed(|| state.copier()))).await?;
        let (result, working) = timed(|| tokio::task::block_in_place(|| work(copier())));
        self.0 = self.0.max(Instant::now()) + (copying + working) * CHARGE_FACTOR;
        Ok(result)
    }
}

fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let began = Instant::now();
    (work(), began.elapsed())
}

#[derive(Clone)]
struct CachedForecast {
    forecast: Arc<Forecast>,
    /// The forecast knows nothing of this job and later ones.
    next_id: JobId,
    version: Version,
    at: Instant,
}

/// How long a request waits for an up-to-date forecast.
#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    /// Waits for a new forecast if one is due.
    Fresh,
    /// Uses the last forecast if the next is slow to come.
    Cached,
    /// Waits only where there are so few jobs that a forecast takes no time to speak of.
    Prompt,
}

#[derive(Default)]
struct Estimates {
    throttle: Arc<Mutex<Throttle>>,
    cached: watch::Sender<Option<CachedForecast>>,
}

/// The service that estimates start times, and does dry runs of submissions and edits.
pub struct Forecasts {
    engine: Handle,
    estimates: Arc<Estimates>,
    /// When each user who has just had an old forecast may have it again.
    next_allowed: std::sync::Mutex<BTreeMap<String, Instant>>,
    submissions: Mutex<Throttle>,
    edits: Mutex<Throttle>,
}

impl Estimates {
    /// Makes a new forecast and caches it. `throttle` is `self.throttle`, which the caller has locked.
    async fn renew(&self, throttle: &mut Throttle, engine: &Handle) -> Result<CachedForecast, Failure> {
        let version = *engine.versions.borrow();
        let delay = throttle.delay(ESTIMATE_CREDIT);
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        let made = throttle.spend(engine, |state| {
            let forecaster = Forecaster::new(&state.scheduler, state.now).following_victims();
            let forecast = forecaster.forecast(&forecaster.waiting(), Some(BUDGET)).into();
            CachedForecast { forecast, next_id: state.scheduler.cell().next_id(), version, at: Instant::now() }
        });
        made.await.inspect(|cached| _ = self.cached.send_replace(Some(cached.clone())))
    }
}

impl Forecasts {
    pub fn new(engine: Handle) -> Forecasts {
        let (estimates, next_allowed, submissions, edits) = Default::default();
        Forecasts { engine, estimates, next_allowed, submissions, edits }
    }

    /// Delays a user who asks for an old forecast too often.
    async fn pace(&self, user: &str) {
        let wait_until = {
            let mut next_allowed = allot_executor::lock(&self.next_allowed);
            let now = Instant::now();
            next_allowed.retain(|_, at| *at > now);
            let wait_until = next_allowed.get(user).map(|&at| at.min(now + STALE_REPLY_INTERVAL));
            next_allowed.insert(user.to_owned(), wait_until.unwrap_or(now) + STALE_REPLY_INTERVAL);
            wait_until
        };
        if let Some(wait_until) = wait_until {
            tokio::time::sleep_until(wait_until.into()).await;
        }
    }

    async fn latest(&self, user: &str) -> Result<CachedForecast, Failure> {
        let last = self.estimates.cached.borrow().clone();
        let mut throttle = tokio::select! {
            throttle = self.estimates.throttle.clone().lock_owned() => throttle,
            Some(last) = async { tokio::time::sleep(IN_FLIGHT_WAIT).await; last } => return Ok(last),
        };
        let delay = throttle.delay(ESTIMATE_CREDIT);
        let version = *self.engine.versions.borrow();
        let cached = self.estimates.cached.borrow().clone();
        if let Some(cached) = cached
            .filter(|cached| delay > SHORT_DELAY || cached.version == version && cached.at.elapsed() < MAX_FORECAST_AGE)
        {
            drop(throttle);
            if delay > SHORT_DELAY {
                self.pace(user).await;
            }
            return Ok(cached);
        }
        // The forecast runs on a task of its own, so that it is cached even if its caller stops waiting.
        let estimates = self.estimates.clone();
        let engine = self.engine.clone();
        tokio::spawn(async move { estimates.renew(&mut throttle, &engine).await })
            .await
            .map_err(|_| Failure::Stopping)?
    }

    async fn forecast_for(&self, user: &str, freshness: Freshness) -> Result<Option<CachedForecast>, Failure> {
        let has_many_jobs = async || self.engine.read(|state| Ok(state.scheduler.cell().jobs().len() > FEW_JOBS)).await;
        let (longest_wait, max_age) = match freshness {
            Freshness::Cached => (SHORT_DELAY, Duration::MAX),
            Freshness::Prompt if has_many_jobs().await? => (Duration::ZERO, MAX_LISTED_AGE),
            Freshness::Prompt | Freshness::Fresh => return self.latest(user).await.map(Some),
        };
        let fresh = tokio::time::timeout(longest_wait, self.latest(user)).await.ok().transpose()?;
        Ok(fresh.or_else(|| self.estimates.cached.borrow().clone().filter(|last| last.at.elapsed() <= max_age)))
    }

    /// Returns the part of a queue's timeline that is forecast, with the evictions of these jobs.
    pub async fn queue_forecast(&self, user: &str, queue: QueueId, jobs: &[JobId]) -> Result<Timeline, Failure> {
        let Some(CachedForecast { forecast, .. }) = self.forecast_for(user, Freshness::Cached).await? else {
            return Ok(Timeline::default());
        };
        let interruptions = jobs.iter().filter_map(|id| {
            let evicted_at = timestamp(*forecast.likely.evictions.get(id)?);
            let restarts_at = forecast.likely.restarts.get(id).copied().map(timestamp);
            Some(Interruption { job: id.to_string(), evicted_at, restarts_at })
        });
        let mut course: Vec<_> = forecast
            .likely
            .course
            .iter()
            .filter_map(|(at, queues)| {
                let usage = queues.get(queue.index())?;
                Some(Prospect {
                    at: timestamp(*at),
                    gpus_used: usage.gpu as f64 / WHOLE as f64,
                    jobs_waiting: usage.waiting,
                })
            })
            .collect();
        course.dedup_by_key(|point| (point.gpus_used, point.jobs_waiting));
        let horizon = forecast.likely.horizon.map(timestamp);
        Ok(Timeline { forecast: course, horizon, interruptions: interruptions.collect(), ..Timeline::default() })
    }

    /// Adds an estimated start to the statuses of pending jobs.
    pub async fn add_estimates(
        &self,
        user: &str,
        statuses: &mut [JobStatus],
        freshness: Freshness,
    ) -> Result<(), Failure> {
        let waits = |status: &JobStatus| status.facts.is(State::Pending) && !status.hidden;
        if !statuses.iter().any(waits) {
            return Ok(());
        }
        let is_unavailable = self.engine.executor.unavailable().is_some();
        let Some(CachedForecast { forecast, next_id, .. }) =
            (if is_unavailable { None } else { self.forecast_for(user, freshness).await? })
        else {
            let unknown = estimate::unknown(if is_unavailable {
                "nothing is placed while the cluster cannot be seen"
            } else {
                "a forecast is being made; ask again in some seconds"
            });
            for status in statuses.iter_mut().filter(|status| waits(status)) {
                status.start = unknown.clone();
            }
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

    /// Runs a dry run on a copy of the state. Dry runs that share a throttle run one at a time.
    async fn run_on_copy<T>(
        &self,
        throttle: &Mutex<Throttle>,
        work: impl FnOnce(EngineState) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let ready = async {
            let throttle = throttle.lock().await;
            tokio::time::sleep(throttle.delay(DRY_RUN_CREDIT)).await;
            throttle
        };
        let mut throttle = tokio::time::timeout(DRY_RUN_TIMEOUT, ready).await.map_err(|_| Failure::Overloaded)?;
        throttle.spend(&self.engine, work).await?
    }
}
