//! Keeps one copy of values that many objects have in common.

use std::{collections::HashSet, hash::Hash, sync::Arc};

/// Below this many values, a sweep would free too little.
const FIRST_SWEEP: usize = 256;

/// Values that nobody else holds are dropped whenever the pool has doubled.
pub struct Pool<T: ?Sized> {
    values: HashSet<Arc<T>>,
    sweep_at: usize,
}

impl<T: ?Sized> Default for Pool<T> {
    fn default() -> Self {
        Self { values: HashSet::new(), sweep_at: FIRST_SWEEP }
    }
}

impl<T: ?Sized + Eq + Hash> Pool<T> {
    pub fn share(&mut self, value: impl Into<Arc<T>>) -> Arc<T> {
        let value = value.into();
        if let Some(known) = self.values.get(&value) {
            return Arc::clone(known);
        }
        if self.values.len() >= self.sweep_at {
            self.values.retain(|value| Arc::strong_count(value) > 1);
            self.sweep_at = FIRST_SWEEP.max(2 * self.values.len());
        }
        self.values.insert(Arc::clone(&value));
        value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_in_use_stays_shared_while_unused_ones_are_dropped() {
        let mut pool = Pool::<u32>::default();
        let kept = pool.share(0);
        for value in 1..10_000 {
            pool.share(value);
        }
        assert!(Arc::ptr_eq(&kept, &pool.share(0)));
        assert!(pool.values.len() <= FIRST_SWEEP);
    }
}
