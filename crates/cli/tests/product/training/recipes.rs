//! The programs in `examples/pytorch`, through an eviction, a cancellation and time limits.

use std::time::Instant;

use super::{evict, number_after, site};
use crate::examples::EXAMPLES;
use crate::site::{Site, eventually};

/// The logs of those of a job's attempts that came as far as training.
fn trainings(site: &Site, id: &str) -> Vec<String> {
    let logs = (1..=site.outcomes(id).len()).map(|attempt| site.allot(&format!("logs {id} --attempt {attempt}")));
    logs.filter(|log| log.contains(" loss")).collect()
}

/// The step of its last progress line, of which there is one in ten steps.
fn progress(log: &str) -> f64 {
    number_after(log.rsplit_once(" loss").unwrap().0, "step ")
}

/// Returns the site, whose `steps` file says how far it has trained, and the last attempt's log.
fn resumes_where_it_stopped(flags: &str, command: &str) -> (Site, String) {
    let site = site();
    let command = format!("{command} @steps");
    let await_trainings = |id: &str, times: usize| {
        eventually("training to be under way", || {
            assert!(site.status(id)["ended_at"].is_null(), "{}", site.logs(id));
            (trainings(&site, id).len() >= times).then_some(())
        })
    };
    site.write("steps", "--steps=1000000");
    let began = Instant::now();
    let first = site.submit(&format!("--queue shared --grace 4m {flags}"), &command);
    await_trainings(&first, 1);
    // A limit must leave time to start, however busy the machine is.
    let limit = 2 * began.elapsed().as_secs() + 5;
    evict(&site, || {});
    await_trainings(&first, 2);
    site.allot(&format!("cancel {first}"));
    site.await_state(&first, "cancelled");

    let second = site.submit(&format!("--time-limit {limit}s --on-time-limit requeue --grace 4m {flags}"), &command);
    await_trainings(&second, 1);
    // It waits for the room, and so keeps the job from starting again before its end is set.
    let next = site.submit("--cpus 4", "until [ -e set ]; do sleep 0.02; done");
    site.await_state(&next, "running");
    site.write("steps", &format!("--steps={}", progress(trainings(&site, &second).last().unwrap()) + 25.0));
    // The last attempt must not be stopped, even if the machine has slowed down.
    site.allot(&format!("update {second} --time-limit 1h"));
    site.write("set", "");
    site.await_state(&second, "succeeded");
    assert_eq!(site.outcomes(&first), ["preempted", "cancelled"]);
    assert_eq!(site.outcomes(&second)[0], "timed_out");

    let mut logs = [trainings(&site, &first), trainings(&site, &second)].concat();
    assert!(logs.len() >= 4, "{logs:?}");
    for [stopped, resumed] in logs.array_windows() {
        let step = number_after(resumed, "resumed at step ");
        if stopped.contains("saved a checkpoint") {
            assert_eq!(step, number_after(stopped, "saved a checkpoint at step "), "{stopped}{resumed}");
        }
        // Hugging Face's Trainer may save just before the step that it ends with.
        assert!((-1.0..=10.0).contains(&(step - progress(stopped))), "{stopped}{resumed}");
    }
    (site, logs.pop().unwrap())
}

#[test]
#[ignore = "needs PyTorch"]
fn pytorch_ends_with_the_weights_of_an_undisturbed_run() {
    let (site, log) = resumes_where_it_stopped("", "python train.py");
    let undisturbed = site.allot("run -- python train.py @steps --out other");
    assert_eq!(number_after(&log, "weight sum "), number_after(&undisturbed, "weight sum "));
}

#[test]
#[ignore = "needs PyTorch"]
fn pytorch_in_the_examples_gang_is_evicted_and_resubmitted() {
    let site = site();
    let id = site.allot(&format!("submit -f {EXAMPLES}/pytorch/job.yaml -- torchrun train.py --steps 1000000"));
    let id = id.trim();
    site.await_log(id, "step 10 ");
    evict(&site, || _ = site.allot(&format!("cancel {id}")));
    let copy = site.allot(&format!("resubmit {id}"));
    site.await_log(copy.trim(), "[1] resumed at step");
    let saved = number_after(&site.logs(id), "saved a checkpoint at step ");
    assert_eq!(saved, number_after(&site.logs(copy.trim()), "[1] resumed at step "));
}

#[test]
#[ignore = "needs PyTorch"]
fn pytorch_lightning_resumes_where_it_stopped() {
    resumes_where_it_stopped("--workers 2", "python train_lightning.py");
}

#[test]
#[ignore = "needs PyTorch"]
fn pytorch_hf_trainer_resumes_where_it_stopped() {
    resumes_where_it_stopped("", "python train_hf.py");
}

#[test]
fn the_guides_recipes_are_lines_of_the_examples() {
    let read = |path: &str| std::fs::read_to_string(format!("{EXAMPLES}/{path}")).unwrap();
    let guide = read("../docs/guides/researchers.md");
    let recipes = Vec::from_iter(guide.split("```python\n").skip(1).map(|rest| rest.split_once("```").unwrap().0));
    assert_eq!(recipes.len(), 3);
    for (recipe, name) in recipes.iter().zip(["train.py", "train_lightning.py", "train_hf.py"]) {
        let example = read(&format!("pytorch/{name}"));
        for line in recipe.lines().map(str::trim).filter(|line| *line != "...") {
            assert!(example.lines().any(|theirs| theirs.trim() == line), "`{line}` is not in {name}");
        }
    }
}
