//! Cuts a growing text file into pieces of whole lines, each of which reads as a file of its own.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const MOST_PIECE_BYTES: u64 = 8 << 20;
/// Every piece starts with the file's first lines, up to about this size. They have its header, and
/// show its format and its habits where a few new lines would not.
const HEAD_BYTES: usize = 32 << 10;

pub struct Lines {
    file: File,
    /// Where the next piece begins.
    offset: u64,
    head: Vec<u8>,
    /// The bytes just before `offset`. If they change, the file was emptied and written anew.
    last_bytes: Vec<u8>,
}

/// Whether a file that starts so has one record to a line. Any other is read whole when it changes.
pub fn is_of_lines(start: &[u8]) -> bool {
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start);
    let first_line = text.trim_ascii_start().split(|byte| *byte == b'\n').next();
    let first_line = first_line.unwrap_or_default().trim_ascii();
    let is_packed = [
        &b"PAR1"[..],
        b"\x1f\x8b",
        b"\x28\xb5\x2f\xfd",
        b"\xff\xfe",
        b"\xfe\xff",
    ]
    .iter()
    .any(|magic| start.starts_with(magic));
    let is_a_document = [&b"{"[..], b"["].contains(&first_line) || first_line.starts_with(b"[{");
    !is_packed && !is_a_document
}

/// The length of the whole records that `text` starts with. In CSV a line break may be in quotes.
fn whole_records(text: &[u8]) -> usize {
    let after_last_line = memchr::memrchr(b'\n', text).map_or(0, |at| at + 1);
    let mut is_in_quotes = false;
    let mut after_last_record = None;
    for at in memchr::memchr2_iter(b'"', b'\n', text) {
        is_in_quotes ^= text[at] == b'"';
        if text[at] == b'\n' && !is_in_quotes {
            after_last_record = Some(at + 1);
        }
    }
    // JSON escapes its quotes, and a quote that stays open for this long is no CSV's.
    let is_json = text[..after_last_line].trim_ascii_end().ends_with(b"}");
    let after_last_record = after_last_record.unwrap_or(0);
    if is_json || after_last_line - after_last_record > HEAD_BYTES {
        after_last_line
    } else {
        after_last_record
    }
}

impl Lines {
    pub fn new(file: File) -> Self {
        Self {
            file,
            offset: 0,
            head: Vec::new(),
            last_bytes: Vec::new(),
        }
    }

    fn was_emptied(&self) -> bool {
        let mut now = vec![0; self.last_bytes.len()];
        let read = self
            .file
            .read_exact_at(&mut now, self.offset - self.last_bytes.len() as u64);
        read.is_err() || now != self.last_bytes
    }

    /// `None` if no whole line has been added.
    pub fn next_piece(&mut self) -> io::Result<Option<Vec<u8>>> {
        if self.was_emptied() {
            (self.offset, self.head, self.last_bytes) = Default::default();
        }
        let unread = self.file.metadata()?.len().saturating_sub(self.offset);
        let mut most = MOST_PIECE_BYTES;
        let added = loop {
            let mut added = vec![0; unread.min(most) as usize];
            let read = self.file.read_at(&mut added, self.offset)?;
            added.truncate(whole_records(&added[..read]));
            // One line may be longer than a piece. The reader refuses one far beyond that.
            if !added.is_empty() || most >= unread || most >= 64 * MOST_PIECE_BYTES {
                break added;
            }
            most *= 2;
        };
        if added.is_empty() {
            return Ok(None);
        }
        let piece = [&self.head[..], &added].concat();
        if self.offset == self.head.len() as u64 && self.head.len() < HEAD_BYTES {
            let start = &piece[..piece.len().min(HEAD_BYTES)];
            let first_line = memchr::memchr(b'\n', &piece).map_or(0, |at| at + 1);
            self.head = piece[..whole_records(start).max(first_line)].into();
        }
        self.offset += added.len() as u64;
        self.last_bytes = added[added.len().saturating_sub(256)..].into();
        Ok(Some(piece))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::testing::seeded(64))]
        #[test]
        fn however_a_file_grows_each_piece_has_its_header_and_whole_records(cut in 1..40usize) {
            let text = b"time,note\n1,plain\n2,\"two\nlines\"\n3,\"a \"\"quote\"\"\"\n";
            let mut file = tempfile::tempfile().unwrap();
            let mut lines = Lines::new(file.try_clone().unwrap());
            let mut last = Vec::new();
            for bytes in text.chunks(cut) {
                file.write_all(bytes).unwrap();
                last = lines.next_piece().unwrap().unwrap_or(last);
                let ends = [0, 10, 18, 32, text.len()];
                proptest::prop_assert!(text.starts_with(&last) && ends.contains(&last.len()));
            }
            proptest::prop_assert_eq!(last, text);
        }
    }

    #[test]
    fn a_file_that_was_emptied_is_read_from_its_start_though_it_is_as_long_again() {
        let file = tempfile::tempfile().unwrap();
        let mut lines = Lines::new(file.try_clone().unwrap());
        for text in [b"a\n1\n", b"a\n2\n"] {
            file.write_all_at(text, 0).unwrap();
            assert_eq!(lines.next_piece().unwrap().unwrap(), text);
        }
    }
}
