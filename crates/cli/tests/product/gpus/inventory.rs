//! What is found on a machine, and which of it a job gets.

use serde_json::json;

use super::{a100s, hold, node, node_name, site_with};
use crate::site::{assert_says, each};

#[test]
fn a_display_card_is_skipped_and_an_administrator_hides_any_gpu() {
    for display in ["4096 9 63 -1 0 NVIDIA DGX Display", "2048 9 63 -1 0 NVIDIA T400"] {
        let site = site_with(&format!("81920 7 63 -1 0 NVIDIA A100-SXM4-80GB\n{display}\n{}", a100s(2)));
        assert_eq!(json!([node(&site)["gpus"], node(&site)["gpu_model"]]), json!([3.0, "a100"]));
        assert_eq!(site.allot("run --gpus 3 -- printenv ALLOT_GPUS"), "0,2,3\n");
        site.write("hide.yaml", "local: {hide_gpus: [1, GPU-41]}");
        site.allot("apply -f hide.yaml");
        assert_eq!(site.allot("run --gpus 2 -- printenv ALLOT_GPUS"), "0,3\n");
        assert_says(&site.refusal("submit --gpus 3 -- true"), &["has 2 GPUs"]);
        site.write("hide.yaml", "local: {hide_gpus: 4}");
        assert_says(&site.refusal("apply -f hide.yaml"), &["`4`", "no GPU here"]);
        site.write("hide.yaml", "local: {hide_gpus: []}");
        site.allot("apply -f hide.yaml");
        assert_eq!(site.allot("run --gpus 4 -- printenv ALLOT_GPUS"), "0,1,2,3\n");
    }
}

#[test]
fn a_machine_has_several_models_and_hands_out_mig_instances_only_by_profile() {
    let site = site_with(&format!(
        "24576 7 63 -1 0 NVIDIA GeForce RTX 4090\n81920 8 63 -1 3 NVIDIA A100-SXM4-80GB\n{}",
        a100s(2)
    ));
    assert_eq!(node(&site)["gpu_model"], "a100,a100-1g.10gb,a100-3g.40gb,rtx4090");
    let run = |flags: &str| site.allot(&format!("run {flags} -- sh -c 'echo $ALLOT_GPUS $CUDA_VISIBLE_DEVICES'"));
    assert!(run("--gpus 2").starts_with("2,3 "));
    assert!(run("--gpus 1 --gpu-model rtx4090").starts_with("0 "));
    assert_eq!(run("--gpus 1 --gpu-model 3g.40gb"), "4 MIG-8-1\n");
    assert_eq!(run("--gpus 2 --gpu-model a100-1g.10gb"), "5,6 MIG-8-2,MIG-8-3\n");
    assert_says(&site.refusal("submit --gpus 3 --gpu-model a100 -- true"), &["has 2 GPUs"]);
    assert_says(&site.refusal("submit --gpus 4 -- true"), &["has 3 GPUs", "a100-1g.10gb"]);
    site.allot("queue create big --gpus 2 --gpu-model a100 --workspaces default");
    assert_eq!(hold(&site, "--queue big --gpus 2").1, "[2,3]");
    hold(&site, "--gpus 1");
    assert_eq!(site.status(&site.submit("--gpus 1", "true"))["reason"]["code"], "queue_full");
}

#[test]
fn a_gpu_keeps_its_number_and_its_quarantine_when_one_before_it_goes() {
    let mut site = site_with(&a100s(3));
    site.allot(&format!("node quarantine {} --gpu 1", node_name(&site)));
    site.crash();
    site.write("gpus", a100s(3).split_once('\n').unwrap().1);
    site.start();
    assert_eq!(each(&node(&site)["devices"], "uuid"), ["null", "GPU-40", "GPU-43"]);
    assert_eq!((&node(&site)["gpus"], hold(&site, "--gpus 1").1.as_str()), (&json!(2.0), "[2]"));
}

#[test]
fn a_worker_gets_the_best_linked_gpus_and_single_ones_keep_pairs_whole() {
    let line = |(minor, (cpu, peer))| format!("81920 {minor} {cpu} {peer} 0 NVIDIA A100 80GB PCIe\n");
    let wiring = [(62, 3), (63, -1), (62, -1), (63, 0), (63, 5), (62, 4), (61, -1), (62, -1)];
    let site = site_with(&(0..).zip(wiring).map(line).collect::<String>());
    let taken = ["--gpus 1", "--gpus 2", "--gpus 2", "--gpus 2"].map(|flags| hold(&site, flags).1);
    let mut linked = [&taken[1], &taken[2]];
    linked.sort();
    assert_eq!([&taken[0], linked[0], linked[1], &taken[3]], ["[6]", "[0,3]", "[4,5]", "[2,7]"]);
}

#[test]
fn a_worker_stays_near_its_gpu_until_those_cpus_are_all_busy() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let first = (0..).find(|&cpu| allowed.is_set(cpu)).unwrap();
    let site = site_with(&format!("81920 0 {} -1 0 NVIDIA A100-SXM4-80GB\n", first.min(63)));
    let all = allowed.count();
    assert_eq!(site.allot(&format!("run --gpus 1 --cpus {} -- env -i nproc", all.min(2))), format!("{all}\n"));
    let near = if first < 64 { 1 } else { all };
    let crowd =
        format!("env -i nproc; until [ $(env -i nproc) = {all} ]; do :; done & while kill -0 $! 2>&-; do :; done");
    assert_eq!(site.allot(&format!("run --gpus 1 --time-limit 90s -- bash -c '{crowd}'")), format!("{near}\n"));
}
