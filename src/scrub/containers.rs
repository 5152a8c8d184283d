//! Reads the length and the picture size of an MP4, QuickTime, WebM or Matroska file. Nothing is
//! allocated by a size that the file states, since the file is a client's.

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Movie {
    pub ms: f64,
    pub width: u32,
    pub height: u32,
}

/// Elements that hold others are entered at most this deep.
const DEEPEST: u32 = 5;

fn number(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// `None` if the file is of another kind, or does not state its length.
pub fn measure(file: &[u8]) -> Option<Movie> {
    let mut movie = Movie::default();
    // A file that is cut short still gives what stands before the cut.
    if file.starts_with(b"\x1a\x45\xdf\xa3") {
        let mut tick_ms = 1.0;
        read_elements(file, 0, &mut movie, &mut tick_ms);
        movie.ms *= tick_ms;
    } else {
        read_boxes(file, 0, &mut movie);
    }
    (movie.ms.is_finite() && movie.ms >= 1.0).then_some(movie)
}

fn read_boxes(mut rest: &[u8], depth: u32, movie: &mut Movie) -> Option<()> {
    while !rest.is_empty() && depth < DEEPEST {
        let (start, end) = match number(rest.get(..4)?) {
            0 => (8, rest.len()),
            1 => (16, number(rest.get(8..16)?) as usize),
            size => (8, size as usize),
        };
        let content = rest.get(start..end)?;
        match &rest[4..8] {
            b"moov" | b"trak" => _ = read_boxes(content, depth + 1, movie),
            b"mvhd" => {
                // Version 1 has times of eight bytes.
                let (scale, duration) = if *content.first()? == 1 {
                    (20..24, 24..32)
                } else {
                    (12..16, 16..20)
                };
                movie.ms = 1e3 * number(content.get(duration)?) as f64
                    / number(content.get(scale)?) as f64;
            }
            b"tkhd" => {
                // The box ends in the width and the height, each with 16 bits after the point.
                let size = content.last_chunk::<8>()?;
                movie.width = movie.width.max(number(&size[..2]) as u32);
                movie.height = movie.height.max(number(&size[4..6]) as u32);
            }
            _ => {}
        }
        rest = &rest[end..];
    }
    None
}

/// Takes a number whose leading zero bits say how many more bytes it has.
fn take_variable<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = rest.first()?.leading_zeros() as usize + 1;
    if length > 8 {
        return None;
    }
    rest.split_off(..length)
}

fn read_elements(mut rest: &[u8], depth: u32, movie: &mut Movie, tick_ms: &mut f64) -> Option<()> {
    const SEGMENT: u64 = 0x1853_8067;
    const INFO: u64 = 0x1549_a966;
    const TRACKS: u64 = 0x1654_ae6b;
    const TRACK: u64 = 0xae;
    const VIDEO: u64 = 0xe0;
    const TICK_NS: u64 = 0x2a_d7b1;
    const DURATION: u64 = 0x4489;
    const WIDTH: u64 = 0xb0;
    const HEIGHT: u64 = 0xba;
    while !rest.is_empty() && depth < DEEPEST {
        let id = number(take_variable(&mut rest)?);
        let size = take_variable(&mut rest)?;
        let size = number(size) & ((1 << (7 * size.len())) - 1);
        let content = rest.split_off(..(size as usize).min(rest.len()))?;
        match id {
            SEGMENT | INFO | TRACKS | TRACK | VIDEO => {
                _ = read_elements(content, depth + 1, movie, tick_ms)
            }
            TICK_NS => *tick_ms = number(content) as f64 / 1e6,
            DURATION if content.len() == 4 => {
                movie.ms = f32::from_bits(number(content) as u32).into()
            }
            DURATION => movie.ms = f64::from_bits(number(content)),
            WIDTH => movie.width = number(content) as u32,
            HEIGHT => movie.height = number(content) as u32,
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_webm_file_gives_its_length_and_size() {
        let file = b"\x1a\x45\xdf\xa3\x80\x18\x53\x80\x67\x01\xff\xff\xff\xff\xff\xff\xff\
                     \x15\x49\xa9\x66\x8e\x2a\xd7\xb1\x83\x0f\x42\x40\x44\x89\x84\x45\x1c\x40\x00\
                     \x16\x54\xae\x6b\x8b\xae\x89\xe0\x87\xb0\x82\x01\x40\xba\x81\xf0";
        assert_eq!(
            measure(file),
            Some(Movie {
                ms: 2500.0,
                width: 320,
                height: 240
            })
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(2000))]
        #[test]
        fn a_length_is_never_under_a_millisecond_whatever_the_bytes(
            pieces in prop::collection::vec(
                prop::sample::select(vec![
                    &b"\x1a\x45\xdf\xa3\x80"[..], b"\0\0\0\0", b"\0\0\0\x01", b"\0\0\0\x10", b"moov", b"mvhd",
                    b"tkhd", b"\x44\x89\x84", b"\xae\xff", b"\xff\xff\xff\xff", b"\x01",
                ]),
                0..24,
            ),
        ) {
            prop_assert!(measure(&pieces.concat()).is_none_or(|movie| movie.ms >= 1.0));
        }
    }
}
