//! The saved login: a server's address and a token, in a file that only its user may read.

use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::connect::variable;

#[derive(Serialize, Deserialize)]
pub struct Login {
    pub url: String,
    pub token: String,
    pub ca_file: Option<String>,
    #[serde(default)]
    pub fingerprint: Option<String>,
}

fn folder() -> Option<PathBuf> {
    let configured = variable("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(configured.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("allot"))
}

fn saved_file() -> Option<PathBuf> {
    Some(folder()?.join("login.json")).filter(|path| path.exists())
}

impl Login {
    pub fn load() -> Result<Option<Login>> {
        let Some(path) = saved_file() else { return Ok(None) };
        let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(&path)?)?);
        read()
            .map(Some)
            .with_context(|| format!("cannot read the login in {}; use `allot login` again", path.display()))
    }

    pub fn save(&self) -> Result<()> {
        let folder = folder().context("this user has no home folder; set XDG_CONFIG_HOME")?;
        let write = || {
            std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            let mut file = tempfile::NamedTempFile::new_in(&folder)?;
            file.write_all(&serde_json::to_vec_pretty(self)?)?;
            anyhow::Ok(file.persist(folder.join("login.json")).map(drop)?)
        };
        write().with_context(|| format!("cannot save the login in {}", folder.display()))
    }

    /// Deletes the saved login, and returns whether there was one.
    pub fn forget() -> Result<bool> {
        Ok(saved_file().map(std::fs::remove_file).transpose()?.is_some())
    }
}
