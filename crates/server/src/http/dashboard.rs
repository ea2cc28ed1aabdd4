//! The dashboard's files, which are part of the binary. They hold no data, and so need no token.

use axum::Router;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;

use crate::secrets::hash;

/// Only our own files run, and no text can become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($name:literal)*) => { &[$((concat!("/dashboard/", $name), include_str!(concat!("../../dashboard/", $name))),)*] };
}

const FILES: &[(&str, &str)] = files! {
    "icon.svg" "style.css" "graphics.css"
    "api.js" "chart.js" "dialog.js" "dom.js" "format.js" "gpus.js" "job-table.js" "log.js" "main.js" "parts.js" "route.js"
    "session.js"
    "pages/admin.js" "pages/edits.js" "pages/job.js" "pages/jobs.js" "pages/map.js" "pages/node.js" "pages/notebooks.js"
    "pages/overview.js" "pages/submit.js" "pages/timeline.js" "pages/usage.js"
};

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
    match request.get(header::IF_NONE_MATCH).is_some_and(|known| *known == tag) {
        true => (StatusCode::NOT_MODIFIED, headers).into_response(),
        false => (headers, text).into_response(),
    }
}

pub fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let all = FILES.iter().copied().chain([("/", include_str!("../../dashboard/index.html"))]);
    all.fold(Router::new(), |router, (path, text)| {
        router.route(path, get(move |request: HeaderMap| async move { file(path, text, &request) }))
    })
}
