//! Talking to an OpenID Connect provider, by the authorization code flow with PKCE.

use std::collections::BTreeSet;
use std::time::Duration;

use allot_api::sso::{SsoSettings, secure_url};
use allot_core::Refusal;
use anyhow::{Context, anyhow};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use reqwest::{RequestBuilder, StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use crate::access::registry::Grant;
use crate::access::secrets::hash;

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the sign-on provider has refused that code or session; sign in again")]
    Refused,
    #[error("the sign-on provider cannot be used ({0:#}); try again, or tell an administrator")]
    Unusable(#[from] anyhow::Error),
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Error {
        Error::Unusable(refusal.into())
    }
}

#[derive(Deserialize)]
struct Discovery {
    issuer: String,
    authorization_endpoint: String,
    token_endpoint: String,
    userinfo_endpoint: Option<String>,
    #[serde(default)]
    scopes_supported: Vec<String>,
    token_endpoint_auth_methods_supported: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Tokens {
    access_token: String,
    refresh_token: Option<String>,
    id_token: Option<String>,
}

/// What the provider says of someone.
#[derive(Default)]
pub struct Claims {
    all: Map<String, Value>,
    only_in_id_token: BTreeSet<String>,
}

impl Claims {
    pub fn text(&self, name: &str) -> Option<&str> {
        self.all.get(name)?.as_str()
    }

    pub fn needs_id_token(&self, name: &str) -> bool {
        self.only_in_id_token.contains(name)
    }

    /// Providers give a list of one as its only item, and leave an empty one out.
    pub fn list(&self, name: &str) -> BTreeSet<String> {
        let value = self.all.get(name);
        let items = value.into_iter().chain(value.and_then(Value::as_array).into_iter().flatten());
        items.filter_map(Value::as_str).map(str::to_owned).collect()
    }
}

pub struct Provider {
    pub settings: SsoSettings,
    discovery: Discovery,
    http: reqwest::Client,
}

/// OAuth has a client's name and secret encoded as in a form before they go into the header.
fn encoded(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

async fn reply_to<T: DeserializeOwned>(request: RequestBuilder) -> Result<T, Error> {
    let response = request.send().await.context("it does not answer")?;
    let status = response.status();
    if status.is_success() {
        return Ok(response.json().await.context("its answer cannot be read")?);
    }
    let body: Value = response.json().await.unwrap_or_default();
    match body["error"].as_str() {
        Some("invalid_grant" | "invalid_token") => Err(Error::Refused),
        None if status == StatusCode::UNAUTHORIZED => Err(Error::Refused),
        code => Err(anyhow!("it answered {status} {}", code.unwrap_or_default().escape_default()).into()),
    }
}

impl Provider {
    pub async fn discover(settings: SsoSettings) -> Result<Provider, Error> {
        let issuer = settings.issuer.trim_end_matches('/');
        let mut http = reqwest::Client::builder().timeout(TIMEOUT).redirect(reqwest::redirect::Policy::none());
        if issuer.starts_with("http:") {
            http = http.no_proxy().tls_certs_only([]);
        }
        let http = http.build().context("no client could be made")?;
        let discovery: Discovery = reply_to(http.get(format!("{issuer}/.well-known/openid-configuration"))).await?;
        if discovery.issuer.trim_end_matches('/') != issuer {
            return Err(anyhow!("it calls itself {:?}, which is not the `issuer`", discovery.issuer).into());
        }
        Ok(Provider { settings, discovery, http })
    }

    pub fn authorization_url(&self, state: &str, verifier: &str) -> Result<Url, Error> {
        let SsoSettings { client_id, redirect_url, scopes, .. } = &self.settings;
        let has = |scope: &&str| self.discovery.scopes_supported.iter().any(|known| known == scope);
        let usual = ["profile", "email"].into_iter().chain(["groups", "offline_access"].into_iter().filter(has));
        let mut scopes: BTreeSet<&str> =
            scopes.as_ref().map_or(usual.collect(), |all| all.iter().map(|it| &**it).collect());
        scopes.insert("openid");
        let mut url = secure_url("authorization_endpoint", &self.discovery.authorization_endpoint)?;
        url.query_pairs_mut()
            .extend_pairs([
                ("response_type", "code"),
                ("client_id", client_id),
                ("redirect_uri", redirect_url),
                ("scope", &Vec::from_iter(scopes).join(" ")),
                ("state", state),
                ("nonce", &hash(verifier)),
                ("code_challenge", &BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(verifier))),
                ("code_challenge_method", "S256"),
            ])
            .extend_pairs(&self.settings.parameters);
        Ok(url)
    }

    async fn tokens(&self, fields: &[(&str, &str)]) -> Result<Tokens, Error> {
        let SsoSettings { client_id, client_secret_file, .. } = &self.settings;
        let mut request = self.http.post(secure_url("token_endpoint", &self.discovery.token_endpoint)?);
        let (mut fields, secret) = ([fields, &[("client_id", client_id)]].concat(), client_secret_file.as_ref());
        let secret = secret.map(std::fs::read_to_string).transpose().context("`client_secret_file` cannot be read")?;
        if let Some(secret) = secret.as_deref().map(str::trim) {
            let methods = self.discovery.token_endpoint_auth_methods_supported.as_ref();
            if methods.is_some_and(|methods| methods.iter().all(|method| method != "client_secret_basic")) {
                fields.push(("client_secret", secret));
            } else {
                request = request.basic_auth(encoded(client_id), Some(encoded(secret)));
            }
        }
        reply_to(request.form(&fields)).await
    }

    /// Its signature is not checked. It has come straight from the provider over TLS, which OpenID Connect Core 3.1.3.7
    /// accepts in place of that.
    fn read_id_token(&self, token: &str) -> anyhow::Result<Claims> {
        let payload = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1).unwrap_or_default())?;
        let all: Map<String, Value> = serde_json::from_slice(&payload)?;
        let claims = Claims { only_in_id_token: all.keys().cloned().collect(), all };
        let client = &*self.settings.client_id;
        let expires = claims.all.get("exp").and_then(Value::as_f64).unwrap_or_default();
        anyhow::ensure!(claims.text("iss") == Some(&self.discovery.issuer), "its ID token is from another issuer");
        let is_ours = claims.list("aud").contains(client) && claims.text("azp").is_none_or(|party| party == client);
        anyhow::ensure!(is_ours, "its ID token is for another client");
        anyhow::ensure!(expires * 1000.0 > allot_executor::now().0 as f64, "its ID token has expired");
        Ok(claims)
    }

    /// Joins the claims of an ID token, if there is one, with those of the UserInfo endpoint.
    pub async fn claims(&self, grant: &Grant, id_token: Option<&str>) -> Result<Claims, Error> {
        let mut claims = id_token.map(|token| self.read_id_token(token)).transpose()?.unwrap_or_default();
        if let Some(url) = &self.discovery.userinfo_endpoint {
            let request = self.http.get(secure_url("userinfo_endpoint", url)?).bearer_auth(&grant.access_token);
            let mut more: Map<String, Value> = reply_to(request).await?;
            if id_token.is_some() && more.get("sub") != claims.all.get("sub") {
                return Err(anyhow!("it names two subjects").into());
            }
            claims.only_in_id_token.retain(|name| !more.contains_key(name));
            more.append(&mut claims.all);
            claims.all = more;
        }
        claims.text("sub").ok_or(Error::Refused)?;
        Ok(claims)
    }

    pub async fn redeem(&self, code: &str, verifier: &str) -> Result<(Grant, Claims), Error> {
        let url = &*self.settings.redirect_url;
        let fields =
            [("grant_type", "authorization_code"), ("code", code), ("redirect_uri", url), ("code_verifier", verifier)];
        let Tokens { access_token, refresh_token, id_token } = self.tokens(&fields).await?;
        let grant = Grant { access_token, refresh_token };
        let claims = self.claims(&grant, Some(&id_token.context("it gave no ID token")?)).await?;
        if claims.text("nonce") != Some(&hash(verifier)) {
            return Err(Error::Refused);
        }
        Ok((grant, claims))
    }

    /// Returns the grant to use from now on, and any new ID token.
    pub async fn refresh(&self, grant: &Grant) -> Result<(Grant, Option<String>), Error> {
        let Some(old) = &grant.refresh_token else { return Ok((grant.clone(), None)) };
        let Tokens { access_token, refresh_token, id_token } =
            self.tokens(&[("grant_type", "refresh_token"), ("refresh_token", old)]).await?;
        Ok((Grant { access_token, refresh_token: refresh_token.or(Some(old.clone())) }, id_token))
    }
}
