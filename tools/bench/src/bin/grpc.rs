//! tonic + prost with `Bytes` fields, on one HTTP/2 connection.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use blockwire_bench::peer::{Args, Meter, block, check, knob, name, port};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{
    Certificate, Channel, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig,
};
use tonic::{Request, Response, Status};

use self::pb::blocks_client::BlocksClient;
use self::pb::blocks_server::{Blocks, BlocksServer};
use self::pb::{Ack, Block, Data, Key};

mod pb {
    tonic::include_proto!("blocks");
}

struct Store {
    map: Mutex<HashMap<String, Bytes>>,
    piece: usize,
}

impl Store {
    fn find(&self, key: &Key) -> Result<Bytes, Status> {
        self.map.lock().unwrap().get(&key.name).cloned().ok_or_else(|| Status::not_found(&key.name))
    }
}

#[tonic::async_trait]
impl Blocks for Store {
    type GetStreamStream = BoxStream<'static, Result<Data, Status>>;

    async fn get(&self, request: Request<Key>) -> Result<Response<Data>, Status> {
        Ok(Response::new(Data { data: self.find(request.get_ref())? }))
    }

    async fn get_stream(
        &self,
        request: Request<Key>,
    ) -> Result<Response<Self::GetStreamStream>, Status> {
        let (bytes, piece) = (self.find(request.get_ref())?, self.piece);
        let pieces = (0..bytes.len()).step_by(piece).map(move |start| {
            Ok(Data { data: bytes.slice(start..bytes.len().min(start + piece)) })
        });
        Ok(Response::new(stream::iter(pieces).boxed()))
    }

    async fn put(&self, request: Request<Block>) -> Result<Response<Ack>, Status> {
        let Block { name, data } = request.into_inner();
        self.map.lock().unwrap().insert(name, data);
        Ok(Response::new(Ack {}))
    }
}

async fn fetch(client: &mut BlocksClient<Channel>, id: usize, size: usize, piece: usize) -> Bytes {
    let key = Key { name: name(id) };
    if piece == 0 || size <= piece {
        return client.get(key).await.unwrap().into_inner().data;
    }
    let mut pieces = client.get_stream(key).await.unwrap().into_inner();
    let mut whole = Vec::with_capacity(size);
    while let Some(part) = pieces.message().await.unwrap() {
        whole.extend_from_slice(&part.data);
    }
    whole.into()
}

async fn run(args: Args) {
    let piece: usize = knob("GRPC_PIECE", 1 << 20); // 0: always unary
    let frame: u32 = knob("GRPC_FRAME", 1 << 20);
    let window: u32 = knob("GRPC_WINDOW", 16 << 20);
    let conn_window: u32 = 1 << 30;
    let set = || args.working_set().into_iter().map(Bytes::from);
    // With TLS, the server leaves its certificate in this file for the client.
    let certificate = std::env::var_os("GRPC_CERTIFICATE");
    if args.server {
        let mut server = Server::builder();
        if let Some(path) = certificate {
            let own = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
            std::fs::write(path, own.cert.pem()).unwrap();
            let identity = Identity::from_pem(own.cert.pem(), own.signing_key.serialize_pem());
            server = server.tls_config(ServerTlsConfig::new().identity(identity)).unwrap();
        }
        let map =
            if args.op == "get" { (0..).map(name).zip(set()).collect() } else { HashMap::new() };
        let service = BlocksServer::new(Store { map: Mutex::new(map), piece })
            .max_decoding_message_size(usize::MAX);
        let incoming =
            TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true));
        println!("listening on {}", incoming.local_addr().unwrap());
        return server
            .initial_stream_window_size(window)
            .initial_connection_window_size(conn_window)
            .max_frame_size(frame)
            .max_concurrent_streams(None)
            .serve_with_incoming(service, incoming)
            .await
            .unwrap();
    }
    let scheme = if certificate.is_some() { "https" } else { "http" };
    let mut endpoint = Endpoint::from_shared(format!("{scheme}://127.0.0.1:{}", port())).unwrap();
    if let Some(path) = certificate {
        let trusted = Certificate::from_pem(std::fs::read(path).unwrap());
        endpoint = endpoint
            .tls_config(ClientTlsConfig::new().ca_certificate(trusted).domain_name("localhost"))
            .unwrap();
    }
    let channel = endpoint
        .tcp_nodelay(true)
        .initial_stream_window_size(window)
        .initial_connection_window_size(conn_window)
        .max_frame_size(frame)
        .connect()
        .await
        .unwrap();
    let mut client = BlocksClient::new(channel).max_decoding_message_size(usize::MAX);
    let source: Vec<Bytes> = if args.op == "put" { set().collect() } else { vec![] };
    let shared = Arc::new((Mutex::new(Meter::new(&args)), AtomicUsize::new(0), source));
    let (size, blocks) = (args.size, args.blocks);
    let tasks: Vec<_> = (0..args.depth)
        .map(|_| {
            let (mut client, shared) = (client.clone(), shared.clone());
            tokio::spawn(async move {
                let (meter, next, source) = &*shared;
                let mut issued = Instant::now();
                loop {
                    let id = next.fetch_add(1, Relaxed) % blocks;
                    match source.get(id) {
                        Some(bytes) => drop(
                            client
                                .put(Block { name: name(id), data: bytes.clone() })
                                .await
                                .unwrap(),
                        ),
                        None => check(&fetch(&mut client, id, size, piece).await, id, size),
                    }
                    let now = Instant::now();
                    if !meter.lock().unwrap().record(issued, now) {
                        break;
                    }
                    issued = now;
                }
            })
        })
        .collect();
    for task in tasks {
        task.await.unwrap();
    }
    assert!(
        fetch(&mut client, blocks - 1, size, piece).await == block(blocks - 1, size),
        "read-back differs"
    );
    shared.0.lock().unwrap().print("grpc");
}

fn main() {
    // The same cipher as blockwire's, which is the fastest.
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    provider.cipher_suites =
        vec![rustls::crypto::aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256];
    provider.install_default().unwrap();
    let mut runtime = match knob("GRPC_THREADS", 1) {
        1 => tokio::runtime::Builder::new_current_thread(),
        threads => {
            let mut builder = tokio::runtime::Builder::new_multi_thread();
            builder.worker_threads(threads);
            builder
        }
    };
    runtime.enable_all().build().unwrap().block_on(run(Args::parse()));
}
