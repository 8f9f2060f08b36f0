//! A map by block name that finds the blocks of an RDD, a broadcast or a shuffle without a scan.

use std::hash::{BuildHasher, Hash};

use foldhash::HashMap;
use foldhash::fast::RandomState;
use smallvec::SmallVec;

use super::{BlockId, BlockSelector};

/// With rows spread over this many maps, none takes long or much memory to grow, shrink or list.
pub(crate) const SHARDS: usize = 256;

/// Its maps shrink as blocks go, or the memory of a million small blocks would stay spent.
pub(crate) struct BlockTable<V> {
    shards: Box<[HashMap<BlockId, Row<V>>]>,
    sharding: RandomState,
    families: HashMap<BlockSelector, SmallVec<[BlockId; 1]>>,
}

struct Row<V> {
    value: V,
    /// Where the block is listed in its family, if it has one.
    position: u32,
}

impl<V> Default for BlockTable<V> {
    fn default() -> Self {
        let shards = (0..SHARDS).map(|_| HashMap::default()).collect();
        Self { shards, sharding: RandomState::default(), families: HashMap::default() }
    }
}

impl<V> BlockTable<V> {
    pub fn get(&self, id: &BlockId) -> Option<&V> {
        self.shards[self.shard_of(id)].get(id).map(|row| &row.value)
    }

    pub fn get_mut(&mut self, id: &BlockId) -> Option<&mut V> {
        self.row_mut(id).map(|row| &mut row.value)
    }

    pub fn get_or_insert_with(&mut self, id: &BlockId, make: impl FnOnce() -> V) -> &mut V {
        let shard = self.shard_of(id);
        let new_row = || {
            let position = BlockSelector::family_of(id).map_or(0, |family| {
                let members = self.families.entry(family).or_default();
                members.push(id.clone());
                members.len() as u32 - 1
            });
            Row { value: make(), position }
        };
        &mut self.shards[shard].entry(id.clone()).or_insert_with(new_row).value
    }

    pub fn remove(&mut self, id: &BlockId) -> Option<V> {
        let shard = &mut self.shards[self.shard_of(id)];
        let Row { value, position } = shard.remove(id)?;
        shrink_if_sparse(shard);
        if let Some(family) = BlockSelector::family_of(id) {
            self.leave_family(&family, position);
        }
        Some(value)
    }

    /// One of the [`SHARDS`] parts of the table. A block never moves between them.
    pub fn shard(&self, shard: usize) -> impl Iterator<Item = (&BlockId, &V)> {
        self.shards[shard].iter().map(|(id, row)| (id, &row.value))
    }

    pub fn select<'a>(
        &'a self,
        selector: &'a BlockSelector,
    ) -> impl Iterator<Item = (&'a BlockId, &'a V)> {
        let scanned = if let BlockSelector::Prefix(_) = selector { 0..SHARDS } else { 0..0 };
        let found =
            scanned.flat_map(|shard| self.shard(shard)).filter(|(id, _)| selector.matches(id));
        self.candidates(selector).iter().filter_map(|id| Some((id, self.get(id)?))).chain(found)
    }

    /// The names that `selector` may match, unless it is a prefix. A removal moves only the last of them, to a lower
    /// position, so a walk from the end misses none however the table changes between its steps.
    pub fn candidates<'a>(&'a self, selector: &'a BlockSelector) -> &'a [BlockId] {
        match selector {
            BlockSelector::Block(id) => std::slice::from_ref(id),
            family => self.families.get(family).map_or(&[], |members| members),
        }
    }

    fn shard_of(&self, id: &BlockId) -> usize {
        self.sharding.hash_one(id) as usize % SHARDS
    }

    fn row_mut(&mut self, id: &BlockId) -> Option<&mut Row<V>> {
        self.shards[self.shard_of(id)].get_mut(id)
    }

    fn leave_family(&mut self, family: &BlockSelector, position: u32) {
        let Some(members) = self.families.get_mut(family) else { return };
        members.swap_remove(position as usize);
        let moved = members.get(position as usize).cloned();
        if members.is_empty() {
            self.families.remove(family);
            shrink_if_sparse(&mut self.families);
        } else if members.len() < members.capacity() / 4 {
            members.shrink_to_fit();
        }
        if let Some(row) = moved.and_then(|id| self.row_mut(&id)) {
            row.position = position;
        }
    }
}

pub(crate) fn shrink_if_sparse<K: Eq + Hash, V>(map: &mut HashMap<K, V>) {
    if map.capacity() > 32 && map.len() < map.capacity() / 4 {
        map.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn a_selection_is_what_a_scan_would_find_and_nothing_stays_behind() {
        let mut table = BlockTable::default();
        let mut model = BTreeMap::new();
        let mut random = fastrand::Rng::with_seed(1);
        for step in 0..20_000 {
            let (family, member) = (random.u32(..3), random.u32(..12));
            let ids = [
                BlockId::rdd(family, member),
                BlockId::shuffle(family, member, 0),
                BlockId::broadcast_piece(family.into(), member),
                BlockId::task_result(member.into()),
            ];
            let id = random.choice(ids).unwrap();
            if random.bool() {
                let expected = *model.entry(id.clone()).or_insert(step);
                assert_eq!(*table.get_or_insert_with(&id, || step), expected);
            } else {
                assert_eq!(table.remove(&id), model.remove(&id));
            }
            let selector = BlockSelector::family_of(&id).unwrap_or(id.into());
            let mut selected: Vec<_> = table.select(&selector).collect();
            selected.sort();
            assert!(selected.into_iter().eq(model.iter().filter(|(id, _)| selector.matches(id))));
        }
        assert!(model.keys().all(|id| table.remove(id).is_some()));
        assert!(
            (0..SHARDS).all(|shard| table.shard(shard).next().is_none())
                && table.families.is_empty()
        );
    }
}
