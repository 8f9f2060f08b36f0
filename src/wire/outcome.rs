//! What acks say beyond Spark's records: put results, and error texts that a client acts on.

use std::fmt;

use bytes::{Buf, BufMut};

use super::{Record, RecordKind};
use crate::block::BlockId;

/// How the text of an error ack begins when the request was not run and may be sent again.
pub const BUSY: &str = "Busy: ";

/// A block that a Get could not be served, as one line of an error ack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Absence<'a> {
    /// The block's name, as [`BlockId`] displays it.
    pub name: &'a str,
    /// Why the node lost a block that it had. `None` if it does not have the block.
    pub cause: Option<&'a str>,
}

impl<'a> Absence<'a> {
    const START: &'static str = "BlockNotFoundException: Block ";
    const END: &'static str = " not found";
    const CAUSE: &'static str = " not found: it was lost: ";

    /// Reads a line that Spark or `Display` wrote.
    pub fn parse(line: &'a str) -> Option<Self> {
        let (_, rest) = line.split_once(Self::START)?;
        match rest.strip_suffix(Self::END) {
            Some(name) => Some(Self { name, cause: None }),
            None => {
                rest.rsplit_once(Self::CAUSE).map(|(name, cause)| Self { name, cause: Some(cause) })
            }
        }
    }
}

impl fmt::Display for Absence<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "org.apache.spark.storage.{}{}", Self::START, self.name)?;
        match self.cause {
            None => f.write_str(Self::END),
            Some(cause) => write!(f, "{}{cause}", Self::CAUSE),
        }
    }
}

/// A record in the ack of a Put that did not go quite as asked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PutResult {
    /// The block.
    pub id: BlockId,
    /// The node already held other bytes under this name, and kept them.
    pub other_bytes_held: bool,
    /// How many nodes hold the block.
    pub copies: u8,
}

impl PutResult {
    /// The record's type.
    pub const KIND: RecordKind = RecordKind::Other(16);

    /// The record that carries this result.
    pub fn to_record(&self) -> Record {
        let mut data = Vec::new();
        data.put_i32(self.other_bytes_held.into());
        data.put_i32(self.copies.into());
        Record { kind: Self::KIND, id: self.id.clone(), data: data.into() }
    }

    /// The result in `record`, if it is one.
    pub fn from_record(record: &Record) -> Option<Self> {
        let mut data = (record.kind == Self::KIND).then_some(&record.data[..])?;
        let flags = data.try_get_i32().ok()?;
        let copies = data.try_get_i32().ok()?;
        Some(Self {
            id: record.id.clone(),
            other_bytes_held: flags & 1 != 0,
            copies: copies.try_into().ok()?,
        })
    }
}
