//! The files that one `--path` stands for.

use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use globset::{Glob, GlobMatcher};

use super::links;
use super::mounts::below;

/// Each form is a path without a final slash, and a glob for what is below it. Without a glob, it
/// is that file and all that is below it.
#[derive(Clone, Debug, Default)]
pub struct PathPattern(Vec<(Vec<u8>, Option<GlobMatcher>)>);

impl PathPattern {
    /// `path` is absolute and has no final slash.
    pub fn matches(&self, path: &[u8]) -> bool {
        self.0.iter().any(|(start, glob)| {
            below(path, start).is_some_and(|rest| {
                glob.as_ref().is_none_or(|glob| glob.is_match(OsStr::from_bytes(rest)))
            })
        })
    }

    fn add(&mut self, start: &Path, glob: Option<&GlobMatcher>) {
        let found = links::follow("/".as_ref(), start, true);
        for path in found.spellings.into_iter().chain([found.path]) {
            let mut path = path.into_os_string().into_vec();
            path.pop_if(|byte| *byte == b'/');
            self.0.push((path, glob.cloned()));
        }
    }

    fn add_glob(&mut self, start: &Path, glob: &str, is_directory: bool) -> Result<(), String> {
        if glob.split('/').any(|name| name == "..") {
            return Err("`..` cannot follow a wildcard".into());
        }
        for end in ["", "/*"].into_iter().take(1 + usize::from(is_directory)) {
            let glob =
                Glob::new(&format!("{glob}{end}")).map_err(|error| error.kind().to_string())?;
            self.add(start, Some(&glob.compile_matcher()));
        }
        Ok(())
    }
}

impl FromStr for PathPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let names: Vec<_> = text.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
        let (mut pattern, is_directory) = (Self::default(), text.ends_with('/'));
        let mut start = match text.chars().next() {
            None => return Err("expected a path or a glob, such as '/srv/data/*'".into()),
            Some('*') => {
                pattern.add_glob("/".as_ref(), &names.join("/"), is_directory)?;
                return Ok(pattern);
            }
            Some('/') => PathBuf::from("/"),
            Some(_) => std::env::current_dir()
                .map_err(|error| format!("cannot find the working directory: {error}"))?,
        };
        for (position, name) in names.iter().enumerate() {
            if name.contains(['*', '?', '[', '{', '\\']) {
                let glob = format!("/{}", names[position..].join("/"));
                let added = pattern.add_glob(&start, &glob, is_directory);
                // A name that exists stands for itself too.
                if start.join(name).symlink_metadata().is_err() {
                    return added.map(|()| pattern);
                }
            }
            start.push(name);
        }
        pattern.add(&start, None);
        Ok(pattern)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn matches(text: &str, path: &str) -> bool {
        text.parse::<PathPattern>().unwrap().matches(path.as_bytes())
    }

    #[test]
    fn a_name_is_matched_whole() {
        for (text, path, expected) in [
            ("/missing/a", "/missing/a/b", true),
            ("/missing/a", "/missing/ab", false),
            ("/missing/*", "/missing", false),
            ("/missing/?", "/missing/a/b", false),
            ("/missing/?/", "/missing/a/b", true),
            ("/missing/{a,b/c}/d", "/missing/b/c/d", true),
            ("*.conf", "/missing/a.conf", true),
            ("/", "/missing", true),
        ] {
            assert_eq!(matches(text, path), expected, "{text} and {path}");
        }
        for bad in ["", "/missing/[", "/missing/*/../a"] {
            assert!(bad.parse::<PathPattern>().is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_spelling_is_the_same_pattern(text in r"/missing(/|/\.|/x/\.\.){0,4}/a(/|/\.){0,2}/\*") {
            prop_assert!(matches(&text, "/missing/a/f") && !matches(&text, "/missing/x/f"));
        }

        #[test]
        fn text_under_a_directory_matches_nothing_outside_it(text in r"[a/*?\[\]{},\\é]{0,9}") {
            let pattern = format!("/missing/{text}").parse::<PathPattern>();
            prop_assert!(!pattern.is_ok_and(|pattern| pattern.matches(b"/other/a")));
        }
    }
}
