//! The bytes of a Parquet file, which must be read in any order.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use parquet::file::reader::{ChunkReader, Length};
use rand::rngs::ChaCha20Rng;
use rand::{Rng, SeedableRng};

use crate::spill::SpillVec;

#[derive(Clone)]
pub struct Content {
    source: Arc<Source>,
    length: u64,
}

enum Source {
    File(File),
    /// Another program's file may hold prompts, so its copy is encrypted with a key that only this
    /// process has.
    Copy {
        bytes: SpillVec<u8>,
        key: [u8; 32],
    },
}

/// Encrypts, or decrypts, the bytes that stand at `position`.
fn apply_key(key: [u8; 32], position: u64, bytes: &mut [u8]) {
    let mut cipher = ChaCha20Rng::from_seed(key);
    cipher.set_word_pos((position / 4).into());
    let skipped = (position % 4) as usize;
    let mut stream = vec![0; skipped + bytes.len()];
    cipher.fill_bytes(&mut stream);
    bytes
        .iter_mut()
        .zip(&stream[skipped..])
        .for_each(|(byte, mask)| *byte ^= mask);
}

impl Content {
    pub fn of_file(file: File) -> io::Result<Self> {
        Ok(Self {
            length: file.metadata()?.len(),
            source: Arc::new(Source::File(file)),
        })
    }

    /// For a pipe, an archive or an object in S3.
    pub fn copied_from(mut stream: impl Read) -> io::Result<Self> {
        let key = rand::random();
        let mut bytes = SpillVec::default();
        let mut piece = Vec::new();
        while stream.by_ref().take(1 << 16).read_to_end(&mut piece)? > 0 {
            apply_key(key, bytes.len() as u64, &mut piece);
            bytes.extend_from_slice(&piece);
            piece.clear();
        }
        Ok(Self {
            length: bytes.len() as u64,
            source: Arc::new(Source::Copy { bytes, key }),
        })
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    fn check_range(&self, start: u64, length: usize) -> io::Result<()> {
        let fits = start.saturating_add(length as u64) <= self.length;
        if fits {
            Ok(())
        } else {
            Err(io::ErrorKind::UnexpectedEof.into())
        }
    }

    pub fn read_at(&self, start: u64, out: &mut [u8]) -> io::Result<()> {
        self.check_range(start, out.len())?;
        match &*self.source {
            Source::File(file) => file.read_exact_at(out, start),
            Source::Copy { bytes, key } => {
                let mut copy = Vec::with_capacity(out.len());
                bytes.read(start as usize..start as usize + out.len(), &mut copy);
                out.copy_from_slice(&copy);
                apply_key(*key, start, out);
                Ok(())
            }
        }
    }
}

pub struct Rest {
    content: Content,
    position: u64,
}

impl Read for Rest {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let length = self
            .content
            .length
            .saturating_sub(self.position)
            .min(out.len() as u64);
        self.content
            .read_at(self.position, &mut out[..length as usize])?;
        self.position += length;
        Ok(length as usize)
    }
}

impl Length for Content {
    fn len(&self) -> u64 {
        self.length
    }
}

impl ChunkReader for Content {
    type T = BufReader<Rest>;

    fn get_read(&self, position: u64) -> parquet::errors::Result<Self::T> {
        // Only the header of a page is read this way.
        Ok(BufReader::with_capacity(
            1 << 10,
            Rest {
                content: self.clone(),
                position,
            },
        ))
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        // A damaged length must not be allocated.
        self.check_range(start, length)?;
        let mut bytes = vec![0; length];
        self.read_at(start, &mut bytes)?;
        Ok(bytes.into())
    }
}
