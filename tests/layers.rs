//! The modules import one way, in the order in which the architecture page lists them.

use std::{fs, path::Path};

/// From the top down.
const LAYERS: [&str; 11] = [
    "gpu",
    "global",
    "api",
    "pool",
    "threads",
    "account",
    "front_end",
    "pages",
    "block_pool",
    "storage",
    "base",
];

/// The first name of each path that starts at `crate::`, outside comments and unit tests.
fn imports(source: &str) -> Vec<String> {
    let lines = source.lines().take_while(|line| !line.starts_with("#[cfg(all(test"));
    let code: String = lines.map(|line| line.split("//").next().unwrap_or("")).collect();
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        let paths = path.strip_prefix('{').map_or(vec![path], group_members);
        for path in paths {
            let is_in_name = |letter: &char| letter.is_alphanumeric() || *letter == '_';
            names.push(path.trim_start().chars().take_while(is_in_name).collect());
        }
    }
    names.retain(|name: &String| !name.is_empty());
    names
}

/// The members of a group such as `{a::{b, c}, d}`, given the text after its opening brace.
fn group_members(text: &str) -> Vec<&str> {
    let (mut members, mut depth) = (vec![text], 0);
    for (index, letter) in text.char_indices() {
        match letter {
            '{' => depth += 1,
            '}' if depth == 0 => break,
            '}' => depth -= 1,
            ',' if depth == 0 => members.push(&text[index + 1..]),
            _ => {}
        }
    }
    members
}

fn check_folder(folder: &Path, allowed: &[&str]) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            check_folder(&path, allowed);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            // What the crate's root exports is not allowed either, since that hides its layer.
            for name in imports(&fs::read_to_string(&path).unwrap()) {
                assert!(allowed.contains(&name.as_str()), "{} imports {name}", path.display());
            }
        }
    }
}

#[test]
fn each_module_imports_only_from_those_below_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for (index, layer) in LAYERS.iter().enumerate().skip(1) {
        check_folder(&source.join(layer), &LAYERS[index..]);
    }
    let folders =
        fs::read_dir(source).unwrap().filter(|entry| entry.as_ref().unwrap().path().is_dir());
    assert_eq!(folders.count(), LAYERS.len(), "a folder has no place in the order");
}

#[test]
fn imports_are_found_in_groups_and_in_paths() {
    let source = "use crate::{a::{b, c},\n d,\n};\n// crate::e\nfn f() { crate::G::h() }";
    assert_eq!(imports(source), ["a", "d", "G"]);
}
