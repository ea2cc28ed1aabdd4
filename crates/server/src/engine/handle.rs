//! How other tasks talk to the engine.

use std::sync::Arc;

use allot_core::{JobId, Refusal};
use allot_store::{Logs, Reader};
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot, watch};

use super::{Desk, NewJob, Until, View};
use crate::monitor::Tallies;
use crate::runner::Runner;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Refused(Refusal),
    #[error("the server's database failed ({0}); {remedy}", remedy = .0.remedy())]
    Store(Arc<allot_store::Error>),
    #[error("the Kubernetes cluster takes no new jobs just now: {0}; running jobs go on, so try again once it is back")]
    Cluster(String),
    #[error("the server's machine failed it ({0}); try again")]
    System(Arc<std::io::Error>),
    #[error("no server leads just now; try again in a few seconds")]
    Leaderless,
    #[error("the server has too many requests in hand; try again in a moment")]
    Overloaded,
    #[error("this scheduler has too many requests in hand; wait for their answers")]
    Flooding,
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

type Reply<T> = oneshot::Sender<Result<T, Failure>>;

/// Replies to a write, given how its batch's commit went.
pub(super) type Answer = Box<dyn FnOnce(Result<(), Failure>) + Send>;

/// The desk, unless the database is away.
pub(super) type Access<'a> = Result<&'a mut Desk, Failure>;

pub(super) enum Message {
    /// Runs after its batch's commit, so it never sees what might yet be lost.
    Read(Box<dyn FnOnce(Access) + Send>),
    Write(Box<dyn FnOnce(Access) -> Answer + Send>),
    /// A write that must first look things up in the database.
    Submit(Box<NewJob>, Reply<JobId>),
}

impl Message {
    pub fn turn_away(self, failure: Failure) {
        match self {
            Message::Read(read) => read(Err(failure)),
            Message::Write(write) => write(Err(failure))(Ok(())),
            Message::Submit(_, reply) => _ = reply.send(Err(failure)),
        }
    }
}

pub(super) fn answer<T: Send + 'static>(result: Result<T, Failure>, reply: Reply<T>) -> Answer {
    Box::new(move |stored| _ = reply.send(result.and_then(|value| stored.map(|()| value))))
}

#[derive(Clone)]
pub struct Handle {
    pub(super) messages: mpsc::Sender<Message>,
    pub reader: Reader,
    pub logs: Logs,
    pub runner: Runner,
    pub views: watch::Receiver<Arc<View>>,
    /// Changes whenever the cell has.
    pub versions: watch::Receiver<(u64, u64)>,
    pub tallies: Arc<Tallies>,
    /// Signs credentials.
    pub key: Arc<str>,
}

impl Handle {
    pub fn view(&self) -> Arc<View> {
        self.views.borrow().clone()
    }

    async fn ask<T>(&self, message: impl FnOnce(Reply<T>) -> Message) -> Result<T, Failure> {
        let (reply, replied) = oneshot::channel();
        self.messages.try_send(message(reply)).map_err(|error| match error {
            TrySendError::Full(_) => Failure::Overloaded,
            TrySendError::Closed(_) => Failure::Stopping,
        })?;
        replied.await.map_err(|_| Failure::Stopping)?
    }

    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&mut Desk) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        self.ask(|reply| Message::Read(Box::new(move |desk| _ = reply.send(desk.and_then(read))))).await
    }

    /// Returns once the change is on disk. A write that fails must have changed nothing.
    pub async fn write<T: Send + 'static>(
        &self,
        write: impl FnOnce(&mut Desk) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        self.ask(|reply| Message::Write(Box::new(move |desk| answer(desk.and_then(write), reply)))).await
    }

    /// Has the engine take a turn, unless it has turns enough ahead of it.
    pub fn nudge(&self) {
        _ = self.messages.try_send(Message::Read(Box::new(|_| {})));
    }

    pub async fn submit(&self, job: NewJob) -> Result<JobId, Failure> {
        self.ask(|reply| Message::Submit(Box::new(job), reply)).await
    }

    /// Returns at once for a job that has ended or does not exist.
    pub async fn wait(&self, id: JobId, until: Until) -> Result<(), Failure> {
        let woken = self.read(move |desk| Ok(desk.waiters.add(desk.scheduler.cell(), id, until))).await?;
        woken.await.map_err(|_| Failure::Stopping)
    }
}
