//! The secret key, and the chained hashes that are made with it.

use std::path::Path;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::link_keys::Keyed;
use crate::error::{Error, Result};
use crate::keyword::Keyword;
use crate::store;
use crate::trace::Part;
use crate::trace::block_size::{BLOCK_BYTES, blocks_in};

#[derive(Clone)]
pub struct HashKey {
    pub(super) mac: Hmac<Sha256>,
    pub(super) keyed: Keyed,
}

impl HashKey {
    pub fn random() -> Self {
        Self::of(&rand::random::<[u8; 32]>())
    }

    /// White space at the ends is not part of the key, since editors and secret stores add some.
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = store::read(path)?;
        if bytes.trim_ascii().len() < MIN_KEY_BYTES {
            let problem = format!(
                "a key of under {MIN_KEY_BYTES} bytes could be guessed. Make one with `openssl \
                 rand -hex 32`"
            );
            return Err(Error::in_file(path, problem));
        }
        Ok(Self::of(bytes.trim_ascii()))
    }

    /// The hash of the name of a session or an agent.
    pub fn of_name(&self, name: &str) -> u64 {
        self.keyed.of_name(name)
    }

    /// Another program's hash of a prefix has no key, so anyone could test a guess against it.
    pub fn of_foreign_hash(&self, hash: u64) -> u64 {
        self.keyed.hash("block", &[hash], &[])
    }

    pub(super) fn of(key: &[u8]) -> Self {
        let mac: Hmac<Sha256> = Hmac::new_from_slice(key).expect("HMAC takes a key of any length");
        let derived: Link = mac
            .clone()
            .chain_update(b"links\0")
            .finalize()
            .into_bytes()
            .into();
        Self {
            mac,
            keyed: Keyed::new(derived.first_chunk().expect("half of it is enough")),
        }
    }

    /// `purpose` is a fixed word that keeps the hashes of different things apart.
    pub fn hash(&self, purpose: &str, fields: &[&[u8]]) -> Link {
        self.hash_in(&mut Vec::new(), purpose, fields)
    }

    /// Joins the message in `scratch` first, since SHA instructions are quickest on many blocks at
    /// once.
    pub(super) fn hash_in(&self, scratch: &mut Vec<u8>, purpose: &str, fields: &[&[u8]]) -> Link {
        scratch.clear();
        scratch.extend_from_slice(purpose.as_bytes());
        scratch.push(0);
        for field in fields {
            scratch.extend_from_slice(field);
        }
        let mut mac = self.mac.clone();
        mac.update(scratch);
        mac.finalize().into_bytes().into()
    }

    pub fn fingerprint(&self) -> String {
        hex::encode(&self.hash("fingerprint", &[])[..8])
    }
}

pub(super) type Link = [u8; 32];

pub(super) fn shortened(link: &Link) -> u64 {
    link.iter()
        .take(8)
        .fold(0, |hash, &byte| hash << 8 | u64::from(byte))
}

/// Makes the chained hashes of one part's blocks.
pub(super) struct Chain<'a> {
    pub(super) key: &'a HashKey,
    pub(super) link: Link,
    pub(super) hashes: Vec<u64>,
    pub(super) scratch: Vec<u8>,
}

impl Chain<'_> {
    pub(super) fn extend(&mut self, purpose: &str, content: &[u8]) -> u64 {
        self.link = self
            .key
            .hash_in(&mut self.scratch, purpose, &[&self.link, content]);
        shortened(&self.link)
    }

    /// Hashes the blocks of a part of `bytes`. Blocks past the end of `content` are hashed as
    /// empty. Gives `bytes` as a row holds them.
    pub(super) fn add_blocks(&mut self, kind: Part, bytes: usize, content: &[u8]) -> u32 {
        let bytes = u32::try_from(bytes).unwrap_or(u32::MAX);
        let mut blocks = content.chunks(BLOCK_BYTES as usize);
        self.hashes.reserve_exact(blocks_in(kind, bytes));
        for number in 0..blocks_in(kind, bytes) {
            let purpose = if number == 0 { kind.word() } else { "more" };
            let hash = self.extend(purpose, blocks.next().unwrap_or_default());
            self.hashes.push(hash);
        }
        bytes
    }
}

pub(super) const MIN_KEY_BYTES: usize = 16;
