//! The clocks, and a server's term as leader: for how long it may act, and the tasks that end with it.

use std::sync::{Mutex, MutexGuard, OnceLock};

use allot_core::Time;
use nix::time::ClockId;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub fn now() -> Time {
    Time(std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64))
}

/// Since this machine started. Nobody can set it, and it goes on while the machine is suspended.
pub fn uptime() -> Time {
    let elapsed = ClockId::CLOCK_BOOTTIME.now().expect("Linux has this clock");
    Time(std::time::Duration::from(elapsed).as_millis() as u64)
}

/// The wall clock, and when by it this machine started. The second changes only when the clock is stepped.
pub fn now_and_boot_time() -> (Time, i64) {
    loop {
        let (before, wall, after) = (uptime(), now(), uptime());
        if after.0 - before.0 < 10 {
            return (wall, wall.0 as i64 - after.0 as i64);
        }
    }
}

/// The wall clock, less any steps forward since the first call. What is deleted for its age goes by this.
pub fn cautious_now() -> Time {
    static FIRST_BOOT_TIME: OnceLock<i64> = OnceLock::new();
    let (wall, boot_time) = now_and_boot_time();
    wall.shifted((FIRST_BOOT_TIME.get_or_init(|| boot_time) - boot_time).min(0))
}

/// Differs after each start of this machine.
pub fn boot_id() -> std::io::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics while it holds this lock")
}

#[derive(Clone)]
pub struct Term {
    /// By [`uptime`].
    until: watch::Sender<Time>,
    over: CancellationToken,
}

impl Term {
    pub fn until(moment: Time) -> Term {
        Term { until: watch::Sender::new(moment), over: CancellationToken::new() }
    }

    pub fn extend(&self, moment: Time) {
        self.until.send_replace(moment);
    }

    pub fn has_lapsed(&self) -> bool {
        *self.until.borrow() <= uptime() && !self.over.is_cancelled()
    }

    /// Waits until the lease is in force, and returns when it runs out. Call it before each act on a worker.
    pub async fn in_force(&self) -> Time {
        *self.until.subscribe().wait_for(|&until| uptime() < until).await.expect("the sender is our own")
    }

    pub fn end(&self) {
        self.extend(Time(0));
        self.over.cancel();
    }

    pub async fn ended(&self) {
        self.over.cancelled().await;
    }

    /// Runs a task for no longer than the term lasts.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.over.clone().run_until_cancelled_owned(Box::pin(task)));
    }
}
