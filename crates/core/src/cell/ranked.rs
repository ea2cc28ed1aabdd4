//! A sorted set that can say quickly how many items come before one.

const CHUNK: usize = 512;

#[derive(Clone, Debug)]
pub struct Ranked<T> {
    /// Each sorted, none empty.
    chunks: Vec<Vec<T>>,
}

impl<T> Default for Ranked<T> {
    fn default() -> Self {
        Ranked { chunks: Vec::new() }
    }
}

impl<T: PartialEq> PartialEq for Ranked<T> {
    fn eq(&self, other: &Self) -> bool {
        self.chunks.iter().flatten().eq(other.chunks.iter().flatten())
    }
}

impl<T: Ord> Ranked<T> {
    /// The chunk where an item is or belongs, and its place there.
    fn locate(&self, item: &T) -> Option<(usize, Result<usize, usize>)> {
        let chunk = self.chunks.partition_point(|chunk| chunk[0] <= *item).saturating_sub(1);
        Some((chunk, self.chunks.get(chunk)?.binary_search(item)))
    }

    pub fn insert(&mut self, item: T) {
        match self.locate(&item) {
            None => self.chunks.push(vec![item]),
            Some((_, Ok(_))) => {}
            Some((chunk, Err(at))) => {
                self.chunks[chunk].insert(at, item);
                if self.chunks[chunk].len() == CHUNK {
                    let upper = self.chunks[chunk].split_off(CHUNK / 2);
                    self.chunks.insert(chunk + 1, upper);
                }
            }
        }
    }

    pub fn remove(&mut self, item: &T) {
        if let Some((chunk, Ok(at))) = self.locate(item) {
            self.chunks[chunk].remove(at);
            if self.chunks[chunk].is_empty() {
                self.chunks.remove(chunk);
            }
        }
    }

    pub fn count_before(&self, item: &T) -> usize {
        let Some((chunk, Ok(at) | Err(at))) = self.locate(item) else { return 0 };
        self.chunks[..chunk].iter().map(Vec::len).sum::<usize>() + at
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub fn count(&self) -> usize {
        self.chunks.iter().map(Vec::len).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_hold_across_chunks() {
        let mut set = Ranked::default();
        (0..5000).for_each(|n| set.insert(n * 7919 % 5000));
        (0..5000).filter(|n| n % 2 == 1 || *n < 1000).for_each(|n| set.remove(&n));
        assert_eq!(set.count(), 2000);
        assert_eq!([0, 1000, 1001, 4998, 9000].map(|n| set.count_before(&n)), [0, 0, 1, 1999, 2000]);
    }
}
