//! A stated size is kept as nodes come and go.

use allot_api::cluster::ClusterFile;
use allot_core::layout::Layout;
use allot_core::units::WHOLE;

use crate::lab::{Lab, Run};

const QUEUES: &str = "queues: [{name: a, size: {gpus: 8}}, {name: b, size: {gpus: 4}}, {name: pinned, nodes: [n3]}]";

fn gpus<const N: usize>(run: &Run, names: [&str; N]) -> [u64; N] {
    let layout = run.0.scheduler().cell().layout();
    names.map(|name| layout.queue_size(layout.queues().find(|(_, queue)| queue.name == name).unwrap().0).gpu / WHOLE)
}

fn set_gpus(run: &mut Run, nodes: &[(&str, u32)]) {
    let nodes = Vec::from_iter(nodes.iter().map(|(name, gpus)| format!("{{name: {name}, gpus: {gpus}}}")));
    run.apply(&format!("nodes: [{}]", nodes.join(", ")), false, false).unwrap();
}

#[test]
fn a_shortfall_is_shared_in_proportion_and_made_good() {
    let mut run = Lab::with("n1:8 n2:8 n3:8", QUEUES).run();
    let names = ["a", "b", "pinned", "default"];
    for (nodes, expected) in [
        (&[("n1", 4)][..], [8, 4, 8, 0]),
        (&[("n1", 1), ("n2", 5)], [4, 2, 8, 0]),
        (&[("n3", 2), ("n4", 3)], [6, 3, 2, 0]),
        (&[("n1", 8), ("n2", 8)], [8, 4, 2, 7]),
    ] {
        set_gpus(&mut run, nodes);
        run.restart();
        assert_eq!(gpus(&run, names), expected, "{nodes:?}");
    }
}

#[test]
fn what_an_administrator_takes_from_a_queue_is_not_made_good() {
    let mut run = Lab::with("n1:8 n2:8 n3:8", QUEUES).run();
    run.apply("allocations: [{name: main, queues: [{name: b, size: {gpus: 7}, from: a}]}]", false, false).unwrap();
    set_gpus(&mut run, &[("n4", 8)]);
    assert_eq!(gpus(&run, ["a", "b", "default"]), [5, 7, 12]);
}

#[test]
fn an_allocation_is_made_whole_from_free_nodes() {
    let mut run =
        Lab::of("nodes: [{name: n1, gpus: 8}]\nallocations: [{name: main, size: {gpus: 8}, queues: []}]\n").run();
    set_gpus(&mut run, &[("n1", 2)]);
    assert_eq!(gpus(&run, ["default"]), [2]);
    set_gpus(&mut run, &[("n2", 8)]);
    assert_eq!(gpus(&run, ["default"]), [8]);
}

#[test]
fn the_sizes_that_format_1_lost_are_recalled_from_a_divided_node_or_from_the_file() {
    let run = Lab::with("n1:8 n2:8 n3:8", QUEUES).run();
    let mut old = Layout::clone(run.0.scheduler().cell().layout());
    old.queues.iter_mut().for_each(|queue| queue.size = None);
    let sizes = |file: &str| {
        let spec = allot_api::parse::yaml::<ClusterFile>(file, "file").unwrap().spec().unwrap();
        let layout = old.with_sizes_recalled(Some(&spec));
        Vec::from_iter(layout.queues().filter_map(|(_, it)| Some(format!("{} {}", it.name, it.size.as_ref()?))))
    };
    assert_eq!(sizes("allocations: [{name: main, queues: [{name: a, size: {gpus: 6}}]}]"), ["b 4 GPUs"]);
    assert_eq!(sizes(&format!("allocations: [{{name: main, {QUEUES}}}]")), ["a 8 GPUs", "b 4 GPUs"]);
}

#[test]
fn queues_that_shared_a_node_get_whole_ones_back() {
    let mut run = Lab::with("n1:8 n2:8", "queues: [{name: a, size: {gpus: 8}}, {name: b, size: {gpus: 8}}]").run();
    set_gpus(&mut run, &[("n1", 0)]);
    assert_eq!(gpus(&run, ["a", "b"]), [4, 4]);
    set_gpus(&mut run, &[("n3", 8)]);
    let holders = |node: &allot_core::layout::Node| node.slices.iter().filter(|it| !it.part.gpus.is_empty()).count();
    assert_eq!(Vec::from_iter(run.layout().nodes.iter().map(holders)), [0, 1, 1]);
}
