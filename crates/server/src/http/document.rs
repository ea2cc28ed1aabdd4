//! The parts of the OpenAPI document that all routes share, and the check of query keys against it.

use std::collections::BTreeMap;
use std::sync::Arc;

use allot_api::error::ErrorBody;
use allot_core::Refusal;
use axum::extract::{MatchedPath, Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use utoipa::OpenApi as _;
use utoipa::openapi::path::{Operation, ParameterIn};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, Ref, RefOr, ResponseBuilder};

use super::error::ApiError;

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "allot", description = "A GPU and CPU job scheduler for ML teams."),
    security(("token" = [])),
    components(schemas(ErrorBody))
)]
struct Preamble;

pub fn preamble() -> OpenApi {
    Preamble::openapi()
}

fn operations(document: &mut OpenApi) -> impl Iterator<Item = (&str, Method, &mut Operation)> {
    document.paths.paths.iter_mut().flat_map(|(path, item)| {
        let methods = [Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];
        let operations = [&mut item.get, &mut item.post, &mut item.put, &mut item.patch, &mut item.delete];
        methods
            .into_iter()
            .zip(operations)
            .filter_map(move |(method, operation)| Some((&**path, method, operation.as_mut()?)))
    })
}

pub fn describe_errors_and_tokens(document: &mut OpenApi) {
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    let body = Content::new(Some(Ref::from_schema_name("ErrorBody")));
    let error = ResponseBuilder::new()
        .description("The request was refused, or failed.")
        .content("application/json", body)
        .build();
    for (_, _, operation) in operations(document) {
        operation.responses.responses.insert("default".to_owned(), error.clone().into());
    }
}

/// The query keys of each route and method.
pub struct QueryKeys(BTreeMap<String, Vec<(Method, Vec<String>)>>);

impl QueryKeys {
    pub fn of(document: &mut OpenApi) -> QueryKeys {
        let mut routes: BTreeMap<String, Vec<_>> = BTreeMap::new();
        for (path, method, operation) in operations(document) {
            let keys = operation.parameters.iter().flatten().filter_map(|parameter| match parameter {
                RefOr::T(parameter) if parameter.parameter_in == ParameterIn::Query => Some(parameter.name.clone()),
                _ => None,
            });
            routes.entry(path.to_owned()).or_default().push((method, keys.collect()));
        }
        QueryKeys(routes)
    }
}

/// Refuses query keys that the route does not declare. Ignoring a misspelt `dry_run` or filter would do more than the
/// caller meant.
pub async fn refuse_unknown_keys(
    State(routes): State<Arc<QueryKeys>>,
    path: MatchedPath,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    if let Some((_, known)) =
        routes.0.get(path.as_str()).into_iter().flatten().find(|(method, _)| method == request.method())
    {
        let mut keys = request
            .uri()
            .query()
            .into_iter()
            .flat_map(|query| query.split('&'))
            .filter_map(|pair| pair.split('=').next());
        match keys.find(|key| !key.is_empty() && !known.iter().any(|known| known == key)) {
            Some(key) if known.is_empty() => {
                allot_core::refuse!(Invalid, "this route takes no query; leave `{key}` out")
            }
            Some(key) => return Err(Refusal::unknown("query key", key, known.iter().map(String::as_str)).into()),
            None => {}
        }
    }
    Ok(next.run(request).await)
}
