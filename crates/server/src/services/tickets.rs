//! Secrets that let one browser in, once and within a minute.

use std::collections::BTreeMap;
use std::sync::Mutex;

use allot_core::{Span, Time};
use allot_executor::now;

use crate::access::secrets::{hash, new_secret};
use crate::engine::Failure;
use allot_executor::lock;

const TICKET_LIFE: Span = Span::secs(60);

struct Issued<T> {
    user: String,
    grant: T,
    expires: Time,
}

/// The tickets that have been issued and not yet used. Each grants a `T`.
pub struct Tickets<T> {
    /// The tickets, keyed by the hash of their secret.
    issued: Mutex<BTreeMap<String, Issued<T>>>,
    /// How many tickets one user may hold.
    max_per_user: Option<usize>,
}

impl<T> Tickets<T> {
    pub fn new(max_per_user: Option<usize>) -> Tickets<T> {
        Tickets { issued: Mutex::default(), max_per_user }
    }

    /// Returns a new ticket and when it expires. If the user is at the limit, it replaces their oldest.
    pub fn issue(&self, user: &str, grant: T) -> Result<(String, Time), Failure> {
        let ticket = new_secret()?;
        let expires = now() + TICKET_LIFE;
        let mut all = lock(&self.issued);
        all.retain(|_, issued| now() < issued.expires);
        let own = all.iter().filter(|(_, issued)| issued.user == user);
        let is_full = self.max_per_user.is_some_and(|max_per_user| own.clone().count() >= max_per_user);
        if is_full && let Some(oldest) = own.min_by_key(|(_, issued)| issued.expires).map(|(key, _)| key.clone()) {
            all.remove(&oldest);
        }
        all.insert(hash(&ticket), Issued { user: user.to_owned(), grant, expires });
        Ok((ticket, expires))
    }

    /// Uses up a ticket, and returns who asked for it and what it grants.
    pub fn redeem(&self, ticket: &str) -> Option<(String, T)> {
        let found = lock(&self.issued).remove(&hash(ticket));
        found.filter(|issued| now() < issued.expires).map(|issued| (issued.user, issued.grant))
    }
}
