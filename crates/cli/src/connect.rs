//! Finding the server, and starting one in the background where there is none.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use allot_api::admin::ServerInfo;
use allot_server::Fingerprint;
use allot_server::Home;
use anyhow::{Context, Result, bail};

use crate::client::Client;
use crate::login::Login;
use crate::output;

pub const SYSTEM_SOCKET: &str = "/run/allot/allot.sock";

/// Stands for a Unix socket in a URL.
pub const SOCKET_HOST: &str = "unix-socket";
const START_TIMEOUT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(5);

/// What a background server needs of our environment. The rest may be secrets, and it would keep them for months.
const PASSED_ON: &str = "PATH HOME USER LOGNAME LANG TZ TMPDIR LD_LIBRARY_PATH ALLOT_DATABASE \
    XDG_CONFIG_HOME XDG_DATA_HOME XDG_RUNTIME_DIR DBUS_SESSION_BUS_ADDRESS \
    DOCKER_CONFIG DOCKER_CONTEXT DOCKER_HOST CONTAINERS_CONF CONTAINERS_STORAGE_CONF REGISTRY_AUTH_FILE";

/// Where the server is looked for, again at each try, since a restarted one may have another port.
#[derive(Clone)]
pub enum Source {
    /// Servers that share one database, any of which can answer.
    Fixed { urls: Vec<String>, token: String, ca_file: Option<String>, fingerprint: Option<Fingerprint> },
    /// The server that runs in a local home folder.
    Home(Home),
    /// A Unix socket, on which a caller with no token is identified by their Unix account.
    Socket(PathBuf, Option<String>),
}

/// Returns an environment variable, trimmed, or `None` if it is unset or empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn split_urls(list: &str) -> Result<Vec<String>> {
    let urls: Vec<String> = list.split(',').map(|url| url.trim().to_owned()).collect();
    if let Some(url) = urls.iter().find(|url| !url.starts_with("http://") && !url.starts_with("https://")) {
        bail!(
            "the server's address `{url}` does not start with http:// or https://; give the `url` that `allot server status` shows there"
        );
    }
    Ok(urls)
}

impl Source {
    pub fn at(Login { url, token, ca_file, fingerprint }: &Login) -> Result<Source> {
        let fingerprint = fingerprint.as_deref().map(str::parse).transpose()?;
        if fingerprint.is_some() && url.contains("http://") {
            bail!("a fingerprint is for a server that speaks TLS; give its address with https://");
        }
        Ok(Source::Fixed { urls: split_urls(url)?, token: token.clone(), ca_file: ca_file.clone(), fingerprint })
    }

    pub fn from_environment() -> Result<Source> {
        let token = variable("ALLOT_TOKEN");
        let ca_file = variable("ALLOT_CA_FILE");
        let fingerprint = variable("ALLOT_FINGERPRINT");
        if let Some(url) = variable("ALLOT_URL") {
            if let Some(path) = url.strip_prefix("unix://") {
                return Ok(Source::Socket(path.into(), token));
            }
            let source = Source::at(&Login { url, token: token.clone().unwrap_or_default(), ca_file, fingerprint })
                .context("ALLOT_URL is not usable")?;
            token.context("ALLOT_URL is set but ALLOT_TOKEN is not; set it to a token from `allot token create`, or that in the server's server.json")?;
            return Ok(source);
        }
        if variable("ALLOT_HOME").is_none() {
            if let Some(saved) = Login::load()? {
                return Source::at(&Login {
                    token: token.unwrap_or(saved.token),
                    ca_file: ca_file.or(saved.ca_file),
                    fingerprint: fingerprint.or(saved.fingerprint),
                    ..saved
                });
            } else if Path::new(SYSTEM_SOCKET).exists() {
                return Ok(Source::Socket(SYSTEM_SOCKET.into(), token));
            }
        }
        Ok(Source::Home(Home::from_environment()?))
    }

    /// Returns a server's URL and token. `server_index` selects one of several servers, and wraps around.
    pub fn locate(&self, server_index: usize) -> Result<(String, Option<String>)> {
        match self {
            Source::Fixed { urls, token, .. } => Ok((urls[server_index % urls.len()].clone(), Some(token.clone()))),
            Source::Socket(_, token) => Ok((format!("http://{SOCKET_HOST}"), token.clone())),
            Source::Home(home) => match home.running_server() {
                Some(info) => Ok((info.url, variable("ALLOT_TOKEN").or(Some(info.token)))),
                None => bail!("no server is running in {}; start one with `allot server start`", home.path().display()),
            },
        }
    }

    pub fn servers(&self) -> usize {
        if let Source::Fixed { urls, .. } = self { urls.len() } else { 1 }
    }

    pub fn http_client(&self) -> Result<reqwest::Client> {
        // A site's web proxy must not see the token.
        let builder = reqwest::Client::builder().no_proxy().connect_timeout(Duration::from_secs(10));
        // Close an idle connection well before the server would, so that no request races with that.
        let builder = builder.pool_idle_timeout(Duration::from_secs(5));
        let builder = match self {
            Source::Socket(path, _) => builder.unix_socket(path.as_path()).tls_certs_only([]),
            // The lock on the home identifies this server, and its certificate seldom matches its local address.
            Source::Home(_) => builder.tls_danger_accept_invalid_certs(true),
            Source::Fixed { fingerprint: Some(pin), .. } => builder.tls_backend_preconfigured(pin.client_config()),
            Source::Fixed { ca_file: Some(path), .. } => {
                let pem = std::fs::read(path).with_context(|| format!("cannot read ALLOT_CA_FILE {path}"))?;
                let certificates = reqwest::Certificate::from_pem_bundle(&pem).ok().filter(|all| !all.is_empty());
                builder.tls_certs_only(
                    certificates.with_context(|| format!("ALLOT_CA_FILE {path} holds no certificate in PEM"))?,
                )
            }
            Source::Fixed { urls, .. } if urls.iter().any(|url| url.starts_with("https://")) => builder,
            // Reading the system's certificates would take longer than all the rest of a command.
            _ => builder.tls_certs_only([]),
        };
        Ok(builder.build()?)
    }
}

/// Connects to a server that must already exist. Waits for one that is still starting.
pub async fn existing() -> Result<Client> {
    existing_at(Source::from_environment()?).await
}

pub async fn existing_at(source: Source) -> Result<Client> {
    if let Source::Home(home) = &source {
        wait_until_ready(home, || home.is_occupied()).await?;
    }
    Client::new(source)
}

/// Connects to the server, and starts a local one in the background if the home has none.
pub async fn existing_or_new() -> Result<Client> {
    let source = Source::from_environment()?;
    if let Source::Home(home) = &source
        && let (info, true) = start(home, &[]).await?
    {
        output::note(&format!("started a server in the background at {}; `allot server stop` ends it", info.url));
    }
    Client::new(source)
}

async fn wait_until_ready(home: &Home, mut is_coming: impl FnMut() -> bool) -> Result<Option<ServerInfo>> {
    let deadline = Instant::now() + START_TIMEOUT;
    loop {
        match home.running_server() {
            None if is_coming() => tokio::time::sleep(POLL).await,
            found => return Ok(found),
        }
        if Instant::now() > deadline {
            bail!("the server in {} is still not ready; see {}", home.path().display(), home.log_path().display());
        }
    }
}

/// Returns the home's server, and whether this call is what started it.
pub async fn start(home: &Home, arguments: &[std::ffi::OsString]) -> Result<(ServerInfo, bool)> {
    if let Some(info) = wait_until_ready(home, || home.is_occupied()).await? {
        return Ok((info, false));
    }
    if variable("ALLOT_JOB_ID").is_some() && variable("ALLOT_HOME").is_none() {
        bail!(
            "a server started inside a job would end with it; set ALLOT_HOME in the job's command to reach the job's own"
        );
    }
    let log = home.open_log()?;
    let log_start = log.metadata()?.len() as usize;
    let is_passed_on = |name: &std::ffi::OsStr| PASSED_ON.split_whitespace().any(|kept| name == kept);
    let mut command = Command::new(std::env::current_exe()?);
    command.arg0("allot").args(["serve", "--detach", "--listen", "127.0.0.1:0"]).args(arguments);
    command.env_clear().envs(std::env::vars_os().filter(|(name, _)| is_passed_on(name))).env("ALLOT_HOME", home.path());
    let mut server = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?;

    // Where several clients start one at once, all but one server leave, and every client uses the winner.
    let info = wait_until_ready(home, || matches!(server.try_wait(), Ok(None)) || home.is_occupied()).await?;
    let log = std::fs::read(home.log_path())?;
    let said = String::from_utf8_lossy(log.get(log_start..).unwrap_or_default());
    let Some(info) = info else {
        bail!(
            "the server did not start: {}",
            said.lines().last().unwrap_or("it said nothing").trim_start_matches("allot: ")
        );
    };
    for (_, warning) in said.lines().filter_map(|line| line.split_once(" WARN ")) {
        output::note(warning);
    }
    let is_ours = info.pid == server.id();
    Ok((info, is_ours))
}
