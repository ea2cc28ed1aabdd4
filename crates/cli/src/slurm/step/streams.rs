//! Where a step's input comes from, and where the output of each task goes.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use allot_executor::frames::Frame;
use anyhow::{Context, Result};
use tokio::net::tcp::OwnedWriteHalf;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::slurm::allocation::{Allocation, open_output};
use crate::slurm::options::{self, Options};
use crate::slurm::pattern::Names;

/// An unfinished line, such as a progress bar, is written as it stands after this long, or at this length.
const LINE_TIMEOUT: Duration = Duration::from_millis(500);
const LONGEST_LINE: usize = 64 << 10;
/// How far the quickest task may read ahead of the slowest.
const BACKLOG_BYTES: usize = 128 << 20;

/// Where an option sends one task's stream.
enum Place {
    Own,
    Nowhere,
    File(String),
}

fn place(job: &Allocation, option: Option<&str>, step: u32, rank: usize, node: usize) -> Place {
    match option {
        None | Some("all" | "-") => Place::Own,
        Some("none") => Place::Nowhere,
        Some(only) if let Ok(only) = only.parse::<usize>() => {
            if only == rank {
                Place::Own
            } else {
                Place::Nowhere
            }
        }
        Some(pattern) => {
            let names = Names {
                step: Some(step),
                task: rank as u32,
                node_index: node,
                node: &job.nodes[node].name,
                ..job.names()
            };
            Place::File(names.expand(pattern))
        }
    }
}

/// One task's input.
pub struct Input {
    chunks: UnboundedReceiver<Arc<(Vec<u8>, OwnedSemaphorePermit)>>,
    /// This asks for more. The quickest task sets the pace, until another is too far behind.
    demand: std::sync::mpsc::SyncSender<()>,
}

impl Input {
    pub fn for_tasks(job: &Allocation, options: &Options, step: u32, nodes: &[usize]) -> Result<Vec<Input>> {
        let mut sources = BTreeMap::new();
        let mut inputs = Vec::new();
        for (rank, &node) in nodes.iter().enumerate() {
            let path = match place(job, options.get("input"), step, rank, node) {
                Place::Own if !crate::terminal::is_anothers() => None,
                Place::File(path) => Some(path),
                _ => Some("/dev/null".to_owned()),
            };
            let (sender, chunks) = unbounded_channel();
            let ((demand, _), senders) =
                sources.entry(path).or_insert_with(|| (std::sync::mpsc::sync_channel(1), Vec::new()));
            senders.push(sender);
            inputs.push(Input { chunks, demand: demand.clone() });
        }
        for (path, ((_, demands), senders)) in sources {
            let mut source = match path {
                Some(path) => File::open(&path).with_context(|| format!("--input {path} cannot be read"))?,
                None => io::stdin().as_fd().try_clone_to_owned()?.into(),
            };
            let runtime = tokio::runtime::Handle::current();
            let mut hint = Some(
                "a task is not reading its input, which holds up the rest; if only the first reads, give --input=0",
            );
            std::thread::Builder::new().spawn(move || {
                let backlog = Arc::new(Semaphore::new(BACKLOG_BYTES));
                let mut buffer = vec![0; 64 << 10];
                while demands.recv().is_ok()
                    && let Ok(length @ 1..) = source.read(&mut buffer)
                {
                    if let Some(hint) = hint.take_if(|_| backlog.available_permits() < length) {
                        crate::output::note(hint);
                    }
                    let Ok(room) = runtime.block_on(backlog.clone().acquire_many_owned(length as u32)) else { break };
                    let chunk = Arc::new((buffer[..length].to_vec(), room));
                    for sender in &senders {
                        _ = sender.send(chunk.clone());
                    }
                }
            })?;
        }
        Ok(inputs)
    }

    pub async fn send(mut self, mut to: OwnedWriteHalf) -> Infallible {
        loop {
            if self.chunks.is_empty() {
                _ = self.demand.try_send(());
            }
            let data = self.chunks.recv().await.map_or_else(Vec::new, |chunk| chunk.0.clone());
            let is_last = data.is_empty();
            if Frame::Input(data).send(&mut to).await.is_err() || is_last {
                drop(self);
                return std::future::pending().await;
            }
        }
    }
}

/// One stream of one task. Whole lines are written at once, so that tasks do not cut into each other's.
pub struct Sink {
    file: Option<Rc<File>>,
    label: String,
    is_unbuffered: bool,
    partial: Vec<u8>,
    is_in_line: bool,
}

impl Sink {
    fn put(&mut self, data: &[u8]) -> io::Result<()> {
        let mut text = Vec::with_capacity(data.len());
        for line in data.split_inclusive(|&byte| byte == b'\n') {
            if !self.is_in_line {
                text.extend(self.label.as_bytes());
            }
            text.extend(line);
            self.is_in_line = !line.ends_with(b"\n");
        }
        match self.file.as_deref().map_or(Ok(()), |mut file| file.write_all(&text)) {
            // A full disk must not end a training whose checkpoints go elsewhere.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                crate::output::note(&format!("error: some of a task's output could not be written: {error}"));
                Ok(())
            }
            written => written,
        }
    }

    pub fn write(&mut self, data: Vec<u8>) -> io::Result<()> {
        self.partial.extend(data);
        let whole = match self.partial.iter().rposition(|&byte| byte == b'\n') {
            _ if self.is_unbuffered => self.partial.len(),
            Some(last) => last + 1,
            None if self.partial.len() >= LONGEST_LINE => self.partial.len(),
            None => return Ok(()),
        };
        let rest = self.partial.split_off(whole);
        let whole = std::mem::replace(&mut self.partial, rest);
        self.put(&whole)
    }

    fn flush(&mut self) -> io::Result<()> {
        let partial = std::mem::take(&mut self.partial);
        self.put(&partial)
    }
}

/// A task's standard output and standard error.
pub struct Sinks(pub [Sink; 2]);

impl Sinks {
    pub fn for_tasks(job: &Allocation, options: &Options, step: u32, nodes: &[usize]) -> Result<Vec<Sinks>> {
        let appends = options.parse("open-mode", options::appends)?.unwrap_or(job.appends());
        let own = [io::stdout().as_fd(), io::stderr().as_fd()]
            .map(|stream| stream.try_clone_to_owned().ok().map(|it| Rc::new(File::from(it))));
        let patterns = [
            options.get("output"),
            options.get("error").or(options.get("output").filter(|it| it.parse::<usize>().is_err())),
        ];
        let width = (nodes.len() - 1).to_string().len();
        let mut files: BTreeMap<String, Rc<File>> = BTreeMap::new();
        let mut all = Vec::new();
        for (rank, &node) in nodes.iter().enumerate() {
            let mut sink = |stream: usize| {
                let file = match place(job, patterns[stream], step, rank, node) {
                    Place::Own => own[stream].clone(),
                    Place::Nowhere => None,
                    Place::File(path) if let Some(file) = files.get(&path) => Some(file.clone()),
                    Place::File(path) => {
                        Some(files.entry(path.clone()).or_insert(open_output(&path, appends)?.into()).clone())
                    }
                };
                let label = if options.has("label") { format!("{rank:width$}: ") } else { String::new() };
                let is_unbuffered = options.has("unbuffered") || nodes.len() == 1;
                anyhow::Ok(Sink { file, label, is_unbuffered, partial: Vec::new(), is_in_line: false })
            };
            all.push(Sinks([sink(0)?, sink(1)?]));
        }
        Ok(all)
    }

    /// Waits for more output, and writes an unfinished line if none comes soon.
    pub async fn flushing<T>(&mut self, more: impl Future<Output = T>) -> io::Result<T> {
        let mut more = std::pin::pin!(more);
        if self.0.iter().any(|sink| !sink.partial.is_empty()) {
            match tokio::time::timeout(LINE_TIMEOUT, &mut more).await {
                Ok(output) => return Ok(output),
                Err(_) => self.0.iter_mut().try_for_each(Sink::flush)?,
            }
        }
        Ok(more.await)
    }

    pub fn finish(&mut self) -> io::Result<()> {
        for sink in &mut self.0 {
            sink.flush()?;
            if sink.is_in_line && !sink.label.is_empty() {
                sink.put(b"\n")?;
            }
        }
        Ok(())
    }
}
