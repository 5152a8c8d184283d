//! Enums whose values are stored and typed as fixed words.

use crate::error::unknown_name;

/// An enum whose values are stored and typed as fixed words.
pub trait Keyword: Copy + 'static {
    const WHAT: &'static str;
    const ALL: &'static [Self];

    fn word(self) -> &'static str;

    fn parse(text: &str) -> Result<Self, String> {
        let same = |word: &str| word.eq_ignore_ascii_case(text) || word == text.replace('-', "_");
        Self::ALL
            .iter()
            .copied()
            .find(|value| same(value.word()))
            .ok_or_else(|| {
                unknown_name(
                    Self::WHAT,
                    text,
                    &Self::ALL
                        .iter()
                        .map(|value| value.word())
                        .collect::<Vec<_>>(),
                )
            })
    }
}

macro_rules! keywords {
    (
        $(#[$meta:meta])*
        $name:ident, $what:literal { $($(#[$doc:meta])* $variant:ident = $word:literal,)* }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$doc])* #[serde(rename = $word)] $variant,)*
        }

        impl $crate::keyword::Keyword for $name {
            const WHAT: &'static str = $what;
            const ALL: &'static [Self] = &[$(Self::$variant,)*];

            fn word(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.pad($crate::keyword::Keyword::word(*self))
            }
        }
    };
}
pub(crate) use keywords;
