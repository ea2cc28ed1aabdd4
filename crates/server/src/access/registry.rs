//! What the server keeps beside the cell. The store has these types as JSON: add fields with defaults, and never rename
//! one.

use std::collections::{BTreeMap, BTreeSet};

use allot_api::budget::BudgetStatus;
use allot_api::notebook::PauseRules;
use allot_core::resources::Resources;
use allot_core::{JobId, Priority, QueueId, Refusal, RefusalKind, Span, Time};
use allot_executor::RunAs;
use allot_store::Store;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The first user, who holds the token in `server.json`.
pub const ADMIN: &str = "admin";
/// How long a browser stays signed in.
pub const SESSION_LIFE: Span = Span::secs(7 * 86_400);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct User {
    pub admin: bool,
    pub workspaces: BTreeSet<String>,
    pub projects: BTreeSet<String>,
    pub account: Option<String>,
}

/// An API token. Its key is its id, which is the start of its hash.
#[derive(Clone, Serialize, Deserialize)]
pub struct Token {
    pub hash: String,
    pub user: String,
    pub name: Option<String>,
    pub created: Time,
    pub expires: Option<Time>,
    /// The id of the token that made this one. Revoking that token revokes this one too.
    #[serde(default)]
    pub parent: Option<String>,
}

impl Token {
    pub fn id(hash: &str) -> &str {
        &hash[..12]
    }

    pub fn is_valid(&self, now: Time) -> bool {
        self.expires.is_none_or(|at| now < at)
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PauseCause {
    User,
    Idle,
    Schedule,
    LowGpu,
}

/// A Jupyter server. Each of its runs is a separate job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Notebook {
    pub name: String,
    pub owner: String,
    pub workspace: String,
    pub created: Time,
    /// The job file that each run starts from. It is checked only when a run starts, so that a new limit cannot make
    /// this record unreadable.
    pub file: serde_json::Value,
    pub rules: PauseRules,
    /// The job of the current or last run.
    pub job: JobId,
    pub paused: Option<PauseCause>,
    /// The token that Jupyter requires of its callers in this run.
    pub token: String,
    /// The key that signs the cookies of this notebook's browsers.
    pub key: String,
}

impl Notebook {
    pub fn description(&self) -> Option<String> {
        self.file.get("description")?.as_str().map(str::to_owned)
    }
}

/// The credential that a browser signed in with. The session ends when the credential is no longer valid.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Credential {
    /// The id of a user's token.
    Token(String),
    /// The hash of the server's own token.
    ServerToken(String),
    Account(Option<String>),
}

/// A browser's session. Its key is the hash of its cookie.
#[derive(Clone, Serialize, Deserialize)]
pub struct Session {
    pub user: String,
    #[serde(rename = "ground")]
    pub credential: Credential,
    /// The hash of the secret that the page sends in the `Allot-Proof` header.
    pub proof: String,
    pub expires: Time,
}

/// The description of a queue. Its key is the queue's number.
#[derive(Clone, Serialize, Deserialize)]
pub struct Description(pub String);

/// An outside scheduler. Its key is its name.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct OutsideScheduler {
    /// The hash of the scheduler's token.
    pub hash: String,
    /// The id of the token that made the scheduler's token. Revoking the first revokes both.
    #[serde(default)]
    pub parent: Option<String>,
    pub workspaces: BTreeSet<String>,
    /// The most that the scheduler's jobs may use. A resource with no cap is `u64::MAX`.
    #[serde(with = "allot_store::records")]
    pub cap: Resources,
    pub max_jobs: u64,
}

/// The last subscription of a Mesos framework. Its key is the framework's id.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct FrameworkRegistration {
    pub name: String,
    pub user: String,
    /// The id of the framework's token, or `None` for the server's own token.
    pub token: Option<String>,
    pub workspace: String,
    pub role: String,
    pub queue: QueueId,
    #[serde(with = "allot_store::records")]
    pub priority: Priority,
    pub failover: Span,
    pub capabilities: BTreeSet<String>,
}

/// The name of the administrator who accepted a risk. Its key is the name of the risk.
#[derive(Clone, Serialize, Deserialize)]
pub struct Consent(pub String);

/// A notification that has yet to reach one destination. Its name is its id, which is the same at each try.
#[derive(Clone, Serialize, Deserialize)]
pub struct Delivery {
    pub job: JobId,
    pub user: String,
    /// A webhook's URL or a mail address.
    pub to: String,
    pub created: Time,
    /// The message as a sentence.
    pub text: String,
    /// The message as a webhook's body.
    pub body: String,
}

/// The id of the last job event that a service has dealt with, under that service's name.
#[derive(Clone, Serialize, Deserialize)]
pub struct Cursor(pub u64);

/// Who a user is to the provider of single sign-on. Its key is the user's name.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub issuer: String,
    pub subject: String,
    pub groups: BTreeSet<String>,
    /// Whether only ID tokens have had the groups.
    pub needs_id_token: bool,
    /// What the provider is asked again with. `None` once it has refused, until the user signs in again.
    pub grant: Option<Grant>,
    /// After this the user's own credentials are refused.
    pub valid_until: Time,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub access_token: String,
    pub refresh_token: Option<String>,
}

/// A type that has a table in the registry. `KIND` names that table in the store.
pub trait Record: Serialize + DeserializeOwned {
    const KIND: &str;
    fn table(registry: &mut Registry) -> &mut BTreeMap<String, Self>;
}

macro_rules! registry {
    ($($table:ident: $record:ty,)*) => {
        #[derive(Clone, Default)]
        pub struct Registry {
            $(pub $table: BTreeMap<String, $record>,)*
        }

        $(impl Record for $record {
            const KIND: &str = stringify!($table);
            fn table(registry: &mut Registry) -> &mut BTreeMap<String, Self> {
                &mut registry.$table
            }
        })*

        impl Registry {
            pub async fn load(store: &mut Store) -> allot_store::Result<Registry> {
                let mut registry = Registry::default();
                registry.users.insert(ADMIN.to_owned(), User { admin: true, ..User::default() });
                $(for (name, text) in store.records(<$record>::KIND).await? {
                    let record = store.readable(serde_json::from_str(&text), || format!("{name} among the {}", <$record>::KIND));
                    registry.$table.extend(record.map(|record| (name, record)));
                })*
                Ok(registry)
            }
        }
    };
}

registry! {
    users: User,
    tokens: Token,
    sessions: Session,
    notebooks: Notebook,
    workspace_pause_rules: PauseRules,
    queue_descriptions: Description,
    schedulers: OutsideScheduler,
    frameworks: FrameworkRegistration,
    consents: Consent,
    deliveries: Delivery,
    cursors: Cursor,
    budget_alerts: BudgetStatus,
    identities: Identity,
}

impl Registry {
    pub fn user(&self, name: &str) -> Result<&User, Refusal> {
        let unknown = || Refusal {
            kind: RefusalKind::NotFound,
            ..Refusal::unknown("user", name, self.users.keys().map(String::as_str))
        };
        self.users.get(name).ok_or_else(unknown)
    }

    /// Whether a user signs in by a provider, and that has not vouched for them lately.
    pub fn has_lapsed(&self, user: &str, now: Time) -> bool {
        self.identities.get(user).is_some_and(|identity| identity.valid_until <= now)
    }

    /// Whether a token was made for another user by an administrator who has since lost that role at their provider.
    pub fn is_orphaned(&self, token: &Token, now: Time) -> bool {
        let mut ancestors = std::iter::successors(Some(token), |token| self.tokens.get(token.parent.as_ref()?));
        ancestors.any(|Token { user, .. }| {
            let is_administrator = || self.users.get(user).is_some_and(|it| it.admin) && !self.has_lapsed(user, now);
            *user != token.user && self.identities.contains_key(user) && !is_administrator()
        })
    }

    pub fn run_as(&self, user: &str) -> RunAs {
        match self.users.get(user).and_then(|row| row.account.clone()) {
            Some(account) => RunAs::Account(account),
            None if user == ADMIN => RunAs::Server,
            None => RunAs::Unmapped(user.to_owned()),
        }
    }

    pub fn pause_rules(&self, notebook: &Notebook) -> PauseRules {
        notebook.rules.clone().or(self.workspace_pause_rules.get(&notebook.workspace).cloned().unwrap_or_default())
    }
}
