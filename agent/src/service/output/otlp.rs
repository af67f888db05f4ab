//! Sends batches of log records over OTLP/HTTP, and retries as its specification says.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use tripline_stream::decode::escape;
use tripline_stream::model::catalog::Catalog;
use tripline_stream::model::stream::Block;
use tripline_stream::output::otlp::response::Response;
use tripline_stream::output::otlp::{Batch, Part, response};
use ureq::Agent;
use ureq::http::{HeaderValue, header};
use ureq::tls::{self, Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig};

use super::{DroppedRange, Output, Queue};
use crate::service::config::OtlpOptions;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const RETRYABLE: [u16; 4] = [429, 502, 503, 504];
const MAX_RESPONSE_LEN: u64 = 64 << 10;

pub struct OtlpOutput {
    capture: String,
    settings: OtlpOptions,
    /// The client is made anew after a failure, which picks up renewed certificates.
    agent: Option<Agent>,
    batch: Batch,
    /// What each part of the batch holds.
    contents: Vec<DroppedRange>,
    due: Option<Instant>,
}

enum CollectorReply {
    Accepted(Response),
    Later { cause: anyhow::Error, after: Option<Duration> },
}

impl OtlpOutput {
    pub fn new(capture: &str, catalog: &Catalog, settings: &OtlpOptions) -> Result<Self> {
        let batch = Batch::new(capture, catalog, settings.batch_size as usize);
        let (capture, agent) = (capture.into(), Some(agent(settings)?));
        Ok(Self { capture, settings: settings.clone(), agent, batch, contents: vec![], due: None })
    }

    fn post(&mut self, body: &[u8]) -> Result<CollectorReply> {
        let later = |cause| Ok(CollectorReply::Later { cause, after: None });
        let agent = match self.agent.take().map_or_else(|| agent(&self.settings), Ok) {
            Ok(agent) => agent,
            Err(cause) => return later(cause),
        };
        let mut request =
            agent.post(&self.settings.endpoint).content_type("application/x-protobuf");
        for (name, value) in &self.settings.headers {
            request = request.header(name, value);
        }
        let mut response = match request.send(body) {
            Ok(response) => response,
            Err(cause) => return later(cause.into()),
        };
        self.agent = Some(agent);
        let body = response.body_mut().with_config().limit(MAX_RESPONSE_LEN).read_to_vec();
        let status = response.status();
        if status.is_success() {
            let answer = match body {
                Ok(body) => response::parse(response.body().mime_type(), &body),
                Err(ureq::Error::BodyExceedsLimit(_)) => None,
                Err(cause) => return later(anyhow!("the collector's answer broke off: {cause}")),
            };
            return answer.map(CollectorReply::Accepted).with_context(|| {
                format!("the endpoint answered {status}, but not as an OTLP collector does")
            });
        }
        let cause = anyhow!("the collector answered {status}");
        if !RETRYABLE.contains(&status.as_u16()) {
            return Err(cause);
        }
        let after = response.headers().get(header::RETRY_AFTER).and_then(retry_after);
        Ok(CollectorReply::Later { cause, after })
    }

    /// Tries until the collector has it, or until there is no point.
    fn send(&mut self, part: &Part, queue: &Queue) -> Result<()> {
        let body = self.batch.request(part);
        let (began, mut longest) = (Instant::now(), FIRST_PAUSE);
        loop {
            let (cause, after) = match self.post(&body)? {
                CollectorReply::Later { cause, after } => (cause, after),
                CollectorReply::Accepted(Response { rejected, why }) => {
                    // The collector does not say which they were, and they must not be sent again.
                    let count = rejected.min(part.records);
                    if count > 0 && queue.rejected.fetch_add(count, Relaxed) == 0 {
                        let why = escape::to_text(&why);
                        log::warn!(
                            "{}: the collector rejected {count} records: {why}",
                            self.capture
                        );
                    }
                    return Ok(());
                }
            };
            if !queue.failing.swap(true, Relaxed) {
                log::warn!("{}: the otlp output will try again: {cause:#}", self.capture);
            }
            // The pause is between half and all of `longest`, so that a fleet does not retry in
            // step.
            let jitter = (RandomState::new().hash_one(()) % 1000) as u32;
            let pause = (longest / 2 + longest / 2000 * jitter).max(after.unwrap_or_default());
            let pause = pause.min(self.settings.retry_for);
            if began.elapsed() >= self.settings.retry_for || !queue.pause(pause) {
                return Err(cause);
            }
            longest = LONGEST_PAUSE.min(2 * longest);
        }
    }
}

impl Output for OtlpOutput {
    fn write(&mut self, block: &Block) -> Result<()> {
        self.batch.add(block, |record, part| {
            self.contents.resize_with(part + 1, DroppedRange::default);
            self.contents[part].add_record(record, block.wall_offset);
        });
        let wait =
            if self.batch.has_full_part() { Duration::ZERO } else { self.settings.batch_age };
        let due = Instant::now() + wait;
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
        Ok(())
    }

    fn deadline(&self) -> Option<Instant> {
        self.due
    }

    fn commit(&mut self, queue: &Queue) -> Result<()> {
        self.due = None;
        let contents = std::mem::take(&mut self.contents);
        for (index, part) in self.batch.take_parts().iter().enumerate() {
            // What the collector has taken stays delivered, whatever becomes of the rest.
            if let Some(sent) = index.checked_sub(1) {
                let mut rest = DroppedRange::default();
                contents[index..].iter().for_each(|range| rest.join(range.clone()));
                *queue.pending() = rest;
                queue.delivered.fetch_add(contents[sent].len(), Relaxed);
            }
            self.send(part, queue)?;
        }
        Ok(())
    }
}

/// Parses a `Retry-After` header, which holds seconds or a date.
fn retry_after(value: &HeaderValue) -> Option<Duration> {
    let text = value.to_str().ok()?.trim();
    text.parse().ok().map(Duration::from_secs).or_else(|| {
        let date = DateTimeParser::new().parse_timestamp(text).ok()?;
        date.duration_since(Timestamp::now()).try_into().ok()
    })
}

/// Makes a client that talks to the endpoint alone: it follows no redirect, and uses no proxy.
fn agent(settings: &OtlpOptions) -> Result<Agent> {
    #[allow(deprecated, reason = "the alternative, aws-lc, takes minutes to build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider);
    if settings.endpoint.scheme_str() == Some("https") {
        tls = tls.root_certs(RootCerts::new_with_certs(&certificates(&settings.ca_file)?));
    }
    if let (Some(chain), Some(key)) = (&settings.cert_file, &settings.key_file) {
        let Ok(private) = PrivateKey::from_pem(&read(key)?) else {
            bail!("{} holds no private key in PEM form", key.display());
        };
        tls = tls.client_cert(Some(ClientCert::new_with_certs(&certificates(chain)?, private)));
    }
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .timeout_global(Some(settings.timeout))
        .user_agent(concat!("tripline/", env!("CARGO_PKG_VERSION")));
    Ok(config.build().into())
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn certificates(path: &Path) -> Result<Vec<Certificate<'static>>> {
    let certificate = |item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    };
    let found: Vec<_> = tls::parse_pem(&read(path)?).filter_map(certificate).collect();
    ensure!(!found.is_empty(), "{} holds no certificate in PEM form", path.display());
    Ok(found)
}
