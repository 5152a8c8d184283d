//! Measures the images, audio and files in a prompt. A URL is never fetched.

use base64::Engine;

/// An image's header, and so its size, lies within this much of its base64.
const IMAGE_HEADER_CHARS: usize = 128 << 10;

/// The size of an image in pixels; zeros if it is unknown.
#[derive(Clone, Copy, Default)]
pub struct ImageSize {
    pub width: u32,
    pub height: u32,
}

#[derive(Default)]
pub struct Medium {
    /// Zero for a medium that the request only links to.
    pub bytes: usize,
    pub image_size: ImageSize,
}

/// Measures a medium from its base64, its data URL or its link.
pub fn measure(text: &str) -> Medium {
    let data = if text.starts_with("data:") {
        text.split_once(',').map(|(_, data)| data)
    } else {
        Some(text)
    };
    let Some(data) = data else {
        return Medium::default();
    };
    let start = &data.as_bytes()[..data.len().min(IMAGE_HEADER_CHARS) / 4 * 4];
    let Ok(header) = base64::engine::general_purpose::STANDARD.decode(start) else {
        return Medium::default();
    };
    let image_size = match imagesize::blob_size(&header) {
        Ok(size) => ImageSize {
            width: size.width as u32,
            height: size.height as u32,
        },
        Err(_) => ImageSize::default(),
    };
    Medium {
        bytes: data.trim_end_matches('=').len() * 3 / 4,
        image_size,
    }
}
