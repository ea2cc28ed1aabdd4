//! `allot login`, `logout` and `whoami`.

use std::io::IsTerminal;

use allot_api::people::UserStatus;
use anyhow::{Result, bail};

use super::user;
use crate::client::Client;
use crate::connect::{self, Source, variable};
use crate::login::Login;
use crate::{output, terminal};

pub async fn log_in(url: String, fingerprint: Option<String>, json: bool) -> Result<()> {
    let ca_file =
        variable("ALLOT_CA_FILE").map(std::path::absolute).transpose()?.map(|path| path.display().to_string());
    let mut login = Login { url, token: String::new(), ca_file, fingerprint };
    Source::at(&login)?;
    login.token = if std::io::stdin().is_terminal() {
        terminal::ask_secret("Token: ")?
    } else {
        std::io::stdin().lines().next().transpose()?.unwrap_or_default()
    };
    login.token = login.token.trim().to_owned();
    if login.token.is_empty() {
        bail!("no token was given; type or pipe in one from `allot token create`");
    }
    let me: UserStatus = Client::new(Source::at(&login)?)?.get(&["me"]).await?;
    login.save()?;
    for name in ["ALLOT_URL", "ALLOT_HOME"].into_iter().filter(|name| variable(name).is_some()) {
        output::note(&format!("{name} is set, and comes before a login; unset it"));
    }
    if json { output::json(&me) } else { output::line(&format!("logged in to {} as {}", login.url, me.name)) }
}

pub fn log_out() -> Result<()> {
    output::note(if Login::forget()? {
        "forgot the login; its token stays valid until `allot token revoke`"
    } else {
        "no login is saved"
    });
    Ok(())
}

pub async fn who(json: bool) -> Result<()> {
    user::print(&connect::existing().await?.get(&["me"]).await?, json)
}

pub async fn webhook_secret(json: bool) -> Result<()> {
    let answer: allot_api::notify::WebhookSecret = connect::existing().await?.get(&["me", "webhook-secret"]).await?;
    if json { output::json(&answer) } else { output::line(&answer.secret) }
}
