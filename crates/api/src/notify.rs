//! Whom a job tells of what becomes of it, and whom the administrator lets it tell.

use allot_core::refusal::{keyword, quoted};
use allot_core::{Refusal, refuse};
use serde::{Deserialize, Serialize};
use url::Url;
use utoipa::ToSchema;

use crate::limits;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    Start,
    Evict,
    Fail,
    End,
    /// An attempt has been given a note, such as that its GPUs are idle.
    Warning,
}

impl Occasion {
    const NAMED: [(&str, Occasion); 5] = [
        ("start", Occasion::Start),
        ("evict", Occasion::Evict),
        ("fail", Occasion::Fail),
        ("end", Occasion::End),
        ("warning", Occasion::Warning),
    ];

    pub fn name(self) -> &'static str {
        Occasion::NAMED[self as usize].0
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    Webhook(Url),
    Mail(String),
}

impl Destination {
    pub fn parse(word: &str) -> Result<Destination, Refusal> {
        if word.contains("://") {
            return web_address(word).map(Destination::Webhook);
        }
        let address = word.strip_prefix("mailto:").unwrap_or(word);
        let is_part =
            |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-+'".contains(c));
        match address.split_once('@') {
            Some((name, domain)) if is_part(name) && is_part(domain) => Ok(Destination::Mail(address.to_owned())),
            _ => refuse!(Invalid, "{} is not a mail address; write NAME@DOMAIN", quoted(word)),
        }
    }
}

/// The error does not show the URL, whose path may be a secret.
fn web_address(text: &str) -> Result<Url, Refusal> {
    match Url::parse(text) {
        Ok(url)
            if ["http", "https"].contains(&url.scheme()) && url.username().is_empty() && url.password().is_none() =>
        {
            Ok(url)
        }
        _ => refuse!(Invalid, "a webhook's URL is not usable; write https://HOST/PATH, with no user or password"),
    }
}

/// The value of a job's `notify`.
#[derive(Default)]
pub struct Notify {
    /// Each is given as the job wrote it, and as it was read.
    pub destinations: Vec<(String, Destination)>,
    pub occasions: Vec<Occasion>,
}

impl Notify {
    pub fn parse(words: &[String]) -> Result<Notify, Refusal> {
        let mut notify = Notify::default();
        // A URL may hold commas of its own.
        let words =
            words.iter().flat_map(|word| if word.contains("://") { vec![&**word] } else { word.split(',').collect() });
        for word in words.map(str::trim).filter(|word| !word.is_empty()) {
            if !word.contains("://") && !word.contains('@') {
                notify.occasions.push(keyword("occasion to notify of", word, &Occasion::NAMED)?);
            } else if notify.destinations.len() == limits::NOTIFIED {
                refuse!(Invalid, "a job may notify {} places; give fewer", limits::NOTIFIED);
            } else if notify.destinations.iter().all(|(other, _)| other != word) {
                notify.destinations.push((word.to_owned(), Destination::parse(word)?));
            }
        }
        if notify.occasions.is_empty() {
            notify.occasions.extend([Occasion::End, Occasion::Warning]);
        } else if notify.destinations.is_empty() {
            refuse!(Invalid, "`notify` says when but not whom; add a webhook's URL or a mail address");
        }
        Ok(notify)
    }
}

/// The `notify` section of a cluster file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NotifySettings {
    /// A job's webhook must be one of these URLs, or lie below one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub webhooks: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub smtp: Option<Smtp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Smtp {
    /// `smtps://HOST` for TLS, `smtp://HOST:587?tls=required` for STARTTLS, or `smtp://HOST` for neither.
    pub url: String,
    /// The sender's address.
    pub from: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// A file on the server's machine that holds that user's password.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub password_file: Option<String>,
}

impl NotifySettings {
    pub fn is_empty(&self) -> bool {
        *self == NotifySettings::default()
    }

    /// Returns these settings with what is given in place of their own.
    pub fn overridden(&self, given: NotifySettings) -> Result<NotifySettings, Refusal> {
        for allowed in given.webhooks.iter().flatten() {
            web_address(allowed)?;
        }
        if let Some(Smtp { url, from, user, password_file }) = &given.smtp {
            let is_usable =
                |url: Url| ["smtp", "smtps"].contains(&url.scheme()) && url.has_host() && url.username().is_empty();
            if !Url::parse(url).is_ok_and(is_usable) {
                refuse!(Invalid, "the `url` of `smtp` is not usable; write smtps://HOST, and give any `user` apart");
            } else if !matches!(Destination::parse(from)?, Destination::Mail(_)) {
                refuse!(Invalid, "the `from` of `smtp` is not a mail address; write NAME@DOMAIN");
            } else if user.is_some() != password_file.is_some() {
                refuse!(Invalid, "`user` and `password_file` go together in `smtp`; give both or neither");
            }
        }
        Ok(NotifySettings {
            webhooks: given.webhooks.or(self.webhooks.clone()),
            smtp: given.smtp.or(self.smtp.clone()),
        })
    }

    pub fn check(&self, destination: &Destination) -> Result<(), Refusal> {
        let url = match destination {
            Destination::Webhook(url) => url,
            Destination::Mail(_) if self.smtp.is_some() => return Ok(()),
            Destination::Mail(_) => {
                refuse!(
                    Invalid,
                    "this server sends no mail; an administrator sets `notify: {{smtp: ...}}` in the cluster file"
                )
            }
        };
        let covers = |allowed: &Url| {
            let below = url.path().strip_prefix(allowed.path().trim_end_matches('/'));
            // Some servers read an escaped slash as a slash, which could lead out of the allowed path.
            let is_below =
                |rest: &str| rest.is_empty() || rest.starts_with('/') && !rest.to_lowercase().contains("%2f");
            allowed.origin() == url.origin() && below.is_some_and(is_below)
        };
        if !self
            .webhooks
            .iter()
            .flatten()
            .filter_map(|allowed| Url::parse(allowed).ok())
            .any(|allowed| covers(&allowed))
        {
            refuse!(
                Forbidden,
                "that webhook at {} is not allowed; an administrator lists those that are in `notify: {{webhooks: ...}}` in the \
                 cluster file",
                url.origin().ascii_serialization()
            );
        }
        Ok(())
    }
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct WebhookSecret {
    /// The secret that signs the webhooks of the caller's jobs, in the form that Standard Webhooks gives.
    pub secret: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_webhook_must_lie_below_an_allowed_url() {
        let settings = NotifySettings { webhooks: Some(vec!["https://hooks.example/team".to_owned()]), smtp: None };
        let is_allowed = |url| Destination::parse(url).and_then(|destination| settings.check(&destination)).is_ok();
        for url in ["https://hooks.example/team", "https://HOOKS.example:443/team/a,b?c"] {
            assert!(is_allowed(url), "{url}");
        }
        for url in [
            "http://hooks.example/team",
            "https://hooks.example.other.example/team",
            "https://hooks.example:444/team",
            "https://hooks.example/teams",
            "https://hooks.example/team/../other",
            "https://hooks.example/team/%2e%2e/other",
            "https://hooks.example/team/..%2Fother",
            "https://hooks.example@other.example/team",
            "a@hooks.example",
        ] {
            assert!(!is_allowed(url), "{url}");
        }
    }
}
