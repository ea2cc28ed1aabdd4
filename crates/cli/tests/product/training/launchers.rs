//! A program with loader workers saves, gets one signal and resumes, whatever has started it.

use super::{environment, evict, number_after, site};
use crate::site::{assert_says, eventually};

fn survives_eviction(flags: &str, command: &str, ranks: u32) {
    let site = site();
    let id = site.submit(
        &format!("--queue shared --grace 4m {flags}"),
        &command.replace("PREFIX", environment().to_str().unwrap()),
    );
    eventually("training to begin", || {
        assert!(site.status(&id)["ended_at"].is_null(), "{}", site.logs(&id));
        site.path("ready").exists().then_some(())
    });
    evict(&site, || {});
    site.await_state(&id, "succeeded");
    let log = site.logs(&id);
    assert_eq!(site.outcomes(&id), ["preempted", "succeeded"], "{log}");
    assert_eq!(number_after(&log, "saved a checkpoint at step "), number_after(&log, "resumed at step "));
    (0..ranks).for_each(|rank| assert_says(&log, &[&format!("rank {rank} had 1 signal")]));
}

macro_rules! launchers {
    ($($name:ident: $flags:literal, $command:literal, $ranks:literal;)*) => {$(
        #[test]
        #[ignore = "needs PyTorch"]
        fn $name() {
            survives_eviction($flags, $command, $ranks);
        }
    )*};
}

launchers! {
    pytorch_under_micromamba_and_tee: "", "micromamba run -p PREFIX python saver.py 2>&1 | tee log", 1;
    pytorch_under_conda: "", "conda run -p PREFIX python saver.py", 1;
    pytorch_under_uv: "", "exec uv run --no-project --offline python saver.py", 1;
    pytorch_under_torchrun: "", "exec torchrun --nproc-per-node 2 saver.py", 2;
    pytorch_under_torchrun_in_a_gang: "--workers 2", "torchrun saver.py", 2;
    pytorch_under_accelerate: "", "accelerate launch --cpu saver.py", 1;
    pytorch_under_its_own_spawn: "", "python saver.py --spawn", 2;
}
