//! Limits the requests in flight, so that overload is refused at once and builds no queue.

use std::collections::BTreeMap;
use std::sync::Mutex;

use allot_api::limits;
use axum::extract::{MatchedPath, Request};
use axum::middleware::Next;
use axum::response::Response;

use super::error::ApiError;
use crate::access::Caller;
use crate::engine::Failure;
use allot_executor::lock;

/// Routes with these endings are not counted, since waiting for a change costs next to nothing. A stream stops counting
/// once its headers are sent.
const LONG_POLLS: [&str; 3] = ["/wait", "/changes", "/events"];

/// The number of requests in flight for each caller.
#[derive(Default)]
pub struct ConcurrencyLimit(Mutex<BTreeMap<String, usize>>);

struct Slot<'a>(&'a ConcurrencyLimit, String);

impl ConcurrencyLimit {
    fn slot(&self, name: &str) -> Result<Slot<'_>, Failure> {
        let mut all = lock(&self.0);
        if all.values().sum::<usize>() >= limits::REQUESTS_AT_ONCE || all.get(name) >= Some(&limits::REQUESTS_OF_A_USER)
        {
            return Err(Failure::Overloaded);
        }
        *all.entry(name.to_owned()).or_default() += 1;
        Ok(Slot(self, name.to_owned()))
    }

    pub async fn serve(&self, caller: Caller, mut request: Request, next: Next) -> Result<Response, ApiError> {
        let route = request.extensions().get().map_or("", MatchedPath::as_str);
        let _slot =
            if LONG_POLLS.iter().any(|end| route.ends_with(end)) { None } else { Some(self.slot(&caller.name)?) };
        request.extensions_mut().insert(caller);
        Ok(next.run(request).await)
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let mut all = lock(&self.0.0);
        match all.get_mut(&self.1) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = all.remove(&self.1),
        }
    }
}
