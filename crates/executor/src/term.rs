//! A server's term as leader: for how long it may act, and the tasks that end with it.

use allot_core::Time;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::uptime;

/// A shared handle to one term of leadership.
#[derive(Clone)]
pub struct Term {
    /// The [`uptime`] at which the leader's lease expires.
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

    /// Whether the lease has expired although the term has not been ended.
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
