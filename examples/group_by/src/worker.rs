//! A process that runs the tasks on its standard input. All that a shuffle takes is in here.

use anyhow::Result;
use arrow_buffer::Buffer;
use arrow_ipc::reader::StreamDecoder;
use arrow_ipc::writer::StreamWriter;
use blockwire::{
    BlockManager, Config, Error, FetchConfig, MapStatus, Master, ShuffleWriter, StoreError,
};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::table::{self, Groups, REDUCERS};

pub const SHUFFLE: u32 = 0;
/// For its blocks, and again for those in flight. One map task writes five times as much.
const MEMORY: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub enum Task {
    Map(u32),
    Reduce(u32, Vec<MapStatus>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Outcome {
    Mapped(MapStatus),
    Reduced(Groups),
    MapsLost(Vec<u32>),
}

pub async fn run(master: &str) -> Result<()> {
    let mut config = Config::default();
    config.master = Some(Master::Remote(master.parse()?));
    config.store.memory = Some(MEMORY);
    let node = BlockManager::start(config)?;

    let mut tasks = BufReader::new(tokio::io::stdin()).lines();
    while let Some(task) = tasks.next_line().await? {
        let outcome = match serde_json::from_str(&task)? {
            Task::Map(map) => Outcome::Mapped(run_map(&node, map).await?),
            Task::Reduce(reducer, outputs) => match reduce(&node, reducer, &outputs).await {
                Ok(groups) => Outcome::Reduced(groups),
                Err(error) => match error.downcast()? {
                    Error::OutputsLost { maps, .. } => Outcome::MapsLost(maps),
                    other => return Err(other.into()),
                },
            },
        };
        println!("{}", serde_json::to_string(&outcome)?);
    }
    Ok(())
}

async fn run_map(node: &BlockManager, map: u32) -> Result<MapStatus> {
    let writer = node.shuffle_writer(SHUFFLE, map, REDUCERS);
    let writer =
        tokio::task::spawn_blocking(move || partition(map, &writer).map(|()| writer)).await??;
    match writer.commit_async().await {
        Ok(status) | Err(Error::Store(StoreError::OtherAttempt { winner: status, .. })) => {
            Ok(status)
        }
        Err(error) => Err(error.into()),
    }
}

/// Each reducer's block is an IPC stream.
fn partition(map: u32, writer: &ShuffleWriter) -> Result<()> {
    let schema = table::batch_of([].into_iter()).schema();
    let mut streams = (0..REDUCERS)
        .map(|reducer| StreamWriter::try_new(writer.reducer(reducer), &schema))
        .collect::<Result<Vec<_>, _>>()?;
    for batch in table::scan(map) {
        for (reducer, stream) in (0..).zip(&mut streams) {
            stream.write(&table::rows_for(reducer, &batch))?;
        }
    }
    Ok(streams.iter_mut().try_for_each(StreamWriter::finish)?)
}

async fn reduce(node: &BlockManager, reducer: u32, outputs: &[MapStatus]) -> Result<Groups> {
    let (mut groups, mut config) = (Groups::new(), FetchConfig::default());
    config.bytes_in_flight = MEMORY;
    let mut blocks = node.fetch_outputs(outputs, reducer..reducer + 1, config);
    while let Some(mut block) = blocks.next_block().await.transpose()? {
        // It reads each batch where it has arrived, and would fail rather than copy one that is not aligned.
        let mut decoder = StreamDecoder::new().with_require_alignment(true);
        while let Some(piece) = block.next_piece().await? {
            let mut piece = Buffer::from(piece);
            while let Some(batch) = decoder.decode(&mut piece)? {
                table::aggregate(&mut groups, &batch);
            }
        }
        decoder.finish()?;
    }
    Ok(groups)
}
