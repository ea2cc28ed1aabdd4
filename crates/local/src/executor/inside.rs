//! Reaching into a worker: commands beside it, its standard input, and its files.

use std::io;
use std::process::Stdio;
use std::sync::Arc;

use allot_core::WorkerId;
use allot_core::job::WorkerEnd;
use allot_executor::frames::{CommandFailed, Frame};
use allot_executor::{Chunks, Exec, Program, Stream, archives, drain, lock, no_chunks, produce};
use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;

use super::LocalExecutor;
use crate::account::{Account, DEFAULT_PATH};
use crate::protocol::Control;
use crate::{handover, launcher, program, variables};

/// Runs a command as an account, outside any worker, and returns its output.
fn run_as(account: Option<Account>, argv: Vec<String>, mut input: Chunks, umask: u32) -> Chunks {
    produce(async move |output| {
        let mut command = tokio::process::Command::new(&argv[0]);
        command.args(&argv[1..]).env_clear().env("PATH", DEFAULT_PATH).current_dir("/").kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let switch = account.map(|account| account.switcher(true));
        let hook = move || {
            switch.as_ref().map_or(Ok(()), |switch| switch())?;
            rustix::process::umask(rustix::fs::Mode::from_raw_mode(umask));
            Ok(())
        };
        // SAFETY: the hook makes only system calls.
        #[allow(unsafe_code)]
        let mut child = unsafe { command.pre_exec(hook) }.spawn()?;
        let (mut stdin, mut stdout) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        let feed = async move {
            while let Some(data) = input.next().await.transpose()? {
                if stdin.write_all(&data).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        let copy = async {
            let mut data = vec![0; 64 << 10];
            while let length @ 1.. = stdout.read(&mut data).await? {
                _ = output.send(Ok(data[..length].to_vec())).await;
            }
            Ok::<_, io::Error>(())
        };
        let ((), (), ended) = tokio::try_join!(feed, copy, child.wait_with_output())?;
        match ended.status.code() {
            Some(0) => Ok(()),
            code => Err(CommandFailed::error(code.unwrap_or(1) as u8, &ended.stderr)),
        }
    })
}

impl LocalExecutor {
    async fn call_supervisor(&self, worker: WorkerId, request: fn(String) -> Control) -> Result<UnixStream> {
        let calls_back = lock(&self.workers).get(&worker).map(|handle| handle.header.calls_back);
        ensure!(calls_back.context("it does not run")?, "it was started by a release of allot that has no way in");
        Ok(handover::accept(|socket| _ = self.send(worker, request(socket))).await?)
    }

    pub(super) async fn start_session(&self, worker: WorkerId, command: Exec) -> Result<Box<dyn Stream>> {
        let mut connection = self.call_supervisor(worker, Control::Exec).await?;
        Frame::Input(serde_json::to_vec(&command)?).send(&mut connection).await?;
        Ok(Box::new(connection))
    }

    /// The supervisor holds the pipe open, so the input does not end with a server. Each write borrows it.
    pub(super) async fn write_input(&self, worker: WorkerId, input: Vec<u8>, is_last: bool) -> Result<()> {
        if !input.is_empty() {
            let connection = self.call_supervisor(worker, Control::LendInput).await?.into_std()?;
            connection.set_nonblocking(false)?;
            let lent = tokio::task::spawn_blocking(move || launcher::receive_descriptors(connection)).await??;
            let [pipe] = lent.context("its input has ended")?;
            // A program need not read all of its input.
            _ = pipe::Sender::from_owned_fd(pipe)?.write_all(&input).await;
        }
        if is_last {
            self.call_supervisor(worker, Control::EndInput).await?;
        }
        Ok(())
    }

    pub(super) fn pack_files(&self, program: &Program, path: &str) -> Result<Chunks> {
        let account = Account::of(&program.run_as)?;
        let folder = program.workdir.clone().unwrap_or_else(|| variables::default_folder(account.as_ref()));
        let path = std::path::Path::new(&folder).join(path);
        Ok(run_as(account, archives::pack_path(&path.to_string_lossy()), no_chunks(), 0o077))
    }

    /// Returns the work that must be done before a worker's supervisor starts: unpacking its snapshot, if it has one.
    pub(super) fn preparation(
        &self,
        user: &str,
        program: &Program,
        account: Option<Account>,
    ) -> Option<BoxFuture<'static, Result<(), WorkerEnd>>> {
        let (id, folder) = program.snapshot.as_ref().zip(program.workdir.clone())?;
        let (archives, name) = (self.archives.clone(), archives::snapshot_name(user, id));
        let umask = program.umask.unwrap_or(0o022);
        let required = program.required_paths.clone();
        // The workers of a gang or an array take turns, so that only the first unpacks it.
        let mut turns = lock(&self.unpacking);
        turns.retain(|_, turn| Arc::strong_count(turn) > 1);
        let turn = turns.entry(folder.clone()).or_default().clone();
        let owner = account.clone();
        let unpack = async move {
            let _turn = turn.lock().await;
            let archive = archives.read(&name).await?.context("it is no longer stored")?;
            let command = archives::unpack_snapshot(&folder);
            drain(run_as(account, command, archive, umask)).await.context(folder)
        };
        let fault = |error| WorkerEnd::LaunchFault(format!("its snapshot could not be unpacked: {error:#}"));
        Some(Box::pin(async move {
            // Its folder must not be made where a file system is yet to be mounted.
            let checked = tokio::task::spawn_blocking(move || program::check_required(&required, owner.as_ref()));
            checked.await.unwrap_or(Ok(())).map_err(WorkerEnd::Refused)?;
            unpack.await.map_err(fault)
        }))
    }
}
