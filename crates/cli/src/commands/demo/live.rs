//! The demo that keeps a cluster busy: teams whose work comes in waves, so that they lend, borrow and reclaim.

use std::time::Duration;

use allot_api::query::JobFilter;
use anyhow::Result;

use super::Stage;
use crate::output;

pub const CLUSTER: &str = include_str!("live.yaml");
pub const WORKER: &str = include_str!("live.sh");

const TURN: Duration = Duration::from_secs(1);
/// So many come at once, so that there is something to see from the start.
const OPENING: usize = 26;
const LONGEST_LINE: usize = 4;
/// Each team in turn rests for so many turns.
const REST: usize = 90;
const TEAMS: [&str; 3] = ["speech", "vision", "language"];

/// A name, a team, whether it goes to the shared queue, its workers, the GPUs of each, and about how many seconds.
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
    for (turn, &(name, team, is_shared, workers, gpus, usual)) in WORK.iter().cycle().enumerate() {
        if turn >= OPENING {
            tokio::time::sleep(TURN).await;
        }
        let queue = if is_shared { "shared" } else { team };
        let line = JobFilter { state: Some("pending".into()), queue: Some(queue.into()), ..JobFilter::default() };
        if team == TEAMS[turn / REST % TEAMS.len()] || stage.client.jobs(&line, None).await?.len() >= LONGEST_LINE {
            continue;
        }
        let (seconds, limit, cpus, memory) = (usual * (80 + turn * 7 % 41) / 100, 2 * usual, 4 * gpus, 32 * gpus);
        let job = format!(
            "{{name: {name}, workspace: {team}, queue: {queue}, workers: {workers}, gpus: {gpus}, cpus: {cpus}, \
              memory: {memory}Gi, time_limit: {limit}s, command: [sh, worker.sh, '{seconds}']}}"
        );
        stage.submit(&job).await?;
    }
    Ok(())
}
