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

/// A refused request. Its message is one sentence that names the offending value and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
    /// The part of the message that some callers may not be allowed to see.
    pub mention: Option<Box<Mention>>,
}

/// Names in a refusal's message that [`Refusal::as_seen`] may have to hide.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mention {
    /// The message offers the `known` names in place of an unknown one.
    Choices { noun: String, name: String, known: Vec<String> },
    /// The message names an allocation that is in the way. `otherwise` is the same message without that name.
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

    /// Rewrites the message to name only what the caller may see. `sees` is given each thing's noun and name.
    pub fn as_seen(self, sees: impl Fn(&str, &str) -> bool) -> Refusal {
        let message = match self.mention.as_deref() {
            Some(Mention::Choices { noun, name, known }) if known.iter().any(|choice| !sees(noun, choice)) => {
                match known.iter().map(String::as_str).filter(|choice| sees(noun, choice)).collect::<Vec<_>>() {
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

    /// Refuses a name that is not in `known`. The message suggests the nearest known name, or else lists them all.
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

/// Returns the candidate that `word` is most likely a misspelling of.
pub fn nearest<'a>(word: &str, candidates: &[&'a str]) -> Option<&'a str> {
    let word: String = word.chars().take(64).collect::<String>().to_lowercase();
    let scored = candidates.iter().map(|&candidate| (strsim::jaro_winkler(&word, candidate), candidate));
    scored.filter(|(score, _)| *score >= 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| candidate)
}

/// Quotes a user's value for a message, truncating it and replacing control characters.
pub fn quoted(value: &str) -> String {
    const SHOWN: usize = 200;
    let shown: String = value.chars().take(SHOWN).map(|c| if c.is_control() { '\u{fffd}' } else { c }).collect();
    format!("`{shown}{}`", if value.chars().nth(SHOWN).is_some() { "..." } else { "" })
}

/// Finds `word` among named values.
pub fn keyword<T: Copy>(noun: &str, word: &str, known: &[(&str, T)]) -> Result<T, Refusal> {
    let trimmed = word.trim();
    let found = known.iter().find(|(name, _)| name.eq_ignore_ascii_case(trimmed));
    found.map(|&(_, value)| value).ok_or_else(|| Refusal::unknown(noun, word, known.iter().map(|(name, _)| *name)))
}
