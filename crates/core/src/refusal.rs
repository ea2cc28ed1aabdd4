//! Why a request was turned down. A refused request changes nothing.

use std::fmt;

use crate::units::listing;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalKind {
    Invalid,
    NotFound,
    Forbidden,
    /// The request is sound, but the present state stands in its way.
    Conflict,
    NeverFits,
    MissingProgram,
    /// Too many jobs wait already.
    LimitReached,
}

impl RefusalKind {
    pub fn code(self) -> &'static str {
        match self {
            RefusalKind::Invalid => "invalid",
            RefusalKind::NotFound => "not_found",
            RefusalKind::Forbidden => "forbidden",
            RefusalKind::Conflict => "conflict",
            RefusalKind::NeverFits => "never_fits",
            RefusalKind::MissingProgram => "missing_program",
            RefusalKind::LimitReached => "limit_reached",
        }
    }
}

/// One sentence that names the value and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
}

/// Returns a [`Refusal`] of the named kind from the enclosing function.
#[macro_export]
macro_rules! refuse {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::Refusal { kind: $crate::RefusalKind::$kind, message: format!($($message)+) }.into())
    };
}

impl Refusal {
    pub fn invalid(message: impl Into<String>) -> Refusal {
        Refusal { kind: RefusalKind::Invalid, message: message.into() }
    }

    pub fn no_such_job(id: impl fmt::Display) -> Refusal {
        let message = format!("there is no job {}; `allot jobs --all` lists them", quoted(&id.to_string()));
        Refusal { kind: RefusalKind::NotFound, message }
    }

    /// For a name that is none of `known`: offers the nearest, or else all of them.
    pub fn unknown<'a>(noun: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Refusal {
        let known: Vec<&str> = known.into_iter().collect();
        let remedy = match nearest(name, &known) {
            Some(near) => format!("did you mean `{near}`?"),
            None if known.is_empty() => "none is defined, so add one to the cluster file".to_owned(),
            None => format!("use {}", listing(known.iter().map(|name| format!("`{name}`")), "or")),
        };
        Refusal::invalid(format!("unknown {noun} {}; {remedy}", quoted(name)))
    }

    pub fn into_not_found(self) -> Refusal {
        Refusal { kind: RefusalKind::NotFound, ..self }
    }
}

/// The candidate that `word` is most likely a misspelling of.
pub fn nearest<'a>(word: &str, candidates: &[&'a str]) -> Option<&'a str> {
    let word: String = word.chars().take(64).collect::<String>().to_lowercase();
    let scored = candidates.iter().map(|&candidate| (strsim::jaro_winkler(&word, candidate), candidate));
    scored.filter(|(score, _)| *score >= 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| candidate)
}

/// A user's value, made short and safe to print inside a message.
pub fn quoted(value: &str) -> String {
    const SHOWN: usize = 200;
    let shown: String = value.chars().take(SHOWN).map(|c| if c.is_control() { '\u{fffd}' } else { c }).collect();
    format!("`{shown}{}`", if value.chars().nth(SHOWN).is_some() { "..." } else { "" })
}

/// Finds `word` among named values.
pub fn keyword<T: Copy>(noun: &str, word: &str, known: &[(&str, T)]) -> Result<T, Refusal> {
    let found = known.iter().find(|(name, _)| name.eq_ignore_ascii_case(word.trim()));
    found.map(|&(_, value)| value).ok_or_else(|| Refusal::unknown(noun, word, known.iter().map(|(name, _)| *name)))
}
