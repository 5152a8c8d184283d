//! The form in which a recorder keeps rows until they become Parquet: a manifest on the first line,
//! then a row of JSON on each. A line counts only with its newline, so a kill tears at most the last.

use std::io::{self, BufRead};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::{Manifest, Row};

const EXTENSION: &str = "journal";

/// A journal is hidden, so that `*.parquet` and folder readers see finished files only.
pub fn path_in(folder: &Path, stem: &str) -> PathBuf {
    folder.join(format!(".{stem}.{EXTENSION}"))
}

/// The Parquet file that the journal at `path` becomes; `None` if `path` is no journal.
pub fn sealed_path(path: &Path) -> Option<PathBuf> {
    let stem = path.file_name()?.to_str()?.strip_prefix('.')?.strip_suffix(EXTENSION)?;
    Some(path.with_file_name(format!("{stem}parquet")))
}

pub fn encode_line(line: &impl Serialize, out: &mut Vec<u8>) {
    serde_json::to_writer(&mut *out, line).expect("rows and manifests are plain data");
    out.push(b'\n');
}

pub struct Reader<R> {
    source: R,
    line: Vec<u8>,
    pub manifest: Manifest,
    /// Whole lines that are not rows, as a power cut can leave.
    pub damaged_lines: u64,
}

impl<R: BufRead> Reader<R> {
    pub fn new(mut source: R) -> io::Result<Self> {
        let mut line = Vec::new();
        source.read_until(b'\n', &mut line)?;
        let manifest = serde_json::from_slice(&line).unwrap_or_default();
        Ok(Self { source, line, manifest, damaged_lines: 0 })
    }

    /// The next rows, a few megabytes at most; none at the end.
    pub fn next_rows(&mut self) -> io::Result<Vec<Row>> {
        let (mut rows, mut bytes) = (Vec::new(), 0);
        while rows.len() < super::parquet::BATCH_ROWS && bytes < 4 << 20 {
            self.line.clear();
            bytes += self.source.read_until(b'\n', &mut self.line)?;
            if self.line.last() != Some(&b'\n') {
                break;
            }
            match serde_json::from_slice(&self.line) {
                Ok(row) => rows.push(row),
                Err(_) => (self.damaged_lines, bytes) = (self.damaged_lines + 1, 0),
            }
        }
        Ok(rows)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::parquet::tests::full_row;

    #[test]
    fn a_journal_cut_anywhere_gives_exactly_its_whole_rows() {
        let mut journal = Vec::new();
        encode_line(&Manifest::made_by("record"), &mut journal);
        (0..3).for_each(|_| encode_line(&full_row(), &mut journal));
        for length in 0..=journal.len() {
            let cut = &journal[..length];
            let whole_rows = cut.iter().filter(|&&byte| byte == b'\n').count().saturating_sub(1);
            assert_eq!(Reader::new(cut).unwrap().next_rows().unwrap(), vec![full_row(); whole_rows]);
        }
    }
}
