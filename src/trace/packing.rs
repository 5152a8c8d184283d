//! Packs a row's values into bytes for a spilled table. The bytes never outlive the process, so
//! their layout is free to change.

use super::keywords::{
    Api, CountSource, Encoding, GrammarKind, Outcome, Part, ProbeFinding, Reason, RequestOption,
    ToolChoice,
};
use super::loss::Losses;
use super::name::Name;
use super::parameter::{Parameter, ParameterValue, WORDS};
use super::request_fields::FieldId;
use super::time::Time;
use crate::keyword::Keyword;

pub trait Packed: Sized {
    /// Whether a new row has this value already.
    fn is_blank(&self) -> bool {
        false
    }

    fn pack(&self, out: &mut Vec<u8>);

    /// Reads a value, and removes its bytes from the start of `bytes`.
    fn unpack(bytes: &mut &[u8]) -> Self;
}

fn take<'a>(bytes: &mut &'a [u8], length: usize) -> &'a [u8] {
    bytes
        .split_off(..length)
        .expect("this process packed the row")
}

macro_rules! packed_integers {
    ($($integer:ty),*) => {$(
        impl Packed for $integer {
            fn is_blank(&self) -> bool {
                *self == 0
            }

            #[inline]
            fn pack(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_ne_bytes());
            }

            #[inline]
            fn unpack(bytes: &mut &[u8]) -> Self {
                bytemuck::pod_read_unaligned(take(bytes, size_of::<Self>()))
            }
        }
    )*};
}
packed_integers!(u8, u16, u32, u64, i64);

macro_rules! packed_keywords {
    ($($keyword:ty),*) => {$(
        impl Packed for $keyword {
            fn pack(&self, out: &mut Vec<u8>) {
                out.push(*self as u8);
            }

            fn unpack(bytes: &mut &[u8]) -> Self {
                Self::ALL[usize::from(u8::unpack(bytes))]
            }
        }
    )*};
}
packed_keywords!(
    Api,
    CountSource,
    Outcome,
    Part,
    Reason,
    RequestOption,
    ToolChoice,
    Encoding,
    GrammarKind,
    ProbeFinding
);

impl Packed for FieldId {
    fn pack(&self, out: &mut Vec<u8>) {
        self.0.pack(out);
    }

    fn unpack(bytes: &mut &[u8]) -> Self {
        Self(u16::unpack(bytes))
    }
}

impl Packed for Parameter {
    fn pack(&self, out: &mut Vec<u8>) {
        self.field.pack(out);
        match self.value {
            ParameterValue::Flag(flag) => out.extend([0, u8::from(flag)]),
            ParameterValue::Word(word) => {
                let index = WORDS.iter().position(|known| *known == word);
                out.extend([1, index.expect("the word is listed") as u8]);
            }
            ParameterValue::Number(number) => {
                out.push(2);
                number.pack(out);
            }
        }
    }

    fn unpack(bytes: &mut &[u8]) -> Self {
        let field = FieldId::unpack(bytes);
        let value = match u8::unpack(bytes) {
            0 => ParameterValue::Flag(bool::unpack(bytes)),
            1 => ParameterValue::Word(WORDS[usize::from(u8::unpack(bytes))]),
            _ => ParameterValue::Number(f64::unpack(bytes)),
        };
        Self { field, value }
    }
}

impl Packed for bool {
    fn is_blank(&self) -> bool {
        !self
    }

    fn pack(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }

    fn unpack(bytes: &mut &[u8]) -> Self {
        u8::unpack(bytes) == 1
    }
}

impl Packed for f64 {
    fn pack(&self, out: &mut Vec<u8>) {
        self.to_bits().pack(out);
    }

    fn unpack(bytes: &mut &[u8]) -> Self {
        Self::from_bits(u64::unpack(bytes))
    }
}

impl Packed for Time {
    fn pack(&self, out: &mut Vec<u8>) {
        self.0.pack(out);
    }

    fn unpack(bytes: &mut &[u8]) -> Self {
        Self(i64::unpack(bytes))
    }
}

impl Packed for Name {
    fn pack(&self, out: &mut Vec<u8>) {
        (self.len() as u32).pack(out);
        out.extend_from_slice(self.as_bytes());
    }

    fn unpack(bytes: &mut &[u8]) -> Self {
        let length = u32::unpack(bytes) as usize;
        str::from_utf8(take(bytes, length))
            .expect("it was packed from a text")
            .into()
    }
}

impl<T: Packed> Packed for Option<T> {
    fn is_blank(&self) -> bool {
        self.is_none()
    }

    fn pack(&self, out: &mut Vec<u8>) {
        if let Some(value) = self {
            value.pack(out);
        }
    }

    fn unpack(bytes: &mut &[u8]) -> Self {
        Some(T::unpack(bytes))
    }
}

impl<T: Packed> Packed for Vec<T> {
    fn is_blank(&self) -> bool {
        self.is_empty()
    }

    fn pack(&self, out: &mut Vec<u8>) {
        (self.len() as u32).pack(out);
        self.iter().for_each(|item| item.pack(out));
    }

    fn unpack(bytes: &mut &[u8]) -> Self {
        (0..u32::unpack(bytes)).map(|_| T::unpack(bytes)).collect()
    }
}

impl Packed for Losses {
    fn is_blank(&self) -> bool {
        *self == Self::default()
    }

    fn pack(&self, out: &mut Vec<u8>) {
        self.0.iter().for_each(|bits| bits.pack(out));
    }

    fn unpack(bytes: &mut &[u8]) -> Self {
        Self([u64::unpack(bytes), u64::unpack(bytes)])
    }
}
