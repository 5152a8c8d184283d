//! Estimates a text's tokens without a vocabulary, from its runs of letters, digits, punctuation and
//! white space. The weights are a least-squares fit to the Llama 3, Mistral Tekken and SmolLM2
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

/// A byte's class, and the hundredths of a token that it adds.
const fn step(previous: Class, byte: u8) -> (Class, u8) {
    use Class::{Digit, Foreign, Layout, Lower, Punctuation, Space, Upper};
    let letter = if byte.is_ascii_lowercase() { Lower } else { Upper };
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

/// `step` for every input. Its branches follow the text, so a processor cannot predict them.
static STEPS: [[(Class, u8); 256]; 7] = {
    use Class::{Digit, Foreign, Layout, Lower, Punctuation, Space, Upper};
    let classes = [Space, Layout, Lower, Upper, Digit, Punctuation, Foreign];
    let (mut steps, mut index) = ([[(Space, 0); 256]; 7], 0);
    while index < classes.len() * 256 {
        let (previous, byte) = (classes[index / 256], index % 256);
        steps[previous as usize][byte] = step(previous, byte as u8);
        index += 1;
    }
    steps
};

#[derive(Default)]
pub struct Estimator {
    previous: Class,
    hundredths: u64,
}

impl Estimator {
    pub fn add(&mut self, text: &str) {
        text.bytes().for_each(|byte| self.add_byte(byte));
    }

    fn add_byte(&mut self, byte: u8) {
        let (class, cost) = STEPS[self.previous as usize][usize::from(byte)];
        (self.previous, self.hundredths) = (class, self.hundredths + u64::from(cost));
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
    let (mut sampled, mut hundredths) = (0, 0);
    for stretch in text.as_bytes().chunks(text.len() / (SAMPLE_BYTES / WINDOW_BYTES)) {
        // A window's first byte only sets the state, since what went before it is unknown.
        estimator.add_byte(stretch[0]);
        let (window, before) = (&stretch[1..stretch.len().min(WINDOW_BYTES)], estimator.hundredths);
        window.iter().for_each(|byte| estimator.add_byte(*byte));
        (sampled, hundredths) = (sampled + window.len() as u64, hundredths + estimator.hundredths - before);
    }
    estimator.hundredths = hundredths * text.len() as u64 / sampled;
    estimator.tokens()
}
