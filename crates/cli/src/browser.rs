//! Handing a link to the user.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::Result;

use crate::connect::variable;
use crate::output;

/// Opens the URL through a private file. Other accounts can read a browser's arguments, and could use the link first.
fn start(url: &str) -> Result<()> {
    let folder = variable("XDG_RUNTIME_DIR").map_or_else(std::env::temp_dir, Into::into);
    let (mut file, path) = tempfile::Builder::new().prefix("allot-").suffix(".html").tempfile_in(folder)?.keep()?;
    let url = reqwest::Url::parse(url)?.as_str().replace('"', "%22");
    write!(file, r#"<meta http-equiv="refresh" content="0;url={url}">"#)?;
    Command::new("xdg-open").arg(path).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    Ok(())
}

/// Prints the URL, and on a desktop also opens it.
pub fn offer(url: &str, only_print: bool) -> Result<()> {
    if !only_print && output::has_colour() && variable("DISPLAY").or(variable("WAYLAND_DISPLAY")).is_some() {
        _ = start(url);
    }
    output::line(url)
}
