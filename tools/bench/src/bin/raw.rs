//! The limit: 16-byte request (op, id), bare reply, blocking sockets.

use blockwire_bench::peer::*;
use rustix::fs::sendfile;
use std::io::IoSlice;
use std::net::TcpListener;

const GET: u64 = 0;
const PUT: u64 = 1;
const DISK: u64 = 2;

fn header(op: u64, id: usize) -> [u8; 16] {
    (op as u128 | (id as u128) << 64).to_le_bytes()
}

fn server(a: &Args, batch: usize) {
    let mut store = match &*a.op {
        "get" => a.working_set(),
        "put" => vec![vec![0; a.size]; a.blocks],
        _ => vec![],
    };
    let file =
        (a.op == "getdisk").then(|| std::fs::File::open(knob("DATA", String::new())).unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    println!("listening on {}", listener.local_addr().unwrap());
    let sock = listener.accept().unwrap().0;
    let mut conn = Conn::new(sock, if a.op == "put" { a.size } else { 0 });
    let (mut h, mut replies) = ([0; 16], Vec::new());
    while conn.read(&mut h) {
        let h = u128::from_le_bytes(h);
        let (op, id) = (h as u64, (h >> 64) as usize);
        match op {
            GET => replies.push(Some(id)),
            PUT => {
                assert!(conn.read(&mut store[id]));
                replies.push(None);
            }
            _ => {
                let mut at = (id * a.size) as u64;
                let end = ((id + 1) * a.size) as u64;
                while at < end {
                    let left = (end - at) as usize;
                    assert!(
                        sendfile(&conn.sock, file.as_ref().unwrap(), Some(&mut at), left).unwrap()
                            > 0
                    );
                }
            }
        }
        if conn.buffered() < 16 || replies.len() >= batch {
            let acks = vec![b'+'; replies.iter().filter(|r| r.is_none()).count()];
            let mut parts: Vec<_> =
                replies.drain(..).flatten().map(|id| IoSlice::new(&store[id])).collect();
            if !acks.is_empty() {
                parts.push(IoSlice::new(&acks)); // the client never mixes gets and puts in flight
            }
            conn.write(&mut parts);
        }
    }
}

fn main() {
    let a = Args::parse();
    // Half the window to a write, so that client and server work at the same time.
    let batch = knob("BATCH", (a.depth / 2).min((1 << 20) / a.size).max(1));
    if a.op == "mkfile" {
        return std::fs::write(knob("DATA", String::new()), a.working_set().concat()).unwrap();
    }
    if a.server {
        return server(&a, batch);
    }
    let read_op = if a.op == "getdisk" { DISK } else { GET };
    let op = if a.op == "put" { PUT } else { read_op };
    let headers: Vec<_> = (0..a.blocks).map(|id| header(op, id)).collect();
    let source = if op == PUT { a.working_set() } else { vec![] };
    let mut buf = vec![0; a.size];
    let mut conn = Conn::connect(&a);
    let meter = pipeline(
        &a,
        &mut conn,
        batch,
        |id, out| {
            out.push(IoSlice::new(&headers[id]));
            if op == PUT {
                out.push(IoSlice::new(&source[id]));
            }
        },
        |id, conn| {
            if op == PUT {
                conn.expect(b"+");
            } else {
                assert!(conn.read(&mut buf));
                check(&buf, id, a.size);
            }
        },
    );
    let last = a.blocks - 1;
    conn.write(&mut [IoSlice::new(&header(read_op, last))]);
    assert!(conn.read_owned(a.size) == block(last, a.size), "read-back differs");
    meter.print("raw");
}
