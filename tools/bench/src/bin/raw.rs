//! The limit: 16-byte request (op, id), bare reply, blocking sockets.

use std::io::IoSlice;
use std::net::TcpListener;

use blockwire_bench::peer::{Args, Connection, block, check, knob, pipeline};
use rustix::fs::sendfile;

const GET: u64 = 0;
const PUT: u64 = 1;
const DISK: u64 = 2;

fn header(op: u64, id: usize) -> [u8; 16] {
    (op as u128 | (id as u128) << 64).to_le_bytes()
}

fn server(args: &Args, batch: usize) {
    let mut store = match &*args.op {
        "get" => args.working_set(),
        "put" => vec![vec![0; args.size]; args.blocks],
        _ => vec![],
    };
    let file =
        (args.op == "getdisk").then(|| std::fs::File::open(knob("DATA", String::new())).unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    println!("listening on {}", listener.local_addr().unwrap());
    let socket = listener.accept().unwrap().0;
    let mut connection = Connection::new(socket, if args.op == "put" { args.size } else { 0 });
    let (mut request, mut replies) = ([0; 16], Vec::new());
    while connection.read(&mut request) {
        let request = u128::from_le_bytes(request);
        let (op, id) = (request as u64, (request >> 64) as usize);
        match op {
            GET => replies.push(Some(id)),
            PUT => {
                assert!(connection.read(&mut store[id]));
                replies.push(None);
            }
            _ => {
                let mut at = (id * args.size) as u64;
                let end = ((id + 1) * args.size) as u64;
                while at < end {
                    let left = (end - at) as usize;
                    assert!(
                        sendfile(&connection.socket, file.as_ref().unwrap(), Some(&mut at), left)
                            .unwrap()
                            > 0
                    );
                }
            }
        }
        if connection.buffered() < 16 || replies.len() >= batch {
            let acks = vec![b'+'; replies.iter().filter(|reply| reply.is_none()).count()];
            let mut parts: Vec<_> =
                replies.drain(..).flatten().map(|id| IoSlice::new(&store[id])).collect();
            if !acks.is_empty() {
                parts.push(IoSlice::new(&acks)); // the client never mixes gets and puts in flight
            }
            connection.write(&mut parts);
        }
    }
}

fn main() {
    let args = Args::parse();
    // Half the window to a write, so that client and server work at the same time.
    let batch = knob("BATCH", (args.depth / 2).min((1 << 20) / args.size).max(1));
    if args.op == "mkfile" {
        return std::fs::write(knob("DATA", String::new()), args.working_set().concat()).unwrap();
    }
    if args.server {
        return server(&args, batch);
    }
    let read_op = if args.op == "getdisk" { DISK } else { GET };
    let op = if args.op == "put" { PUT } else { read_op };
    let headers: Vec<_> = (0..args.blocks).map(|id| header(op, id)).collect();
    let source = if op == PUT { args.working_set() } else { vec![] };
    let mut buffer = vec![0; args.size];
    let mut connection = Connection::connect(&args);
    let meter = pipeline(
        &args,
        &mut connection,
        batch,
        |id, out| {
            out.push(IoSlice::new(&headers[id]));
            if op == PUT {
                out.push(IoSlice::new(&source[id]));
            }
        },
        |id, connection| {
            if op == PUT {
                connection.expect(b"+");
            } else {
                assert!(connection.read(&mut buffer));
                check(&buffer, id, args.size);
            }
        },
    );
    let last = args.blocks - 1;
    connection.write(&mut [IoSlice::new(&header(read_op, last))]);
    assert!(connection.read_owned(args.size) == block(last, args.size), "read-back differs");
    meter.print("raw");
}
