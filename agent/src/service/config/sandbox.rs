//! What the installed systemd unit forbids, which a check from a root shell would not run into.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Config;

const UNIT: &str = "tripline.service";
const LOWEST_FREE_PORT: &str = "/proc/sys/net/ipv4/ip_unprivileged_port_start";

/// The unit's properties, with its drop-ins applied.
pub struct Sandbox(HashMap<String, String>);

impl Sandbox {
    /// Returns `None` if systemd does not run this host, or has no such unit.
    pub fn installed() -> Option<Self> {
        fs::metadata("/run/systemd/system").ok()?;
        let shown = Command::new("systemctl").args(["show", UNIT]).output().ok()?;
        let this = Self::parse(&String::from_utf8_lossy(&shown.stdout));
        this.has("LoadState", "loaded").then_some(this)
    }

    fn parse(shown: &str) -> Self {
        let pairs = shown.lines().filter_map(|line| line.split_once('='));
        Self(pairs.map(|(key, value)| (key.into(), value.into())).collect())
    }

    fn words(&self, key: &str) -> impl Iterator<Item = &str> {
        self.0.get(key).into_iter().flat_map(|value| value.split_whitespace())
    }

    fn has(&self, key: &str, word: &str) -> bool {
        self.words(key).any(|found| found == word)
    }

    /// Whether the unit runs with this configuration file.
    pub fn reads(&self, file: &Path) -> bool {
        let words = self.words("ExecStart").map(|word| word.trim_start_matches("--config="));
        words.filter(|word| word.starts_with('/')).any(|path| real(path.as_ref()) == real(file))
    }

    /// Where the unit's relative paths start.
    pub fn working_directory(&self) -> &Path {
        self.words("WorkingDirectory")
            .next()
            .map_or("/", |path| path.trim_start_matches('!'))
            .as_ref()
    }

    /// A line for each thing that the configuration asks for and the unit cannot do.
    pub fn objections(&self, config: &Config) -> Vec<String> {
        let mut found = Vec::new();
        let fix = |line: &str| format!("\n  fix: add {line} with `systemctl edit tripline`");
        if let Some(port) =
            config.listen.map(|address| address.port()).filter(|&port| !self.can_bind(port))
        {
            let fix =
                fix("CAP_NET_BIND_SERVICE to CapabilityBoundingSet= and AmbientCapabilities=");
            found.push(format!("{UNIT} cannot listen on port {port}{fix}"));
        }
        for (name, capture) in &config.captures {
            let outputs = &capture.outputs;
            for files in [&outputs.json, &outputs.recording, &outputs.flight].into_iter().flatten()
            {
                let directory = real(&self.working_directory().join(&files.directory));
                if !self.can_write(&directory) {
                    let directory = directory.display();
                    let fix = fix(&format!("ReadWritePaths={directory}"));
                    found.push(format!("{name}: {UNIT} cannot write to {directory}{fix}"));
                }
            }
        }
        found.dedup();
        found
    }

    fn can_bind(&self, port: u16) -> bool {
        let lowest =
            fs::read_to_string(LOWEST_FREE_PORT).ok().and_then(|text| text.trim().parse().ok());
        let is_root = self.words("User").all(|user| user == "root");
        let set = if is_root { "CapabilityBoundingSet" } else { "AmbientCapabilities" };
        !(1..lowest.unwrap_or(1024)).contains(&port) || self.has(set, "cap_net_bind_service")
    }

    fn can_write(&self, directory: &Path) -> bool {
        const GRANTS: [(&str, &str); 5] = [
            ("ReadWritePaths", "/"),
            ("LogsDirectory", "/var/log"),
            ("StateDirectory", "/var/lib"),
            ("CacheDirectory", "/var/cache"),
            ("RuntimeDirectory", "/run"),
        ];
        let mut granted = GRANTS.iter().flat_map(|&(key, base)| {
            self.words(key)
                .map(move |word| Path::new(base).join(word.trim_start_matches(['-', '+'])))
        });
        // systemd cannot make a directory writable if it is not there when the unit starts.
        let is_usable = |path: &Path| path.exists() || !self.names("ReadWritePaths", path);
        !self.has("ProtectSystem", "strict")
            || granted.any(|path| directory.starts_with(real(&path)) && is_usable(&path))
    }

    fn names(&self, key: &str, path: &Path) -> bool {
        self.words(key).any(|word| Path::new(word.trim_start_matches(['-', '+'])) == path)
    }
}

/// Resolves the links in as much of a path as exists.
fn real(path: &Path) -> PathBuf {
    let resolve = |head: &Path| {
        let mut found = head.canonicalize().ok()?;
        found.extend(path.strip_prefix(head).ok()?);
        Some(found)
    };
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_unit_grants_is_writable() {
        let scratch = tempfile::tempdir().unwrap();
        let granted = scratch.path().display();
        std::os::unix::fs::symlink("/etc", scratch.path().join("link")).unwrap();
        let sandbox = Sandbox::parse(&format!(
            "ProtectSystem=strict\nLogsDirectory=tripline\nReadWritePaths=-/absent {granted}\n\
             ExecStart={{ path=/bin/t ; argv[]=/bin/t serve --config /etc/a.toml ; pid=0 }}\n"
        ));
        assert!(sandbox.reads("/etc/a.toml".as_ref()) && !sandbox.reads("/etc/b.toml".as_ref()));
        for (directory, objections) in [
            ("/var/log/tripline/new", 0),
            (&format!("{granted}/new"), 0),
            (&format!("{granted}/link/new"), 1),
            ("/var/log/tripline2", 1),
            ("/absent", 1),
            ("out", 1),
        ] {
            let text = format!("[capture.a]\nevent = 'a:one'\njson.directory = '{directory}'");
            let found = sandbox.objections(&Config::parse(&text).unwrap());
            assert_eq!(found.len(), objections, "{directory}: {found:?}");
        }
    }
}
