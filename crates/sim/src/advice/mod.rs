//! Advice: single changes to a cluster are each simulated on its projected demand, and the best are kept.

mod changes;
mod demand;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_api::cluster::EventEntry;
use allot_api::parse;
use allot_core::layout::{Charge, Layout, ResourceTime};
use allot_core::{Refusal, Span};
use serde::Serialize;

pub use self::changes::Change;
pub use self::demand::Demand;
use crate::{Scenario, Simulation};

const BILLED_FOR: Span = Span::secs(30 * 86_400);
const MAX_CHANGES: usize = 5;
/// Two mean waits count as different once they differ by both this fraction and this many seconds.
const NOTICEABLE: (f64, f64) = (0.05, 1.0);

/// The results of simulating the cluster with one change, or with none. Waits are in seconds.
#[derive(Clone, Serialize)]
pub struct Effect {
    pub mean_wait: f64,
    pub p99_wait: f64,
    pub preemptions: usize,
    /// The number of jobs that are refused, expire or never end.
    pub unserved: usize,
    /// The cost of 30 days, by currency.
    pub bill: BTreeMap<String, f64>,
    /// The mean wait of each workspace.
    pub mean_waits: BTreeMap<String, f64>,
}

/// A recommended change and its simulated effect.
#[derive(Serialize)]
pub struct Suggestion {
    pub change: String,
    /// A cluster file for `allot apply`.
    pub file: String,
    #[serde(flatten)]
    pub effect: Effect,
}

/// The projected demand, and the changes that would serve it best.
#[derive(Serialize)]
pub struct Advice {
    pub demand: Vec<Demand>,
    pub unchanged: Effect,
    pub tried: usize,
    /// The suggestions, best first. Each was simulated without the others.
    pub changes: Vec<Suggestion>,
}

/// Holds the projected workload and the candidate changes to simulate on it.
pub struct Adviser {
    scenario: Scenario,
    demand: Vec<Demand>,
    pub changes: Vec<Change>,
}

fn bill(layout: &Layout) -> BTreeMap<String, f64> {
    let mut charges: BTreeMap<String, Charge> = BTreeMap::new();
    for (id, price) in layout.allocations().filter_map(|(id, row)| Some((id, row.price.as_ref()?))) {
        let work = ResourceTime::of(layout.billed_size(id), BILLED_FOR);
        charges.entry(price.currency.clone()).or_default().add_work(price, work);
    }
    charges.into_iter().map(|(currency, charge)| (currency, charge.millionths() as f64 / 1e6)).collect()
}

impl Effect {
    fn waits_longer_than(&self, other: &Effect) -> bool {
        self.mean_wait - other.mean_wait >= (NOTICEABLE.0 * self.mean_wait).max(NOTICEABLE.1)
    }

    /// Returns the fraction of the mean wait, or else of the bill, that this saves over `old`, if it is an improvement.
    fn gain_over(&self, old: &Effect) -> Option<f64> {
        let [ours, theirs] = [self, old].map(|effect| effect.bill.values().sum::<f64>());
        let saving = (ours < theirs && !self.waits_longer_than(old)).then(|| 1.0 - ours / theirs);
        let speedup = old.waits_longer_than(self).then(|| 1.0 - self.mean_wait / old.mean_wait);
        speedup.or(saving).filter(|_| self.unserved <= old.unserved)
    }
}

impl Adviser {
    /// Projects the demand of `past`, whose jobs must name their allocations, and lists the candidate changes.
    pub fn new(past: Scenario) -> Result<Adviser, Refusal> {
        let layout = Simulation::new(&past)?.scheduler().cell().layout().clone();
        let demand = Demand::of(&past.workload, &layout);
        let workload = Arc::new(Demand::project(&demand, &past.workload, &layout));
        Ok(Adviser {
            changes: changes::worth_trying(&layout, &demand),
            scenario: Scenario { workload, ..past },
            demand,
        })
    }

    /// Simulates the projected workload with `change`, if any. Returns `None` if the scheduler refuses the change.
    pub fn simulate(&self, change: Option<&Change>) -> Result<Option<Effect>, Refusal> {
        let mut scenario = self.scenario.clone();
        if let Some(change) = change {
            let apply = Some(Box::new(parse::yaml(&change.file, "a change")?));
            scenario.cluster.events.push(EventEntry { apply, ..EventEntry::default() });
        }
        let mut simulation = Simulation::new(&scenario)?;
        simulation.run_to(allot_core::Time(0));
        if !simulation.warnings.is_empty() {
            return Ok(None);
        }
        simulation.run(|_, _| {});
        let summary = simulation.summary();
        Ok(Some(Effect {
            mean_wait: summary.mean_wait,
            p99_wait: summary.p99_wait,
            preemptions: summary.preemptions,
            unserved: summary.refused + summary.expired + summary.unfinished,
            bill: bill(simulation.scheduler().cell().layout()),
            mean_waits: summary.by_workspace.iter().map(|part| (part.name.clone(), part.figures.mean_wait)).collect(),
        }))
    }

    /// Picks the best changes. `effects` holds the result of each of `self.changes`, in order.
    pub fn conclude(self, unchanged: Effect, effects: Vec<Option<Effect>>) -> Advice {
        let tried: Vec<_> =
            self.changes.into_iter().zip(effects).filter_map(|(change, effect)| Some((change, effect?))).collect();
        let count = tried.len();
        let mut gains: Vec<_> = tried
            .into_iter()
            .filter_map(|(change, effect)| Some((effect.gain_over(&unchanged)?, (change, effect))))
            .collect();
        gains.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut subjects = BTreeSet::new();
        let best =
            gains.into_iter().map(|(_, trial)| trial).filter(|(change, _)| subjects.insert(change.subject.clone()));
        let suggest =
            |(change, effect): (Change, Effect)| Suggestion { change: change.description, file: change.file, effect };
        Advice { changes: best.take(MAX_CHANGES).map(suggest).collect(), demand: self.demand, unchanged, tried: count }
    }
}
