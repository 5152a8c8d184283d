//! Estimates a text's tokens without a vocabulary, from its runs of letters, digits, punctuation
//! and white space. The weights are a least-squares fit to the Llama 3, Mistral Tekken and SmolLM2
//! tokenizers on prose, Markdown, code and JSON.

#[derive(Clone, Copy, Default, PartialEq)]
enum Class {
    #[default]
    Space,
    /// A line break, or more than one space.
    Layout,
    Lower,
    Upper,
    Digit,
    Punctuation,
    Foreign,
}

/// A longer text is estimated from evenly spaced windows that add up to this.
const SAMPLE_BYTES: usize = 4096;
const WINDOW_BYTES: usize = 128;
const WINDOWS: usize = SAMPLE_BYTES / WINDOW_BYTES;

/// A byte's class, and the hundredths of a token that it adds.
const fn step(previous: Class, byte: u8) -> (Class, u8) {
    use Class::{Digit, Foreign, Layout, Lower, Punctuation, Space, Upper};
    let letter = if byte.is_ascii_lowercase() {
        Lower
    } else {
        Upper
    };
    match (previous, byte) {
        (Lower, b'A'..=b'Z') => (Upper, 158),
        (Lower | Upper | Foreign, b'a'..=b'z' | b'A'..=b'Z') => (letter, 7),
        (Punctuation, b'a'..=b'z' | b'A'..=b'Z') => (letter, 39),
        (_, b'a'..=b'z' | b'A'..=b'Z') => (letter, 78),
        (Digit, b'0'..=b'9') => (Digit, 73),
        (_, b'0'..=b'9') => (Digit, 131),
        (Layout, ..=b' ') => (Layout, 0),
        (Space, ..=b' ') | (_, b'\n') => (Layout, 114),
        (_, ..=b' ') => (Space, 0),
        (Punctuation, ..0x80) => (Punctuation, 5),
        (_, ..0x80) => (Punctuation, 115),
        // The first byte of a character of two, three and four bytes.
        (_, 0xc0..0xe0) => (Foreign, 29),
        (_, 0xe0..0xf0) => (Foreign, 75),
        (_, 0xf0..) => (Foreign, 200),
        (_, 0x80..0xc0) => (Foreign, 0),
    }
}

/// A table of `step` for every input. The branches of `step` follow the text, so a processor cannot
/// predict them.
static STEPS: [[(Class, u8); 256]; 7] = {
    use Class::{Digit, Foreign, Layout, Lower, Punctuation, Space, Upper};
    let classes = [Space, Layout, Lower, Upper, Digit, Punctuation, Foreign];
    let mut steps = [[(Space, 0); 256]; 7];
    let mut index = 0;
    while index < classes.len() * 256 {
        let previous = classes[index / 256];
        let byte = index % 256;
        steps[previous as usize][byte] = step(previous, byte as u8);
        index += 1;
    }
    steps
};

#[derive(Clone, Copy, Default)]
pub struct Estimator {
    previous: Class,
    hundredths: u64,
}

impl Estimator {
    pub fn add(&mut self, text: &str) {
        *self = text.bytes().fold(*self, Self::with_byte);
    }

    fn with_byte(self, byte: u8) -> Self {
        let (previous, cost) = STEPS[self.previous as usize][usize::from(byte)];
        Self {
            previous,
            hundredths: self.hundredths + u64::from(cost),
        }
    }

    pub fn unrounded_tokens(&self) -> f64 {
        self.hundredths as f64 / 100.0
    }

    pub fn tokens(&self) -> u32 {
        let tokens = ((self.hundredths + 50) / 100).max(u64::from(self.hundredths > 0));
        tokens.min(crate::trace::MAX_TOKENS.into()) as u32
    }
}

pub fn tokens(text: &str) -> u32 {
    let mut estimator = Estimator::default();
    if text.len() <= SAMPLE_BYTES {
        estimator.add(text);
        return estimator.tokens();
    }
    let stride = text.len() / WINDOWS;
    let windows: [&[u8; WINDOW_BYTES]; WINDOWS] = std::array::from_fn(|index| {
        text.as_bytes()[index * stride..]
            .first_chunk()
            .expect("the stride is as long as a window, or longer")
    });
    // A window's first byte only sets the class, since what went before it is unknown.
    let mut classes = windows.map(|window| estimator.with_byte(window[0]).previous);
    let mut sampled = 0;
    // Four windows are read side by side, which is quicker because each byte waits only for the one
    // before it in the same window.
    for (classes, windows) in classes
        .as_chunks_mut::<4>()
        .0
        .iter_mut()
        .zip(windows.as_chunks::<4>().0)
    {
        for offset in 1..WINDOW_BYTES {
            for (class, window) in classes.iter_mut().zip(windows) {
                let (next, cost) = STEPS[*class as usize][usize::from(window[offset])];
                *class = next;
                sampled += u64::from(cost);
            }
        }
    }
    estimator.hundredths = sampled * text.len() as u64 / (SAMPLE_BYTES - WINDOWS) as u64;
    estimator.tokens()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_of_a_long_text_agrees_with_reading_all_of_it() {
        for text in [
            include_str!("../../docs/recording.md"),
            include_str!("reply/progress.rs"),
        ] {
            let mut whole = Estimator::default();
            whole.add(text);
            assert!(
                text.len() > SAMPLE_BYTES
                    && tokens(text).abs_diff(whole.tokens()) < whole.tokens() / 10
            );
        }
    }
}
