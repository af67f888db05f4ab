//! The agent's modules import each other only as `docs/architecture.md` says.

use std::fs;
use std::path::Path;

/// A module may import those of earlier layers alone.
const LAYERS: [&str; 10] = [
    "sys spec",
    "host",
    "perf workload",
    "plan",
    "capture stacks options",
    "enrich diagnose",
    "session",
    "stat",
    "service",
    "cli",
];

fn layer(module: &str) -> usize {
    let found = LAYERS.iter().position(|it| it.split(' ').any(|it| it == module));
    found.unwrap_or_else(|| panic!("{module} is in no layer"))
}

/// The modules that a file or a directory names, outside its tests.
fn imports(path: &Path) -> Vec<String> {
    if path.file_stem().is_some_and(|it| it.to_string_lossy().ends_with("tests")) {
        return Vec::new();
    } else if path.is_dir() {
        return fs::read_dir(path).unwrap().flat_map(|it| imports(&it.unwrap().path())).collect();
    }
    let text = String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let names = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(", ").collect(),
        None => vec![rest],
    });
    names.map(|it| it.chars().take_while(char::is_ascii_alphabetic).collect()).collect()
}

#[test]
fn imports_run_one_way() {
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../agent/src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        for imported in imports(&path).iter().filter(|it| *it != module) {
            assert!(layer(imported) < layer(module), "{module} imports {imported}");
        }
    }
}
