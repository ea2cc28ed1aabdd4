//! A cache for policies that score each class by itself. It keeps the best few classes for each kind of worker, and
//! scores only the classes that have appeared since. A choice then costs the same on a cluster of any size.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::Question;
use crate::NodeId;
use crate::index::{Class, Serial};
use crate::resources::Demand;

/// A class's score and free room. The lowest is best, so equal scores go to the node that `pack` would take.
type Key = (i64, (u64, u64, u64));

/// With no more classes than this, scoring them all is quicker.
const FEW_CLASSES: usize = 16;
/// A list holds one in this many classes, so that refilling it costs amortized constant time for each class it yields.
const ONE_IN: usize = 32;
const LISTS_KEPT: usize = 1024;

struct Shortlist {
    /// Every fitting class before `next` with a key up to `cutoff`, and some that have emptied.
    best: BTreeSet<(Key, Serial)>,
    cutoff: Option<Key>,
    next: Serial,
}

impl Shortlist {
    fn of(mut scored: Vec<(Key, Serial)>, length: usize, next: Serial) -> Shortlist {
        let cutoff = (scored.len() > length).then(|| scored.select_nth_unstable(length).1.0);
        scored.retain(|&(key, _)| cutoff.is_none_or(|cutoff| key <= cutoff));
        Shortlist { best: scored.into_iter().collect(), cutoff, next }
    }
}

/// One shortlist for each demand. It must be dropped when the scores change.
#[derive(Default)]
pub(super) struct Shortlists(FxHashMap<Demand, Shortlist>);

impl Shortlists {
    /// Returns the allowed node with the lowest score. Only classes that fit are scored.
    pub fn best(&mut self, question: Question, score: impl Fn(&Class) -> i64) -> Option<NodeId> {
        let Question { rooms, demand, .. } = question;
        let scored = |(serial, class): (Serial, &Class)| ((score(class), class.free()), serial);
        let score_all = || rooms.fitting(demand).map(scored);
        let full_scan = || {
            let first = |(key, serial)| Some((key, rooms.nodes_of(serial, question.allowed).next()?));
            score_all().filter_map(first).min().map(|(_, node)| node)
        };
        if rooms.class_count() <= FEW_CLASSES {
            return full_scan();
        }
        if self.0.len() == LISTS_KEPT {
            self.0.clear();
        }
        let length = rooms.class_count() / ONE_IN + 2;
        let next = rooms.next_serial();
        let fresh = || Shortlist::of(score_all().collect(), length, next);
        let list = self.0.entry(demand.clone()).or_insert_with(fresh);

        let newcomers = rooms.classes_since(list.next).filter(|(_, class)| class.takes(demand)).map(scored);
        list.best.extend(newcomers.filter(|&(key, _)| list.cutoff.is_none_or(|cutoff| key <= cutoff)));
        list.next = next;
        let has_nodes = |&(_, serial): &(Key, Serial)| rooms.class(serial).is_some();
        while list.best.first().is_some_and(|first| !has_nodes(first)) {
            list.best.pop_first();
        }
        if list.best.is_empty() && list.cutoff.is_some() {
            *list = fresh();
        } else if list.best.len() > 4 * length {
            let shorter = Shortlist::of(list.best.iter().copied().filter(has_nodes).collect(), length, next);
            *list = Shortlist { cutoff: shorter.cutoff.or(list.cutoff), ..shorter };
        }
        let best = question.first_of_the_best(list.best.iter().copied().filter(has_nodes));
        best.map(|(_, node)| node).or_else(|| list.cutoff.and_then(|_| full_scan()))
    }
}
