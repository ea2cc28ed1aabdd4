//! Asks Prometheus for the present values of a query.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use reqwest::Url;
use serde::Deserialize;

const TIMEOUT: Duration = Duration::from_secs(10);

/// A client of Prometheus's query API.
#[derive(Clone)]
pub struct Prometheus {
    http: reqwest::Client,
    url: Url,
    /// The file is read for each query, since a service account's token is renewed.
    token_file: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Reply {
    data: Data,
}

#[derive(Deserialize)]
struct Data {
    result: Vec<Value>,
}

/// One series of a query's result.
#[derive(Deserialize)]
pub struct Value {
    metric: BTreeMap<String, String>,
    value: (f64, String),
}

impl Value {
    pub fn label(&self, name: &str) -> Option<&str> {
        self.metric.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn number(&self) -> Option<f64> {
        self.value.1.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
    }
}

impl Prometheus {
    pub fn at(url: &str, token_file: Option<PathBuf>) -> anyhow::Result<Prometheus> {
        let remedy = "--prometheus is not usable; give a URL such as http://prometheus.monitoring:9090";
        let url = Url::parse(&format!("{}/api/v1/query", url.trim_end_matches('/'))).context(remedy)?;
        ensure!(["http", "https"].contains(&url.scheme()) && url.query().is_none(), remedy);
        let builder = reqwest::Client::builder().timeout(TIMEOUT);
        // Plain HTTP must work in an image that has no certificates.
        let builder = if url.scheme() == "http" { builder.tls_certs_only([]) } else { builder };
        Ok(Prometheus { http: builder.build().context("--prometheus cannot be reached over TLS")?, url, token_file })
    }

    pub(crate) async fn ask(&self, query: &str) -> Result<Vec<Value>, String> {
        let mut request = self.http.get(self.url.clone()).query(&[("query", query)]);
        if let Some(file) = &self.token_file {
            let token = std::fs::read_to_string(file);
            request = request.bearer_auth(
                token.map_err(|error| format!("--prometheus-token-file cannot be read ({error})"))?.trim(),
            );
        }
        let asked = async {
            let response = request.send().await?;
            response.error_for_status()?.json::<Reply>().await
        };
        // Every user is shown this, and the URL may hold a password.
        let cause = |error: reqwest::Error| anyhow::Error::from(error.without_url()).root_cause().to_string();
        let reply = asked.await.map_err(|error| format!("Prometheus failed ({}); check --prometheus", cause(error)))?;
        Ok(reply.data.result)
    }
}
