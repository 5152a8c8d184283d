//! A stand-in for a sound: a WAV file of quiet noise.

use crate::seed;

const HEADER_BYTES: u32 = 44;
/// The usual forms, the richest first: the sample rate, the channels and the bytes of a sample.
const FORMS: [(u32, u32, u32); 9] = [
    (48_000, 2, 2),
    (44_100, 2, 2),
    (48_000, 1, 2),
    (44_100, 1, 2),
    (24_000, 1, 2),
    (22_050, 1, 2),
    (16_000, 1, 2),
    (8_000, 1, 2),
    (8_000, 1, 1),
];
/// A sound without a size gets 16-bit samples at 16 kHz, or what fits into `USUAL_MOST_BYTES`.
const USUAL_BYTES_PER_MS: u32 = 32;
const USUAL_MOST_BYTES: u32 = 4 << 20;
const LOWEST_RATE: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sound {
    pub ms: u32,
    /// Zero if any size will do.
    pub bytes: u32,
}

impl Sound {
    /// The richest form that fits the size. A file that was compressed gets a low sample rate.
    fn form(self) -> (u32, u32, u32) {
        let bytes = match self.bytes {
            0 => (self.ms * USUAL_BYTES_PER_MS).min(USUAL_MOST_BYTES),
            bytes => bytes,
        };
        let per_second = u64::from(bytes) * 1000 / u64::from(self.ms);
        let fits = |(rate, channels, width): &(u32, u32, u32)| {
            u64::from(rate * channels * width) <= per_second
        };
        FORMS
            .into_iter()
            .find(fits)
            .unwrap_or((per_second.max(LOWEST_RATE) as u32, 1, 1))
    }

    pub fn wav(self, seed: u64) -> Vec<u8> {
        let (rate, channels, width) = self.form();
        let frame = channels * width;
        let frames = (u64::from(rate) * u64::from(self.ms)).div_ceil(1000) as u32;
        let data_bytes = (frames * frame).next_multiple_of(2);
        // A chunk that readers skip brings the file to its size.
        let padding = self
            .bytes
            .checked_sub(HEADER_BYTES + data_bytes + 8)
            .map(|bytes| bytes / 2 * 2);
        let whole = HEADER_BYTES + data_bytes + padding.map_or(0, |bytes| bytes + 8);

        let mut wav = Vec::with_capacity(whole as usize);
        let pair = |low: u32, high: u32| (low | high << 16).to_le_bytes();
        let header = [
            *b"RIFF",
            (whole - 8).to_le_bytes(),
            *b"WAVE",
            *b"fmt ",
            16u32.to_le_bytes(),
            pair(1, channels),
            rate.to_le_bytes(),
            (rate * frame).to_le_bytes(),
            pair(frame, 8 * width),
            *b"data",
            data_bytes.to_le_bytes(),
        ];
        wav.extend(header.as_flattened());
        // Samples of one byte are centred on 128, and those of two bytes on zero.
        let (noise, centre) = if width == 1 {
            (0x0303_0303_0303_0303, 0x7e7e_7e7e_7e7e_7e7e)
        } else {
            (0x00ff_00ff_00ff_00ff, 0)
        };
        let samples =
            (0..).flat_map(|index| ((seed::mix(seed, index) & noise) + centre).to_le_bytes());
        wav.extend(samples.take(data_bytes as usize));
        if let Some(bytes) = padding {
            wav.extend([*b"JUNK", bytes.to_le_bytes()].as_flattened());
            wav.resize(whole as usize, 0);
        }
        wav
    }
}

#[cfg(test)]
mod tests {
    use lofty::file::AudioFile;

    use super::*;

    #[test]
    fn a_sound_has_the_recorded_length_and_size() {
        // They were 16 kHz WAV, MP3 at 128 kbit/s, Opus at 24 kbit/s and 96 kHz WAV.
        for (ms, bytes) in [
            (2500, 80_044),
            (10_000, 160_900),
            (60_000, 181_000),
            (1000, 576_044),
        ] {
            let wav = Sound { ms, bytes }.wav(1);
            let probe = lofty::probe::Probe::new(std::io::Cursor::new(&wav));
            let read = probe.guess_file_type().unwrap().read().unwrap();
            assert_eq!(read.properties().duration().as_millis(), ms.into());
            assert!(
                wav.len().abs_diff(bytes as usize) < 50,
                "{} for {bytes}",
                wav.len()
            );
        }
    }
}
