//! Measures the images, sounds, videos and files in a prompt. A URL is never fetched.

use std::io::Cursor;

use base64::Engine;
use lofty::config::ParseOptions;
use lofty::file::AudioFile;
use lofty::probe::Probe;

use super::containers;
use crate::panics;
use crate::trace::Part;

/// An image's header, and so its size, lies within this much of its base64.
const IMAGE_HEADER_CHARS: usize = 128 << 10;
/// A sound that cannot be read is taken for 16-bit samples at 16 kHz.
const ASSUMED_BYTES_PER_MS: usize = 32;

/// Each figure is zero if it is unknown, or if the kind of medium has none.
#[derive(Clone, Copy, Default)]
pub struct Medium {
    /// Zero for a medium that the request only links to.
    pub bytes: usize,
    pub width: u32,
    pub height: u32,
    pub ms: u32,
    pub is_length_assumed: bool,
}

fn length_of_sound(file: &[u8]) -> Option<u32> {
    let read = || {
        let options = ParseOptions::new().read_tags(false).read_cover_art(false);
        let probe = Probe::new(Cursor::new(file)).options(options);
        let sound = probe.guess_file_type().ok()?.read().ok()?;
        Some(sound.properties().duration().as_millis() as u32)
    };
    panics::contained(read).flatten().filter(|ms| *ms > 0)
}

/// Measures a medium from its base64, its data URL or its link.
pub fn measure(kind: Part, text: &str) -> Medium {
    let data = if text.starts_with("data:") {
        text.split_once(',').map_or("", |(_, data)| data)
    } else {
        text
    };
    // A sound's or a video's length may stand at its end.
    let chars = if matches!(kind, Part::Audio | Part::Video) {
        data.len()
    } else {
        data.len().min(IMAGE_HEADER_CHARS)
    };
    let Ok(file) =
        base64::engine::general_purpose::STANDARD.decode(&data.as_bytes()[..chars / 4 * 4])
    else {
        return Medium::default();
    };
    let mut medium = Medium {
        bytes: data.trim_end_matches('=').len() * 3 / 4,
        ..Medium::default()
    };
    match kind {
        Part::Image => {
            if let Ok(size) = imagesize::blob_size(&file) {
                (medium.width, medium.height) = (size.width as u32, size.height as u32);
            }
        }
        Part::Video => {
            if let Some(movie) = containers::measure(&file) {
                (medium.width, medium.height, medium.ms) =
                    (movie.width, movie.height, movie.ms as u32);
            }
        }
        Part::Audio => {
            let stated = containers::measure(&file).map(|movie| movie.ms as u32);
            let ms = stated.or_else(|| length_of_sound(&file));
            medium.ms = ms.unwrap_or(file.len().div_ceil(ASSUMED_BYTES_PER_MS) as u32);
            medium.is_length_assumed = ms.is_none() && medium.ms > 0;
        }
        _ => {}
    }
    medium
}
