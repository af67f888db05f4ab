//! The tables that say where a capture's stream goes.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Command};
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use ureq::http::{HeaderMap, HeaderName, HeaderValue, Uri};

use super::table::{CommandLine, Fault, TomlValue, as_table, fault};
use crate::options::values;

pub const KINDS: [&str; 4] = ["json", "recording", "flight", "otlp"];

const LEAST_QUOTA: u64 = 1 << 20;
/// Each new file has an opening to write and a directory to list.
const LEAST_FILE: u64 = 64 << 10;
const LEAST_AGE: Duration = Duration::from_millis(100);
const LARGEST_BATCH: u64 = 64 << 20;
const LARGEST_DEFAULT_FILE: u64 = 64 << 20;

#[derive(Clone, Args)]
pub struct FileOptions {
    #[arg(long, default_value = "/var/log/tripline")]
    pub directory: PathBuf,
    #[arg(long, value_parser = values::size)]
    rotate_size: Option<u64>,
    #[arg(long, value_parser = values::duration, default_value = "1h")]
    pub rotate_age: Duration,
    #[arg(long, value_parser = values::size, default_value = "512M")]
    pub quota: u64,
}

impl FileOptions {
    pub fn rotate_size(&self) -> u64 {
        self.rotate_size.unwrap_or((self.quota / 8).min(LARGEST_DEFAULT_FILE))
    }
}

#[derive(Clone, Args)]
pub struct OtlpOptions {
    #[arg(long, value_parser = endpoint)]
    pub endpoint: Uri,
    #[arg(skip)]
    pub headers: HeaderMap,
    #[arg(long, default_value = "/etc/ssl/certs/ca-certificates.crt")]
    pub ca_file: PathBuf,
    #[arg(long, requires = "key_file")]
    pub cert_file: Option<PathBuf>,
    #[arg(long, requires = "cert_file")]
    pub key_file: Option<PathBuf>,
    #[arg(long, value_parser = batch_size, default_value = "1M")]
    pub batch_size: u64,
    #[arg(long, value_parser = values::duration, default_value = "1s")]
    pub batch_age: Duration,
    #[arg(long, value_parser = values::positive_duration, default_value = "10s")]
    pub timeout: Duration,
    #[arg(long, value_parser = values::duration, default_value = "5m")]
    pub retry_for: Duration,
}

fn batch_size(text: &str) -> Result<u64, String> {
    Some(values::size(text)?)
        .filter(|&size| size <= LARGEST_BATCH)
        .ok_or("a batch is at most 64M".into())
}

/// As with `OTEL_EXPORTER_OTLP_ENDPOINT`, a bare address gets the path for logs. It may hold a
/// password, so no message shows it.
fn endpoint(text: &str) -> Result<Uri, &'static str> {
    const EXPECTED: &str = "expected an OTLP/HTTP address, such as https://collector:4318";
    let uri: Uri = text.trim().parse().map_err(|_| EXPECTED)?;
    let place = uri
        .authority()
        .and_then(|authority| authority.as_str().rsplit('@').next())
        .ok_or(EXPECTED)?;
    let host = uri.host().unwrap_or_default();
    // A slash in a password ends the authority, and the user's name would be taken for the host.
    if uri.path().contains('@') {
        return Err("a password with a / belongs in `headers`; in a path, write @ as %40");
    } else if host.is_empty() || place != host && uri.port_u16().is_none_or(|port| port == 0) {
        return Err(EXPECTED);
    }
    match (uri.scheme_str(), uri.path(), uri.query()) {
        (Some("http" | "https"), "/", None) => {
            format!("{uri}v1/logs").parse().map_err(|_| EXPECTED)
        }
        (Some("http" | "https"), ..) => Ok(uri),
        _ => Err(EXPECTED),
    }
}

#[derive(Clone, Default)]
pub struct Outputs {
    pub json: Option<FileOptions>,
    pub recording: Option<FileOptions>,
    pub flight: Option<FileOptions>,
    pub otlp: Option<OtlpOptions>,
}

fn line(kind: &str, table: Spanned<&DeTable>) -> Result<CommandLine, Fault> {
    let command = Command::new("output");
    match kind {
        "otlp" => CommandLine::new(OtlpOptions::augment_args(command), table, &["headers"]),
        _ => CommandLine::new(FileOptions::augment_args(command), table, &[]),
    }
}

/// Checks the keys of the file's own tables, which hold defaults for every capture's.
pub fn check_defaults(file: &DeTable) -> Result<(), Fault> {
    KINDS.into_iter().filter_map(|kind| Some((kind, file.get(kind)?))).try_for_each(
        |(kind, value)| line(kind, Spanned::new(value.span(), as_table(kind, value)?)).map(drop),
    )
}

impl Outputs {
    /// Adds to `identity` all that it reads. A flight recorder needs no table of its own.
    pub fn read(
        capture: Spanned<&DeTable>,
        file: &DeTable,
        has_flight: bool,
        identity: &mut Vec<String>,
    ) -> Result<Self, Fault> {
        let mut outputs = Self::default();
        for kind in KINDS {
            let defaults = file.get(kind).and_then(|value| value.get_ref().as_table());
            let mut table = defaults.cloned().unwrap_or_default();
            let given = capture.get_ref().get(kind);
            match given.map(|value| (value, value.get_ref())) {
                None if kind == "flight" && has_flight => {}
                None | Some((_, DeValue::Boolean(false))) => continue,
                Some((value, _)) if kind == "flight" && !has_flight => {
                    return Err(fault(value, "a flight recorder needs `last` in its capture"));
                }
                Some((_, DeValue::Boolean(true))) => {}
                Some((value, _)) => table.extend(as_table(kind, value)?.clone()),
            }
            let table = Spanned::new(given.map_or(capture.span(), Spanned::span), &table);
            let line = line(kind, table.clone())?;
            identity.extend(line.words().cloned().chain([kind.into()]));
            match kind {
                "json" => outputs.json = Some(files(&line, &table)?),
                "recording" => outputs.recording = Some(files(&line, &table)?),
                "flight" => outputs.flight = Some(files(&line, &table)?),
                _ => {
                    let headers = table.get_ref().get("headers");
                    let headers = headers.map(|table| read_headers(table, identity)).transpose()?;
                    outputs.otlp =
                        Some(OtlpOptions { headers: headers.unwrap_or_default(), ..line.parse()? });
                }
            }
        }
        Ok(outputs)
    }

    pub fn is_empty(&self) -> bool {
        [&self.json, &self.recording, &self.flight].iter().all(|files| files.is_none())
            && self.otlp.is_none()
    }
}

fn files(line: &CommandLine, table: &Spanned<&DeTable>) -> Result<FileOptions, Fault> {
    let files: FileOptions = line.parse()?;
    let refuse = |key, message| {
        let at = table.get_ref().get(key).map_or(table.span(), Spanned::span);
        Err(Fault { at, message: String::from(message) })
    };
    if files.quota < LEAST_QUOTA {
        refuse("quota", "a quota is at least 1M")
    } else if files.rotate_size() > files.quota / 2 {
        refuse("rotate-size", "`rotate-size` is at most half of `quota`")
    } else if files.rotate_size() < LEAST_FILE {
        refuse("rotate-size", "`rotate-size` is at least 64K")
    } else if files.rotate_age < LEAST_AGE {
        refuse("rotate-age", "`rotate-age` is at least 100ms")
    } else if files.directory.starts_with("~") {
        refuse("directory", "no shell expands ~ here; write the whole path")
    } else {
        Ok(files)
    }
}

/// A value may be a secret, so no message shows one.
fn read_headers(table: &TomlValue, identity: &mut Vec<String>) -> Result<HeaderMap, Fault> {
    let mut headers = HeaderMap::new();
    for (name, value) in as_table("headers", table)? {
        let text = value.get_ref().as_str().ok_or_else(|| fault(value, "expected a string"))?;
        if text.trim().is_empty() {
            return Err(fault(value, "this header is empty"));
        }
        let mut secret = HeaderValue::from_str(text.trim())
            .map_err(|_| fault(value, "a header's value is one line of text"))?;
        secret.set_sensitive(true);
        let header =
            HeaderName::try_from(name.get_ref().as_ref()).map_err(|error| fault(name, error))?;
        identity.push(format!("{header}: {text}"));
        headers.try_insert(header, secret).map_err(|error| fault(name, error))?;
    }
    Ok(headers)
}
