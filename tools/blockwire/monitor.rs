//! `--metrics`: `/metrics`, `/healthz` and `/readyz` over HTTP.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::num::NonZero;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use prometheus::{TEXT_FORMAT, TextEncoder};

use crate::metrics::Metrics;
use crate::options::parse_listen;

const MOST_CONNECTIONS: usize = 32;

#[derive(clap::Args, Debug)]
pub struct Monitor {
    /// Serve Prometheus metrics, /healthz and /readyz here, to anyone who can connect
    #[arg(long, value_name = "ADDR", value_parser = parse_listen)]
    pub metrics: Option<SocketAddr>,
}

pub trait Monitored: Send + Sync + 'static {
    /// This waits for the event loop, and so shows that it runs.
    fn metrics(&self) -> Metrics;

    /// Why it should be sent no work, if there is a reason.
    fn unreadiness(&self) -> Option<&'static str>;
}

impl Monitor {
    /// Returns where it listens. It answers until the process ends.
    pub fn serve(&self, service: Arc<impl Monitored>) -> Result<Option<SocketAddr>> {
        let Some(addr) = self.metrics else { return Ok(None) };
        let listener = TcpListener::bind(addr)
            .with_context(|| format!("cannot listen on {addr} for --metrics"))?;
        let addr = listener.local_addr()?;
        thread::spawn(move || accept(&listener, &service));
        Ok(Some(addr))
    }
}

/// A client that stalls holds a thread and a descriptor only until enough others have come.
fn accept(listener: &TcpListener, service: &Arc<impl Monitored>) {
    let mut recent = VecDeque::new();
    for socket in listener.incoming() {
        let Ok(socket) = socket.map(Arc::new) else {
            thread::sleep(Duration::from_millis(100));
            continue;
        };
        recent.push_back(Arc::downgrade(&socket));
        if recent.len() > MOST_CONNECTIONS
            && let Some(oldest) = recent.pop_front().and_then(|oldest| oldest.upgrade())
        {
            let _ = oldest.shutdown(Shutdown::Both);
        }
        let service = Arc::clone(service);
        let _ = thread::Builder::new().spawn(move || respond(&socket, &*service));
    }
}

fn respond(mut socket: &TcpStream, service: &impl Monitored) -> Result<()> {
    let (mut head, mut len) = ([0; 16 << 10], 0);
    let (status, text) = loop {
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&head[..len])?.is_complete() {
            break answer(
                service,
                request.path.and_then(|path| path.split('?').next()).unwrap_or_default(),
            );
        }
        len +=
            NonZero::new(socket.read(&mut head[len..])?).context("the request is not whole")?.get();
    };
    let fields = format!(
        "Content-Type: {TEXT_FORMAT}\r\nContent-Length: {}\r\nConnection: close",
        text.len()
    );
    Ok(socket.write_all(format!("HTTP/1.1 {status}\r\n{fields}\r\n\r\n{text}").as_bytes())?)
}

fn answer(service: &impl Monitored, path: &str) -> (&'static str, String) {
    match path {
        "/metrics" => TextEncoder.encode_to_string(&service.metrics().0).map_or_else(
            |cause| ("500 Internal Server Error", format!("{cause}\n")),
            |text| ("200 OK", text),
        ),
        "/healthz" => {
            service.metrics();
            ("200 OK", "ok\n".into())
        }
        "/readyz" => service.unreadiness().map_or(("200 OK", "ok\n".into()), |reason| {
            ("503 Service Unavailable", format!("{reason}\n"))
        }),
        _ => ("404 Not Found", "there are /metrics, /healthz and /readyz\n".into()),
    }
}
