//! `allot user` and `allot audit`.

use allot_api::admin::{AllocationStatus, ServerStatus, WorkspaceStatus};
use allot_api::people::*;
use allot_api::value::Duration;
use anyhow::{Result, bail};
use reqwest::Method;

use super::apply::named;
use super::jobs::moment;
use super::token;
use crate::client::Client;
use crate::connect;
use crate::output::{self, some_of, text};

#[derive(clap::Args)]
pub struct Roles {
    name: String,
    /// Those that they are a member of, in place of the present ones; '' for none
    #[arg(short, long, alias = "workspace", value_name = "NAMES", value_delimiter = ',')]
    workspaces: Option<Vec<String>>,
    /// Those that they administer, in the same way
    #[arg(long, alias = "project", value_name = "NAMES", value_delimiter = ',')]
    projects: Option<Vec<String>>,
    /// Whether they administer the server
    #[arg(long, value_name = "true|false", num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    admin: Option<bool>,
    /// The Unix account that they are known by on the socket, and that their jobs run as; '' for none
    #[arg(long)]
    account: Option<String>,
    /// Accept, once, that on a server that is not root all users' jobs share its Unix account and can read its token
    #[arg(long)]
    shared_account: bool,
}

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List users
    #[command(alias = "ls")]
    List,
    /// Show one user
    #[command(alias = "get")]
    Show { name: String },
    /// Add a user
    Create(Roles),
    /// Change a user's roles or account
    Set(Roles),
    /// Delete a user and their tokens. No file is touched
    Delete { name: String },
    /// Print a profile for ML Space's client `mls`, with a new token
    MlsProfile {
        /// [default: you]
        name: Option<String>,
        /// Needed when they are in several
        #[arg(short, long, env = "ALLOT_WORKSPACE")]
        workspace: Option<String>,
        /// For the token, such as 90d [default: never]
        #[arg(long, value_name = "TIME")]
        expires_in: Option<Duration>,
    },
}

#[derive(clap::Args)]
pub struct AuditArgs {
    /// Only what this user did
    #[arg(long)]
    user: Option<String>,
    /// Only the newest N
    #[arg(long, value_name = "N", default_value = "100")]
    limit: usize,
}

pub fn print(user: &UserStatus, json: bool) -> Result<()> {
    for warning in &user.warnings {
        output::note(warning);
    }
    if json {
        return output::json(user);
    }
    output::fields([
        ("user", user.name.clone()),
        ("server administrator", if user.admin { "yes" } else { "no" }.to_owned()),
        ("member of", user.workspaces.join(", ")),
        ("administers projects", user.projects.join(", ")),
        ("owns allocations", user.allocations.join(", ")),
        ("Unix account", text(&user.account)),
    ])
}

async fn find_user(client: &Client, name: &str) -> Result<UserStatus> {
    named("user", name, client.get(&["users"]).await?, |user: &UserStatus| &user.name)
}

async fn set(
    client: &Client,
    Roles { name, workspaces, projects, admin, account, shared_account }: Roles,
    json: bool,
) -> Result<()> {
    let [workspaces, projects] = [workspaces, projects].map(|names| {
        names.map(|names| names.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()).collect())
    });
    let patch = UserPatch { admin, workspaces, projects, account, shared_account };
    print(&client.call(Method::PUT, &["users", &name], |request| request.json(&patch)).await?, json)
}

pub async fn run(verb: Verb, json: bool) -> Result<()> {
    let client = connect::existing().await?;
    match verb {
        Verb::List => list(client.get(&["users"]).await?, json),
        Verb::Show { name } => print(&find_user(&client, &name).await?, json),
        Verb::Create(Roles { ref name, .. }) if find_user(&client, name).await.is_ok() => {
            bail!("user `{name}` exists already; change them with `allot user set`")
        }
        Verb::Create(roles) => set(&client, roles, json).await,
        Verb::Set(roles) => {
            find_user(&client, &roles.name).await?;
            set(&client, roles, json).await
        }
        Verb::Delete { name } => {
            let was: UserStatus = client.call(Method::DELETE, &["users", &name], |request| request).await?;
            if json { output::json(&was) } else { output::line(&format!("deleted user {name}")) }
        }
        Verb::MlsProfile { name, workspace, expires_in } => {
            mls_profile(&client, name, workspace, expires_in, json).await
        }
    }
}

fn list(users: Vec<UserStatus>, json: bool) -> Result<()> {
    if json {
        return output::json(&users);
    }
    let row = |user: &UserStatus| {
        let admin = if user.admin { "yes" } else { "" }.to_owned();
        [
            user.name.clone(),
            admin,
            some_of(&user.workspaces),
            some_of(&user.projects),
            some_of(&user.allocations),
            text(&user.account),
        ]
    };
    output::table(["NAME", "ADMIN", "WORKSPACES", "PROJECTS", "OWNS", "ACCOUNT"], users.iter().map(row))
}

async fn mls_profile(
    client: &Client,
    name: Option<String>,
    workspace: Option<String>,
    expires_in: Option<Duration>,
    json: bool,
) -> Result<()> {
    let me: UserStatus = client.get(&["me"]).await?;
    let mut user = match name.filter(|name| *name != me.name) {
        Some(name) => find_user(client, &name).await?,
        None => me,
    };
    if user.admin && (user.workspaces.is_empty() || workspace.is_some()) {
        user.workspaces = client
            .get::<Vec<WorkspaceStatus>>(&["workspaces"])
            .await?
            .into_iter()
            .map(|workspace| workspace.name)
            .collect();
    }
    let workspace = match (workspace, &user.workspaces[..]) {
        (_, []) => bail!("user `{}` is in no workspace; add them with `allot user set --workspaces`", user.name),
        (Some(name), _) => named("workspace", &name, user.workspaces, |name| name)?,
        (None, [only]) => only.clone(),
        (None, several) => bail!("there are several workspaces; name one of {} with -w", several.join(", ")),
    };
    let allocations: Vec<AllocationStatus> = client.get(&["allocations"]).await?;
    let region = allocations
        .into_iter()
        .filter(|allocation| allocation.workspaces.contains(&workspace))
        .find_map(|allocation| allocation.region);
    let url = match client.url()? {
        Some(url) => url,
        None => client.get::<ServerStatus>(&["server"]).await?.url,
    };
    let request = TokenRequest { user: Some(user.name.clone()), name: Some("mls".to_owned()), expires_in };
    let token = text(&token::create(client, &request).await?.token);
    let profile = [
        ("endpoint_url", format!("{}/public/v2", url.trim_end_matches('/'))),
        ("region", region.unwrap_or("local".to_owned())),
        ("output", "json".to_owned()),
        ("key_id", user.name),
        ("key_secret", token.clone()),
        ("x_workspace_id", workspace),
        ("x_api_key", token),
    ];
    if json {
        return output::json(&std::collections::BTreeMap::from(profile));
    }
    output::line("# Save this as both ~/.mls/config and ~/.mls/credentials, for your eyes alone.")?;
    output::line("[default]")?;
    profile.iter().try_for_each(|(key, value)| output::line(&format!("{key} = {value}")))
}

pub async fn audit(AuditArgs { user, limit }: AuditArgs, json: bool) -> Result<()> {
    let client = connect::existing().await?;
    let mut entries = Vec::<AuditEntry>::new();
    while let wanted @ 1.. = allot_api::limits::PAGE.min(limit - entries.len()) {
        let query =
            AuditQuery { user: user.clone(), before: entries.last().map(|last| last.number), limit: Some(wanted) };
        let page: Vec<AuditEntry> = client.call(Method::GET, &["audit"], |request| request.query(&query)).await?;
        let is_last = page.len() < wanted;
        entries.extend(page);
        if is_last {
            break;
        }
    }
    entries.reverse();
    if json {
        return output::json(&entries);
    }
    if let Some(name) = user.filter(|_| entries.is_empty()) {
        find_user(&client, &name).await?;
    }
    output::table(["WHEN", "USER", "WHAT"], entries.into_iter().map(|entry| [moment(entry.at), entry.user, entry.what]))
}
