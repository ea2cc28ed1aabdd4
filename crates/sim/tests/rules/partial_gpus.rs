//! MIG instances and time-sliced replicas, in placements, limits and bills.

use allot_core::usage::{Journal, Ownership};
use allot_core::{AllocationId, Time};

use crate::lab::{LONG, Lab};

const NODES: &str = "nodes: [{name: mig, gpus: 14, gpu_model: a100-1g.5gb}, {name: sliced, gpus: 4, gpu_model: t4-shared4}, \
    {name: whole, gpus: 2, gpu_model: a100}]\n";

#[test]
fn they_go_only_to_jobs_that_ask_and_count_for_their_part() {
    let lab = Lab::of(&format!(
        "{NODES}allocations: [{{name: main, queues: [], limits: {{each_user: {{running_gpus: 1}}}}}}]"
    ));
    let lab = lab.jobs("slice", 8, (0, 0), LONG, "gpus: 1, gpu_model: 1g.5gb, user: ann").job(
        "plain",
        0,
        LONG,
        "gpus: 1, user: bob",
    );
    let lab =
        lab.job("named", 0, LONG, "gpus: 1, gpu_model: a100, user: cy").job("third", 0, LONG, "gpus: 1, user: di");
    let mut run = lab.job("replicas", 0, LONG, "gpus: 4, gpu_model: t4-shared, user: ed").run_to(10);
    assert_eq!(
        ["plain", "named", "slice6", "replicas"].map(|name| run.node(name)),
        ["whole", "whole", "mig", "sliced"]
    );
    assert_eq!([run.code("slice7"), run.code("third")], ["limit_reached", "queue_full"]);

    assert_eq!(run.layout()[AllocationId(0)].terms[0].size.gpu, 5000);
    let id = run.id("replicas");
    let mut journal = Journal::default();
    journal.see_job(run.layout(), &Ownership::default(), &run.0.scheduler().cell()[id], (Time(0), Time(10)));
    assert_eq!(journal.accounts.values().map(|used| used.gpu).sum::<u128>(), 1000 * 10);
}

#[test]
fn a_size_is_of_whole_gpus_and_a_queue_with_only_parts_gives_them_to_any_job() {
    let queues =
        "[{name: big, size: {gpus: 2}}, {name: small, size: {gpus: 7, gpu_model: 1g.5gb}, workspaces: default}]";
    let lab = Lab::of(&format!("{NODES}allocations: [{{name: main, queues: {queues}}}]"));
    let mut run = lab.job("plain", 0, 10, "gpus: 1, queue: small").run();
    assert!(
        run.capacity("big").starts_with("whole[0, 1]") && run.capacity("small").starts_with("mig[0, 1, 2, 3, 4, 5, 6]")
    );
    assert_eq!(run.node("plain"), "mig");
}

#[test]
fn a_waiting_job_follows_its_gpus_when_they_become_replicas() {
    let lab = Lab::of("nodes: [{name: n, gpus: 1, gpu_model: t4}]\n").job("first", 0, 100, "gpus: 1");
    let lab = lab.event(10, "apply: {nodes: [{name: n, gpus: 4, gpu_model: t4-shared4}]}");
    assert_eq!(lab.job("second", 1, 100, "gpus: 1").run().start("second"), 10);
}
