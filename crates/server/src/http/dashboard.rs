//! The dashboard's files, which are part of the binary. They hold no data, and so need no token.

use axum::Router;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use include_dir::{Dir, DirEntry, File, include_dir};

use crate::access::secrets::hash;

/// Only our own files run, and no text can become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/dashboard/src");

fn file(path: &str, text: &'static str, request: &HeaderMap) -> Response {
    let kind = match path.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/html; charset=utf-8",
    };
    let tag = format!("\"{}\"", &hash(text)[..16]);
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-cache"),
        (header::ETAG, &tag),
    ];
    if request.get(header::IF_NONE_MATCH).is_some_and(|known| *known == tag) {
        (StatusCode::NOT_MODIFIED, headers).into_response()
    } else {
        (headers, text).into_response()
    }
}

pub fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let mut router = Router::new();
    let mut entries: Vec<&DirEntry> = FILES.entries().iter().collect();
    while let Some(entry) = entries.pop() {
        entries.extend(entry.children());
        let Some(text) = entry.as_file().and_then(File::contents_utf8) else { continue };
        let name = entry.path().to_str().unwrap_or_default();
        let route = if name == "index.html" { "/".to_owned() } else { format!("/dashboard/{name}") };
        router = router.route(&route, get(move |request: HeaderMap| async move { file(name, text, &request) }));
    }
    router
}
