//! The cluster file that a server is started with, which is applied again when it changes.

use std::path::PathBuf;
use std::time::Duration;

use allot_api::cluster::ClusterFile;
use allot_api::parse;
use allot_core::edit::Edit;
use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::engine::{Config, Handle, ServerSettings};

/// The file is polled, since Kubernetes changes a mounted file by swapping a link, which a watch would miss.
const POLL_EVERY: Duration = Duration::from_secs(1);

/// A cluster file's path, and the options with which it is applied.
#[derive(Clone)]
pub struct ConfigFile {
    path: PathBuf,
    name: String,
    prune: bool,
    force: bool,
}

impl ConfigFile {
    pub fn new(path: PathBuf, prune: bool, force: bool) -> ConfigFile {
        ConfigFile {
            name: path.display().to_string(),
            path: std::fs::canonicalize(&path).and(std::path::absolute(&path)).unwrap_or(path),
            prune,
            force,
        }
    }

    pub fn read(&self) -> Result<Config> {
        self.parse(&parse::read_text(&self.path)?)
    }

    fn digest(&self, text: &str) -> String {
        hex::encode(Sha256::new().chain_update(text).chain_update([u8::from(self.prune)]).finalize())
    }

    fn parse(&self, text: &str) -> Result<Config> {
        let ConfigFile { name, prune, force, .. } = self.clone();
        let file: ClusterFile = parse::yaml(text, &name)?;
        let spec = file.refuse_simulation_keys().and_then(|()| file.spec()).context(name.clone())?;
        let digest = self.digest(text);
        Ok(Config { name, digest, edit: Edit::Apply { spec, prune }, settings: ServerSettings::of(file), force })
    }

    /// Applies the file whenever it changes. A change that cannot be applied leaves everything as it was, shows in the
    /// server's status, and is tried again.
    pub async fn keep_applying(self, engine: Handle, mut applied: Option<String>) {
        let mut last_text = None;
        let mut last_error = None;
        // A pipe can be read only once.
        while self.path.is_file() || last_text.is_some() {
            tokio::time::sleep(POLL_EVERY).await;
            let text = parse::read_text(&self.path).ok().filter(|text| !text.trim().is_empty());
            // The file may be half written, so it must read the same twice in a row.
            let Some(text) = text.filter(|text| last_text.replace(text.clone()).as_ref() == Some(text)) else {
                continue;
            };
            let outcome = async {
                let digest = self.digest(&text);
                if applied.as_ref() != Some(&digest) {
                    let config = self.parse(&text)?;
                    engine.write(|state| state.apply_config(config)).await.context(self.name.clone())?;
                    applied = Some(digest);
                }
                anyhow::Ok(())
            };
            let new_error =
                outcome.await.err().map(|error| format!("the changed cluster file is not applied: {error:#}"));
            if new_error != last_error {
                if let Some(new_error) = &new_error {
                    tracing::error!("{new_error}");
                }
                last_error = new_error.clone();
                _ = engine.write(move |state| Ok(std::mem::replace(&mut state.config_error, new_error))).await;
            }
        }
    }
}
