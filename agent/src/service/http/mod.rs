//! Serves `/metrics` and `/healthz`, one request for each connection.

mod pages;

use std::fmt::Write;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::net::sockopt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinHandle};
use tokio::time::{sleep, timeout};

use self::pages::{MetricsPages, ResponseBody};
use super::metrics;
use super::status::{CaptureState, ServiceStatus, SharedStatus};

const MAX_REQUEST_LEN: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
/// Past this many connections the oldest is closed, so that idle ones cannot shut a scraper out.
const MAX_CONNECTIONS: usize = 64;
/// Left to itself, the kernel would hold megabytes for each scraper that does not read.
const SEND_BUFFER: usize = 128 << 10;
const LONGEST_EXCHANGE: Duration = Duration::from_secs(10);

pub struct Server {
    /// The address as it was configured, whose port may be 0.
    pub address: SocketAddr,
    task: JoinHandle<()>,
}

impl Server {
    /// The old server stops first, since the two may share a port. A failure brings it back.
    pub async fn replace(
        server: &mut Option<Self>,
        address: Option<SocketAddr>,
        shared: &SharedStatus,
    ) -> Result<()> {
        let old = server.as_ref().map(|server| server.address);
        if let Some(Self { task, .. }) = server.take() {
            task.abort();
            let _ = task.await;
        }
        let error = match Self::bind(address, shared).await {
            Ok(new) => {
                *server = new;
                return Ok(());
            }
            Err(error) => error,
        };
        *server = Self::bind(old, shared).await?;
        Err(error)
    }

    async fn bind(address: Option<SocketAddr>, shared: &SharedStatus) -> Result<Option<Self>> {
        let Some(address) = address else { return Ok(None) };
        let listener = TcpListener::bind(address).await;
        let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
        // Connections inherit both options. The timeout frees what a closed one has left unsent.
        sockopt::set_socket_send_buffer_size(&listener, SEND_BUFFER)?;
        sockopt::set_tcp_user_timeout(&listener, LONGEST_EXCHANGE.as_millis() as u32)?;
        log::info!("serving http://{}/metrics", listener.local_addr()?);
        Ok(Some(Self { address, task: tokio::spawn(accept(listener, shared.clone())) }))
    }
}

async fn accept(listener: TcpListener, shared: SharedStatus) {
    let (mut connections, pages) = (Vec::<AbortHandle>::new(), MetricsPages::default());
    loop {
        let Ok((connection, _)) = listener.accept().await else {
            // Descriptors may have run out.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() == MAX_CONNECTIONS {
            connections.remove(0).abort();
        }
        let exchange =
            timeout(LONGEST_EXCHANGE, exchange(connection, shared.clone(), pages.clone()));
        connections.push(tokio::spawn(exchange).abort_handle());
        // The new connection gets its turn before a burst of others can push it out.
        tokio::task::yield_now().await;
    }
}

async fn exchange(
    mut connection: TcpStream,
    shared: SharedStatus,
    pages: MetricsPages,
) -> io::Result<()> {
    let mut bytes = Vec::with_capacity(MAX_REQUEST_LEN);
    let (wants_body, (status, body)) = loop {
        if connection.read_buf(&mut bytes).await? == 0 {
            return Ok(());
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let answer = match (request.parse(&bytes), request.method, request.path) {
            (Ok(httparse::Status::Partial), ..) if bytes.len() < MAX_REQUEST_LEN => continue,
            (Ok(httparse::Status::Complete(_)), Some("GET" | "HEAD"), Some(path)) => {
                route(path, &shared, &pages).await
            }
            (Ok(httparse::Status::Complete(_)), ..) => {
                ("501 Not Implemented", ResponseBody::new(String::new()))
            }
            _ => ("400 Bad Request", ResponseBody::new(String::new())),
        };
        break (request.method != Some("HEAD"), answer);
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         X-Content-Type-Options: nosniff\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.text.len()
    );
    connection.write_all(head.as_bytes()).await?;
    tokio::select! {
        sent = connection.write_all(if wants_body { body.text.as_bytes() } else { b"" }) => sent?,
        () = body.withdrawn() => {}
    }
    connection.shutdown().await
}

async fn route(
    target: &str,
    shared: &SharedStatus,
    pages: &MetricsPages,
) -> (&'static str, Arc<ResponseBody>) {
    let (status, text) = match target.split('?').next() {
        Some("/metrics") => {
            let shared = shared.clone();
            match pages.fresh(move || metrics::render(&shared.overview())).await {
                Ok(page) => return ("200 OK", page),
                Err(error) => ("500 Internal Server Error", format!("{error:#}\n")),
            }
        }
        Some("/healthz") => health(&shared.overview()),
        _ => ("404 Not Found", "There are /metrics and /healthz.\n".into()),
    };
    (status, ResponseBody::new(text))
}

/// A capture that this host cannot run leaves the service healthy, unless it can run none.
fn health(overview: &ServiceStatus) -> (&'static str, String) {
    let (mut body, mut is_sound) = (String::new(), true);
    for (name, status) in &overview.captures {
        let has_gaps = || status.stats.as_ref().is_some_and(|stats| stats.counts().gaps > 0);
        let fault = match () {
            () if status.stalled => Some("stalled"),
            () if status.fails_on_loss && has_gaps() => Some("has lost events"),
            () => None,
        };
        is_sound &= fault.is_none();
        let _ = writeln!(body, "{name}: {}", fault.unwrap_or(status.state.into()));
    }
    is_sound &= overview.captures.values().any(|status| status.state != CaptureState::Disabled);
    (if is_sound { "200 OK" } else { "503 Service Unavailable" }, body)
}
