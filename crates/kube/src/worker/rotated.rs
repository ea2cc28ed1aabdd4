//! The files that a kubelet has rotated out of a container's log. A pod's log has only the newest, but the node serves
//! the others to an account that may `get nodes/proxy`.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::time::Duration;

use allot_executor::{Chunks, blocking_reader, produce_blocking};
use flate2::read::GzDecoder;
use futures_util::{AsyncRead, AsyncReadExt, StreamExt};
use tokio::time::timeout;

use crate::client::{ApiError, ApiResult};
use crate::facts::Pod;

const TIMEOUT: Duration = Duration::from_secs(10);
const CHUNK_BYTES: usize = 32 << 10;
const LONGEST_RECORD: u64 = 1 << 20;
/// A kubelet's default for `containerLogMaxFiles`.
const USUAL_FILES: u64 = 5;

pub fn into_chunks(stream: impl AsyncRead + Send + 'static) -> Chunks {
    let next = async |mut stream: std::pin::Pin<Box<_>>| {
        let mut chunk = vec![0; CHUNK_BYTES];
        let length = AsyncReadExt::read(&mut stream, &mut chunk).await?;
        chunk.truncate(length);
        Ok((length > 0).then_some((chunk, stream)))
    };
    futures_util::stream::try_unfold(Box::pin(stream), next).boxed()
}

/// Returns the rotated files of a container's latest run, oldest first, from the page that lists its folder. Each is
/// named `RUN.log.TIME`, and later gets `.gz` added.
fn names_in(page: &str) -> Vec<String> {
    let links = page.split("href=\"").skip(1).filter_map(|rest| Some(rest.split_once('"')?.0));
    let files: Vec<(u32, &str)> = links
        .filter_map(|name| Some((name.split_once(".log")?.0.parse().ok()?, name.trim_end_matches(".gz"))))
        .collect();
    let latest = files.iter().map(|&(run, _)| run).max();
    let is_rotated = |name: &str| name.ends_with(|last: char| last.is_ascii_digit());
    let rotated = files.into_iter().filter(|&(run, name)| Some(run) == latest && is_rotated(name));
    let mut names: Vec<String> = rotated.map(|(_, name)| name.to_owned()).collect();
    names.sort();
    names.dedup();
    names
}

/// Rewrites a runtime's records, `TIME STREAM TAG TEXT`, as a kubelet gives them. The tag `P` marks a part of a line.
fn as_a_kubelet_gives(file: impl Read, to: &mut dyn Write) -> io::Result<()> {
    let (mut file, mut record, mut is_new_line) = (BufReader::new(file), Vec::new(), true);
    while (&mut file).take(LONGEST_RECORD).read_until(b'\n', &mut record)? > 0 {
        let mut fields = record.splitn(4, |&byte| byte == b' ');
        let (Some(stamp), Some(tag), Some(text)) = (fields.next(), fields.nth(1), fields.next()) else {
            return Err(io::Error::other("its format is unknown"));
        };
        if is_new_line {
            to.write_all(stamp)?;
            to.write_all(b" ")?;
        }
        is_new_line = !tag.starts_with(b"P");
        to.write_all(if is_new_line { text } else { text.strip_suffix(b"\n").unwrap_or(text) })?;
        record.clear();
    }
    Ok(())
}

pub struct RotatedLogs {
    client: kube::Client,
    node: String,
    folder: String,
}

impl RotatedLogs {
    pub fn of(client: kube::Client, pod: &Pod) -> RotatedLogs {
        let folder = format!("logs/pods/{}_{}_{}/{}/", pod.key.namespace, pod.key.name, pod.uid, pod.container);
        RotatedLogs { client, node: pod.node.clone().unwrap_or_default(), folder }
    }

    fn request(&self, path: &str) -> ApiResult<http::Request<Vec<u8>>> {
        let request = http::Request::get(format!("/api/v1/nodes/{}/proxy/{path}", self.node));
        request.body(Vec::new()).map_err(|error| ApiError::new(400, error))
    }

    async fn text(&self, path: &str) -> ApiResult<String> {
        let answer = timeout(TIMEOUT, self.client.request_text(self.request(path)?)).await;
        Ok(answer.map_err(|_| ApiError::no_answer())??)
    }

    async fn stream(&self, name: &str) -> ApiResult<Chunks> {
        let request = self.request(&format!("{}{name}", self.folder))?;
        let answer = timeout(TIMEOUT, self.client.request_stream(request)).await;
        Ok(into_chunks(answer.map_err(|_| ApiError::no_answer())??))
    }

    pub async fn list(&self) -> ApiResult<Vec<String>> {
        Ok(names_in(&self.text(&self.folder).await?))
    }

    /// Whether the kubelet keeps no more rotated files than so many, and so may have removed older ones.
    pub async fn is_most(&self, files: usize) -> bool {
        let config = self.text("configz").await.ok().and_then(|text| text.parse::<serde_json::Value>().ok());
        let most = config.and_then(|config| config["kubeletconfig"]["containerLogMaxFiles"].as_u64());
        files as u64 + 1 >= most.unwrap_or(USUAL_FILES)
    }

    /// Returns a file's lines, each after its time.
    pub async fn open(&self, name: &str) -> ApiResult<Chunks> {
        match self.stream(name).await {
            Err(ApiError { code: 404, .. }) => {
                let zipped = self.stream(&format!("{name}.gz")).await?;
                Ok(produce_blocking(|to| as_a_kubelet_gives(GzDecoder::new(blocking_reader(zipped)), to)))
            }
            plain => plain.map(|plain| produce_blocking(|to| as_a_kubelet_gives(blocking_reader(plain), to))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rotated_file_of_the_latest_run_is_named_once_even_while_it_is_compressed() {
        let files = "0.log.20260101-1 1.log 1.log.20260101-3 1.log.20260101-2.gz 1.log.20260101-2 1.log.20260101-3.tmp";
        let page: String = files.split(' ').map(|name| format!("<a href=\"{name}\">{name}</a>\n")).collect();
        assert_eq!(names_in(&page), ["1.log.20260101-2", "1.log.20260101-3"]);
    }

    #[test]
    fn the_parts_of_a_long_line_are_joined() {
        let mut given = Vec::new();
        as_a_kubelet_gives(&b"t1 stdout P a b\nt2 stdout F c\nt3 stderr F \nt4 stdout P end\n"[..], &mut given)
            .unwrap();
        assert_eq!(given, b"t1 a bc\nt3 \nt4 end");
    }
}
