//! Stand-in images: a PNG with the recorded dimensions and file size, and pixels that depend on a
//! seed, so that a server's image cache is hit exactly where it was in the trace.

use std::io::Write;

use flate2::write::ZlibEncoder;
use flate2::{Compression, Crc};

/// The side in pixels of an image that the trace only counts or links to.
const DEFAULT_SIDE: u32 = 512;
const MAX_SIDE: u32 = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Image {
    width: u32,
    height: u32,
    bytes: u32,
}

impl Image {
    pub fn new(width: u32, height: u32, bytes: u32) -> Self {
        let side = |pixels| {
            if pixels == 0 {
                DEFAULT_SIDE
            } else {
                MAX_SIDE.min(pixels)
            }
        };
        Self {
            width: side(width),
            height: side(height),
            bytes,
        }
    }

    pub fn area(self) -> u64 {
        u64::from(self.width) * u64::from(self.height)
    }

    pub fn png(self, seed: u64) -> Vec<u8> {
        // One bit a pixel keeps this quick; a server expands any image to RGB before it does any
        // work.
        let pixels = seed
            .to_le_bytes()
            .into_iter()
            .cycle()
            .take(self.width.div_ceil(8) as usize);
        let line: Vec<u8> = [0].into_iter().chain(pixels).collect();
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
        let compressed = (0..self.height)
            .try_for_each(|_| encoder.write_all(&line))
            .and_then(|()| encoder.finish());
        let mut png = b"\x89PNG\r\n\x1a\n".to_vec();
        add_chunk(
            &mut png,
            b"IHDR",
            &[
                &self.width.to_be_bytes()[..],
                &self.height.to_be_bytes(),
                &[1, 0, 0, 0, 0],
            ]
            .concat(),
        );
        add_chunk(
            &mut png,
            b"IDAT",
            &compressed.expect("memory takes any write"),
        );
        // A private chunk, which decoders skip, brings the file to its size.
        if let Some(padding) = (self.bytes as usize).checked_sub(png.len() + 24) {
            add_chunk(&mut png, b"paDd", &vec![0; padding]);
        }
        add_chunk(&mut png, b"IEND", &[]);
        png
    }
}

fn add_chunk(png: &mut Vec<u8>, kind: &[u8; 4], data: &[u8]) {
    let mut crc = Crc::new();
    crc.update(kind);
    crc.update(data);
    for field in [
        &(data.len() as u32).to_be_bytes(),
        kind,
        data,
        &crc.sum().to_be_bytes(),
    ] {
        png.extend_from_slice(field);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_has_the_recorded_dimensions_and_size() {
        let png = Image::new(641, 480, 50_000).png(1);
        let size = imagesize::blob_size(&png).unwrap();
        assert_eq!((size.width, size.height, png.len()), (641, 480, 50_000));
    }
}
