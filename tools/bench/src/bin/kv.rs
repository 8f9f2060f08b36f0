//! Pipelined client for redis (RESP) and memcached (meta protocol); KV names which.

use blockwire_bench::peer::*;
use std::io::IoSlice;

fn main() {
    let a = Args::parse();
    let peer = knob("KV", String::new());
    let (redis, size, put) = (peer == "redis", a.size, a.op == "put");
    let each =
        |f: &dyn Fn(&str) -> String| (0..a.blocks).map(|id| f(&name(id))).collect::<Vec<_>>();
    let (gets, sets, value, stored) = if redis {
        (
            each(&|k| format!("*2\r\n$3\r\nGET\r\n${}\r\n{k}\r\n", k.len())),
            each(&|k| format!("*3\r\n$3\r\nSET\r\n${}\r\n{k}\r\n${size}\r\n", k.len())),
            format!("${size}\r\n"),
            "+OK\r\n",
        )
    } else {
        (
            each(&|k| format!("mg {k} v\r\n")),
            each(&|k| format!("ms {k} {size}\r\n")),
            format!("VA {size}\r\n"),
            "HD\r\n",
        )
    };
    let read_value = |conn: &mut Conn| {
        conn.expect(value.as_bytes());
        let owned = conn.read_owned(size);
        conn.expect(b"\r\n");
        owned
    };
    let source = if put { a.working_set() } else { vec![] };
    let mut conn = Conn::connect(&a);
    if !put {
        for (id, set) in sets.iter().enumerate() {
            conn.write(&mut [set.as_bytes(), &block(id, size), b"\r\n"].map(IoSlice::new));
            conn.expect(stored.as_bytes());
        }
    }
    let meter = pipeline(
        &a,
        &mut conn,
        knob("BATCH", (a.depth / 2).min((1 << 20) / size).max(1)),
        |id, out| match put {
            true => out.extend([sets[id].as_bytes(), &source[id], b"\r\n"].map(IoSlice::new)),
            false => out.push(IoSlice::new(gets[id].as_bytes())),
        },
        |id, conn| match put {
            true => conn.expect(stored.as_bytes()),
            false => check(&std::hint::black_box(read_value(conn)), id, size),
        },
    );
    let last = a.blocks - 1;
    conn.write(&mut [IoSlice::new(gets[last].as_bytes())]);
    assert!(read_value(&mut conn) == block(last, size), "read-back differs");
    meter.print(&peer);
}
