//! Catching the signals that ask this process to quit.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// Catches Ctrl-C and SIGTERM. Once this is created, neither signal ends the process by itself.
pub struct Interrupts(Vec<Signal>);

impl Interrupts {
    pub fn catch() -> io::Result<Interrupts> {
        Ok(Interrupts(vec![signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    pub fn catch_hangup_too(&mut self) -> io::Result<()> {
        self.0.push(signal(SignalKind::hangup())?);
        Ok(())
    }

    pub async fn next(&mut self) {
        futures_util::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}
