//! Telling pods why they wait, at a bounded rate and only when there is news.

use std::collections::BTreeSet;

use allot_core::{Refusal, RefusalKind, Scheduler, Span, Time};
use rustc_hash::FxHashMap;

use super::outsiders::Outsiders;
use crate::cache::Cache;
use crate::executor::KubeState;
use crate::facts::{Key, Pod};
use crate::notices::{self, EventReason};

/// Most pods are placed sooner than this, and need no telling.
const FIRST_AFTER: Span = Span(500);
const LOOK_EVERY: Span = Span::secs(3);
/// A place in line changes all the time, so the same code is told again only after this long. Events expire in an hour.
const REPEAT_AFTER: Span = Span::secs(600);
const BETWEEN_ROUNDS: Span = Span(200);
const PODS_PER_ROUND: usize = 20;

#[derive(Default)]
pub struct Reasons {
    due: BTreeSet<(Time, Key)>,
    /// For each pod in `due`: its UID, the gist of what it was last told, and when.
    told: FxHashMap<Key, (String, String, Time)>,
    next_round: Time,
}

impl Reasons {
    pub fn due(&self) -> Option<Time> {
        self.due.first().map(|(at, _)| self.next_round.max(*at))
    }

    pub fn watch(&mut self, pod: &Pod, now: Time) {
        if !self.told.contains_key(&pod.key) {
            self.told.insert(pod.key.clone(), Default::default());
            self.due.insert((now + FIRST_AFTER, pod.key.clone()));
        }
    }

    pub fn tell(&mut self, shared: &KubeState, cache: &Cache, scheduler: &Scheduler, outsiders: &Outsiders, now: Time) {
        if now < self.next_round {
            return;
        }
        self.next_round = now + BETWEEN_ROUNDS;
        let is_backed_up = notices::KEPT - shared.notices.capacity() > notices::KEPT / 2;
        let mut left = if is_backed_up || shared.client.is_busy() { 0 } else { PODS_PER_ROUND };
        while left > 0 && self.due.first().is_some_and(|(at, _)| *at <= now) {
            let Some((_, key)) = self.due.pop_first() else { break };
            let (told, pod) = (self.told.remove(&key), cache.pods.get(&key).filter(|pod| pod.awaits_a_node()));
            let Some((pod, mut told)) = pod.zip(told) else { continue };
            left -= 1;
            let in_line = outsiders.worker_of(pod).and_then(|(job, _)| Some((job, scheduler.explain(job, now)?)));
            let news = match (in_line, outsiders.held_up.get(&key).and_then(|holdup| holdup.refusal.as_ref())) {
                (Some((job, reason)), _) => {
                    let lacks_room = ["queue_full", "fragmented", "never_fits", "nodes_down"].contains(&reason.code);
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
                && ((&told.0, &told.1) != (&pod.uid, &reason) || now - told.2 >= REPEAT_AFTER)
            {
                shared.tell(pod, EventReason::Waiting { lacks_room }, &message);
                told = (pod.uid.clone(), reason, now);
            }
            self.told.insert(key.clone(), told);
            self.due.insert((now + LOOK_EVERY, key));
        }
    }
}
