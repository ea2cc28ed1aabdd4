//! What a job's commands ask of its agents, and what the agents ask of each other. The server has no part in it, so
//! steps outlive a restart of the server.
//!
//! A connection carries one request. The agent sends a nonce, and the request is signed together with that, with the
//! attempt's token as the key. So nobody else can start a task, even by repeating what they have overheard.

use std::ffi::OsString;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use allot_executor::frames::{Frame, FrameReader};
use hmac::{Hmac, KeyInit, Mac};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};

use super::allocation::{Allocation, Node};
use super::layout::StepRequest;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Serialize, Deserialize)]
pub struct Task {
    pub step: u32,
    pub argv: Vec<OsString>,
    pub folder: OsString,
    pub variables: Vec<(OsString, OsString)>,
    /// Its GPUs, by their places among the worker's.
    pub gpus: Vec<u32>,
    pub umask: u32,
    pub limits: Vec<Option<u64>>,
}

/// Which of a job's processes get a signal.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Scope {
    Steps,
    Step(u32),
    /// The script's own process.
    Script,
    All,
}

/// What every agent of a job is to do. The first agent passes it on to the others.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Notice {
    Signal(Scope, u8),
    /// Stop this step as a job is stopped.
    Terminate(u32),
    /// The job is being stopped. At an eviction, its `--signal` comes first.
    Stop {
        is_eviction: bool,
    },
    /// The job is asking to be requeued, so it has saved, and the stop that follows is no call to save again.
    Requeuing,
    /// The job has saved, or its script takes no signal to save, so the stop need wait no longer.
    Proceed,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Request {
    /// A worker tells the first that it is up.
    Hello(usize, Node),
    /// The first worker tells another of all the nodes. The job lasts as long as this connection.
    Roster(Vec<Node>),
    /// The answer comes once the step has room, which it keeps as long as the connection.
    Step(StepRequest),
    /// The connection then carries the task's streams and its exit code.
    Task(Task),
    Notice(Notice),
}

pub struct Connection {
    pub from: FrameReader<OwnedReadHalf>,
    pub to: OwnedWriteHalf,
}

fn signer(token: &str, nonce: &[u8], request: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(token.as_bytes()).expect("a key may have any length").chain_update(nonce).chain_update(request)
}

impl Connection {
    fn new(stream: TcpStream) -> Connection {
        _ = stream.set_nodelay(true);
        let (from, to) = stream.into_split();
        Connection { from: FrameReader::new(from), to }
    }

    async fn bytes(&mut self) -> io::Result<Vec<u8>> {
        match self.from.next().await? {
            Some(Frame::Input(data)) => Ok(data),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    pub async fn ask(stream: TcpStream, token: &str, request: &Request) -> io::Result<Connection> {
        let mut connection = Connection::new(stream);
        let request = serde_json::to_vec(request)?;
        let signature = signer(token, &connection.bytes().await?, &request).finalize().into_bytes();
        Frame::Input([&signature[..], &request].concat()).send(&mut connection.to).await?;
        Ok(connection)
    }

    pub async fn open(address: SocketAddr, token: &str, request: &Request) -> io::Result<Connection> {
        Connection::ask(TcpStream::connect(address).await?, token, request).await
    }

    pub async fn accept(stream: TcpStream, token: &str) -> io::Result<(Request, Connection)> {
        let mut connection = Connection::new(stream);
        let mut nonce = vec![0; 16];
        getrandom::fill(&mut nonce)?;
        Frame::Input(nonce.clone()).send(&mut connection.to).await?;
        let message = tokio::time::timeout(REQUEST_TIMEOUT, connection.bytes()).await??;
        let (signature, request) = message.split_at_checked(32).ok_or(io::ErrorKind::InvalidData)?;
        signer(token, &nonce, request).verify_slice(signature).map_err(|_| io::ErrorKind::PermissionDenied)?;
        Ok((serde_json::from_slice(request)?, connection))
    }

    pub async fn answer(&mut self, answer: &impl Serialize) -> io::Result<()> {
        Frame::Input(serde_json::to_vec(answer)?).send(&mut self.to).await
    }

    pub async fn read_answer<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        Ok(serde_json::from_slice(&self.bytes().await?)?)
    }

    pub async fn closed(&mut self) {
        while let Ok(Some(_)) = self.from.next().await {}
    }
}

impl Allocation {
    pub async fn ask(&self, node: usize, request: &Request) -> io::Result<Connection> {
        Connection::open(self.nodes[node].address, &self.assignment.token, request).await
    }

    /// Gives a notice to one agent, and returns once that has acted on it.
    pub async fn tell(&self, node: usize, notice: Notice) -> io::Result<()> {
        self.ask(node, &Request::Notice(notice)).await?.closed().await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_request_that_is_signed_with_the_token_is_taken() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        for (token, is_taken) in [("ours", true), ("another's", false)] {
            let request = Request::Notice(Notice::Proceed);
            let ask = Connection::open(listener.local_addr().unwrap(), token, &request);
            let accept = async { Connection::accept(listener.accept().await.unwrap().0, "ours").await };
            assert_eq!(tokio::join!(ask, accept).1.is_ok(), is_taken);
        }
    }
}
