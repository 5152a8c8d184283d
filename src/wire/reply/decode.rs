//! Undoes a body's `Content-Encoding`, chunk by chunk, with a cap on what one chunk may grow to.

use std::io::{self, Write};

use flate2::write::{MultiGzDecoder, ZlibDecoder};

/// The largest zstd window accepted, as a power of two: the limit that HTTP sets for it.
const ZSTD_WINDOW_LOG: u32 = 23;

struct Capped {
    bytes: Vec<u8>,
    limit: usize,
    has_overflowed: bool,
}

impl Write for Capped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit {
            self.has_overflowed = true;
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

enum Codec {
    Gzip(MultiGzDecoder<Capped>),
    Deflate(ZlibDecoder<Capped>),
    Zstd(zstd::stream::write::Decoder<'static, Capped>),
    Brotli(Box<brotli_decompressor::DecompressorWriter<Capped>>),
}

pub struct Decoder(Box<Codec>);

#[derive(Debug)]
pub enum Undecodable {
    /// The body is damaged, or in an unknown encoding.
    Damaged,
    TooLarge,
}

impl Decoder {
    /// `None` for a body that is not encoded.
    pub fn for_encoding(encoding: &str, limit: usize) -> Result<Option<Self>, Undecodable> {
        let out = Capped {
            bytes: Vec::new(),
            limit,
            has_overflowed: false,
        };
        let codec = match encoding.trim().to_ascii_lowercase().as_str() {
            "" | "identity" => return Ok(None),
            "gzip" | "x-gzip" => Codec::Gzip(MultiGzDecoder::new(out)),
            "deflate" => Codec::Deflate(ZlibDecoder::new(out)),
            "br" => Codec::Brotli(Box::new(brotli_decompressor::DecompressorWriter::new(
                out, 4096,
            ))),
            "zstd" => {
                let mut decoder =
                    zstd::stream::write::Decoder::new(out).map_err(|_| Undecodable::Damaged)?;
                decoder
                    .window_log_max(ZSTD_WINDOW_LOG)
                    .map_err(|_| Undecodable::Damaged)?;
                Codec::Zstd(decoder)
            }
            _ => return Err(Undecodable::Damaged),
        };
        Ok(Some(Self(Box::new(codec))))
    }

    /// About the memory that the decoder's window takes.
    pub fn state_bytes(&self) -> usize {
        match *self.0 {
            Codec::Gzip(_) | Codec::Deflate(_) => 80 << 10,
            Codec::Zstd(_) | Codec::Brotli(_) => 4 << 20,
        }
    }

    /// All that `chunk` adds to the decoded body.
    pub fn decode(&mut self, chunk: &[u8]) -> Result<Vec<u8>, Undecodable> {
        fn drain<W: Write>(
            decoder: &mut W,
            chunk: &[u8],
            out: fn(&mut W) -> &mut Capped,
        ) -> Result<Vec<u8>, Undecodable> {
            match decoder.write_all(chunk).and_then(|()| decoder.flush()) {
                Ok(()) => Ok(std::mem::take(&mut out(decoder).bytes)),
                Err(_) if out(decoder).has_overflowed => Err(Undecodable::TooLarge),
                Err(_) => Err(Undecodable::Damaged),
            }
        }
        match &mut *self.0 {
            Codec::Gzip(decoder) => drain(decoder, chunk, MultiGzDecoder::get_mut),
            Codec::Deflate(decoder) => drain(decoder, chunk, ZlibDecoder::get_mut),
            Codec::Zstd(decoder) => drain(decoder, chunk, zstd::stream::write::Decoder::get_mut),
            Codec::Brotli(decoder) => drain(
                &mut **decoder,
                chunk,
                brotli_decompressor::DecompressorWriter::get_mut,
            ),
        }
    }
}
