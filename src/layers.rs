//! Tests the crate's structure by reading its source: each top-level module (a layer) imports only the layers
//! that it is allowed to, and no modules import each other in a cycle.
//!
//! Imports are compared between siblings, at each level of folders. A file's use of what its own folder's
//! `mod.rs` defines does not count.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// Each layer, with the layers that it may import. `cli` is not listed, because it may import any of them.
const LAYERS: [(&str, &[&str]); 12] = [
    ("model", &[]),
    ("cost", &["model"]),
    ("decode", &["model"]),
    ("profiles", &["model"]),
    ("host", &["model", "profiles"]),
    ("target", &["host", "model"]),
    ("proxies", &["model", "profiles", "target"]),
    ("capture", &["cost", "decode", "host", "model", "profiles", "proxies", "target"]),
    ("store", &["cost", "decode", "host", "model", "profiles", "target"]),
    ("analysis", &["cost", "model", "profiles"]),
    ("doctor", &["analysis", "capture", "cost", "host", "model", "profiles", "target"]),
    ("render", &["analysis", "cost", "model", "profiles"]),
];
/// These files and folders hold only tests, which may reach into any layer.
const TEST_FILES: [&str; 5] = ["tests", "fuzz", "layers", "testing", "witnesses"];

/// The names from the crate's root down to a module or an item.
type ItemPath = Vec<String>;
/// Each module's source text, without its comment lines and its tests.
type Sources = BTreeMap<ItemPath, String>;
/// Pairs of an importing module and the sibling module that it imports.
type Imports = BTreeSet<(ItemPath, ItemPath)>;

fn read_sources(folder: &Path, module: &[String], sources: &mut Sources) {
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_string_lossy().into_owned();
        let child = [module, std::slice::from_ref(&name)].concat();
        if TEST_FILES.contains(&name.as_str()) {
            continue;
        }
        if path.is_dir() {
            read_sources(&path, &child, sources);
        } else if path.extension().is_some_and(|ending| ending == "rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            let code = text
                .lines()
                .take_while(|line| *line != "mod tests {")
                .filter(|line| !line.trim_start().starts_with("//"));
            let owner = if name == "mod" || name == "lib" { module.to_vec() } else { child };
            sources.insert(owner, code.collect::<Vec<_>>().join("\n"));
        }
    }
}

/// Expands a `use` tree, such as `a::{b, c::d};`, into its paths.
fn flatten_use_tree(tree: &str) -> Vec<ItemPath> {
    let (mut paths, mut path, mut prefix_lengths) = (Vec::new(), ItemPath::new(), Vec::new());
    for piece in tree.split_inclusive(['{', '}', ',', ';']) {
        let (names, delimiter) = piece.split_at(piece.len() - 1);
        let length_before = path.len();
        path.extend(names.split("::").filter_map(|name| name.split_whitespace().next()).map(String::from));
        if delimiter == "{" {
            prefix_lengths.push(path.len());
            continue;
        }
        paths.extend((path.len() > length_before).then(|| path.clone()));
        if delimiter == "}" {
            prefix_lengths.pop();
        }
        path.truncate(prefix_lengths.last().copied().unwrap_or(0));
    }
    paths
}

/// Returns the crate's own items that a module refers to, in `use` statements or by qualified paths.
fn items_named_by(module: &[String], sources: &Sources) -> Vec<ItemPath> {
    let text = &sources[module];
    let use_statements = ["\nuse ", "\npub use "].into_iter().flat_map(|keyword| text.split(keyword).skip(1));
    let imported = use_statements
        .flat_map(|rest| flatten_use_tree(rest.split_inclusive(';').next().unwrap_or_default()));
    let words = text.split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':');
    let qualified_paths = words.filter(|word| word.starts_with("crate::") || word.starts_with("super::"));
    let from_root = |path: ItemPath| {
        let super_count = path.iter().take_while(|name| *name == "super").count();
        let is_in_crate = super_count > 0 || sources.contains_key(&[module, &path[..1]].concat());
        match path[0].as_str() {
            "crate" => Some(path[1..].to_vec()),
            _ => is_in_crate.then(|| [&module[..module.len() - super_count], &path[super_count..]].concat()),
        }
    };
    imported
        .chain(qualified_paths.map(|word| word.split("::").map(String::from).collect()))
        .filter_map(from_root)
        .collect()
}

/// The module that defines an item, through any re-exports.
fn defining_module(item: &[String], sources: &Sources) -> ItemPath {
    let depth = (0..=item.len()).rfind(|&depth| sources.contains_key(&item[..depth])).unwrap();
    let (module, name) = (&item[..depth], item.get(depth));
    let is_re_export =
        |path: &ItemPath| path.len() > depth + 1 && path.starts_with(module) && path.last() == name;
    let re_export = items_named_by(module, sources).into_iter().find(is_re_export);
    re_export.filter(|path| path != item).map_or(module.to_vec(), |path| defining_module(&path, sources))
}

fn imports(sources: &Sources) -> Imports {
    let mut imports = Imports::new();
    for module in sources.keys() {
        for definer in items_named_by(module, sources).iter().map(|item| defining_module(item, sources)) {
            let common_depth = module.iter().zip(&definer).take_while(|(a, b)| a == b).count();
            if common_depth < module.len().min(definer.len()) {
                imports.insert((module[..=common_depth].to_vec(), definer[..=common_depth].to_vec()));
            }
        }
    }
    imports
}

/// Returns the imports that lie on a cycle, or between two cycles. It repeatedly removes each import whose
/// source nothing imports, or whose destination imports nothing.
fn cycles(mut imports: Imports) -> Vec<String> {
    loop {
        let (importers, imported): (BTreeSet<_>, BTreeSet<_>) = imports.iter().cloned().unzip();
        let before = imports.len();
        imports.retain(|(from, to)| imported.contains(from) && importers.contains(to));
        if imports.len() == before {
            return imports
                .iter()
                .map(|(from, to)| format!("{} -> {}", from.join("::"), to.join("::")))
                .collect();
        }
    }
}

fn crate_imports() -> Imports {
    let mut sources = Sources::new();
    read_sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut sources);
    imports(&sources)
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    assert_eq!(cycles(crate_imports()), [""; 0]);
}

#[test]
fn each_layer_imports_only_what_it_may() {
    let imports = crate_imports();
    assert!(imports.contains(&(vec!["render".into()], vec!["analysis".into()])));
    for (from, to) in imports.iter().filter(|(from, _)| from.len() == 1) {
        let allowed = LAYERS.iter().find(|(layer, _)| *layer == from[0]);
        assert!(
            allowed.is_none_or(|(_, allowed)| allowed.contains(&to[0].as_str())),
            "{from:?} imports {to:?}"
        );
    }
}

#[test]
fn a_circle_through_a_re_export_is_found() {
    let modules = [
        ("", ""),
        ("a", "\npub use first::{One, Two};"),
        ("a first", "\nuse super::{\n    second::Three,\n};"),
        ("a second", "fn f() { crate::a::Two::new() }"),
    ];
    let sources: Sources =
        modules.map(|(path, text)| (path.split_whitespace().map(String::from).collect(), text.into())).into();
    assert_eq!(cycles(imports(&sources)), ["a::first -> a::second", "a::second -> a::first"]);
}
