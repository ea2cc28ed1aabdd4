//! Streams of bytes that can end in an error, so that a part is never taken for the whole.

use std::io::{self, BufWriter, Cursor, Read, Write};

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};

pub type Chunks = BoxStream<'static, io::Result<Vec<u8>>>;
pub type ChunkSender = mpsc::Sender<io::Result<Vec<u8>>>;

const CHUNK_BYTES: usize = 64 << 10;

pub fn no_chunks() -> Chunks {
    futures_util::stream::empty().boxed()
}

pub fn one_chunk(data: Vec<u8>) -> Chunks {
    futures_util::stream::iter([Ok(data)]).boxed()
}

/// Returns what a task sends, and then its error if it fails. The task ends when the stream is dropped.
pub fn produce<F>(task: impl FnOnce(ChunkSender) -> F) -> Chunks
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let (sender, mut receiver) = mpsc::channel(4);
    let task = task(sender.clone());
    tokio::spawn(async move {
        tokio::select! {
            result = task => if let Err(error) = result {
                _ = sender.send(Err(error)).await;
            },
            () = sender.closed() => {}
        }
    });
    futures_util::stream::poll_fn(move |context| receiver.poll_recv(context)).boxed()
}

struct ChunkWriter(ChunkSender);

impl Write for ChunkWriter {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(Ok(data.to_vec())).map(|()| data.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Like [`produce`], for code that blocks.
pub fn produce_blocking(write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static) -> Chunks {
    produce(async |sender| {
        let written = tokio::task::spawn_blocking(|| {
            let mut output = BufWriter::with_capacity(CHUNK_BYTES, ChunkWriter(sender));
            write(&mut output).and_then(|()| output.flush())
        });
        written.await?
    })
}

/// Returns a reader for a blocking task of the runtime.
pub fn blocking_reader(chunks: Chunks) -> impl Read {
    SyncIoBridge::new(StreamReader::new(chunks.map_ok(Cursor::new)))
}

/// Waits for a stream's end, and drops its bytes.
pub async fn drain(chunks: Chunks) -> io::Result<()> {
    chunks.try_for_each(async |_| Ok(())).await
}
