//! The input, and the aggregate.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{ArrayRef, Int64Array, RecordBatch};

pub const MAPS: u32 = 6;
pub const REDUCERS: u32 = 8;
const BATCHES_PER_MAP: u64 = 40;
const ROWS_PER_BATCH: usize = 8192;

/// For each key, its count and its sum.
pub type Groups = BTreeMap<i64, (u64, i64)>;

/// A map task's input. Each attempt gets it in another order, and so writes other bytes.
pub fn scan(map: u32) -> impl Iterator<Item = RecordBatch> {
    let mut numbers = Vec::from_iter(0..BATCHES_PER_MAP);
    fastrand::shuffle(&mut numbers);
    numbers.into_iter().map(move |number| {
        let mut random = fastrand::Rng::with_seed(u64::from(map) * BATCHES_PER_MAP + number);
        batch_of(
            (0..ROWS_PER_BATCH).map(|_| {
                (if random.bool() { 0 } else { random.i64(0..1000) }, random.i64(-500..500))
            }),
        )
    })
}

pub fn rows_for(reducer: u32, batch: &RecordBatch) -> RecordBatch {
    batch_of(rows(batch).filter(|(key, _)| key % i64::from(REDUCERS) == i64::from(reducer)))
}

pub fn aggregate(groups: &mut Groups, batch: &RecordBatch) {
    for (key, value) in rows(batch) {
        let (count, sum) = groups.entry(key).or_default();
        (*count, *sum) = (*count + 1, *sum + value);
    }
}

pub fn batch_of(rows: impl Iterator<Item = (i64, i64)>) -> RecordBatch {
    let (keys, values): (Vec<_>, Vec<_>) = rows.unzip();
    let column = |numbers| Arc::new(Int64Array::from(numbers)) as ArrayRef;
    RecordBatch::try_from_iter([("key", column(keys)), ("value", column(values))])
        .expect("the columns are as long")
}

fn rows(batch: &RecordBatch) -> impl Iterator<Item = (i64, i64)> {
    let column = |at| batch.column(at).as_primitive::<Int64Type>().values().iter().copied();
    column(0).zip(column(1))
}
