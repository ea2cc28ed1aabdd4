//! `allot token`.

use allot_api::people::{TokenRequest, TokenStatus};
use allot_api::value::Duration;
use anyhow::Result;
use reqwest::Method;

use super::jobs::moment;
use crate::client::Client;
use crate::connect;
use crate::output::{self, text};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List your tokens, or for a server administrator everyone's
    #[command(alias = "ls")]
    List,
    /// Make a token and print it, this once
    Create {
        /// [default: you]
        #[arg(long)]
        user: Option<String>,
        /// What it is for
        #[arg(long)]
        name: Option<String>,
        /// Such as 30d. It cannot outlast the token that you use [default: never]
        #[arg(long, value_name = "TIME", alias = "expires")]
        expires_in: Option<Duration>,
    },
    /// End a token at once, by its id, and those that were made with it
    #[command(alias = "delete")]
    Revoke { id: String },
}

pub async fn create(client: &Client, token: &TokenRequest) -> Result<TokenStatus> {
    client.call(Method::POST, &["tokens"], |request| request.json(token)).await
}

pub async fn run(verb: Verb, json: bool) -> Result<()> {
    let client = connect::existing().await?;
    match verb {
        Verb::Create { user, name, expires_in } => {
            let made = create(&client, &TokenRequest { user, name, expires_in }).await?;
            if let Some(at) = made.expires_at {
                output::note(&format!("it expires at {}", moment(at)));
            }
            if json { output::json(&made) } else { output::line(&text(&made.token)) }
        }
        Verb::Revoke { id } => {
            let was: TokenStatus = client.call(Method::DELETE, &["tokens", &id], |request| request).await?;
            if was.revoked_with_it > 0 {
                output::note(&format!(
                    "{} made with it went too",
                    allot_core::units::count(was.revoked_with_it, "token")
                ));
            }
            if json { output::json(&was) } else { output::line(&format!("revoked token {id} of {}", was.user)) }
        }
        Verb::List => {
            let tokens: Vec<TokenStatus> = client.get(&["tokens"]).await?;
            if json {
                return output::json(&tokens);
            }
            let row = |token: TokenStatus| {
                [
                    token.id,
                    token.user,
                    text(&token.name),
                    moment(token.created_at),
                    token.expires_at.map_or("never".to_owned(), moment),
                ]
            };
            output::table(["ID", "USER", "NAME", "CREATED", "EXPIRES"], tokens.into_iter().map(row))
        }
    }
}
