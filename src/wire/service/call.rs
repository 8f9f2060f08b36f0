//! The bodies of RPCs, and of their answers.

use bytes::BufMut;
use serde::{Deserialize, Serialize};

use super::fields::{Fields, Malformed, put_bytes};

/// What an executor or a driver asks of the service.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Call<'a> {
    /// Opens a stream with a chunk for each of `blocks`.
    Fetch { app: &'a str, executor: &'a str, blocks: Blocks },
    /// Says where an executor keeps its files.
    Register(Registration),
    /// Deletes files of an executor that has gone.
    Remove { app: &'a str, executor: &'a str, names: Vec<&'a str> },
    /// Asks where executors keep their files.
    LocalDirs { app: &'a str, executors: Vec<&'a str> },
    /// Asks why a block has arrived with this checksum.
    Diagnose {
        app: &'a str,
        executor: &'a str,
        shuffle: i32,
        part: Part,
        checksum: i64,
        algorithm: &'a str,
    },
    /// One of push-based shuffle, or one that is not for this service, by its type.
    Unsupported(u8),
}

/// Where an executor keeps its files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registration {
    /// The application's id.
    pub app: String,
    /// The executor's id.
    pub executor: String,
    /// Its `blockmgr-*` directories, in the order that names hash into.
    pub dirs: Vec<String>,
    /// How many subdirectories each has.
    pub sub_dirs: i32,
}

/// The chunks of one stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blocks {
    /// `None` if they are partitions of RDDs.
    pub shuffle: Option<i32>,
    /// One for each chunk.
    pub parts: Vec<Part>,
}

/// The reducers `start..end` of a map task, or the partition `start` of an RDD.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the type describes its fields")]
pub struct Part {
    pub map: i64,
    pub start: i32,
    pub end: i32,
}

/// A step of a login, which is an RPC too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Login<'a> {
    /// DIGEST-MD5.
    Sasl { app: &'a str, token: &'a [u8] },
    /// `spark.network.crypto`: a public key, encrypted with the secret. All that follows is encrypted.
    KeyExchange { app: &'a str, salt: &'a [u8], ciphertext: &'a [u8] },
}

/// The answer to a call, unless it is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Reply<'a> {
    /// To a fetch.
    Stream { id: i64, chunks: i32 },
    /// How many files were deleted.
    Removed(i32),
    /// Each executor with its directories.
    LocalDirs(Vec<(&'a str, Vec<&'a str>)>),
    /// 0 for the disk, 1 for the network, 2 if unknown, 3 if the checksums agree, 4 for an unknown algorithm.
    Cause(u8),
}

impl<'a> Call<'a> {
    /// Reads the body of an RPC.
    pub fn decode(body: &'a [u8]) -> Result<Self, Malformed> {
        let fields = &mut Fields(body);
        Ok(match fields.byte()? {
            0 => Self::Fetch {
                app: fields.text()?,
                executor: fields.text()?,
                blocks: Blocks::named(fields)?,
            },
            2 => {
                let (app, executor) = (fields.text()?.into(), fields.text()?.into());
                let (dirs, sub_dirs) =
                    (fields.texts()?.into_iter().map(Into::into).collect(), fields.int()?);
                fields.text().map(|_manager| {
                    Self::Register(Registration { app, executor, dirs, sub_dirs })
                })?
            }
            7 => Self::Remove {
                app: fields.text()?,
                executor: fields.text()?,
                names: fields.texts()?,
            },
            9 => Self::Fetch {
                app: fields.text()?,
                executor: fields.text()?,
                blocks: Blocks::numbered(fields)?,
            },
            10 => Self::LocalDirs { app: fields.text()?, executors: fields.texts()? },
            16 => {
                let (app, executor, shuffle) = (fields.text()?, fields.text()?, fields.int()?);
                Self::Diagnose {
                    app,
                    executor,
                    shuffle,
                    part: Part::single(fields.long()?, fields.int()?),
                    checksum: fields.long()?,
                    algorithm: fields.text()?,
                }
            }
            kind @ ..20 => Self::Unsupported(kind),
            kind => return Err(Malformed::CallType(kind)),
        })
    }

    /// The application that it is about.
    pub fn app(&self) -> Option<&str> {
        match self {
            Self::Fetch { app, .. }
            | Self::Remove { app, .. }
            | Self::LocalDirs { app, .. }
            | Self::Diagnose { app, .. } => Some(app),
            Self::Register(registration) => Some(&registration.app),
            Self::Unsupported(_) => None,
        }
    }
}

impl Part {
    fn single(map: i64, reducer: i32) -> Self {
        Self { map, start: reducer, end: reducer.wrapping_add(1) }
    }
}

impl Blocks {
    /// Spark's name for the block of `part`.
    pub fn name_of(&self, Part { map, start, end }: Part) -> String {
        match self.shuffle {
            None => format!("rdd_{map}_{start}"),
            Some(shuffle) if end == start.wrapping_add(1) => {
                format!("shuffle_{shuffle}_{map}_{start}")
            }
            Some(shuffle) => format!("shuffle_{shuffle}_{map}_{start}_{end}"),
        }
    }

    fn numbered(fields: &mut Fields<'_>) -> Result<Self, Malformed> {
        let (shuffle, maps) = (Some(fields.int()?), fields.count(8)?);
        let mut ids = Fields(fields.take(8 * maps)?);
        if fields.count(4)? != maps {
            return Err(Malformed::Fetch("it has more or fewer lists of reducers than maps"));
        }
        // The flag for batches comes after the lists.
        let mut lists = Fields(fields.0);
        (0..maps)
            .try_for_each(|_| fields.count(4).and_then(|count| fields.take(4 * count)).map(drop))?;
        let (is_batch, mut parts) = (fields.byte()? != 0, Vec::with_capacity(maps));
        for _ in 0..maps {
            match (ids.long()?, lists.count(4)?) {
                (map, 2) if is_batch => {
                    parts.push(Part { map, start: lists.int()?, end: lists.int()? });
                }
                _ if is_batch => return Err(Malformed::Fetch("a batch needs a start and an end")),
                (map, count) => (0..count).try_for_each(|_| {
                    lists.int().map(|reducer| parts.push(Part::single(map, reducer)))
                })?,
            }
        }
        Ok(Self { shuffle, parts })
    }

    fn named(fields: &mut Fields<'_>) -> Result<Self, Malformed> {
        let parse = |name: &str| {
            let number = |text: &str| text.parse::<i32>().ok();
            match Vec::from_iter(name.splitn(5, '_'))[..] {
                ["shuffle", shuffle, map, reducer] => Some((
                    Some(number(shuffle)?),
                    Part::single(number(map)?.into(), number(reducer)?),
                )),
                ["rdd", rdd, partition] => {
                    Some((None, Part::single(number(rdd)?.into(), number(partition)?)))
                }
                _ => None,
            }
        };
        let mut blocks = None::<Self>;
        for _ in 0..fields.count(4)? {
            let (shuffle, part) =
                parse(fields.text()?).ok_or(Malformed::Fetch("Unexpected block id format"))?;
            let blocks = blocks.get_or_insert(Self { shuffle, parts: Vec::new() });
            if blocks.shuffle != shuffle {
                return Err(Malformed::Fetch("its blocks are not of one shuffle"));
            }
            blocks.parts.push(part);
        }
        blocks.ok_or(Malformed::Fetch("it names no block"))
    }
}

impl<'a> Login<'a> {
    /// The first byte of a [`KeyExchange`](Self::KeyExchange), and of its answer.
    pub const KEY_EXCHANGE: u8 = 0xfb;

    /// `None` if the body is no login.
    pub fn decode(body: &'a [u8]) -> Option<Self> {
        let mut fields = Fields(body);
        match (fields.byte().ok()?, fields.text().ok()?) {
            (0xea, app) => Some(Self::Sasl { app, token: fields.body().ok()? }),
            (Self::KEY_EXCHANGE, app) => Some(Self::KeyExchange {
                app,
                salt: fields.bytes().ok()?,
                ciphertext: fields.bytes().ok()?,
            }),
            _ => None,
        }
    }
}

impl<'a> Reply<'a> {
    /// Reads the body of an answer.
    pub fn decode(body: &'a [u8]) -> Result<Self, Malformed> {
        let fields = &mut Fields(body);
        Ok(match fields.byte()? {
            3 => Self::Stream { id: fields.long()?, chunks: fields.int()? },
            8 => Self::Removed(fields.int()?),
            11 => {
                let executors = fields.texts()?;
                let counts =
                    (0..fields.count(4)?).map(|_| fields.int()).collect::<Result<Vec<_>, _>>()?;
                let mut dirs = fields.texts()?.into_iter();
                Self::LocalDirs(
                    executors
                        .into_iter()
                        .zip(counts)
                        .map(|(executor, count)| {
                            (executor, dirs.by_ref().take(count as usize).collect())
                        })
                        .collect(),
                )
            }
            17 => Self::Cause(fields.byte()?),
            kind => return Err(Malformed::CallType(kind)),
        })
    }

    /// The body of the answer.
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Stream { id, chunks } => {
                [&[3][..], &id.to_be_bytes(), &chunks.to_be_bytes()].concat()
            }
            Self::Removed(count) => [&[8][..], &count.to_be_bytes()].concat(),
            Self::Cause(cause) => vec![17, *cause],
            Self::LocalDirs(executors) => {
                let mut out = vec![11];
                out.put_i32(executors.len() as i32);
                for (executor, _) in executors.iter() {
                    put_bytes(&mut out, executor);
                }
                out.put_i32(executors.len() as i32);
                for (_, dirs) in executors.iter() {
                    out.put_i32(dirs.len() as i32);
                }
                out.put_i32(executors.iter().map(|(_, dirs)| dirs.len() as i32).sum());
                executors
                    .iter()
                    .flat_map(|(_, dirs)| dirs)
                    .for_each(|dir| put_bytes(&mut out, dir));
                out
            }
        }
    }
}
