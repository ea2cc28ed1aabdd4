//! Why a request was not carried out.

use std::sync::Arc;

use allot_core::Refusal;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Refused(Refusal),
    #[error("the server's database failed ({0}); {remedy}", remedy = .0.remedy())]
    Store(Arc<allot_store::Error>),
    #[error("the cluster takes no new jobs just now: {0}; running jobs go on, so try again once it is back")]
    Unavailable(String),
    #[error("the server's machine failed it ({0}); try again")]
    System(Arc<std::io::Error>),
    #[error("no server leads just now; try again in a few seconds")]
    Leaderless,
    #[error("the server has too many requests in hand; try again in a moment")]
    Overloaded,
    #[error("this scheduler has too many requests in hand; wait for their answers")]
    SchedulerOverloaded,
    #[error("the server is stopping; try again once it is back")]
    Stopping,
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Failure {
        Failure::Refused(refusal)
    }
}

impl From<allot_store::Error> for Failure {
    fn from(error: allot_store::Error) -> Failure {
        if matches!(error, allot_store::Error::Deposed) { Failure::Leaderless } else { Failure::Store(Arc::new(error)) }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Failure {
        Failure::System(Arc::new(error))
    }
}

impl From<serde_json::Error> for Failure {
    fn from(error: serde_json::Error) -> Failure {
        allot_store::Error::from(error).into()
    }
}

/// An executor returns these errors for its logs, which may be stored in the database.
impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Failure {
        match error.downcast::<allot_store::Error>() {
            Ok(error) => error.into(),
            Err(error) => std::io::Error::other(error).into(),
        }
    }
}
