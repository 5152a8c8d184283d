//! A stand-in for a video: an MP4 file with one track of H.264.

use super::h264::Picture;

const FRAME_MS: u32 = 40;
const FRAMES_PER_KEY_FRAME: u32 = 250;
/// The side in pixels of a video whose file does not say.
const DEFAULT_SIDE: u32 = 512;
const MAX_SIDE: u32 = 4096;
const IDENTITY_MATRIX: [u32; 9] = [0x1_0000, 0, 0, 0, 0x1_0000, 0, 0, 0, 0x4000_0000];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Video {
    width: u32,
    height: u32,
    ms: u32,
    bytes: u32,
}

fn boxed(kind: &[u8; 4], content: &[&[u8]]) -> Vec<u8> {
    let content = content.concat();
    [
        &(content.len() as u32 + 8).to_be_bytes()[..],
        kind,
        &content,
    ]
    .concat()
}

fn numbers(numbers: &[u32]) -> Vec<u8> {
    numbers
        .iter()
        .flat_map(|number| number.to_be_bytes())
        .collect()
}

/// A box that has its version, the count of its numbers, and those.
fn counted(kind: &[u8; 4], opening: &[u32], list: &[u32]) -> Vec<u8> {
    boxed(
        kind,
        &[
            &numbers(opening),
            &numbers(&[list.len() as u32]),
            &numbers(list),
        ],
    )
}

impl Video {
    pub fn new(width: u32, height: u32, ms: u32, bytes: u32) -> Self {
        let side = |pixels: u32| {
            if pixels == 0 {
                DEFAULT_SIDE
            } else {
                pixels.min(MAX_SIDE).next_multiple_of(2)
            }
        };
        Self {
            width: side(width),
            height: side(height),
            ms,
            bytes,
        }
    }

    pub fn area(self) -> u64 {
        u64::from(self.width) * u64::from(self.height)
    }

    pub fn frames(self) -> u32 {
        ((self.ms + FRAME_MS / 2) / FRAME_MS).max(1)
    }

    fn picture(self) -> Picture {
        Picture {
            width: self.width,
            height: self.height,
        }
    }

    pub fn mp4(self, seed: u64) -> Vec<u8> {
        // Two key frames in a row must differ in their number.
        let key_frames = [0, 1].map(|number| self.picture().key_frame(number, seed));
        let mut data = Vec::new();
        let mut sizes = Vec::new();
        for number in 0..self.frames() {
            let frame = match number % FRAMES_PER_KEY_FRAME {
                0 => key_frames[(number / FRAMES_PER_KEY_FRAME % 2) as usize].clone(),
                since => self.picture().repeated_frame(since),
            };
            data.extend((frame.len() as u32).to_be_bytes());
            data.extend(&frame);
            sizes.push(frame.len() as u32 + 4);
        }
        let opening = boxed(b"ftyp", &[b"isom", &[0; 4], b"isomavc1"]);
        let samples = self.sample_table(&sizes, opening.len() as u32 + 8);
        let mut mp4 = [opening, boxed(b"mdat", &[&data]), self.movie(&samples)].concat();
        // A box that readers skip brings the file to its size.
        if let Some(padding) = (self.bytes as usize).checked_sub(mp4.len() + 8) {
            mp4.extend(boxed(b"free", &[&vec![0; padding]]));
        }
        mp4
    }

    /// Says how the frames are coded, and where each one is.
    fn sample_table(self, sizes: &[u32], offset: u32) -> Vec<u8> {
        let sequence = self.picture().sequence_parameters();
        let picture = Picture::picture_parameters();
        let codec = boxed(
            b"avcC",
            &[
                &[1],
                &sequence[1..4],
                &[0xff, 0xe1, 0, sequence.len() as u8],
                &sequence,
                &[1, 0, picture.len() as u8],
                &picture,
            ],
        );
        let dots_per_inch = 72 << 16;
        let description = boxed(
            b"avc1",
            &[
                &numbers(&[
                    0,
                    1,
                    0,
                    0,
                    0,
                    0,
                    self.width << 16 | self.height,
                    dots_per_inch,
                    dots_per_inch,
                    0,
                ]),
                &[0, 1],
                &[0; 32],
                &[0, 24, 0xff, 0xff],
                &codec,
            ],
        );
        let key_frames: Vec<u32> = (1..=self.frames())
            .step_by(FRAMES_PER_KEY_FRAME as usize)
            .collect();
        boxed(
            b"stbl",
            &[
                &boxed(b"stsd", &[&numbers(&[0, 1]), &description]),
                &boxed(b"stts", &[&numbers(&[0, 1, self.frames(), FRAME_MS])]),
                &counted(b"stss", &[0], &key_frames),
                &boxed(b"stsc", &[&numbers(&[0, 1, 1, self.frames(), 1])]),
                &counted(b"stsz", &[0, 0], sizes),
                &counted(b"stco", &[0], &[offset]),
            ],
        )
    }

    fn movie(self, sample_table: &[u8]) -> Vec<u8> {
        let ms = self.frames() * FRAME_MS;
        let matrix = numbers(&IDENTITY_MATRIX);
        let in_this_file = boxed(b"url ", &[&numbers(&[1])]);
        let information = boxed(
            b"minf",
            &[
                &boxed(b"vmhd", &[&numbers(&[1, 0, 0])]),
                &boxed(
                    b"dinf",
                    &[&boxed(b"dref", &[&numbers(&[0, 1]), &in_this_file])],
                ),
                sample_table,
            ],
        );
        let no_language = 0x55c4_0000;
        let media = boxed(
            b"mdia",
            &[
                &boxed(b"mdhd", &[&numbers(&[0, 0, 0, 1000, ms, no_language])]),
                &boxed(b"hdlr", &[&[0; 8], b"vide", &[0; 13]]),
                &information,
            ],
        );
        let track_header = boxed(
            b"tkhd",
            &[
                &numbers(&[3, 0, 0, 1, 0, ms, 0, 0, 0, 0]),
                &matrix,
                &numbers(&[self.width << 16, self.height << 16]),
            ],
        );
        let header = boxed(
            b"mvhd",
            &[
                &numbers(&[0, 0, 0, 1000, ms, 0x1_0000, 0x100_0000, 0, 0]),
                &matrix,
                &numbers(&[0, 0, 0, 0, 0, 0, 2]),
            ],
        );
        boxed(
            b"moov",
            &[&header, &boxed(b"trak", &[&track_header, &media])],
        )
    }
}
