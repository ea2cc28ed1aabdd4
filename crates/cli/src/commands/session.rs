//! `allot login`, `logout` and `whoami`.

use std::io::IsTerminal;

use allot_api::people::UserStatus;
use allot_api::sso::{SsoFinish, SsoRequest, SsoStart};
use anyhow::{Result, bail};
use reqwest::Method;

use super::user;
use crate::client::Client;
use crate::connect::{self, Source, variable};
use crate::login::Login;
use crate::{output, terminal};

fn ask(prompt: &str) -> Result<String> {
    let answer = if std::io::stdin().is_terminal() {
        terminal::ask_secret(prompt)?
    } else {
        std::io::stdin().lines().next().transpose()?.unwrap_or_default()
    };
    Ok(answer.trim().to_owned())
}

/// Returns a token. The code is pasted, so that this works over ssh, and so that nobody's link can sign someone else in.
async fn sign_on(client: Client) -> Result<String> {
    let mut random = [0; 32];
    getrandom::fill(&mut random)?;
    let mut request = SsoRequest { secret: hex::encode(random), terminal: true, code: None };
    let start: SsoStart = client.call(Method::POST, &["sso", "start"], |it| it.json(&request)).await?;
    output::note("open this link, sign in, and paste the code that the page then shows");
    output::note(&start.url);
    request.code = Some(ask("Code: ")?);
    let finish: SsoFinish = client.call(Method::POST, &["sso", "finish"], |it| it.json(&request)).await?;
    Ok(finish.credential)
}

pub async fn log_in(url: String, fingerprint: Option<String>, sso: bool, json: bool) -> Result<()> {
    let ca_file =
        variable("ALLOT_CA_FILE").map(std::path::absolute).transpose()?.map(|path| path.display().to_string());
    let mut login = Login { url, token: String::new(), ca_file, fingerprint };
    let source = Source::at(&login)?;
    login.token = if sso { sign_on(Client::new(source)?).await? } else { ask("Token: ")? };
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
