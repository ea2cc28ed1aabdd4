//! The history of each allocation's and queue's figures. Each snapshot holds until the next, and is averaged into steps
//! of three lengths.

use std::collections::BTreeMap;
use std::str::FromStr;

use allot_api::overview::{Figures, Point, Series};
use allot_api::status::timestamp;
use allot_core::refusal::keyword;
use allot_core::{AllocationId, QueueId, Refusal, Span, Time};
use allot_store::Means;

use super::ClusterSnapshot;
use crate::engine::Failure;

/// A longer gap between snapshots means that the server was stopped or the machine asleep, so the gap is left empty.
const MAX_GAP: Span = Span::secs(360);
const MEASURED: [&str; 2] = ["cpus_measured", "memory_measured_bytes"];

/// A resolution of the history: how long each step is, and how long steps are kept.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tier {
    step: Span,
    length: Span,
}

const TIERS: [(&str, Tier); 3] = [
    ("hour", Tier { step: Span::secs(15), length: Span::secs(3600) }),
    ("day", Tier { step: Span::secs(300), length: Span::secs(86_400) }),
    ("month", Tier { step: Span::secs(7200), length: Span::secs(31 * 86_400) }),
];

impl FromStr for Tier {
    type Err = Refusal;
    fn from_str(word: &str) -> Result<Tier, Refusal> {
        keyword("range", word, &TIERS)
    }
}

impl Tier {
    fn start_of(self, at: Time) -> Time {
        Time(at.0 - at.0 % self.step.0)
    }

    fn oldest(self, now: Time) -> Time {
        self.start_of(Time(now.0.saturating_sub(self.length.0)))
    }
}

/// What a series describes.
#[derive(Clone, Copy)]
pub enum Subject {
    Allocation(AllocationId),
    Queue(QueueId),
}

impl Subject {
    fn key(self) -> String {
        match self {
            Subject::Allocation(id) => format!("a{}", id.0),
            Subject::Queue(id) => format!("q{}", id.0),
        }
    }
}

type Stored = BTreeMap<String, f64>;

fn parse(means: &Means) -> serde_json::Result<Figures> {
    serde_json::from_str::<Stored>(&means.figures).map(|stored| Figures::by_name(|name| stored.get(name).copied()))
}

/// The running means of one subject during one step.
#[derive(Default)]
struct Bucket {
    covered: Span,
    /// Each figure's mean, and for how long the figure was known.
    means: BTreeMap<&'static str, (f64, Span)>,
}

impl Bucket {
    fn add(&mut self, figures: &Figures, time: Span) {
        self.covered = self.covered + time;
        for (name, value) in figures.each().filter_map(|(name, _, value)| Some((name, value?))) {
            let (mean, known) = self.means.entry(name).or_default();
            *known = *known + time;
            *mean += (value - *mean) * (time.0 as f64 / known.0.max(1) as f64);
        }
    }

    fn stored(&self, subject: &str, start: Time) -> Means {
        // If jobs ran and none was measured, the only readings are the zeros from idle time, which would mislead.
        let was_any = |name| self.means.get(name).is_some_and(|(mean, _)| *mean > 0.0);
        let is_unmeasured = was_any("workers") && !was_any("workers_measured");
        let known = self.means.iter().filter(|(name, _)| !(is_unmeasured && MEASURED.contains(name)));
        let rounded = known.map(|(&name, (mean, _))| (name.to_owned(), (mean * 1e3).round() / 1e3));
        let figures = serde_json::to_string(&Stored::from_iter(rounded)).expect("numbers always serialise");
        Means { subject: subject.to_owned(), start, covered: self.covered, figures }
    }
}

pub struct History {
    store: allot_store::Series,
    last: Option<(Time, Vec<(String, Figures)>)>,
    /// The steps that are under way or not yet stored, by their start and subject.
    open: BTreeMap<Tier, BTreeMap<(Time, String), Bucket>>,
}

impl History {
    pub fn new(store: allot_store::Series) -> History {
        History { store, last: None, open: BTreeMap::new() }
    }

    /// Loads the steps that an earlier server began.
    async fn resume(&mut self, now: Time) -> Result<(), Failure> {
        for (_, tier) in TIERS {
            let open = self.open.entry(tier).insert_entry(BTreeMap::new()).into_mut();
            for means in self.store.since(tier.step, tier.start_of(now), None).await? {
                let figures = parse(&means)?;
                open.entry((means.start, means.subject)).or_default().add(&figures, means.covered);
            }
        }
        Ok(())
    }

    /// Credits the previous snapshot with the time since it was taken, and stores the steps that are due.
    pub async fn record(&mut self, snapshot: &ClusterSnapshot) -> Result<(), Failure> {
        let now = snapshot.at;
        let layout = &snapshot.layout;
        match &self.last {
            Some((then, _)) if now < *then && *then - now <= MAX_GAP => return Ok(()),
            Some(_) => {}
            None => self.resume(now).await?,
        }
        let allocations =
            layout.allocations().map(|(id, _)| (Subject::Allocation(id), snapshot.allocations[id.index()]));
        let queues = layout.queues().map(|(id, _)| (Subject::Queue(id), snapshot.queues[id.index()]));
        let present = allocations.chain(queues).map(|(subject, figures)| (subject.key(), figures)).collect();
        let Some((then, previous)) = self.last.replace((now, present)).filter(|(then, _)| *then < now) else {
            return Ok(());
        };
        for (tier, open) in self.open.iter_mut().filter(|_| now - then <= MAX_GAP) {
            for start in (tier.start_of(then).0..now.0).step_by(tier.step.0 as usize).map(Time) {
                let time = now.min(start + tier.step) - then.max(start);
                for (subject, figures) in &previous {
                    open.entry((start, subject.clone())).or_default().add(figures, time);
                }
            }
        }
        // A long step is stored as it ends and at each end of the next shorter one, which bounds what a crash loses.
        let shorter = [TIERS[0].1, TIERS[0].1, TIERS[1].1];
        for ((tier, open), flush_tier) in self.open.iter_mut().zip(shorter) {
            if flush_tier.start_of(then) != flush_tier.start_of(now) {
                open.retain(|(start, _), _| *start >= tier.oldest(now));
                let all = open.iter().map(|((start, subject), bucket)| bucket.stored(subject, *start)).collect();
                self.store.store(tier.step, all, tier.oldest(now.min(allot_executor::cautious_now()))).await?;
                open.retain(|(start, _), _| *start >= tier.start_of(now));
            }
        }
        Ok(())
    }

    pub async fn series(&self, subject: Subject, tier: Tier) -> Result<Series, Failure> {
        let key = subject.key();
        let to = allot_executor::now();
        let stored = self.store.since(tier.step, tier.oldest(to), Some(&key)).await?;
        let open = self.open.get(&tier).into_iter().flatten().filter(|((_, subject), _)| *subject == key);
        let all = stored.into_iter().chain(open.map(|((start, _), bucket)| bucket.stored(&key, *start)));
        let point = |means: Means| {
            Ok(Point { start: timestamp(means.start), covered: means.covered.as_secs_f64(), figures: parse(&means)? })
        };
        let points = BTreeMap::from_iter(all.map(|means| (means.start, means))).into_values().map(point);
        Ok(Series {
            from: timestamp(Time(to.0.saturating_sub(tier.length.0))),
            to: timestamp(to),
            step: tier.step.as_secs_f64(),
            points: points.collect::<serde_json::Result<_>>()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_does_not_make_the_use_of_unmeasured_jobs_zero() {
        let mut bucket = Bucket::default();
        let used = |bucket: &Bucket| parse(&bucket.stored("a0", Time(0))).unwrap().memory_measured_bytes;
        bucket.add(&Figures { memory_measured_bytes: Some(0.0), ..Figures::default() }, Span(1));
        assert_eq!(used(&bucket), Some(0.0));
        bucket.add(&Figures { workers: 1.0, ..Figures::default() }, Span(100));
        assert_eq!(used(&bucket), None);
    }
}
