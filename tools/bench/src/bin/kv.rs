//! Pipelined client for redis (RESP) and memcached (meta protocol); KV names which.

use std::io::IoSlice;

use blockwire_bench::peer::{Args, Connection, block, check, knob, name, pipeline};

fn main() {
    let args = Args::parse();
    let peer = knob("KV", String::new());
    let (redis, size, put) = (peer == "redis", args.size, args.op == "put");
    let each = |command: &dyn Fn(&str) -> String| {
        (0..args.blocks).map(|id| command(&name(id))).collect::<Vec<_>>()
    };
    let (gets, sets, value, stored) = if redis {
        (
            each(&|key| format!("*2\r\n$3\r\nGET\r\n${}\r\n{key}\r\n", key.len())),
            each(&|key| format!("*3\r\n$3\r\nSET\r\n${}\r\n{key}\r\n${size}\r\n", key.len())),
            format!("${size}\r\n"),
            "+OK\r\n",
        )
    } else {
        (
            each(&|key| format!("mg {key} v\r\n")),
            each(&|key| format!("ms {key} {size}\r\n")),
            format!("VA {size}\r\n"),
            "HD\r\n",
        )
    };
    let read_value = |connection: &mut Connection| {
        connection.expect(value.as_bytes());
        let owned = connection.read_owned(size);
        connection.expect(b"\r\n");
        owned
    };
    let source = if put { args.working_set() } else { vec![] };
    let mut connection = Connection::connect(&args);
    if !put {
        for (id, set) in sets.iter().enumerate() {
            connection.write(&mut [set.as_bytes(), &block(id, size), b"\r\n"].map(IoSlice::new));
            connection.expect(stored.as_bytes());
        }
    }
    let meter = pipeline(
        &args,
        &mut connection,
        knob("BATCH", (args.depth / 2).min((1 << 20) / size).max(1)),
        |id, out| match put {
            true => out.extend([sets[id].as_bytes(), &source[id], b"\r\n"].map(IoSlice::new)),
            false => out.push(IoSlice::new(gets[id].as_bytes())),
        },
        |id, connection| match put {
            true => connection.expect(stored.as_bytes()),
            false => check(&std::hint::black_box(read_value(connection)), id, size),
        },
    );
    let last = args.blocks - 1;
    connection.write(&mut [IoSlice::new(gets[last].as_bytes())]);
    assert!(read_value(&mut connection) == block(last, size), "read-back differs");
    meter.print(&peer);
}
