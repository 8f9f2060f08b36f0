//! What an executor writes to disk, and says to the shuffle service.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};

use blockwire::wire::service::{Frame, Reply};

/// The body of an RPC.
#[derive(Clone)]
pub struct Body(pub Vec<u8>);

impl Body {
    pub fn about(kind: u8, app: &str, executor: &str) -> Self {
        Self(vec![kind]).text(app).text(executor)
    }

    pub fn register(app: &str, dirs: &[&Path], sub_dirs: i32) -> Self {
        let dirs = Vec::from_iter(dirs.iter().map(|dir| dir.to_str().unwrap()));
        Self::about(2, app, "1").texts(&dirs).int(sub_dirs).text("sort")
    }

    /// Of shuffle 0: each map with the start and the end of its reducers.
    pub fn fetch(app: &str, parts: &[(i64, i32, i32)]) -> Self {
        let count = parts.len() as i32;
        let body = parts
            .iter()
            .fold(Self::about(9, app, "1").int(0).int(count), |body, part| body.long(part.0));
        parts
            .iter()
            .fold(body.int(count), |body, part| body.int(2).int(part.1).int(part.2))
            .raw(&[1])
    }

    pub fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    pub fn int(self, number: i32) -> Self {
        self.raw(&number.to_be_bytes())
    }

    pub fn long(self, number: i64) -> Self {
        self.raw(&number.to_be_bytes())
    }

    pub fn text(self, text: impl AsRef<[u8]>) -> Self {
        self.int(text.as_ref().len() as i32).raw(text.as_ref())
    }

    pub fn texts(self, texts: &[&str]) -> Self {
        texts.iter().fold(self.int(texts.len() as i32), Self::text)
    }
}

pub fn encoded(frame: Frame<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.encode(&mut bytes);
    bytes
}

/// Makes a directory for an executor that has one subdirectory.
pub fn executor_dir(root: &Path, name: &str) -> PathBuf {
    let dir = root.join(format!("blockmgr-{name}"));
    fs::create_dir_all(dir.join("00")).unwrap();
    dir
}

pub fn output_file(dir: &Path, map: i64, ending: &str) -> PathBuf {
    dir.join(format!("00/shuffle_0_{map}_0.{ending}"))
}

pub fn write_index(dir: &Path, map: i64, offsets: impl IntoIterator<Item = i64>) {
    fs::write(
        output_file(dir, map, "index"),
        Vec::from_iter(offsets.into_iter().flat_map(i64::to_be_bytes)),
    )
    .unwrap();
}

/// Like Spark, it deletes the files of an earlier attempt.
pub fn write_output(dir: &Path, map: i64, blocks: &[&[u8]]) {
    let _ = ["index", "data"].map(|ending| fs::remove_file(output_file(dir, map, ending)));
    write_index(
        dir,
        map,
        (0..=blocks.len())
            .map(|count| blocks[..count].iter().map(|block| block.len() as i64).sum()),
    );
    fs::write(output_file(dir, map, "data"), blocks.concat()).unwrap();
}

pub struct Client(pub TcpStream);

impl Client {
    pub fn to(address: impl std::net::ToSocketAddrs) -> Self {
        let socket = TcpStream::connect(address).unwrap();
        socket
            .set_read_timeout(Some(super::PATIENCE))
            .and_then(|()| socket.set_nodelay(true))
            .unwrap();
        Self(socket)
    }

    pub fn send(&mut self, frame: Frame<'_>) {
        self.0.write_all(&encoded(frame)).unwrap();
    }

    /// The next answer's body and how many bytes follow it, or the text of a failure, or "closed".
    pub fn receive_head(&mut self) -> Result<(Vec<u8>, u64), String> {
        let mut bytes = Vec::new();
        while Frame::decode(&bytes, 1 << 20).unwrap().is_none() {
            let mut byte = [0];
            match self.0.read_exact(&mut byte) {
                Ok(()) => bytes.extend(byte),
                Err(cause) if cause.kind() == std::io::ErrorKind::WouldBlock => {
                    panic!("the service is silent")
                }
                Err(_) => return Err("closed".into()),
            }
        }
        match Frame::decode(&bytes, 1 << 20).unwrap().unwrap().0 {
            Frame::RpcFailure { error, .. }
            | Frame::ChunkFailure { error, .. }
            | Frame::StreamFailure { error, .. } => Err(error.into()),
            Frame::RpcResponse { body, .. } => Ok((body.into(), 0)),
            frame => Ok((Vec::new(), frame.data_len())),
        }
    }

    pub fn receive(&mut self) -> Result<Vec<u8>, String> {
        let (mut body, len) = self.receive_head()?;
        (&self.0).take(len).read_to_end(&mut body).unwrap();
        Ok(body)
    }

    pub fn call(&mut self, body: Body) -> Result<Vec<u8>, String> {
        self.send(Frame::Rpc { id: 1, body: &body.0 });
        self.receive()
    }

    /// Opens a stream, and asks for all its chunks. Returns how many there are.
    pub fn ask(&mut self, body: Body, as_streams: bool) -> Result<i32, String> {
        let handle = self.call(body)?;
        let Ok(Reply::Stream { id: stream, chunks }) = Reply::decode(&handle) else {
            panic!("{handle:?}")
        };
        for index in 0..chunks {
            let name = &format!("{stream}_{index}");
            self.send(if as_streams {
                Frame::StreamRequest { name }
            } else {
                Frame::ChunkRequest { stream, index }
            });
        }
        Ok(chunks)
    }

    pub fn fetch(&mut self, body: Body, as_streams: bool) -> Result<Vec<Vec<u8>>, String> {
        let answers = Vec::from_iter((0..self.ask(body, as_streams)?).map(|_| self.receive()));
        answers.into_iter().collect()
    }
}
