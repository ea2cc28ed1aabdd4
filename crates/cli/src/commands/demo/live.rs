//! The demo that keeps a cluster busy: teams whose work comes in waves, so that they lend, borrow and reclaim.

use std::time::Duration;

use allot_api::query::JobFilter;
use anyhow::Result;

use super::Stage;
use crate::output;

pub const CLUSTER: &str = include_str!("live.yaml");
pub const WORKER: &str = include_str!("live.sh");

const TICK: Duration = Duration::from_secs(1);
/// This many jobs are submitted at once, so that there is something to see from the start.
const INITIAL_JOBS: usize = 26;
const MAX_PENDING: usize = 4;
/// The teams take turns to be idle, each for this many ticks.
const IDLE_TICKS: usize = 90;
const TEAMS: [&str; 3] = ["speech", "vision", "language"];

/// The jobs to submit: name, team, whether it uses the shared queue, workers, GPUs per worker, and typical seconds.
const WORK: [(&str, &str, bool, u32, u32, usize); 11] = [
    ("pretrain", "language", false, 4, 8, 120),
    ("vit-finetune", "vision", false, 1, 4, 50),
    ("asr-train", "speech", false, 2, 8, 80),
    ("lr-sweep", "vision", true, 1, 2, 60),
    ("eval", "language", false, 1, 1, 20),
    ("diffusion", "vision", false, 2, 8, 90),
    ("tts-finetune", "speech", false, 1, 4, 45),
    ("ablation", "language", true, 1, 8, 70),
    ("detector", "vision", false, 1, 2, 35),
    ("reward-model", "language", false, 1, 8, 55),
    ("transcribe", "speech", true, 1, 4, 40),
];

/// Returns only if the server fails.
pub async fn keep_busy(stage: &Stage<'_>) -> Result<()> {
    output::line("Three teams keep its 24 pretend nodes busy until you press Ctrl-C.")?;
    for (tick, &(name, team, is_shared, workers, gpus, typical_seconds)) in WORK.iter().cycle().enumerate() {
        if tick >= INITIAL_JOBS {
            tokio::time::sleep(TICK).await;
        }
        let queue = if is_shared { "shared" } else { team };
        let pending = JobFilter { state: Some("pending".into()), queue: Some(queue.into()), ..JobFilter::default() };
        if team == TEAMS[tick / IDLE_TICKS % TEAMS.len()]
            || stage.client.jobs(&pending, None).await?.len() >= MAX_PENDING
        {
            continue;
        }
        let seconds = typical_seconds * (80 + tick * 7 % 41) / 100;
        let limit = 2 * typical_seconds;
        let cpus = 4 * gpus;
        let memory = 32 * gpus;
        let job = format!(
            "{{name: {name}, workspace: {team}, queue: {queue}, workers: {workers}, gpus: {gpus}, cpus: {cpus}, \
              memory: {memory}Gi, time_limit: {limit}s, command: [sh, worker.sh, '{seconds}']}}"
        );
        stage.submit(&job).await?;
    }
    Ok(())
}
