//! Noticing that the wall clock has been stepped, while a server ran or between two on one machine.

use allot_core::{Span, Time};
use allot_executor::Clock;
use allot_store::Store;
use serde::{Deserialize, Serialize};

use super::EngineState;
use crate::access::registry::{SESSION_LIFE, Session, Token};

const SETTING: &str = "clock";
/// The smallest clock step that is corrected for, in milliseconds. A smaller step is waited out.
const SMALLEST_STEP: u64 = 500;
/// The clocks of two machines may differ by so much without either being wrong.
const SKEW: Span = Span::secs(60);

/// The setting of the wall clock that the timestamps in the live state are based on.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ClockBase {
    boot_id: String,
    /// The wall-clock time at which that boot began, under this setting.
    boot_time: i64,
    #[serde(skip)]
    is_stored: bool,
}

impl ClockBase {
    pub async fn load(store: &mut Store) -> allot_store::Result<Option<ClockBase>> {
        Ok(store.setting(SETTING).await?.and_then(|text| serde_json::from_str(&text).ok()))
    }

    /// Returns the stored base if this machine has not rebooted since, and otherwise a new one.
    pub fn resume(stored: Option<ClockBase>, last_commit: Time, clock: &dyn Clock) -> ClockBase {
        let boot_id = allot_executor::boot_id().unwrap_or_default();
        if let Some(stored) = stored.filter(|stored| stored.boot_id == boot_id) {
            return ClockBase { is_stored: true, ..stored };
        }
        // Across boots only a step back can be told from time that has passed.
        let (now, boot_time) = clock.now_and_boot_time();
        let ahead = if last_commit - now > SKEW { last_commit - now } else { Span::ZERO };
        ClockBase { boot_id, boot_time: boot_time.saturating_add_unsigned(ahead.0), is_stored: false }
    }
}

impl EngineState {
    /// Sets `now`, and returns whether the clock has been stepped since the last time.
    pub(super) fn tick(&mut self) -> bool {
        let (now, boot_time) = self.clock.now_and_boot_time();
        let step = Some(boot_time - self.clock_base.boot_time).filter(|step| step.unsigned_abs() >= SMALLEST_STEP);
        self.now = if step.is_some() { now } else { self.now.max(now) };
        if let Some(step) = step {
            tracing::warn!("the clock was {}; running jobs keep their time", stepped(step));
            self.clock_base.boot_time = boot_time;
            self.clock_base.is_stored = false;
            self.last_clock_step = Some(step);
            self.scheduler.follow_clock(now, step);
            self.correct_credentials(now, step);
        }
        if !std::mem::replace(&mut self.clock_base.is_stored, true) {
            self.store_setting(SETTING, serde_json::to_string(&self.clock_base).expect("a clock always serialises"));
        }
        step.is_some()
    }

    /// Corrects the tokens and sessions that were made while the clock was ahead, which would otherwise last too long.
    fn correct_credentials(&mut self, now: Time, step: i64) {
        let registry = self.registry.clone();
        for (id, token) in registry.tokens.iter().filter(|(_, token)| token.created > now) {
            let created = token.created.shifted(step);
            let expires = token.expires.map(|at| at.shifted(step));
            self.put(id, Some(Token { created, expires, ..token.clone() }));
        }
        let latest = now + SESSION_LIFE;
        for (id, session) in registry.sessions.iter().filter(|(_, session)| session.expires > latest) {
            self.put(id, Some(Session { expires: latest, ..session.clone() }));
        }
    }
}

/// Describes a clock step, such as `stepped back by 5m`.
pub fn stepped(step: i64) -> String {
    let length = allot_core::units::duration(Span(step.unsigned_abs()).as_secs_f64().ceil());
    format!("stepped {} by {length}", if step < 0 { "back" } else { "forward" })
}
