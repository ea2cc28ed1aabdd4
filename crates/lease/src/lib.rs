//! The wall clock, and a server's term as leader: for how long it may act, and the tasks that end with it.

use std::sync::{Mutex, MutexGuard};

use allot_core::Time;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub fn now() -> Time {
    Time(std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64))
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics while it holds this lock")
}

#[derive(Clone)]
pub struct Term {
    /// On the wall clock, which goes on while a machine is suspended.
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
        *self.until.borrow() <= now() && !self.over.is_cancelled()
    }

    /// Waits until the lease is in force, and returns when it runs out. Call it before each act on a worker.
    pub async fn in_force(&self) -> Time {
        *self.until.subscribe().wait_for(|&until| now() < until).await.expect("the sender is our own")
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
