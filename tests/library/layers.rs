//! Modules import in one direction: each only from those that `lib.rs` declares before it.

use std::path::Path;

#[test]
fn modules_import_only_from_lower_layers() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let declared = |line: &'static str| line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';');
    let layers: Vec<_> = include_str!("../../src/lib.rs").lines().filter_map(declared).collect();
    let mut imports = 0;
    for file in glob::glob(&format!("{}/**/*.rs", glob::Pattern::escape(source.to_str().unwrap()))).unwrap().flatten() {
        let module = file.strip_prefix(&source).unwrap().iter().next().unwrap().to_str().unwrap();
        let Some(own) = layers.iter().position(|layer| *layer == module.trim_end_matches(".rs")) else { continue };
        // Tests may use any layer to set their cases up.
        if file.iter().any(|part| part == "tests" || part == "tests.rs") {
            continue;
        }
        let text = std::fs::read_to_string(&file).unwrap();
        for path in text.split("#[cfg(test)]\nmod tests {").next().unwrap().split("crate::").skip(1) {
            let list = path.strip_prefix('{').map_or(path, |list| list.split('}').next().unwrap());
            let count = if path.starts_with('{') { usize::MAX } else { 1 };
            let words = list.split(|c: char| !c.is_alphanumeric() && c != '_').take(count);
            for used in words.filter_map(|word| layers.iter().position(|layer| *layer == word)) {
                assert!(used <= own, "{} imports from `{}`", file.display(), layers[used]);
                imports += 1;
            }
        }
    }
    assert!(imports > 100, "only {imports} imports were found");
}
