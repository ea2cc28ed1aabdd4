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
    end: Time,
}

pub struct Tickets<T> {
    /// By hash.
    issued: Mutex<BTreeMap<String, Issued<T>>>,
    /// How many a user may hold.
    share: Option<usize>,
}

impl<T> Tickets<T> {
    pub fn new(share: Option<usize>) -> Tickets<T> {
        Tickets { issued: Mutex::default(), share }
    }

    /// Returns the ticket, and when it ends. One past a user's share takes the place of their oldest.
    pub fn issue(&self, user: &str, grant: T) -> Result<(String, Time), Failure> {
        let (ticket, end) = (new_secret()?, now() + TICKET_LIFE);
        let mut all = lock(&self.issued);
        all.retain(|_, it| now() < it.end);
        let own = all.iter().filter(|(_, it)| it.user == user);
        let is_full = self.share.is_some_and(|share| own.clone().count() >= share);
        let oldest = is_full.then(|| own.min_by_key(|(_, it)| it.end)).flatten();
        if let Some(oldest) = oldest.map(|(key, _)| key.clone()) {
            all.remove(&oldest);
        }
        all.insert(hash(&ticket), Issued { user: user.to_owned(), grant, end });
        Ok((ticket, end))
    }

    /// Who asked for it, and what it is good for.
    pub fn redeem(&self, ticket: &str) -> Option<(String, T)> {
        let found = lock(&self.issued).remove(&hash(ticket));
        found.filter(|it| now() < it.end).map(|it| (it.user, it.grant))
    }
}
