//! `--metrics`: `/metrics`, `/healthz` and `/readyz` over HTTP.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, anyhow};
use prometheus::{TEXT_FORMAT, TextEncoder};
use tiny_http::{Header, Response, Server};

use crate::metrics::Metrics;
use crate::options::parse_listen;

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
        let server = Server::from_listener(listener, None).map_err(|cause| anyhow!(cause))?;
        thread::spawn(move || {
            for request in server.incoming_requests() {
                let (status, text) =
                    answer(&*service, request.url().split('?').next().unwrap_or_default());
                let kind = Header::from_bytes("Content-Type", TEXT_FORMAT).expect("it is ASCII");
                // A client that does not read must not keep the probes from their answers.
                let _ = thread::Builder::new().spawn(move || {
                    request.respond(
                        Response::from_string(text).with_status_code(status).with_header(kind),
                    )
                });
            }
        });
        Ok(Some(addr))
    }
}

fn answer(service: &impl Monitored, path: &str) -> (u16, String) {
    match path {
        "/metrics" => TextEncoder
            .encode_to_string(&service.metrics().0)
            .map_or_else(|cause| (500, format!("{cause}\n")), |text| (200, text)),
        "/healthz" => {
            service.metrics();
            (200, "ok\n".into())
        }
        "/readyz" => service
            .unreadiness()
            .map_or((200, "ok\n".into()), |reason| (503, format!("{reason}\n"))),
        _ => (404, "there are /metrics, /healthz and /readyz\n".into()),
    }
}
