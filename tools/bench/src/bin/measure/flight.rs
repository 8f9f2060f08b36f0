//! The shuffle that an engine would otherwise build on Arrow Flight, beside ours.
//!
//! Both write the same encoded batches, two map tasks at a time, and fetch them with four reducers at a
//! time on one tokio thread. Flight's side keeps its files open and its indexes in memory, reads on its runtime's
//! own threads, sends raw bytes over one connection with large windows, and checks nothing.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, RwLock};

use anyhow::{Result, ensure};
use arrow_array::{ArrayRef, Int64Array, RecordBatch};
use arrow_flight::flight_service_client::FlightServiceClient;
use arrow_flight::flight_service_server::{FlightService, FlightServiceServer};
use arrow_flight::*;
use blockwire::{BlockManager, BlockSelector, FetchConfig};
use bytes::{Buf, Bytes};
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status, Streaming};

use crate::rig::{KIB, MIB, seconds, side_by_side};

const REDUCERS_AT_ONCE: usize = 4;
const WINDOW: u32 = 64 << 20;

/// For each map task, its file and its offsets.
#[derive(Clone, Default)]
struct Outputs(Arc<RwLock<Vec<MapFile>>>);

type MapFile = (File, Vec<u64>);

pub fn run() -> Result<()> {
    let (outputs, directory) = (Outputs::default(), tempfile::tempdir()?);
    let (serving, engine) = (
        tokio::runtime::Runtime::new()?,
        tokio::runtime::Builder::new_current_thread().enable_all().build()?,
    );
    let incoming = serving
        .block_on(async { TcpIncoming::bind(([127, 0, 0, 1], 0).into()) })?
        .with_nodelay(Some(true));
    let endpoint = Endpoint::from_shared(format!("http://{}", incoming.local_addr()?))?
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(WINDOW)
        .max_frame_size(1 << 20);
    serving.spawn(
        Server::builder()
            .max_frame_size(1 << 20)
            .add_service(FlightServiceServer::new(outputs.clone()))
            .serve_with_incoming(incoming),
    );
    let client = FlightServiceClient::new(engine.block_on(endpoint.connect())?);
    let (mapper, reducer) =
        (BlockManager::start(Default::default())?, BlockManager::start(Default::default())?);

    for (maps, reducers, size) in
        [(200, 500, KIB), (200, 200, 4 * KIB), (100, 200, 16 * KIB), (16, 32, MIB)]
    {
        let block = encoded_batch(size)?;
        let total = block.len() * (maps * reducers) as usize;
        let with_flight = |maps_per_request: u32| {
            let time = seconds(|| {
                *outputs.0.write().unwrap() = two_at_a_time(maps, |map| {
                    write_plainly(&directory.path().join(map.to_string()), reducers, &block)
                })?;
                let requests = (0..reducers).flat_map(|number| {
                    (0..maps)
                        .step_by(maps_per_request as usize)
                        .map(move |first| [number, first, first + maps_per_request])
                });
                let at_once = REDUCERS_AT_ONCE * if maps_per_request == 1 { 16 } else { 1 };
                let sizes = stream::iter(requests)
                    .map(|ticket| do_get(client.clone(), ticket))
                    .buffer_unordered(at_once);
                ensure!(
                    engine.block_on(sizes.try_fold(0, async |sum, size| Ok(sum + size)))? == total
                );
                Ok(())
            });
            outputs.0.write().unwrap().clear();
            fs::read_dir(&directory)?.try_for_each(|entry| fs::remove_file(entry?.path()))?;
            time
        };
        let with_blockwire = || {
            let time = seconds(|| {
                let statuses = two_at_a_time(maps, |map| {
                    let mut writer = mapper.shuffle_writer(0, map, reducers);
                    (0..reducers).try_for_each(|number| writer.write(number, &block))?;
                    Ok(writer.commit_async().wait()?)
                })?;
                let reduce = async |number| {
                    let (mut blocks, mut size) = (
                        reducer.fetch_outputs(
                            &statuses,
                            number..number + 1,
                            FetchConfig::default(),
                        ),
                        0,
                    );
                    while let Some(mut block) = blocks.next_block().await.transpose()? {
                        while let Some(piece) = block.next_piece().await? {
                            size += piece.len();
                        }
                    }
                    anyhow::Ok(size)
                };
                let sizes =
                    stream::iter(0..reducers).map(reduce).buffer_unordered(REDUCERS_AT_ONCE);
                ensure!(
                    engine.block_on(sizes.try_fold(0, async |sum, size| Ok(sum + size)))? == total
                );
                Ok(())
            });
            mapper.remove(BlockSelector::Shuffle(0))?;
            time
        };
        let [ours, by_block, by_reducer] =
            side_by_side([&with_blockwire, &|| with_flight(1), &|| with_flight(maps)])?;
        println!(
            "{maps} x {reducers} x {} bytes: blockwire takes {ours:.3} s. Flight takes {:.2} times that with a request for each block, and {:.2} with one for each reducer",
            block.len(),
            by_block / ours,
            by_reducer / ours
        );
    }
    Ok(())
}

/// An IPC stream of one batch, of about `size` bytes.
fn encoded_batch(size: usize) -> Result<Vec<u8>> {
    let column: ArrayRef = Arc::new(Int64Array::from_iter_values(0..(size as i64 - 512) / 8));
    let batch = RecordBatch::try_from_iter([("value", column)])?;
    let mut writer = arrow_ipc::writer::StreamWriter::try_new(Vec::new(), &batch.schema())?;
    writer.write(&batch)?;
    Ok(writer.into_inner()?)
}

fn two_at_a_time<T: Send>(maps: u32, task: impl Fn(u32) -> Result<T> + Sync) -> Result<Vec<T>> {
    let run = |maps: std::ops::Range<u32>| maps.map(&task).collect::<Result<Vec<_>>>();
    std::thread::scope(|scope| {
        let second = scope.spawn(|| run(maps / 2..maps));
        Ok(run(0..maps / 2)?.into_iter().chain(second.join().unwrap()?).collect())
    })
}

fn write_plainly(path: &Path, reducers: u32, block: &[u8]) -> Result<MapFile> {
    let mut file = BufWriter::with_capacity(256 * KIB, File::create_new(path)?);
    (0..reducers).try_for_each(|_| file.write_all(block))?;
    let offsets =
        Vec::from_iter((0..=u64::from(reducers)).map(|number| number * block.len() as u64));
    fs::write(
        path.with_extension("index"),
        Vec::from_iter(offsets.iter().flat_map(|offset| offset.to_le_bytes())),
    )?;
    Ok((file.into_inner()?, offsets))
}

/// A ticket is a reducer, and a range of map tasks.
async fn do_get(mut client: FlightServiceClient<Channel>, ticket: [u32; 3]) -> Result<usize> {
    let blocks =
        client.do_get(Ticket::new(ticket.map(u32::to_be_bytes).concat())).await?.into_inner();
    Ok(blocks.try_fold(0, async |sum, block| Ok(sum + block.data_body.len())).await?)
}

type Answer<T> = Result<Response<T>, Status>;
type Items<T> = BoxStream<'static, Result<T, Status>>;

fn unused<T>() -> Answer<T> {
    Err(Status::unimplemented("a shuffle needs only DoGet"))
}

#[tonic::async_trait]
impl FlightService for Outputs {
    type HandshakeStream = Items<HandshakeResponse>;
    type ListFlightsStream = Items<FlightInfo>;
    type DoGetStream = Items<FlightData>;
    type DoPutStream = Items<PutResult>;
    type DoExchangeStream = Items<FlightData>;
    type DoActionStream = Items<arrow_flight::Result>;
    type ListActionsStream = Items<ActionType>;

    async fn do_get(&self, request: Request<Ticket>) -> Answer<Self::DoGetStream> {
        let (outputs, mut ticket) = (self.clone(), request.into_inner().ticket);
        let (reducer, maps) = (ticket.get_u32() as usize, ticket.get_u32()..ticket.get_u32());
        let read = move |map| {
            let (file, offsets) = &outputs.0.read().unwrap()[map as usize];
            let mut block = vec![0; (offsets[reducer + 1] - offsets[reducer]) as usize];
            file.read_exact_at(&mut block, offsets[reducer])?;
            Ok(FlightData::new().with_data_body(Bytes::from(block)))
        };
        Ok(Response::new(stream::iter(maps.map(read)).boxed()))
    }

    async fn handshake(
        &self,
        _: Request<Streaming<HandshakeRequest>>,
    ) -> Answer<Self::HandshakeStream> {
        unused()
    }
    async fn list_flights(&self, _: Request<Criteria>) -> Answer<Self::ListFlightsStream> {
        unused()
    }
    async fn get_flight_info(&self, _: Request<FlightDescriptor>) -> Answer<FlightInfo> {
        unused()
    }
    async fn poll_flight_info(&self, _: Request<FlightDescriptor>) -> Answer<PollInfo> {
        unused()
    }
    async fn get_schema(&self, _: Request<FlightDescriptor>) -> Answer<SchemaResult> {
        unused()
    }
    async fn do_put(&self, _: Request<Streaming<FlightData>>) -> Answer<Self::DoPutStream> {
        unused()
    }
    async fn do_exchange(
        &self,
        _: Request<Streaming<FlightData>>,
    ) -> Answer<Self::DoExchangeStream> {
        unused()
    }
    async fn do_action(&self, _: Request<Action>) -> Answer<Self::DoActionStream> {
        unused()
    }
    async fn list_actions(&self, _: Request<Empty>) -> Answer<Self::ListActionsStream> {
        unused()
    }
}
