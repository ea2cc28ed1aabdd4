//! A framework's tasks, and the updates that it has yet to acknowledge. Each task's updates are sent one at a time, in
//! order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use allot_core::{Span, Time};

use super::status::{Phase, Status};

const FIRST_RESEND_DELAY: Span = Span::secs(10);
const MAX_RESEND_DELAY: Span = Span::secs(600);

struct Task {
    latest: Status,
    unacknowledged: VecDeque<Status>,
    /// When the first unacknowledged update is to be sent, and how long to wait before sending it again.
    next_send: (Time, Span),
}

/// The tasks of one framework. A task is forgotten once its end has been acknowledged.
#[derive(Default)]
pub struct Tasks {
    by_id: BTreeMap<String, Task>,
    send_queue: BTreeSet<(Time, String)>,
}

impl Tasks {
    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    pub fn latest(&self, id: &str) -> Option<&Status> {
        self.by_id.get(id).map(|task| &task.latest)
    }

    pub fn all(&self) -> impl Iterator<Item = &Status> {
        self.by_id.values().map(|task| &task.latest)
    }

    pub fn next_send_time(&self) -> Option<Time> {
        self.send_queue.first().map(|(at, _)| *at)
    }

    fn schedule(&mut self, id: &str, next_send: (Time, Span)) {
        let Some(task) = self.by_id.get_mut(id) else { return };
        let (old_time, _) = std::mem::replace(&mut task.next_send, next_send);
        self.send_queue.remove(&(old_time, id.to_owned()));
        if !task.unacknowledged.is_empty() {
            self.send_queue.insert((next_send.0, id.to_owned()));
        }
    }

    /// Records a task's status, unless it is no later in phase than the last one.
    pub fn record(&mut self, status: Status) {
        if self.latest(&status.task).is_some_and(|latest| latest.phase >= status.phase) {
            return;
        }
        let id = status.task.clone();
        let at_once = (Time(0), FIRST_RESEND_DELAY);
        let new = || Task { latest: status.clone(), unacknowledged: VecDeque::new(), next_send: at_once };
        let task = self.by_id.entry(id.clone()).or_insert_with(new);
        if status.phase >= Phase::Running {
            task.unacknowledged.push_back(status.clone());
        }
        task.latest = status;
        if task.unacknowledged.len() == 1 {
            self.schedule(&id, at_once);
        }
    }

    /// Returns the task's end, if that is what was acknowledged.
    pub fn acknowledge(&mut self, id: &str, uuid: &str) -> Option<Status> {
        let status = self.by_id.get_mut(id)?.unacknowledged.pop_front_if(|first| first.uuid() == uuid)?;
        self.schedule(id, (Time(0), FIRST_RESEND_DELAY));
        if status.phase.is_end() { self.by_id.remove(id).map(|task| task.latest) } else { None }
    }

    /// Makes every task's first unacknowledged update due at once, for a new stream.
    pub fn send_all_again(&mut self) {
        for (_, id) in std::mem::take(&mut self.send_queue) {
            self.schedule(&id, (Time(0), FIRST_RESEND_DELAY));
        }
    }

    /// Returns an update that is due, and schedules its resend after a delay that doubles each time.
    pub fn next_due(&mut self, now: Time) -> Option<&Status> {
        let (_, id) = self.send_queue.first().filter(|(at, _)| *at <= now)?.clone();
        let (_, delay) = self.by_id[&id].next_send;
        self.schedule(&id, (now + delay, (delay + delay).min(MAX_RESEND_DELAY)));
        self.by_id[&id].unacknowledged.front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn updates_go_one_at_a_time_and_again_ever_less_often_until_acknowledged() {
        let mut tasks = Tasks::default();
        let status = |phase| Status::jobless("t", phase, "", "", Time(0));
        for phase in [Phase::Staging, Phase::Running, Phase::Running, Phase::Finished] {
            tasks.record(status(phase));
        }
        let mut is_sent =
            |second: &u64| tasks.next_due(Time(second * 1000)).is_some_and(|update| update.phase == Phase::Running);
        assert_eq!(Vec::from_iter((0..2000).filter(&mut is_sent)), [0, 10, 30, 70, 150, 310, 630, 1230, 1830]);

        let [running, finished] = [Phase::Running, Phase::Finished].map(|phase| status(phase).uuid());
        assert!(tasks.acknowledge("t", &finished).is_none() && tasks.acknowledge("t", &running).is_none());
        assert!(tasks.next_due(Time(2_000_000)).is_some_and(|update| update.phase == Phase::Finished));
        assert!(tasks.acknowledge("t", &finished).is_some());
        assert_eq!((tasks.count(), tasks.next_send_time()), (0, None));
    }
}
