//! Holds the folders under `src/` to the table of imports in `docs/architecture.md`.

use std::path::Path;

use regex::Regex;

use crate::support::repository;

/// The code of a folder, without its tests.
fn code_in(path: &Path) -> String {
    if path.is_dir() {
        return path
            .read_dir()
            .unwrap()
            .map(|entry| code_in(&entry.unwrap().path()))
            .collect();
    }
    if path.extension().is_none_or(|extension| extension != "rs")
        || path.to_string_lossy().ends_with("tests.rs")
    {
        return String::new();
    }
    std::fs::read_to_string(path)
        .unwrap()
        .split("mod tests {")
        .next()
        .unwrap()
        .into()
}

#[test]
fn a_folder_imports_only_what_the_table_allows_and_that_is_listed_before_it() {
    let page = std::fs::read_to_string(repository("docs/architecture.md")).unwrap();
    let in_table = Regex::new(r"(?m)^\| `(\w+)/` \|.*\|(.*)\|$").unwrap();
    let modules: Vec<[&str; 2]> = in_table
        .captures_iter(&page)
        .map(|row| row.extract().1)
        .collect();
    let folders = repository("src")
        .read_dir()
        .unwrap()
        .filter(|entry| entry.as_ref().unwrap().path().is_dir());
    assert_eq!(folders.count(), modules.len());
    for (index, [module, allowed]) in modules.iter().enumerate() {
        let code = code_in(&repository("src").join(module));
        for (other_index, [other, _]) in modules
            .iter()
            .enumerate()
            .filter(|(other_index, _)| *other_index != index)
        {
            let imports = Regex::new(&format!(r"crate::(\{{[^;]*)?\b{other}\b"))
                .unwrap()
                .is_match(&code);
            let may = other_index < index
                && (allowed.contains("all above") || allowed.contains(&format!("`{other}`")));
            assert!(may || !imports, "{module} imports {other}");
        }
    }
}
