//! The shape of the source that ARCHITECTURE.md describes: which modules may import which.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// Each module, with those that it names.
type Imports = BTreeMap<String, BTreeSet<String>>;

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// The text of a file, or of all the Rust files below a folder, less their comments.
fn code(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code(&entry.unwrap().path())).collect();
    }
    let text =
        if path.extension().is_some_and(|it| it == "rs") { fs::read_to_string(path).unwrap() } else { String::new() };
    text.lines().filter(|line| !line.trim_start().starts_with("//")).flat_map(|line| [line, "\n"]).collect()
}

fn first_word(text: &str) -> &str {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
}

/// The names that come straight after a prefix, as `a` and `c` do in `prefix::{a::b, c}`.
fn names_after(prefix: &str, code: &str) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for rest in code.split(prefix).skip(1) {
        match rest.strip_prefix('{') {
            Some(list) => {
                names.extend(list.split('}').next().unwrap().split(',').map(|it| first_word(it.trim()).to_owned()))
            }
            None => _ = names.insert(first_word(rest).to_owned()),
        }
    }
    names
}

fn modules(folder: &Path) -> BTreeMap<String, String> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let named = paths.map(|path| (path.file_stem().unwrap().to_str().unwrap().to_owned(), code(&path)));
    named.filter(|(name, code)| !["lib", "mod"].contains(&name.as_str()) && !code.is_empty()).collect()
}

/// A module counts as imported if it is named, or if a type that it declares is.
fn imports(folder: &str, prefixes: &[&str]) -> Imports {
    let modules = modules(&source(folder));
    let declares = |code: &str, name: &str| {
        let kinds = ["pub struct ", "pub enum ", "pub type ", "pub const ", "pub trait ", "pub fn "];
        code.lines()
            .any(|line| kinds.iter().any(|kind| line.strip_prefix(kind).is_some_and(|rest| first_word(rest) == name)))
    };
    let mut imports = Imports::new();
    for (module, code) in &modules {
        let names: BTreeSet<String> = prefixes.iter().flat_map(|prefix| names_after(prefix, code)).collect();
        let is_named = |other: &str, its_code: &str| {
            names.iter().any(|name| name == other || !modules.contains_key(name) && declares(its_code, name))
        };
        let others = modules.iter().filter(|(other, its_code)| *other != module && is_named(other, its_code));
        imports.insert(module.clone(), others.map(|(other, _)| other.clone()).collect());
    }
    imports
}

/// What is left once every module that leads to no cycle has been taken away.
fn cycles(mut imports: Imports) -> Imports {
    assert!(imports.values().any(|others| !others.is_empty()), "no import was found among {imports:?}");
    while let Some(leaf) = imports.iter().find(|(_, others)| others.is_empty()).map(|(name, _)| name.clone()) {
        imports.remove(&leaf);
        for others in imports.values_mut() {
            others.remove(&leaf);
        }
    }
    imports
}

#[test]
fn the_servers_layers_import_only_those_below_them() {
    let layers = ["runtime", "compat", "http", "services", "engine", "access"];
    let imports = imports("server/src", &["crate::"]);
    assert_eq!(BTreeSet::from_iter(imports.keys().map(String::as_str)), layers.into());
    for (depth, layer) in layers.iter().enumerate() {
        assert!(
            imports[*layer].iter().all(|other| layers[depth..].contains(&other.as_str())),
            "{layer}: {:?}",
            imports[*layer]
        );
    }
}

#[test]
fn no_service_imports_one_that_imports_it() {
    assert_eq!(cycles(imports("server/src/services", &["crate::services::"])), Imports::new());
}

#[test]
fn only_start_up_names_an_executor() {
    for (layer, code) in modules(&source("server/src")) {
        assert_eq!(code.contains("allot_kube") || code.contains("allot_local"), layer == "runtime", "{layer}");
    }
}

#[test]
fn the_cores_model_has_no_cycle_and_imports_nothing_above_it() {
    assert_eq!(cycles(imports("core/src/model", &["crate::", "super::"])), Imports::new());
    for folder in ["core/src/model/job", "core/src/model/layout"] {
        assert_eq!(cycles(imports(folder, &["super::"])), Imports::new(), "{folder}");
    }
    let named = names_after("crate::", &code(&source("core/src/model")));
    let above: Vec<String> = modules(&source("core/src")).into_keys().filter(|module| named.contains(module)).collect();
    assert!(above.iter().all(|module| module == "model") && !named.contains("Scheduler"), "{above:?}");
}
