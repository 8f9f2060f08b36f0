//! The binary, as a user times it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Result, ensure};
use blockwire_bench::process::{blockwire, built};

use crate::rig::*;

fn succeed(command: &mut Command) -> Result<()> {
    ensure!(command.stdout(Stdio::null()).status()?.success(), "{command:?} failed");
    Ok(())
}

/// The first run pays for fresh pages of the page cache, which can cost more than the copy itself.
fn second_of_two(run: impl Fn() -> Result<f64>) -> Result<f64> {
    run().and_then(|_| run())
}

pub fn run() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let input = directory.path().join("input");
    let output = directory.path().join("output");
    fs::write(&input, filled(1 << 30))?;
    for level in ["MEMORY_AND_DISK_SER", "DISK_ONLY"] {
        let transfer = |is_get| {
            let rig = Rig::new(&[])?;
            let command = |name| blockwire(&[name, "--node", &rig.node.to_string(), "large"]);
            let put = seconds(|| succeed(command("put").arg(&input).args(["--level", level])))?;
            let get = || {
                seconds(|| succeed(command("get").arg("-o").arg(&output)))
                    .and_then(|took| Ok(fs::remove_file(&output).map(|()| took)?))
            };
            if is_get { second_of_two(get) } else { Ok(put) }
        };
        let [put, get, plain] = side_by_side([&|| transfer(false), &|| transfer(true), &|| {
            second_of_two(|| tcp_copy(&input, &output))
        }])?;
        println!(
            "1 GiB file at {level}: put {put:.2} s, get {get:.2} s, plain TCP copy from file to file {plain:.2} s"
        );
    }

    let rig = Rig::new(&[])?;
    rig.load(1, KIB, MEMORY)?;
    let get = || {
        seconds(|| {
            succeed(&mut blockwire(&["get", "--node", &rig.node.to_string(), name(0).name()]))
        })
    };
    let [start, get] = side_by_side([&|| Ok(timed(|| Rig::new(&[]))?.1), &get])?;
    println!(
        "start-up: {:.1} ms until serve listens, {:.1} ms for a whole get",
        start * 1e3,
        get * 1e3
    );

    let mut text = io::BufWriter::new(File::create(&input)?);
    let mut random = fastrand::Rng::with_seed(1);
    (0..20_000_000)
        .try_for_each(|_| writeln!(text, "w{}", random.u32(..1 << 20) >> random.u8(..20)))?;
    text.flush()?;
    let ours = || {
        seconds(|| {
            succeed(Command::new(built().join("blockwire/release/examples/word_count")).arg(&input))
        })
    };
    let sort = || {
        seconds(|| {
            succeed(Command::new("sh").args(["-c", r#"LC_ALL=C sort "$0" | uniq -c"#]).arg(&input))
        })
    };
    let [ours, sort] = side_by_side([&ours, &sort])?;
    println!(
        "word count of {} MB: {ours:.2} s, and {sort:.2} s for sort | uniq -c",
        input.metadata()?.len() / 1_000_000
    );
    Ok(())
}

fn tcp_copy(input: &Path, output: &Path) -> Result<f64> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut sending = TcpStream::connect(listener.local_addr()?)?;
    let (receiving, _) = listener.accept()?;
    let took = seconds(|| {
        thread::scope(|scope| {
            scope.spawn(move || io::copy(&mut File::open(input)?, &mut sending));
            let mut file = File::create(output)?;
            ensure!(
                io::copy(&mut io::BufReader::with_capacity(MIB, receiving), &mut file)? == 1 << 30,
                "the copy is short"
            );
            Ok(())
        })
    });
    fs::remove_file(output)?;
    took
}
