//! The jobs that one word names, so that a request can change many members of an array.

use std::fmt;
use std::str::FromStr;

use allot_core::scheduler::ArraySpec;
use allot_core::{JobId, Refusal};

use crate::value::Array;

/// More runs of indices than this would make a path too long for a proxy.
const MOST_RUNS: usize = 200;

/// A job or a whole array, as `47`, or some of an array's members, as `47_5-9` or `47_[1,5-9]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Selection {
    pub id: JobId,
    /// The indices, in order. The array need not have them all.
    pub indices: Option<Vec<u32>>,
}

impl Selection {
    /// Returns few selections that name just these jobs, in the same order.
    pub fn covering(ids: &[JobId]) -> Vec<Selection> {
        let mut selections = Vec::new();
        for related in ids.chunk_by(|a, b| a.root() == b.root() && a.array_index().is_some() && a < b) {
            if let [id] = related {
                selections.push(Selection::from(*id));
                continue;
            }
            let indices = Vec::from_iter(related.iter().filter_map(|id| id.array_index()));
            let runs = Vec::from_iter(indices.chunk_by(|a, b| a + 1 == *b));
            let id = related[0].root();
            selections.extend(runs.chunks(MOST_RUNS).map(|runs| Selection { id, indices: Some(runs.concat()) }));
        }
        selections
    }

    pub fn ids(&self) -> Vec<JobId> {
        match &self.indices {
            Some(indices) => indices.iter().map(|&index| self.id.member(index)).collect(),
            None => vec![self.id],
        }
    }
}

impl From<JobId> for Selection {
    fn from(id: JobId) -> Selection {
        Selection { id, indices: None }
    }
}

impl FromStr for Selection {
    type Err = Refusal;

    fn from_str(word: &str) -> Result<Selection, Refusal> {
        let Some((array, members)) = word.split_once('_').filter(|(_, members)| members.contains(['-', ',', '[']))
        else {
            return word.parse::<JobId>().map(Selection::from);
        };
        let Array(members) = members.trim_matches(['[', ']']).parse()?;
        Ok(Selection { id: array.parse()?, indices: Some(members.indices) })
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.indices.clone() {
            Some(indices) => write!(f, "{}_[{}]", self.id, Array(ArraySpec { indices, limit: None })),
            None => self.id.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words_for(ids: &[JobId]) -> Vec<String> {
        let words = Vec::from_iter(Selection::covering(ids).iter().map(Selection::to_string));
        assert_eq!(Vec::from_iter(words.iter().flat_map(|word| word.parse::<Selection>().unwrap().ids())), ids);
        words
    }

    #[test]
    fn members_that_follow_one_another_share_a_word_that_names_no_other_job() {
        let ids = Vec::from_iter("3 4 4_0 4_1 4_2 4_7 4_5 5_6 5_7".split(' ').map(|id| id.parse().unwrap()));
        assert_eq!(words_for(&ids), ["3", "4", "4_[0-2,7]", "4_5", "5_[6-7]"]);
        let array = JobId::from_serial(9);
        assert_eq!(words_for(&Vec::from_iter((0..100_000).map(|index| array.member(index)))), ["9_[0-99999]"]);
        let sparse = words_for(&Vec::from_iter((0..=2 * MOST_RUNS as u32).map(|index| array.member(2 * index))));
        assert_eq!((sparse.len(), &*sparse[2]), (3, "9_[800]"));
    }
}
