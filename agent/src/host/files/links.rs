//! Follows the symbolic links in a path, as the agent sees them now. The path need not exist.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use tripline_common::lookup::MAX_LINKS;

#[derive(Debug, Default)]
pub struct ResolvedPath {
    pub path: PathBuf,
    /// The whole path as it was spelled at each link, with the links before that one resolved.
    pub spellings: Vec<PathBuf>,
    /// The Unix time in nanoseconds since which the path has led here, if the agent can tell.
    pub since: Option<i64>,
}

fn changed(file: &Metadata) -> i64 {
    file.ctime().saturating_mul(1_000_000_000).saturating_add(file.ctime_nsec())
}

/// Looks `rest` up from a directory whose own path has no link.
pub fn follow(directory: &Path, rest: &Path, follows_last: bool) -> ResolvedPath {
    let mut found =
        ResolvedPath { path: directory.into(), since: Some(0), ..ResolvedPath::default() };
    let mut rest = rest.to_owned();
    loop {
        let mut names = rest.components();
        let Some(name) = names.next() else { return found };
        let mut after = names.as_path().to_owned();
        match name {
            Component::RootDir => found.path = "/".into(),
            Component::ParentDir => drop(found.path.pop()),
            Component::Normal(name) if follows_last || after.components().next().is_some() => {
                if let Some(content) = found.enter(name.as_ref(), &after) {
                    after = content.components().chain(after.components()).collect();
                }
            }
            other => found.path.extend(Path::new(&other).file_name()),
        }
        rest = after;
    }
}

impl ResolvedPath {
    /// Moves to a name, unless that is a link to follow. Then it returns the content.
    fn enter(&mut self, name: &Path, after: &Path) -> Option<PathBuf> {
        let path = self.path.join(name);
        let [parent, file] = [&self.path, &path].map(|path| fs::symlink_metadata(path).ok());
        // Making or renaming an entry changes both the file and its directory, so the entry is no
        // newer than the earlier of their times.
        let entry_made = parent.iter().chain(&file).map(changed).min();
        self.since = self.since.zip(entry_made).map(|(before, made)| before.max(made));
        if file.is_some_and(|file| file.is_symlink()) {
            // These two links mean another task to whoever else looks.
            let is_own = path == Path::new("/proc/self") || path == Path::new("/proc/thread-self");
            if !is_own
                && self.spellings.len() < MAX_LINKS as usize
                && let Ok(content) = fs::read_link(&path)
            {
                // A task's links lead to files that their content may not name.
                self.since = self.since.filter(|_| !path.starts_with("/proc"));
                self.spellings.push(path.components().chain(after.components()).collect());
                return Some(content);
            }
            self.since = None;
        }
        self.path = path;
        None
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_path_leads_where_the_kernel_says(rest in r"((a|b|up|deep|whole|loop|\.|\.\.)//?){1,5}") {
            let top = tempfile::tempdir().unwrap();
            let root = top.path().canonicalize().unwrap();
            fs::create_dir_all(root.join("a/b")).unwrap();
            let links = [("..", "a/up"), ("a/b", "deep"), ("loop", "loop")];
            links.iter().for_each(|(to, name)| symlink(to, root.join(name)).unwrap());
            symlink(root.join("deep"), root.join("whole")).unwrap();
            let found = follow(&root, rest.as_ref(), true);
            if let Ok(real) = root.join(&rest).canonicalize() {
                prop_assert_eq!(found.path, real);
            }
        }
    }
}
