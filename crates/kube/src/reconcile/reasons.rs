//! Telling pods why they wait, at a bounded rate and only when there is news.

use std::collections::BTreeSet;

use allot_core::{Refusal, RefusalKind, Scheduler, Span, Time};
use rustc_hash::FxHashMap;

use super::external::ExternalPods;
use crate::cache::Cache;
use crate::executor::KubeState;
use crate::facts::{Key, Pod};
use crate::notices::{self, EventReason};

/// The delay before a pod's first event. Most pods are placed sooner, and need none.
const FIRST_AFTER: Span = Span(500);
const CHECK_INTERVAL: Span = Span::secs(3);
/// A queue position changes all the time, so the same reason code is repeated only after this long. Events expire in an
/// hour.
const REPEAT_AFTER: Span = Span::secs(600);
const BETWEEN_ROUNDS: Span = Span(200);
const PODS_PER_ROUND: usize = 20;

/// Schedules the events that tell external pods why they wait.
#[derive(Default)]
pub struct Reasons {
    due: BTreeSet<(Time, Key)>,
    /// The last event of each pod in `due`: the pod's UID, the event's reason, and its time.
    last_event: FxHashMap<Key, (String, String, Time)>,
    next_round: Time,
}

impl Reasons {
    pub fn due(&self) -> Option<Time> {
        self.due.first().map(|(at, _)| self.next_round.max(*at))
    }

    pub fn watch(&mut self, pod: &Pod, now: Time) {
        if !self.last_event.contains_key(&pod.key) {
            self.last_event.insert(pod.key.clone(), Default::default());
            self.due.insert((now + FIRST_AFTER, pod.key.clone()));
        }
    }

    pub fn publish(
        &mut self,
        shared: &KubeState,
        cache: &Cache,
        scheduler: &Scheduler,
        external_pods: &ExternalPods,
        now: Time,
    ) {
        if now < self.next_round {
            return;
        }
        self.next_round = now + BETWEEN_ROUNDS;
        let is_backed_up = notices::QUEUE_CAPACITY - shared.notices.capacity() > notices::QUEUE_CAPACITY / 2;
        let mut left = if is_backed_up || shared.client.is_busy() { 0 } else { PODS_PER_ROUND };
        let mut explain = scheduler.explainer(now);
        while left > 0 && self.due.first().is_some_and(|(at, _)| *at <= now) {
            let Some((_, key)) = self.due.pop_first() else { break };
            let last_event = self.last_event.remove(&key);
            let pod = cache.pods.get(&key).filter(|pod| pod.awaits_a_node());
            let Some((pod, mut last_event)) = pod.zip(last_event) else { continue };
            left -= 1;
            let queued = external_pods.worker_of(pod).and_then(|(job, _)| Some((job, explain(job)?)));
            let news = match (queued, external_pods.blocked.get(&key).and_then(|blocked| blocked.refusal.as_ref())) {
                (Some((job, reason)), _) => {
                    // Where its allocation can grow, placeholders ask for the nodes.
                    let lacks_room = ["queue_full", "fragmented", "never_fits", "nodes_down"].contains(&reason.code)
                        && !scheduler.cell().may_grow_for(&scheduler.cell()[job]);
                    Some((
                        format!("{job} {}", reason.code),
                        lacks_room,
                        format!("job {job} waits ({}): {}", reason.code, reason.message),
                    ))
                }
                (None, Some(Refusal { kind, message, .. })) => {
                    Some((message.clone(), *kind == RefusalKind::NeverFits, message.clone()))
                }
                (None, None) => None,
            };
            if let Some((reason, lacks_room, message)) = news
                && ((&last_event.0, &last_event.1) != (&pod.uid, &reason) || now - last_event.2 >= REPEAT_AFTER)
            {
                shared.post_event(pod, EventReason::Waiting { lacks_room }, &message);
                last_event = (pod.uid.clone(), reason, now);
            }
            self.last_event.insert(key.clone(), last_event);
            self.due.insert((now + CHECK_INTERVAL, key));
        }
    }
}
