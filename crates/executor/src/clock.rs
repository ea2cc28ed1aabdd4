//! The wall clock, and the clocks that detect when it is stepped.

use std::sync::OnceLock;
use std::time::Duration;

use allot_core::Time;
use futures_util::future::BoxFuture;
use nix::time::ClockId;

/// The engine takes all its time from here, so that a simulation can supply it.
pub trait Clock: Send + Sync {
    /// Returns the same as the function [`now_and_boot_time`].
    fn now_and_boot_time(&self) -> (Time, i64);

    fn sleep(&self, length: Duration) -> BoxFuture<'static, ()>;

    fn now(&self) -> Time {
        self.now_and_boot_time().0
    }
}

/// The machine's real clock.
pub struct SystemClock;

impl Clock for SystemClock {
    fn now_and_boot_time(&self) -> (Time, i64) {
        now_and_boot_time()
    }

    fn sleep(&self, length: Duration) -> BoxFuture<'static, ()> {
        Box::pin(tokio::time::sleep(length))
    }
}

/// Returns the wall-clock time.
pub fn now() -> Time {
    Time(std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64))
}

/// Returns the time since this machine booted. Nobody can set it, and it advances while the machine is suspended.
pub fn uptime() -> Time {
    let elapsed = ClockId::CLOCK_BOOTTIME.now().expect("Linux has this clock");
    Time(Duration::from(elapsed).as_millis() as u64)
}

/// Returns the wall-clock time, and the machine's boot time by that clock. The boot time changes only when the clock is
/// stepped.
pub fn now_and_boot_time() -> (Time, i64) {
    loop {
        let (before, wall, after) = (uptime(), now(), uptime());
        if after.0 - before.0 < 10 {
            return (wall, wall.0 as i64 - after.0 as i64);
        }
    }
}

/// Returns the wall-clock time, less any forward steps since the first call. Deletion by age uses this clock.
pub fn cautious_now() -> Time {
    static FIRST_BOOT_TIME: OnceLock<i64> = OnceLock::new();
    let (wall, boot_time) = now_and_boot_time();
    wall.shifted((FIRST_BOOT_TIME.get_or_init(|| boot_time) - boot_time).min(0))
}

/// Returns an id that changes each time this machine boots.
pub fn boot_id() -> std::io::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}
