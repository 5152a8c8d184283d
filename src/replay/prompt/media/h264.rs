//! The least of H.264's baseline profile that makes a valid video: grey frames with one block of
//! noise, and frames that repeat the one before.

use crate::seed;

const BLOCK_SIDE: u32 = 16;
const SAMPLES_IN_A_BLOCK: u64 = 384;

/// One unit of the stream, as it is written bit by bit.
struct Unit {
    bytes: Vec<u8>,
    bits: usize,
}

impl Unit {
    fn new(header: u8) -> Self {
        Self {
            bytes: vec![header],
            bits: 8,
        }
    }

    fn put(&mut self, value: u32, bits: u32) -> &mut Self {
        for shift in (0..bits).rev() {
            if self.bits.is_multiple_of(8) {
                self.bytes.push(0);
            }
            self.bytes[self.bits / 8] |= ((value >> shift & 1) as u8) << (7 - self.bits % 8);
            self.bits += 1;
        }
        self
    }

    /// Puts numbers in the exponential Golomb code.
    fn golomb(&mut self, values: &[u32]) -> &mut Self {
        for value in values {
            let length = (value + 1).ilog2();
            self.put(0, length).put(value + 1, length + 1);
        }
        self
    }

    /// Adds the stop bit, and escapes what would look like the start of another unit.
    fn finish(&mut self) -> Vec<u8> {
        self.put(1, 1);
        let mut escaped = Vec::with_capacity(self.bytes.len());
        for byte in &self.bytes {
            if *byte <= 3 && escaped.ends_with(&[0, 0]) {
                escaped.push(3);
            }
            escaped.push(*byte);
        }
        escaped
    }
}

/// A video's picture, whose sides are even.
#[derive(Clone, Copy)]
pub struct Picture {
    pub width: u32,
    pub height: u32,
}

impl Picture {
    fn blocks(self) -> [u32; 2] {
        [self.width, self.height].map(|side| side.div_ceil(BLOCK_SIDE))
    }

    pub fn sequence_parameters(self) -> Vec<u8> {
        let [across, down] = self.blocks();
        let mut unit = Unit::new(0x67);
        // The baseline profile, at level 5.2.
        unit.put(66, 8).put(0xc0, 8).put(52, 8);
        // Set 0 numbers its frames in four bits, shows them in order, and refers to one.
        unit.golomb(&[0, 0, 2, 1])
            .put(0, 1)
            .golomb(&[across - 1, down - 1]);
        // The frames are whole, and are cropped on the right and at the bottom.
        let crop = |blocks: u32, side: u32| (blocks * BLOCK_SIDE - side) / 2;
        unit.put(0b111, 3)
            .golomb(&[0, crop(across, self.width), 0, crop(down, self.height)]);
        unit.put(0, 1).finish()
    }

    /// Every setting has its plainest value, and each slice may turn the deblocking filter off.
    pub fn picture_parameters() -> Vec<u8> {
        let mut unit = Unit::new(0x68);
        unit.golomb(&[0, 0]).put(0, 2).golomb(&[0, 0, 0]).put(0, 3);
        unit.golomb(&[0, 0, 0]).put(0b100, 3).finish()
    }

    pub fn key_frame(self, number: u32, seed: u64) -> Vec<u8> {
        let [across, down] = self.blocks();
        let mut unit = Unit::new(0x65);
        unit.golomb(&[0, 7, 0])
            .put(0, 4)
            .golomb(&[number])
            .put(0, 2)
            .golomb(&[0, 1]);
        for _ in 1..across * down {
            // A block that is the mean of its neighbours, with no correction.
            unit.golomb(&[3, 0, 0]).put(1, 1);
        }
        // The last block has raw samples, which start at a whole byte.
        unit.golomb(&[25]);
        unit.bits = unit.bytes.len() * 8;
        for index in 0..SAMPLES_IN_A_BLOCK {
            unit.put(64 + (seed::mix(seed, index) % 128) as u32, 8);
        }
        unit.finish()
    }

    /// A frame that skips all of its blocks.
    pub fn repeated_frame(self, since_key_frame: u32) -> Vec<u8> {
        let [across, down] = self.blocks();
        let mut unit = Unit::new(0x41);
        unit.golomb(&[0, 5, 0])
            .put(since_key_frame % 16, 4)
            .put(0, 3);
        unit.golomb(&[0, 1, across * down]).finish()
    }
}
