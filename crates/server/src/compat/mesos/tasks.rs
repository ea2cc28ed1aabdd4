//! A framework's tasks, and the updates that it has yet to acknowledge. Each task's go one at a time, in order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use allot_core::{Span, Time};

use super::status::{Phase, Status};

const FIRST_PAUSE: Span = Span::secs(10);
const LONGEST_PAUSE: Span = Span::secs(600);

struct Task {
    latest: Status,
    unacknowledged: VecDeque<Status>,
    /// When the first of them is to be sent, and the pause after that.
    sending: (Time, Span),
}

/// A task is forgotten once its end has been acknowledged.
#[derive(Default)]
pub struct Tasks {
    by_id: BTreeMap<String, Task>,
    sendings: BTreeSet<(Time, String)>,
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

    pub fn next_sending(&self) -> Option<Time> {
        self.sendings.first().map(|(at, _)| *at)
    }

    fn schedule(&mut self, id: &str, sending: (Time, Span)) {
        let Some(task) = self.by_id.get_mut(id) else { return };
        self.sendings.remove(&(std::mem::replace(&mut task.sending, sending).0, id.to_owned()));
        self.sendings.extend(task.unacknowledged.front().map(|_| (sending.0, id.to_owned())));
    }

    /// A status that is no step forward is passed over.
    pub fn note(&mut self, status: Status) {
        if self.latest(&status.task).is_some_and(|latest| latest.phase >= status.phase) {
            return;
        }
        let (id, at_once) = (status.task.clone(), (Time(0), FIRST_PAUSE));
        let new = || Task { latest: status.clone(), unacknowledged: VecDeque::new(), sending: at_once };
        let task = self.by_id.entry(id.clone()).or_insert_with(new);
        task.unacknowledged.extend((status.phase >= Phase::Running).then(|| status.clone()));
        task.latest = status;
        if task.unacknowledged.len() == 1 {
            self.schedule(&id, at_once);
        }
    }

    /// Returns the task's end, if that is what was acknowledged.
    pub fn acknowledge(&mut self, id: &str, uuid: &str) -> Option<Status> {
        let status = self.by_id.get_mut(id)?.unacknowledged.pop_front_if(|first| first.uuid() == uuid)?;
        self.schedule(id, (Time(0), FIRST_PAUSE));
        status.phase.is_end().then(|| self.by_id.remove(id))?.map(|task| task.latest)
    }

    /// For a new stream.
    pub fn send_all_again(&mut self) {
        for (_, id) in std::mem::take(&mut self.sendings) {
            self.schedule(&id, (Time(0), FIRST_PAUSE));
        }
    }

    pub fn next_due(&mut self, now: Time) -> Option<&Status> {
        let (_, id) = self.sendings.first().filter(|(at, _)| *at <= now)?.clone();
        let (_, pause) = self.by_id[&id].sending;
        self.schedule(&id, (now + pause, (pause + pause).min(LONGEST_PAUSE)));
        self.by_id[&id].unacknowledged.front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn updates_go_one_at_a_time_and_again_ever_less_often_until_acknowledged() {
        let (mut tasks, status) = (Tasks::default(), |phase| Status::jobless("t", phase, "", "", Time(0)));
        [Phase::Staging, Phase::Running, Phase::Running, Phase::Finished]
            .into_iter()
            .for_each(|it| tasks.note(status(it)));
        let mut is_sent =
            |second: &u64| tasks.next_due(Time(second * 1000)).is_some_and(|it| it.phase == Phase::Running);
        assert_eq!(Vec::from_iter((0..2000).filter(&mut is_sent)), [0, 10, 30, 70, 150, 310, 630, 1230, 1830]);

        let [running, finished] = [Phase::Running, Phase::Finished].map(|phase| status(phase).uuid());
        assert!(tasks.acknowledge("t", &finished).is_none() && tasks.acknowledge("t", &running).is_none());
        assert!(tasks.next_due(Time(2_000_000)).is_some_and(|it| it.phase == Phase::Finished));
        assert!(tasks.acknowledge("t", &finished).is_some());
        assert_eq!((tasks.count(), tasks.next_sending()), (0, None));
    }
}
