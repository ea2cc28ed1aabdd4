//! Who gets into a notebook: a ticket that is good once, and then a cookie for that notebook's own host name.

use allot_api::notebook::{NotebookSettings, Ticket};
use allot_api::status::timestamp;
use allot_core::Time;
use allot_executor::now;
use axum::http::{HeaderMap, Method, header};

use super::{ID_PREFIX, Notebooks};
use crate::access::registry::Notebook;
use crate::access::registry::SESSION_LIFE;
use crate::access::secrets::{hash, is_same, signed, verified};
use crate::access::{Caller, Delegate, Right};
use crate::engine::Failure;

pub const ENTRANCE: &str = "/_allot/enter/";
pub const COOKIE: &str = "allot-notebook=";

fn without_port(authority: &str) -> &str {
    authority.split(':').next().unwrap_or_default()
}

/// Returns the first label of a host name that has the form of a notebook's, whether or not that notebook exists.
pub fn label_in_host(host: &str, settings: &NotebookSettings) -> Option<String> {
    let (label, domain) = without_port(host).trim_end_matches('.').split_once('.')?;
    let ours = settings.origin().map_or("localhost", |(_, authority)| without_port(authority));
    Some(label.to_lowercase()).filter(|label| label.starts_with(ID_PREFIX) && domain.eq_ignore_ascii_case(ours))
}

/// Returns the first label of a notebook's host name. A browser sends a cookie to every port of its host, where anyone
/// on the machine may listen. So the label has a part that only the owner is told, and nobody else can lead a browser
/// there.
fn label(id: &str, notebook: &Notebook) -> String {
    format!("{id}-{}", &hash(&signed(&notebook.key, "host"))[..24])
}

/// Whether the browser says that another site's page made the request. Cookies cannot tell, since all notebooks may be
/// one site to them, and Jupyter does not look, since the request reaches it with its token.
pub fn is_forged(method: &Method, headers: &HeaderMap, host: &str) -> bool {
    let header_text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let is_visit = method == Method::GET && header_text("sec-fetch-dest") == Some("document");
    header_text("origin")
        .is_some_and(|origin| origin.split_once("://").is_none_or(|(_, from)| !from.eq_ignore_ascii_case(host)))
        || header_text("sec-fetch-site").is_some_and(|site| !["same-origin", "none"].contains(&site) && !is_visit)
}

pub fn cookies(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let lines = headers.get_all(header::COOKIE).iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| line.split(';')).map(str::trim)
}

impl Notebooks {
    /// Issues a single-use link into a notebook. `default_origin` is the scheme and port by which the caller reaches
    /// the server.
    pub fn ticket(&self, caller: &Caller, name: &str, default_origin: (&str, u16)) -> Result<Ticket, Failure> {
        let (id, notebook) = caller.view.registry.notebook(caller, name)?;
        caller.must(Right::EnterNotebook(&notebook))?;
        let local = format!("localhost:{}", default_origin.1);
        let (scheme, authority) = caller.view.notebooks.origin().unwrap_or((default_origin.0, &local));
        let mut claim = format!("{}.{}", caller.token.as_deref().unwrap_or_default(), (now() + SESSION_LIFE).0);
        if let Some(Delegate::Browser(session)) = &caller.delegate {
            claim = format!("{claim}.{session}");
        }
        let (ticket, end) = self.tickets.issue(&caller.name, (id.clone(), signed(&notebook.key, &claim)))?;
        let url = format!("{scheme}://{}.{authority}{ENTRANCE}{ticket}", label(&id, &notebook));
        Ok(Ticket { url, expires_at: timestamp(end) })
    }

    /// Returns the id of the notebook that has this host label.
    pub(super) fn id_of(&self, host_label: &str) -> Option<String> {
        let view = self.engine.view();
        let (id, _) = host_label.rsplit_once('-')?;
        is_same(&label(id, view.registry.notebooks.get(id)?), host_label).then(|| id.to_owned())
    }

    /// Uses up a ticket, and returns its cookie if the ticket is for this notebook.
    pub(super) fn redeem(&self, id: &str, ticket: &str) -> Option<String> {
        let (_, (notebook_id, cookie)) = self.tickets.redeem(ticket)?;
        (notebook_id == id).then_some(cookie)
    }

    /// Returns the notebook if the cookie grants access to it. Access ends with the token or session that asked for the
    /// cookie, and with the owner's membership of the workspace.
    pub(super) fn admit(&self, id: &str, cookie: &str) -> Option<Notebook> {
        let view = self.engine.view();
        let notebook = view.registry.notebooks.get(id)?.clone();
        let mut claim = verified(&notebook.key, cookie)?.split('.');
        let token = claim.next()?;
        let end = claim.next()?;
        let session = claim.next();
        let is_signed_in = |id| view.registry.sessions.get(id).is_some_and(|session| now() < session.expires);
        let is_valid = now() < Time(end.parse().ok()?) && session.is_none_or(is_signed_in);
        let owner = Caller::new(view, &notebook.owner, Some(token).filter(|token| !token.is_empty()), now())?;
        (is_valid && owner.may(Right::EnterNotebook(&notebook))).then_some(notebook)
    }
}
