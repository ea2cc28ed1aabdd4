//! `allot server backup` and `allot server restore`.

use std::io::Write;
use std::path::Path;

use allot_core::units::bytes;
use anyhow::{Context, Result, bail};
use reqwest::Method;
use serde_json::json;

use super::serve::StateFlags;
use crate::{connect, output};

pub async fn make(file: &Path, json: bool) -> Result<()> {
    let unwritable = || format!("cannot write {}; name a file in a folder that is yours and has room", file.display());
    // Never overwrite a file, since it might be the only other backup or the database itself.
    if file.exists() {
        bail!("{} exists already; name a new file", file.display());
    }
    let folder = std::path::absolute(file)?.with_file_name("");
    let mut copy = tempfile::Builder::new().suffix(".part").tempfile_in(folder).with_context(unwritable)?;
    let client = connect::existing().await?;
    let mut reply = client.send(Method::POST, &["server", "backup"], |request| request).await?;
    while let Some(chunk) = client.next_chunk(&mut reply).await? {
        copy.write_all(chunk.as_ref()).with_context(unwritable)?;
    }
    copy.as_file().sync_all().with_context(unwritable)?;
    let size = copy.persist_noclobber(file).with_context(unwritable)?.metadata()?.len();
    if json {
        output::json(&json!({"file": file.to_string_lossy(), "bytes": size}))
    } else {
        output::line(&format!("wrote {} to {}", bytes(size), file.display()))
    }
}

pub async fn restore(file: &Path, state: StateFlags, json: bool) -> Result<()> {
    let replaced = state.installation(false).await?.restore(file).await?.map(|path| path.display().to_string());
    if json {
        return output::json(&json!({"replaced": replaced}));
    }
    let kept = replaced.map(|path| format!("; the database that it replaces is now {path}")).unwrap_or_default();
    output::line(&format!("restored {}{kept}", file.display()))
}
