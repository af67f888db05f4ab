//! Turns a unit's name as users know it into the name of its cgroup.

use std::fs;
use std::path::{Path, PathBuf};

/// Where the system's manager looks for units, in its order.
const UNIT_PATH: [&str; 13] = [
    "/etc/systemd/system.control",
    "/run/systemd/system.control",
    "/run/systemd/transient",
    "/run/systemd/generator.early",
    "/etc/systemd/system",
    "/etc/systemd/system.attached",
    "/run/systemd/system",
    "/run/systemd/system.attached",
    "/run/systemd/generator",
    "/usr/local/lib/systemd/system",
    "/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/run/systemd/generator.late",
];
/// Links may form a loop.
const MAX_ALIASES: usize = 8;
/// A name that starts with one of these and a dot could be that of a file in a cgroup.
const RESERVED: &str = "cgroup cpu cpuacct cpuset io blkio memory devices pids bpf-firewall \
    bpf-devices bpf-foreign bpf-socket-bind bpf-restrict-network-interfaces";

pub struct UnitFiles(Vec<PathBuf>);

impl UnitFiles {
    pub fn of_host() -> Self {
        Self(UNIT_PATH.iter().map(PathBuf::from).collect())
    }

    /// The name that an alias stands for. Any other stays as it is.
    pub fn real_name(&self, name: &str) -> String {
        let names = std::iter::successors(Some(name.to_owned()), |name| self.alias_target(name));
        names.take(MAX_ALIASES).last().unwrap_or_default()
    }

    /// Finds a unit's own file, or else its template's.
    pub fn find(&self, name: &str) -> Option<PathBuf> {
        let template = instance(name).and_then(|instance| with_instance(name, instance, ""));
        [name.to_owned()].into_iter().chain(template).find_map(|name| {
            self.0
                .iter()
                .map(|directory| directory.join(&name))
                .find(|path| path.symlink_metadata().is_ok())
        })
    }

    /// A link that leads out of the search path only says where the unit's file is kept.
    fn alias_target(&self, name: &str) -> Option<String> {
        let link = self.find(name)?;
        let target = link.parent()?.join(fs::read_link(&link).ok()?);
        let directory = target.parent()?.canonicalize().ok()?;
        self.0
            .iter()
            .find(|searched| searched.canonicalize().is_ok_and(|real| real == directory))?;
        let target = target.file_name()?.to_str()?;
        let filled = instance(name).and_then(|instance| with_instance(target, "", instance));
        let target = filled.unwrap_or(target.into());
        let is_same_kind = Path::new(&target).extension() == Path::new(name).extension();
        (is_same_kind && target != name).then_some(target)
    }
}

/// The instance in a unit's name, such as `tty1` in `getty@tty1.service`.
fn instance(name: &str) -> Option<&str> {
    Some(name.rsplit_once('.')?.0.split_once('@')?.1)
}

fn with_instance(name: &str, old: &str, new: &str) -> Option<String> {
    (instance(name)? == old).then(|| name.replacen(&format!("@{old}."), &format!("@{new}."), 1))
}

/// Escapes a name as systemd's `cg_escape` does.
pub fn escape(name: &str) -> String {
    let first = name.split('.').next().unwrap_or_default();
    let is_reserved = name.starts_with(['_', '.']) || RESERVED.split(' ').any(|word| word == first);
    format!("{}{name}", if is_reserved { "_" } else { "" })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_links_within_the_search_path_are_aliases() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        ["etc", "lib", "opt"].iter().for_each(|directory| fs::create_dir(at(directory)).unwrap());
        for file in ["lib/ssh.service", "lib/getty@.service", "opt/v2.service", "etc/own.service"] {
            fs::write(at(file), "").unwrap();
        }
        for (link, target) in [
            ("etc/sshd.service", "../lib/ssh.service"),
            ("lib/secure.service", "sshd.service"),
            ("lib/autovt@.service", "getty@.service"),
            ("etc/console@x.service", "../lib/getty@.service"),
            ("etc/linked.service", "../opt/v2.service"),
            ("etc/masked.service", "/dev/null"),
            ("lib/own.service", "ssh.service"),
        ] {
            symlink(target, at(link)).unwrap();
        }
        let files = UnitFiles(vec![at("etc"), at("lib")]);
        let real = |name| files.real_name(&format!("{name}.service")).replace(".service", "");
        assert_eq!(["sshd", "secure", "ssh"].map(real), ["ssh"; 3]);
        assert_eq!(["autovt@tty1.a", "console@x"].map(real), ["getty@tty1.a", "getty@x"]);
        let kept = ["linked", "masked", "own", "absent", "getty@tty2"];
        assert_eq!(kept.map(real), kept);
    }

    #[test]
    fn only_names_that_could_be_a_cgroups_files_are_escaped() {
        let names = ["cpu.service", "_a.service", "cgroup.a.scope", "cpus.service"];
        let escaped = ["_cpu.service", "__a.service", "_cgroup.a.scope", "cpus.service"];
        assert_eq!(names.map(escape), escaped);
    }
}
