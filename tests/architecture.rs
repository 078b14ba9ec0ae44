//! Dependency rules, checked on the source text of the workspace.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::resolve_repository_path;

/// The text of each file of a crate, by its path relative to `src`.
type CrateSources = BTreeMap<PathBuf, String>;
/// The top-level modules that each top-level module imports.
type ImportGraph = BTreeMap<String, BTreeSet<String>>;

#[test]
fn top_level_modules_have_no_import_cycle() {
    let mut cycles = Vec::new();
    for crate_directory in list_workspace_crates() {
        let graph = build_import_graph(&read_sources(&crate_directory.join("src")));
        if let Some(cycle) = find_cycle(&graph) {
            cycles.push(format!("{}: {}", crate_directory.display(), cycle.join(" -> ")));
        }
    }
    assert!(cycles.is_empty(), "move the shared items of each import cycle to a module of their own: {cycles:#?}");
}

#[test]
fn pipeline_crate_does_not_depend_on_ballista_or_tonic() {
    let manifest = fs::read_to_string(resolve_repository_path("crates/pipeline/Cargo.toml")).unwrap().to_lowercase();
    for name in ["ballista", "tonic"] {
        assert!(!manifest.contains(name), "crates/pipeline/Cargo.toml names {name}, which belongs in the scheduler");
    }
}

#[test]
fn container_build_context_has_every_crate() {
    let patterns = fs::read_to_string(resolve_repository_path(".dockerignore")).unwrap();
    let included_paths =
        Vec::from_iter(patterns.lines().filter_map(|line| line.strip_prefix('!')).map(resolve_repository_path));
    for directory in list_workspace_crates() {
        assert!(included_paths.iter().any(|path| directory.starts_with(path)), ".dockerignore excludes {directory:?}");
    }
}

#[test]
fn cycle_check_resolves_every_import_form() {
    let find_cycle_with = |path: &str, text: &str| {
        let files = [
            ("lib.rs", "pub use self::a::{Item as Alias, Other}; pub use a::inner::*;"),
            ("a.rs", "use crate::b::Item; pub mod inner { pub struct Globbed; }"),
            ("b.rs", "use super::c;"),
            (path, text),
        ];
        let sources = files.into_iter().map(|(path, text)| (path.into(), text.to_owned())).collect();
        find_cycle(&build_import_graph(&sources)).map(|cycle| cycle.join(" "))
    };
    for (path, text) in [
        ("c.rs", "use crate::a::Item;"),
        ("c.rs", "use crate::{c::{self, X}, a};"),
        ("c.rs", "use crate::Alias;"),
        ("c.rs", "use crate::Globbed;"),
        ("c.rs", "use super::*; fn f(_: Other) {}"),
        ("c.rs", "fn f<'a>(_: &'a str) { ['\"', '\\'']; crate::a::g::<u8>() }"),
        ("c.rs", "mod inner { fn f() {} } use super::a;"),
        ("c/mod.rs", "use super::a;"),
        ("c/inner.rs", "use super::super::a;"),
    ] {
        assert_eq!(find_cycle_with(path, text).as_deref(), Some("a b c a"), "{text}");
    }
    for (path, text) in [
        ("c.rs", "/// [`crate::a`]\n/* crate::a */"),
        ("c.rs", r##"const X: [&str; 2] = ["\" crate::a", r#"" crate::a"#];"##),
        ("c.rs", "mod tests { use super::a; }"),
        ("c/inner.rs", "use super::a;"),
    ] {
        assert_eq!(find_cycle_with(path, text), None, "{text}");
    }
}

fn list_directory(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path())
}

/// Returns the directory of each of the workspace's `members`.
fn list_workspace_crates() -> Vec<PathBuf> {
    let manifest = fs::read_to_string(resolve_repository_path("Cargo.toml")).unwrap();
    let member_list = manifest.split_once("members = [").unwrap().1.split_once(']').unwrap().0;
    let mut directories = Vec::new();
    for member in member_list.split('"').skip(1).step_by(2) {
        match member.strip_suffix("/*") {
            Some(parent) => directories.extend(list_directory(&resolve_repository_path(parent))),
            None => directories.push(resolve_repository_path(member)),
        }
    }
    directories.retain(|directory| directory.join("Cargo.toml").exists());
    assert!(directories.contains(&resolve_repository_path("crates/pipeline")), "{directories:?}");
    directories
}

fn read_sources(source_directory: &Path) -> CrateSources {
    let mut sources = CrateSources::new();
    let mut pending_paths = vec![source_directory.to_owned()];
    while let Some(path) = pending_paths.pop() {
        if path.is_dir() {
            pending_paths.extend(list_directory(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            sources.insert(path.strip_prefix(source_directory).unwrap().to_owned(), fs::read_to_string(&path).unwrap());
        }
    }
    sources
}

/// Returns the module path of the file `path`. It is empty for a crate root.
fn get_module_path(path: &Path) -> Vec<&str> {
    let mut segments: Vec<&str> = path.to_str().unwrap().trim_end_matches(".rs").split('/').collect();
    if matches!(segments[..], ["lib" | "main"] | [.., "mod"]) {
        segments.pop();
    }
    segments
}

fn build_import_graph(sources: &CrateSources) -> ImportGraph {
    let files: Vec<_> = sources.iter().map(|(path, text)| (get_module_path(path), tokenize(text))).collect();
    let modules_by_name = map_root_names(&files);
    let mut graph = ImportGraph::new();
    for (module_path, tokens) in &files {
        let Some(&module) = module_path.first() else { continue };
        let mut names = list_referenced_root_names(module_path, tokens);
        if names.contains(&"*") {
            names.extend(tokens);
        }
        let imported_modules = names.iter().filter_map(|name| modules_by_name.get(name));
        let other_modules = imported_modules.filter(|&&imported| imported != module).map(ToString::to_string);
        graph.entry(module.to_owned()).or_default().extend(other_modules);
    }
    graph
}

/// Maps each top-level module, and each name that the crate root imports from one, to that module.
/// `files` has the module path and the tokens of each file.
fn map_root_names<'a>(files: &[(Vec<&'a str>, Vec<&'a str>)]) -> BTreeMap<&'a str, &'a str> {
    let modules: BTreeSet<&str> = files.iter().filter_map(|(module_path, _)| module_path.first().copied()).collect();
    let mut root_imports = Vec::new();
    for (_, tokens) in files.iter().filter(|(module_path, _)| module_path.is_empty()) {
        for index in (0..tokens.len()).filter(|&index| tokens[index] == "use") {
            parse_use_tree(&mut &tokens[index + 1..], Vec::new(), &mut root_imports);
        }
    }

    let mut modules_by_name: BTreeMap<_, _> = modules.iter().map(|&module| (module, module)).collect();
    for Import { segments, name } in root_imports {
        let first_segment = segments.into_iter().find(|segment| !matches!(*segment, "self" | "crate"));
        let Some(module) = first_segment.filter(|segment| modules.contains(segment)) else { continue };
        if name != "*" {
            modules_by_name.insert(name, module);
            continue;
        }
        for (_, tokens) in files.iter().filter(|(module_path, _)| module_path.first() == Some(&module)) {
            for window in tokens.windows(3) {
                if let ["pub", "const" | "enum" | "fn" | "mod" | "static" | "struct" | "trait" | "type", item] = window
                {
                    modules_by_name.entry(item).or_insert(module);
                }
            }
        }
    }
    modules_by_name
}

/// Returns the names in the crate root that a file refers to through `crate::` or `super::`.
fn list_referenced_root_names<'a>(module_path: &[&'a str], tokens: &[&'a str]) -> Vec<&'a str> {
    let mut names = Vec::new();
    // For each open brace, whether it starts an inline module.
    let mut open_braces: Vec<bool> = Vec::new();
    for index in 0..tokens.len() {
        match (&tokens[..index], &tokens[index..]) {
            (preceding, ["{", ..]) => open_braces.push(matches!(preceding, [.., "mod", _])),
            (_, ["}", ..]) => _ = open_braces.pop(),
            ([.., "::"], _) => {}
            (_, mut remaining @ ["crate" | "super", "::", ..]) => {
                let module_depth = module_path.len() + open_braces.iter().filter(|&&is_module| is_module).count();
                let mut imports = Vec::new();
                parse_use_tree(&mut remaining, Vec::new(), &mut imports);
                for Import { segments, .. } in imports {
                    let super_count = segments.iter().take_while(|&&segment| segment == "super").count();
                    if super_count == 0 || super_count == module_depth {
                        names.extend(segments.get(super_count.max(1)));
                    }
                }
            }
            _ => {}
        }
    }
    names
}

struct Import<'a> {
    segments: Vec<&'a str>,
    /// The alias, or else the last segment.
    name: &'a str,
}

/// Consumes a path or a use tree from `tokens`, and appends each of its leaves to `imports`, prefixed by `segments`.
fn parse_use_tree<'a>(tokens: &mut &[&'a str], mut segments: Vec<&'a str>, imports: &mut Vec<Import<'a>>) {
    while let [segment, "::", remaining @ ..] = *tokens {
        if *segment == "{" {
            break;
        }
        segments.push(segment);
        *tokens = remaining;
    }
    let first_token = *tokens.split_off_first().unwrap();
    if first_token == "{" {
        while tokens[0] != "}" {
            parse_use_tree(tokens, segments.clone(), imports);
            *tokens = tokens.strip_prefix(&[","]).unwrap_or(tokens);
        }
        tokens.split_off_first();
        return;
    }
    segments.push(first_token);
    let mut name = first_token;
    if let ["as", alias, remaining @ ..] = *tokens {
        name = alias;
        *tokens = remaining;
    }
    imports.push(Import { segments, name });
}

/// Splits Rust source text into words, `::` and single characters. Comments and literals are omitted.
fn tokenize(mut text: &str) -> Vec<&str> {
    let is_word_character = |character: char| character.is_alphanumeric() || character == '_';
    let mut tokens = Vec::new();
    while let Some(first_character) = text.chars().next() {
        if let Some(length) = measure_comment_or_literal(text) {
            text = &text[length..];
            continue;
        }
        let length = match first_character {
            ':' if text.starts_with("::") => 2,
            _ if is_word_character(first_character) => text.find(|next| !is_word_character(next)).unwrap_or(text.len()),
            _ => first_character.len_utf8(),
        };
        if !first_character.is_whitespace() {
            tokens.push(&text[..length]);
        }
        text = &text[length..];
    }
    tokens
}

/// Returns the byte length of the comment, string literal or character literal at the start of `text`.
fn measure_comment_or_literal(text: &str) -> Option<usize> {
    let find_end = |start: usize, terminator: &str| {
        text[start..].find(terminator).map_or(text.len(), |offset| start + offset + terminator.len())
    };
    if let Some(after_prefix) = text.strip_prefix('r').or_else(|| text.strip_prefix("br")) {
        let after_hashes = after_prefix.trim_start_matches('#');
        let terminator = format!("\"{}", "#".repeat(after_prefix.len() - after_hashes.len()));
        return after_hashes.strip_prefix('"').map(|content| find_end(text.len() - content.len(), &terminator));
    }
    let bytes = text.as_bytes();
    match bytes {
        [b'/', b'/', ..] => Some(find_end(2, "\n")),
        [b'/', b'*', ..] => Some(find_end(2, "*/")),
        [b'\'', b'\\', ..] => Some(find_end(3, "'")),
        // Without a closing quote after one character, it is a lifetime.
        [b'\'', ..] if text.chars().nth(2) == Some('\'') => Some(find_end(1, "'")),
        [b'"', ..] => {
            let mut index = 1;
            while bytes[index] != b'"' {
                index += if bytes[index] == b'\\' { 2 } else { 1 };
            }
            Some(index + 1)
        }
        _ => None,
    }
}

/// Returns the modules of one cycle of `graph`, with the first repeated at the end.
fn find_cycle(graph: &ImportGraph) -> Option<Vec<&str>> {
    let mut visited = BTreeSet::new();
    graph.keys().find_map(|module| find_cycle_from(graph, module, &mut Vec::new(), &mut visited))
}

/// Searches depth first from `module`. `stack` holds the modules on the path to it.
fn find_cycle_from<'a>(
    graph: &'a ImportGraph,
    module: &'a str,
    stack: &mut Vec<&'a str>,
    visited: &mut BTreeSet<&'a str>,
) -> Option<Vec<&'a str>> {
    if let Some(start) = stack.iter().position(|&ancestor| ancestor == module) {
        return Some([&stack[start..], &[module]].concat());
    }
    if !visited.insert(module) {
        return None;
    }
    stack.push(module);
    let cycle = graph[module].iter().find_map(|imported| find_cycle_from(graph, imported, stack, visited));
    stack.pop();
    cycle
}
