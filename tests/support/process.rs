//! Running the `blockwire` binary.

use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::process::{Child, Command, ExitStatus, Output, Stdio};

use blockwire::ConnectionManagerId;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::{NamedTempFile, TempDir};

pub const BINARY: &str = env!("CARGO_BIN_EXE_blockwire");

pub fn blockwire(args: &[&str]) -> Command {
    let mut command = Command::new(BINARY);
    command.args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.env_remove("BLOCKWIRE_SECRET").env_remove("RUST_LOG").env_remove("CLICOLOR_FORCE");
    command
}

/// What a command did.
#[derive(Debug)]
pub struct Run {
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
    out_bytes: Vec<u8>,
}

impl From<Output> for Run {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        let out = String::from_utf8_lossy(&stdout).into();
        let err = String::from_utf8(stderr).unwrap();
        Self { status: status.code(), out, err, out_bytes: stdout }
    }
}

impl Run {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{:.20000}{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.out.contains(text), "no {text:?} in:\n{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        super::assert_mentions(&self.err, text);
        self
    }

    /// Its exact output, once it is known to have succeeded.
    #[track_caller]
    pub fn ok(self) -> Vec<u8> {
        self.exits(0).out_bytes
    }

    #[track_caller]
    pub fn fails(self, status: i32, cause: &str) {
        self.exits(status).says(cause);
    }
}

pub fn run(args: &[&str]) -> Run {
    run_with_input(&mut blockwire(args), b"")
}

/// `input` comes through a pipe.
pub fn run_with_input(command: &mut Command, input: &[u8]) -> Run {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    });
    output.into()
}

/// A running `serve` or `master`, which is killed when this is dropped.
pub struct Daemon {
    pub address: String,
    pub child: Child,
    /// Where `--metrics` listens.
    pub metrics: Option<String>,
    /// Its temporary directory.
    pub scratch: TempDir,
    log: NamedTempFile,
}

impl Daemon {
    pub fn serve(options: &[&str]) -> Self {
        Self::start(blockwire(&["serve", "--listen", "127.0.0.1:0"]).args(options))
    }

    pub fn start(command: &mut Command) -> Self {
        let (scratch, log) = (TempDir::new().unwrap(), NamedTempFile::new().unwrap());
        command.env("TMPDIR", scratch.path()).stdout(Stdio::piped()).stderr(log.reopen().unwrap());
        let mut daemon = Self {
            address: String::new(),
            metrics: None,
            child: command.spawn().unwrap(),
            scratch,
            log,
        };
        let mut lines = BufReader::new(daemon.child.stdout.take().unwrap()).lines();
        let mut address_after = |words| {
            let line = lines
                .next()
                .unwrap_or_else(|| panic!("it did not start: {}", daemon.log()))
                .unwrap();
            line.strip_prefix(words).unwrap().to_owned()
        };
        let has_metrics = command.get_args().any(|argument| argument == "--metrics");
        (daemon.address, daemon.metrics) =
            (address_after("listening on "), has_metrics.then(|| address_after("metrics on ")));
        daemon
    }

    /// The status and the body that its `--metrics` address answers with.
    pub fn http_get(&self, path: &str) -> (u16, String) {
        let mut socket = std::net::TcpStream::connect(self.metrics.as_ref().unwrap()).unwrap();
        write!(socket, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        let response = std::io::read_to_string(socket).unwrap();
        (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    pub fn id(&self) -> ConnectionManagerId {
        self.address.parse().unwrap()
    }

    pub fn log(&self) -> String {
        let (mut file, mut text) = (self.log.as_file(), String::new());
        file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
        text
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn end_with(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.child.wait().unwrap()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
