//! What placement `defrag` keeps usable, beside `pack`. Each story first shows it some jobs, which then end.

use crate::lab::{LONG, Lab, Run};

/// With no `placement`, and with `pack`.
fn both(nodes: &str, seen: &[&str], running: &[&str]) -> [Run; 2] {
    ["", "placement: pack"].map(|placement| {
        let mut lab = Lab::of(&format!("nodes: [{nodes}]\nallocations: [{{name: main, queues: [], {placement}}}]"));
        for (n, keys) in seen.iter().enumerate() {
            lab = lab.jobs(&format!("seen{n}-"), 10, (0, 2), 1, keys);
        }
        for (n, keys) in running.iter().enumerate() {
            lab = lab.job(&format!("j{n}"), 1000, LONG, keys);
        }
        let mut run = lab.run_to(500);
        run.restart();
        run.to(1001);
        run
    })
}

#[test]
fn it_leaves_slivers_that_the_usual_fractions_fit() {
    let running = ["gpus: 0.5", "gpus: 0.6", "gpus: 0.25", "gpus: 0.4", "gpus: 0.25"];
    let runs = both("{name: n1, gpus: 2}", &["gpus: 0.4", "gpus: 0.25"], &running);
    assert_eq!(runs.map(|mut run| run.state("j4")), ["running", "pending"]);
}

#[test]
fn it_keeps_cpu_and_memory_beside_free_gpus() {
    for (key, few, many) in [("cpus", "16", "64"), ("memory", "16Gi", "64Gi")] {
        let nodes = format!("{{name: lean, gpus: 2, {key}: {few}}}, {{name: rich, gpus: 4, {key}: {many}}}");
        let (typical, plain) = (format!("gpus: 1, {key}: {}", few.replace("16", "8")), format!("{key}: {few}"));
        assert_eq!(both(&nodes, &[&typical], &[&plain]).map(|mut run| run.node("j0")), ["rich", "lean"], "{key}");
    }
}

#[test]
fn it_spares_a_model_that_others_insist_on() {
    let nodes = "{name: rare, gpus: 2, gpu_model: h100}, {name: common, gpus: 8, gpu_model: t4}";
    let runs = both(nodes, &["gpus: 1, gpu_model: h100", "gpus: 1"], &["gpus: 1"]);
    assert_eq!(runs.map(|mut run| run.node("j0")), ["common", "rare"]);
}

#[test]
fn it_keeps_room_in_the_sizes_that_big_jobs_need() {
    let runs = both("{name: four, gpus: 4}, {name: six, gpus: 6}", &["gpus: 4"], &["gpus: 1", "gpus: 4", "gpus: 4"]);
    assert_eq!(runs.map(|mut run| run.state("j2")), ["running", "pending"]);
}
