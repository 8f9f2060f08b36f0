//! Connections in a slab, under keys that are not reused.

use slab::Slab;

const INDEX_BITS: u32 = 22;

/// Names a connection in events, timers and commands, all of which can outlive it.
/// From the lowest bit: the direction, the slot, and a serial number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::net) struct Key(pub usize);

impl Key {
    pub fn is_sending(self) -> bool {
        self.0 & 1 == 1
    }

    fn index(self) -> usize {
        (self.0 >> 1) & ((1 << INDEX_BITS) - 1)
    }
}

pub(super) struct Table<T> {
    slots: Slab<(Key, T)>,
    direction: usize,
    serial: usize,
}

impl<T> Table<T> {
    pub fn for_sending() -> Self {
        Self { direction: 1, ..Self::for_receiving() }
    }

    pub fn for_receiving() -> Self {
        Self { slots: Slab::new(), direction: 0, serial: 0 }
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// The key of the next insertion, or `None` if there are `limit` connections already.
    pub fn next_key(&self, limit: usize) -> Option<Key> {
        let index = self.slots.vacant_key();
        let has_room = self.len() < limit.min((1 << INDEX_BITS) - 1);
        has_room.then_some(Key(((self.serial << INDEX_BITS | index) << 1) | self.direction))
    }

    pub fn insert(&mut self, key: Key, connection: T) {
        let index = self.slots.insert((key, connection));
        debug_assert_eq!(index, key.index());
        self.serial = self.serial.wrapping_add(1);
    }

    pub fn get(&self, key: Key) -> Option<&T> {
        self.slots
            .get(key.index())
            .filter(|(held, _)| *held == key)
            .map(|(_, connection)| connection)
    }

    pub fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        self.slots
            .get_mut(key.index())
            .filter(|(held, _)| *held == key)
            .map(|(_, connection)| connection)
    }

    pub fn remove(&mut self, key: Key) -> Option<T> {
        self.get(key)?;
        Some(self.slots.remove(key.index()).1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, &T)> {
        self.slots.iter().map(|(_, (key, connection))| (*key, connection))
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().map(|(_, (_, connection))| connection)
    }

    pub fn keys(&self) -> Vec<Key> {
        self.iter().map(|(key, _)| key).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_does_not_find_the_next_connection_in_its_slot() {
        let mut table = Table::for_sending();
        let old = table.next_key(1).unwrap();
        table.insert(old, "old");
        assert_eq!(table.next_key(1), None);
        table.remove(old);
        let new = table.next_key(1).unwrap();
        table.insert(new, "new");
        assert_eq!(new.index(), old.index());
        assert_eq!((table.get(old), table.get(new)), (None, Some(&"new")));
        assert_eq!(table.remove(old), None);
    }
}
