//! How other tasks talk to the engine.

use std::sync::Arc;

use allot_core::JobId;
use allot_executor::Executor;
use allot_store::{Archives, Reader};
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{Mutex, mpsc, oneshot, watch};

use super::metrics::EngineMetrics;
use super::{EngineState, Failure, NewJob, Until};
use crate::access::View;

type Reply<T> = oneshot::Sender<Result<T, Failure>>;

/// Replies to a write, given how its batch's commit went.
pub(super) type Answer = Box<dyn FnOnce(Result<(), Failure>) + Send>;

/// While the database is down, a read or a write is given a failure in place of the state.
type Read = Box<dyn FnOnce(Result<&EngineState, Failure>) + Send>;
type Write = Box<dyn FnOnce(Result<&mut EngineState, Failure>) -> Answer + Send>;

pub(super) enum Message {
    /// A read runs after its batch's commit, so it never sees state that might yet be lost.
    Read(Read),
    /// A wait is also registered after the commit.
    Wait(JobId, Until, Reply<()>),
    Write(Write),
    /// A submission is a write that must first look things up in the database.
    Submit(Box<NewJob>, Reply<JobId>),
}

impl Message {
    pub fn is_write(&self) -> bool {
        matches!(self, Message::Write(_) | Message::Submit(..))
    }

    pub fn reject(self, failure: Failure) {
        match self {
            Message::Read(read) => read(Err(failure)),
            Message::Wait(_, _, reply) => _ = reply.send(Err(failure)),
            Message::Write(write) => write(Err(failure))(Ok(())),
            Message::Submit(_, reply) => _ = reply.send(Err(failure)),
        }
    }
}

pub(super) fn answer<T: Send + 'static>(result: Result<T, Failure>, reply: Reply<T>) -> Answer {
    Box::new(move |stored| _ = reply.send(result.and_then(|value| stored.map(|()| value))))
}

/// A value that changes whenever the cell does, and whenever more of it has been stored.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Version {
    pub(super) epoch: u64,
    pub(super) dirty_count: u64,
    /// A change that frees no room, such as a worker's start, leaves the other two as they are.
    pub(super) commits: u64,
}

/// A handle through which any task reads or changes the engine's state.
#[derive(Clone)]
pub struct Handle {
    pub(super) messages: mpsc::Sender<Message>,
    /// This lock is held during a GPU check, so that an older result cannot overwrite a newer one.
    pub(super) gpu_check: Arc<Mutex<()>>,
    pub reader: Reader,
    pub archives: Archives,
    pub executor: Arc<dyn Executor>,
    pub views: watch::Receiver<Arc<View>>,
    pub versions: watch::Receiver<Version>,
    pub metrics: Arc<EngineMetrics>,
    /// The key that signs credentials.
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
        read: impl FnOnce(&EngineState) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        self.ask(|reply| Message::Read(Box::new(move |state| _ = reply.send(state.and_then(read))))).await
    }

    /// Returns once the change is on disk. A write that fails must have changed nothing.
    pub async fn write<T: Send + 'static>(
        &self,
        write: impl FnOnce(&mut EngineState) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        self.ask(|reply| Message::Write(Box::new(move |state| answer(state.and_then(write), reply)))).await
    }

    /// Makes the engine take a step. It does nothing if the inbox is full, since a step is then due anyway.
    pub fn wake(&self) {
        _ = self.messages.try_send(Message::Read(Box::new(|_| {})));
    }

    /// Returns once the job is on disk.
    pub async fn submit(&self, job: NewJob) -> Result<JobId, Failure> {
        self.ask(|reply| Message::Submit(Box::new(job), reply)).await
    }

    /// Waits for a job to change or to end. Returns at once if the job has ended or does not exist.
    pub async fn wait(&self, id: JobId, until: Until) -> Result<(), Failure> {
        self.ask(|reply| Message::Wait(id, until, reply)).await
    }
}
