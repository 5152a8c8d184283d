//! Where a message's body ends, and what of the bytes on the wire is the body (RFC 9112, sections 6
//! and 7).

use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};

use crate::net::BUFFER_BYTES;

#[derive(Debug, PartialEq)]
pub struct Malformed;

#[derive(Debug, PartialEq)]
pub enum Framing {
    /// This many bytes are still to come.
    Length(u64),
    UntilClosed,
    /// Before a chunk, with the part of its size line that an earlier read held.
    ChunkSize(Vec<u8>),
    ChunkData(u64),
    /// What is still to come of the line break after a chunk.
    ChunkEnd(&'static [u8]),
    Trailers(Vec<u8>),
    /// Trailers that have not been taken yet.
    Trailed(Box<HeaderMap>),
}

impl Framing {
    pub const ENDED: Self = Self::Length(0);
    pub const CHUNKED: Self = Self::ChunkSize(Vec::new());

    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Length(0) | Self::Trailed(_))
    }

    /// The bytes still to come, if that is known.
    pub fn length(&self) -> Option<u64> {
        if let Self::Length(left) = self {
            Some(*left)
        } else {
            None
        }
    }

    /// Adds the body's bytes in `input` to `body`, and gives what follows its end.
    pub fn feed<'a>(
        &mut self,
        mut input: &'a [u8],
        body: &mut Vec<u8>,
    ) -> Result<&'a [u8], Malformed> {
        while !input.is_empty() && !self.has_ended() {
            let mut take = |most: u64| {
                let taken =
                    input.split_off(..input.len().min(most.try_into().unwrap_or(usize::MAX)));
                body.extend_from_slice(taken.unwrap_or_default());
                most - taken.map_or(0, |taken| taken.len() as u64)
            };
            *self = match self {
                Self::Length(left) => Self::Length(take(*left)),
                Self::UntilClosed => (take(u64::MAX), Self::UntilClosed).1,
                Self::ChunkData(left) => match take(*left) {
                    0 => Self::ChunkEnd(b"\r\n"),
                    left => Self::ChunkData(left),
                },
                Self::ChunkEnd(expected) => match (*expected, input.split_off_first()) {
                    ([last], seen) if seen == Some(last) => Self::CHUNKED,
                    ([first, rest @ ..], seen) if seen == Some(first) => Self::ChunkEnd(rest),
                    _ => return Err(Malformed),
                },
                Self::ChunkSize(held) => {
                    let line = next_line(&mut input);
                    let line = if held.is_empty() && line.ends_with(b"\n") {
                        line
                    } else {
                        hold(held, line)?
                    };
                    match httparse::parse_chunk_size(line) {
                        _ if !line.ends_with(b"\n") => continue,
                        _ if !line[0].is_ascii_hexdigit() => return Err(Malformed),
                        Ok(httparse::Status::Complete((_, 0))) => Self::Trailers(Vec::new()),
                        Ok(httparse::Status::Complete((_, size))) => Self::ChunkData(size),
                        _ => return Err(Malformed),
                    }
                }
                Self::Trailers(held) => match next_line(&mut input) {
                    b"\r\n" if held.is_empty() => Self::ENDED,
                    line => match hold(held, line)? {
                        b"\r\n" => Self::ENDED,
                        all if all.ends_with(b"\r\n\r\n") => Self::Trailed(trailers(all)?.into()),
                        _ => continue,
                    },
                },
                Self::Trailed(_) => break,
            };
        }
        Ok(input)
    }
}

/// Up to and with the next line feed, or all if there is none.
fn next_line<'a>(input: &mut &'a [u8]) -> &'a [u8] {
    let end = input
        .iter()
        .position(|byte| *byte == b'\n')
        .map_or(input.len(), |at| at + 1);
    input.split_off(..end).unwrap_or_default()
}

fn hold<'a>(held: &'a mut Vec<u8>, more: &[u8]) -> Result<&'a [u8], Malformed> {
    held.extend_from_slice(more);
    if held.len() > BUFFER_BYTES {
        Err(Malformed)
    } else {
        Ok(held)
    }
}

fn trailers(block: &[u8]) -> Result<HeaderMap, Malformed> {
    match httparse::parse_headers(block, &mut [httparse::EMPTY_HEADER; MAX_FIELDS]) {
        Ok(httparse::Status::Complete((_, fields))) => header_map(fields),
        _ => Err(Malformed),
    }
}

pub const MAX_FIELDS: usize = 100;

pub fn header_map(fields: &[httparse::Header]) -> Result<HeaderMap, Malformed> {
    let mut map = HeaderMap::with_capacity(fields.len());
    for field in fields {
        let name = HeaderName::from_bytes(field.name.as_bytes()).map_err(|_| Malformed)?;
        map.append(
            name,
            HeaderValue::from_bytes(field.value).map_err(|_| Malformed)?,
        );
    }
    Ok(map)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The body, the state at the end or the fault, and the bytes left over.
    fn read(wire: &[u8], step: usize) -> (Vec<u8>, Result<Framing, Malformed>, usize) {
        let mut framing = Framing::CHUNKED;
        let mut body = Vec::new();
        let mut left_over = 0;
        for piece in wire.chunks(step) {
            match framing.feed(piece, &mut body) {
                Ok(rest) => left_over += rest.len(),
                Err(fault) => return (body, Err(fault), 0),
            }
        }
        (body, Ok(framing), left_over)
    }

    #[test]
    fn what_is_no_chunk_is_refused() {
        let wires = [
            "\r\n\r\n",
            "+1\r\na\r\n",
            "1\na\r\n",
            "1\r\nab\r\n",
            "1\r\na\n",
            "10000000000000001\r\n",
            "0\r\nx\r\n\r\n",
        ];
        for wire in wires {
            assert_eq!(read(wire.as_bytes(), 99).1, Err(Malformed), "{wire:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]
        #[test]
        fn chunks_give_their_bytes_however_they_are_read(
            chunks in prop::collection::vec("[a0\r\n]{1,40}", 0..5),
            extension in "(;a=b)?",
            trailer in "(x-sum: 1\r\n)?",
            step in 1..200usize,
        ) {
            let framed: String = chunks.iter().map(|chunk| format!("{:X}{extension}\r\n{chunk}\r\n", chunk.len())).collect();
            let (body, end, left_over) = read(format!("{framed}0\r\n{trailer}\r\nHTTP").as_bytes(), step);
            prop_assert_eq!((body, left_over), (chunks.concat().into_bytes(), 4));
            match end.unwrap() {
                Framing::Trailed(fields) => prop_assert_eq!(&fields["x-sum"], "1"),
                other => prop_assert!(other == Framing::ENDED && trailer.is_empty()),
            }
        }

        #[test]
        fn any_bytes_read_the_same_in_any_pieces(wire in "([0-3];? ?|\r\n|[a:\r\n]){0,20}", step in 1..8usize) {
            prop_assert_eq!(read(wire.as_bytes(), step), read(wire.as_bytes(), 999));
        }
    }
}
