//! Stand-ins for images, sounds and videos: valid files of the recorded length and size. Their
//! content follows from a seed, so a server's cache of media is hit exactly where it was in the
//! trace.

mod h264;
mod image;
mod sound;
mod video;

use image::Image;
pub use sound::Sound;
use video::Video;

use crate::trace::{Part, Row};
use crate::wire::outgoing::Piece;

const MAX_BYTES: u32 = 32 << 20;
/// A longer sound or video is sent with this length, which is three hours.
const MAX_MS: u32 = 3 * 3_600_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Medium {
    Image(Image),
    Sound(Sound),
    Video(Video),
}

impl Medium {
    /// The stand-in for each of a row's parts, where one can be made. It is empty for a row without
    /// media.
    pub fn of_parts(row: &Row) -> Vec<Option<Self>> {
        Self::with_sizes(row, &row.shape.part_bytes)
    }

    /// As `of_parts`, with each file as small as its kind allows.
    pub fn unpadded(row: &Row) -> impl Iterator<Item = Self> {
        Self::with_sizes(row, &[]).into_iter().flatten()
    }

    fn with_sizes(row: &Row, sizes: &[u32]) -> Vec<Option<Self>> {
        let shape = &row.shape;
        if !shape.parts.iter().any(|part| part.is_media()) {
            return Vec::new();
        }
        let mut images = shape.image_widths.iter().zip(&shape.image_heights);
        let mut videos = shape.video_widths.iter().zip(&shape.video_heights);
        let mut lengths = shape.media_ms.iter().map(|ms| (*ms).min(MAX_MS));
        let medium = |(index, part): (usize, &Part)| {
            let bytes = sizes.get(index).copied().unwrap_or(0).min(MAX_BYTES);
            match part {
                Part::Image => {
                    let (width, height) = images.next().unwrap_or((&0, &0));
                    Some(Self::Image(Image::new(*width, *height, bytes)))
                }
                Part::Audio => {
                    let ms = lengths.next().filter(|ms| *ms > 0)?;
                    Some(Self::Sound(Sound { ms, bytes }))
                }
                Part::Video => {
                    let (width, height) = videos.next().unwrap_or((&0, &0));
                    let ms = lengths.next().filter(|ms| *ms > 0)?;
                    Some(Self::Video(Video::new(*width, *height, ms, bytes)))
                }
                _ => None,
            }
        };
        shape.parts.iter().enumerate().map(medium).collect()
    }

    pub fn kind(self) -> Part {
        match self {
            Self::Image(_) => Part::Image,
            Self::Sound(_) => Part::Audio,
            Self::Video(_) => Part::Video,
        }
    }

    /// What its tokens grow with: its pixels, its length, or both.
    pub fn amount(self) -> u64 {
        match self {
            Self::Image(image) => image.area(),
            Self::Sound(sound) => sound.ms.into(),
            Self::Video(video) => video.area() * u64::from(video.frames()),
        }
    }

    pub fn piece(self, seed: u64) -> Piece {
        let file = match self {
            Self::Image(image) => image.png(seed),
            Self::Sound(sound) => sound.wav(seed),
            Self::Video(video) => video.mp4(seed),
        };
        Piece::Medium(self.kind(), file)
    }
}
