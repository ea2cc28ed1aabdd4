//! Waiting jobs in key order. The set can say quickly how many come before a job, and which is the first with a short
//! enough time limit.

use std::collections::VecDeque;

use crate::Span;
use crate::job::QueueKey;

const CHUNK: usize = 256;

#[derive(Clone, Debug)]
struct Chunk {
    /// Each job's key and time limit. The list is sorted, and never empty.
    jobs: VecDeque<(QueueKey, Span)>,
    shortest: Span,
}

impl Chunk {
    fn of(jobs: VecDeque<(QueueKey, Span)>) -> Chunk {
        Chunk { shortest: shortest(&jobs), jobs }
    }
}

fn shortest(jobs: &VecDeque<(QueueKey, Span)>) -> Span {
    jobs.iter().map(|&(_, limit)| limit).min().unwrap_or(Span::FOREVER)
}

#[derive(Clone, Debug, Default)]
pub struct Ranked {
    chunks: VecDeque<Chunk>,
    count: usize,
}

impl PartialEq for Ranked {
    fn eq(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|set| set.chunks.iter().flat_map(|chunk| &chunk.jobs));
        ours.eq(theirs)
    }
}

impl Ranked {
    /// Returns the chunk where a key is or belongs, and its index there.
    fn locate(&self, queue_key: QueueKey) -> Option<(usize, Result<usize, usize>)> {
        // Jobs mostly join at the back and leave from the front.
        let chunk = match self.chunks.len() {
            0 => return None,
            chunks if self.chunks[chunks - 1].jobs[0].0 <= queue_key => chunks - 1,
            _ if self.chunks[0].jobs.back().is_some_and(|last| queue_key <= last.0) => 0,
            _ => self.chunks.partition_point(|chunk| chunk.jobs[0].0 <= queue_key).saturating_sub(1),
        };
        Some((chunk, self.chunks[chunk].jobs.binary_search_by_key(&queue_key, |job| job.0)))
    }

    pub fn include(&mut self, queue_key: QueueKey, limit: Span, present: bool) {
        match (self.locate(queue_key), present) {
            (None, true) => self.chunks.push_back(Chunk::of([(queue_key, limit)].into())),
            (Some((number, Err(at))), true) => {
                let chunk = &mut self.chunks[number];
                chunk.jobs.insert(at, (queue_key, limit));
                chunk.shortest = chunk.shortest.min(limit);
                if chunk.jobs.len() == CHUNK {
                    let upper = Chunk::of(chunk.jobs.split_off(CHUNK / 2));
                    chunk.jobs.shrink_to_fit();
                    chunk.shortest = shortest(&chunk.jobs);
                    self.chunks.insert(number + 1, upper);
                }
            }
            (Some((number, Ok(at))), false) => {
                let chunk = &mut self.chunks[number];
                chunk.jobs.remove(at);
                if chunk.jobs.is_empty() {
                    self.chunks.remove(number);
                } else if limit == chunk.shortest && !chunk.jobs.iter().any(|job| job.1 == limit) {
                    chunk.shortest = shortest(&chunk.jobs);
                }
            }
            _ => return,
        }
        self.count = if present { self.count + 1 } else { self.count - 1 };
    }

    /// The first job, or the first whose time limit is below a bound.
    pub fn first(&self, below: Option<Span>) -> Option<QueueKey> {
        let is_short = |limit: Span| below.is_none_or(|bound| limit < bound);
        let chunk = self.chunks.iter().find(|chunk| is_short(chunk.shortest))?;
        chunk.jobs.iter().find(|job| is_short(job.1)).map(|job| job.0)
    }

    /// Returns the shortest time limit.
    pub fn shortest(&self) -> Span {
        self.chunks.iter().map(|chunk| chunk.shortest).min().unwrap_or(Span::FOREVER)
    }

    pub fn keys(&self) -> impl Iterator<Item = QueueKey> {
        self.chunks.iter().flat_map(|chunk| &chunk.jobs).map(|job| job.0)
    }

    pub fn count_before(&self, queue_key: QueueKey) -> usize {
        let Some((chunk, Ok(at) | Err(at))) = self.locate(queue_key) else { return 0 };
        self.chunks.range(..chunk).map(|chunk| chunk.jobs.len()).sum::<usize>() + at
    }

    pub fn count(&self) -> usize {
        self.count
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::{JobId, Priority};

    #[test]
    fn it_answers_as_a_plain_scan_does() {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let mut set = Ranked::default();
        let mut plain = BTreeMap::new();
        for step in 0..12_000 {
            let [id, other] = [(); 2].map(|()| rng.random_range(0..2000));
            let [queue_key, asked] = [id, other].map(|id| QueueKey {
                priority: Reverse(Priority::Medium),
                key: 0,
                place: JobId(id),
                job: JobId(id),
            });
            let limit = Span(id * 7919 % 1000);
            let present = rng.random_range(0..12_000) > step;
            set.include(queue_key, limit, present);
            if present {
                plain.insert(queue_key, limit);
            } else {
                plain.remove(&queue_key);
            }

            let bound = Span(rng.random_range(0..30));
            assert_eq!(set.first(Some(bound)), plain.iter().find(|job| *job.1 < bound).map(|job| *job.0));
            assert_eq!(set.first(None), plain.keys().next().copied());
            assert_eq!((set.count_before(asked), set.count()), (plain.range(..asked).count(), plain.len()));
        }
    }
}
