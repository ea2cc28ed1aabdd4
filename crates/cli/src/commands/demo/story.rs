//! The demo that is told step by step.

use allot_api::node::NodeStatus;
use allot_api::query::JobFilter;
use allot_api::status::JobStatus;
use allot_core::job::State;
use anyhow::{Result, bail, ensure};
use reqwest::Method;

use super::Stage;
use crate::client::RETRY_PAUSE;
use crate::commands::jobs::state_line;
use crate::output;

pub const CLUSTER: &str = include_str!("story.yaml");
pub const WORKER: &str = include_str!("story.sh");

pub struct Story<'a> {
    pub stage: &'a Stage<'a>,
    pub pause: std::time::Duration,
}

impl Story<'_> {
    pub async fn tell(&self) -> Result<()> {
        self.step("Two teams share four pretend nodes. Each has a queue with two of them.").await?;
        self.map().await?;

        self.step("Team vision fills its own queue.").await?;
        let own =
            [self.submit("vit", "vision", "vision", 1).await?, self.submit("resnet", "vision", "vision", 1).await?];
        self.map().await?;

        self.step("Borrowing. Team speech is idle, so vision sends one more job to the shared queue.").await?;
        let sweep = self.submit("sweep", "vision", "shared", 1).await?;
        self.await_log(&sweep, 1, 0, "step 3").await?;
        self.map().await?;

        self.step("Reclaim. Speech wants both its nodes, for a gang of two workers that start together or not at all.")
            .await?;
        let gang = self.submit("asr", "speech", "speech", 2).await?;
        self.indented(&state_line(&gang))?;

        self.step("Checkpoint. The borrower gets SIGTERM, saves its work, and goes back in line.").await?;
        self.show_log(&sweep, 1, 0, "checkpoint").await?;
        self.until(&gang, State::Running).await?;
        self.indented(&state_line(&self.stage.client.status(&sweep.facts.id).await?))?;

        self.step("The gang runs, and its workers find each other.").await?;
        self.show_log(&gang, 1, 0, "met").await?;
        self.show_log(&gang, 1, 1, "met").await?;
        self.map().await?;

        self.step("Resume. The gang ends, and the borrower goes on from its checkpoint.").await?;
        self.finish(&gang).await?;
        self.show_log(&sweep, 2, 0, "resumed").await?;
        self.map().await?;

        self.step("Everything finishes, and nothing was lost.").await?;
        for job in own.iter().chain([&sweep]) {
            self.finish(job).await?;
        }
        let row = |job: JobStatus| {
            let attempts: Vec<String> =
                job.attempts.iter().map(|attempt| output::text(&attempt.facts.outcome)).collect();
            [
                job.facts.id,
                job.facts.name,
                job.facts.workspace,
                output::text(&job.facts.queue),
                job.facts.state,
                attempts.join(", then "),
            ]
        };
        let jobs = self.stage.client.jobs(&JobFilter::default(), None).await?;
        output::table(["ID", "NAME", "WORKSPACE", "QUEUE", "STATE", "ATTEMPTS"], jobs.into_iter().map(row))
    }

    async fn step(&self, story: &str) -> Result<()> {
        tokio::time::sleep(self.pause).await;
        let (bold, plain) = if output::has_colour() { ("\x1b[1m", "\x1b[0m") } else { ("", "") };
        output::bytes(format!("\n{bold}{story}{plain}\n").as_bytes())
    }

    fn indented(&self, text: &str) -> Result<()> {
        output::line(&format!("  {text}"))
    }

    async fn submit(&self, name: &str, workspace: &str, queue: &str, workers: u32) -> Result<JobStatus> {
        let gang = if workers > 1 { format!(" --workers {workers}") } else { String::new() };
        self.indented(&format!(
            "$ allot submit --name {name} --workspace {workspace} --queue {queue}{gang} --gpus 8 -- sh worker.sh {name}"
        ))?;
        let job = format!(
            "{{name: {name}, workspace: {workspace}, queue: {queue}, workers: {workers}, gpus: 8, command: [sh, worker.sh, {name}]}}"
        );
        self.stage.submit(&job).await
    }

    async fn until(&self, job: &JobStatus, state: State) -> Result<()> {
        let mut job = self.stage.client.status(&job.facts.id).await?;
        while !job.facts.is(state) {
            ensure!(!job.facts.has_ended(), "{}", state_line(&job));
            job = self.stage.client.wait(&job.facts.id, Some(job.revision), None).await?;
        }
        Ok(())
    }

    async fn finish(&self, job: &JobStatus) -> Result<()> {
        std::fs::write(format!("{}/{}.finish", self.stage.workdir, job.facts.name), "")?;
        self.until(job, State::Succeeded).await
    }

    /// Waits for a worker to write a line that contains `word`, and returns that line.
    async fn await_log(&self, job: &JobStatus, attempt: usize, worker: u32, word: &str) -> Result<String> {
        loop {
            let job = self.stage.client.status(&job.facts.id).await?;
            if job.attempts.len() >= attempt {
                let query = [("attempt", attempt), ("worker", worker as usize)];
                let log = self
                    .stage
                    .client
                    .send(Method::GET, &["jobs", &job.facts.id, "logs"], |r| r.query(&query))
                    .await?
                    .text()
                    .await?;
                if let Some(line) = log.lines().find(|line| line.contains(word)) {
                    return Ok(line.to_owned());
                }
            }
            if job.facts.has_ended() {
                bail!("{}", state_line(&job));
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    async fn show_log(&self, job: &JobStatus, attempt: usize, worker: u32, word: &str) -> Result<()> {
        self.indented(&format!("{} | {}", job.facts.name, self.await_log(job, attempt, worker, word).await?))
    }

    async fn map(&self) -> Result<()> {
        for node in self.stage.client.get::<Vec<NodeStatus>>(&["nodes"]).await? {
            let owner = output::text(&node.slices.first().and_then(|slice| slice.queue.as_ref()));
            let (mark, colour, about) = match node.jobs.first() {
                None => ('.', "2", "idle".to_owned()),
                Some(id) => match self.stage.client.status(id).await?.facts {
                    job if job.workspace == owner => ('#', "32", format!("{} of {}", job.name, job.workspace)),
                    job => ('+', "33", format!("{} of {}, borrowing", job.name, job.workspace)),
                },
            };
            let gpus = mark.to_string().repeat(node.size.gpus as usize);
            let gpus = if output::has_colour() { format!("\x1b[{colour}m{gpus}\x1b[0m") } else { gpus };
            output::bytes(format!("  {}  {owner}  [{gpus}]  {about}\n", node.name).as_bytes())?;
        }
        Ok(())
    }
}
