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
    /// What the message tells that not every caller may know.
    pub mention: Option<Box<Mention>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mention {
    /// The names that it offers in place of an unknown one.
    Choices { noun: String, name: String, known: Vec<String> },
    /// An allocation that stands in the way, and the message without it.
    Allocation { name: String, otherwise: String },
}

/// Returns a [`Refusal`] of the named kind from the enclosing function.
#[macro_export]
macro_rules! refuse {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::Refusal::new($crate::RefusalKind::$kind, format!($($message)+)).into())
    };
}

impl Refusal {
    pub fn new(kind: RefusalKind, message: impl Into<String>) -> Refusal {
        Refusal { kind, message: message.into(), mention: None }
    }

    pub fn invalid(message: impl Into<String>) -> Refusal {
        Refusal::new(RefusalKind::Invalid, message)
    }

    pub fn with(self, mention: Mention) -> Refusal {
        Refusal { mention: Some(mention.into()), ..self }
    }

    /// As it reads to someone who knows only of the things for which `sees` holds, given their noun and their name.
    pub fn as_seen(self, sees: impl Fn(&str, &str) -> bool) -> Refusal {
        let message = match self.mention.as_deref() {
            Some(Mention::Choices { noun, name, known }) if known.iter().any(|it| !sees(noun, it)) => {
                match Vec::from_iter(known.iter().map(String::as_str).filter(|it| sees(noun, it))) {
                    seen if seen.is_empty() => format!("unknown {noun} {}; check its name", quoted(name)),
                    seen => Refusal::unknown(noun, name, seen).message,
                }
            }
            Some(Mention::Allocation { name, otherwise }) if !sees("allocation", name) => otherwise.clone(),
            _ => return self,
        };
        Refusal::new(self.kind, message)
    }

    pub fn no_such_job(id: impl fmt::Display) -> Refusal {
        let message = format!("there is no job {}; `allot jobs --all` lists them", quoted(&id.to_string()));
        Refusal::new(RefusalKind::NotFound, message)
    }

    /// For a name that is none of `known`: offers the nearest, or else all of them.
    pub fn unknown<'a>(noun: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Refusal {
        let known: Vec<&str> = known.into_iter().collect();
        let remedy = match nearest(name, &known) {
            Some(near) => format!("did you mean `{near}`?"),
            None if known.is_empty() => "none is defined, so add one to the cluster file".to_owned(),
            None => format!("use {}", listing(known.iter().map(|name| format!("`{name}`")), "or")),
        };
        let known = known.into_iter().map(str::to_owned).collect();
        let choices = Mention::Choices { noun: noun.to_owned(), name: name.to_owned(), known };
        Refusal::invalid(format!("unknown {noun} {}; {remedy}", quoted(name))).with(choices)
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
