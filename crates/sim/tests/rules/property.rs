//! Random clusters, jobs and events, under the invariants. Set `ALLOT_TEST_SEEDS=FIRST..END` to try other seeds.

use allot_core::Priority;
use allot_core::policy::order::ORDERS;
use rand::RngExt;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::lab::{Lab, Run};

/// Everything that an event breaks is mended at this time, and then every feasible job must finish.
pub const CALM: u64 = 3000;

/// Always tried, since each reaches a state that few others do.
const RARE_SEEDS: [u64; 1] = [2360];

pub struct Dice(ChaCha8Rng);

impl Dice {
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0.random_range(0..bound)
    }

    pub fn one_in(&mut self, chances: u64) -> bool {
        self.below(chances) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    /// `key: value, ` once in so many chances.
    pub fn maybe(&mut self, chances: u64, key: &str, choices: &[&str]) -> String {
        if self.one_in(chances) { format!("{key}: {}, ", self.pick(choices)) } else { String::new() }
    }
}

struct Cluster {
    text: String,
    nodes: u64,
    gpus: u64,
    has_queues: bool,
}

/// Orders, limits and borrowing, for an allocation or a queue.
fn settings(dice: &mut Dice, rarity: u64) -> String {
    let limits = ["{each_user: {running_gpus: 4}}", "{each_workspace: {running_gpus: 8, waiting_jobs: 15}}"];
    // `fair` has the most state, so it is drawn twice as often.
    let mut orders: Vec<&str> = ORDERS.iter().map(|&(name, _)| name).collect();
    orders.insert(1, "fair");
    let options: [(u64, &str, &[&str]); 6] = [
        (2, "placement", &["pack", "spread"]),
        (2, "order", &orders),
        (2, "half_life", &["100"]),
        (2, "shares", &["{a: {weight: 3, guarantee: 50%}, b: {guarantee: 25%, ceiling: 75%}}"]),
        (4, "limits", &limits),
        (2, "borrow", &["true"]),
    ];
    options.into_iter().map(|(chances, key, choices)| dice.maybe(chances * rarity, key, choices)).collect()
}

fn cluster(dice: &mut Dice, extra: &mut Dice) -> Cluster {
    let nodes = 1 + dice.below(5);
    let (mut text, mut gpus) = ("nodes:\n".to_owned(), 0);
    for node in 0..nodes {
        let size = if node == 0 { 8 } else { dice.pick(&[0, 2, 4, 8, 8]) };
        let (cpus, model, rack) = (dice.pick(&[8, 16, 32]), dice.pick(&["a", "a", "b"]), dice.below(2));
        text += &format!(
            "  - {{name: n{node}, gpus: {size}, gpu_model: {model}, cpus: {cpus}, memory: 64Gi, labels: {{rack: r{rack}}}, resources: {{port: 2}}}}\n"
        );
        gpus += size;
    }
    let has_queues = !dice.one_in(6);
    let own = if dice.one_in(4) { gpus - 2 } else { gpus };
    let capacity = if own == gpus { "nodes: all".to_owned() } else { format!("size: {{gpus: {own}}}") };
    text += &format!(
        "allocations:\n  - {{name: main, {capacity}, workspaces: [a, b], {}",
        dice.maybe(3, "backfill", &["true", "false"])
    );
    text += &settings(extra, 1);
    if has_queues {
        let [first, second] = [dice.below(own / 2 + 1), dice.below(own / 3 + 1)];
        text += &format!(
            "queues: [{{name: qa, size: {{gpus: {first}}}, workspaces: [a], {}}}, {{name: qb, size: {{gpus: {second}}}, workspaces: [b]}}, {{name: shared, {}}}]",
            settings(extra, 2),
            settings(extra, 3) + &extra.maybe(5, "backfill", &["false"])
        );
    }
    text += "}\n";
    if own < gpus {
        text += "  - {name: side, size: {gpus: 2}, workspaces: [c], queues: []}\n";
    }
    Cluster { text, nodes, gpus: own, has_queues }
}

fn job(dice: &mut Dice, cluster: &Cluster, number: u64) -> String {
    let workspace = dice.pick(&["a", "a", "a", "a", "a", "b", "b", "b", "b", "c"]);
    let mut keys =
        format!("workspace: {workspace}, gpus: {}, ", dice.pick(&["0", "0.25", "0.6", "1", "1", "2", "4", "8"]));
    if cluster.has_queues {
        keys += &match dice.pick(&["default", "default", "own", "shared"]) {
            "shared" => format!("queue: shared, priority: {}, ", dice.pick(&["shared-low", "shared-medium"])),
            "own" => format!("queue: q{workspace}, priority: {}, ", dice.pick(&["low", "medium", "high"])),
            _ => dice.maybe(2, "priority", &["low", "low", "high"]),
        };
    }
    let earlier = format!("j{}", dice.below(number + 1));
    let options: [(u64, &str, &[&str]); 17] = [
        (4, "workers", &["2", "2", "3", "5"]),
        (2, "cpus", &["0.5", "2", "4", "8"]),
        (4, "memory", &["8Gi", "24Gi"]),
        (10, "gpu_model", &["a", "b"]),
        (12, "node_selector", &["{rack: r0}", "{rack: r1}"]),
        (12, "resources", &["{port: 1}"]),
        (2, "time_limit", &["20", "100", "400", "900"]),
        (10, "max_wait", &["0", "50"]),
        (2, "stops_in", &["1", "10", "25", "90"]),
        (6, "grace", &["0", "5", "600"]),
        (8, "on_preempt", &["end", "requeue"]),
        (8, "exit_code", &["1"]),
        (8, "retries", &["1", "2"]),
        (6, "checkpoint_every", &["30"]),
        (15, "after", &[&earlier]),
        (15, "after_any", &[&earlier]),
        (15, "array", &["0-3", "0-5%2"]),
    ];
    options.into_iter().fold(keys, |keys, (chances, key, choices)| keys + &dice.maybe(chances, key, choices))
}

/// Makes a cluster's nodes unequal, and its placements ones that look at that.
fn with_delays(text: &str, dice: &mut Dice) -> String {
    let policy =
        dice.pick(&["delay", "delay", "delay", "delay", "dacs:auto", "elasticfog", "tsra", "nas", "kcss", "flow"]);
    let text = text.replace("placement: pack, ", "").replace("placement: spread, ", "");
    let text = text.replace("name: main, ", &format!("name: main, placement: '{policy}', patience: 100, "));
    let unequal = |node: &str| {
        node.to_owned() + &dice.maybe(2, "speed", &["0.5", "3"]) + &dice.maybe(2, "contention", &["0.5"]) + "memory: "
    };
    let (nodes, rest) = text.rsplit_once("memory: ").unwrap();
    nodes.split("memory: ").map(unequal).collect::<String>()
        + rest
        + "links: [{from: rack=r0, to: rack=r1, bandwidth: 1Gbit}]"
}

fn delay_keys(dice: &mut Dice) -> String {
    let options: [(u64, &str, &[&str]); 8] = [
        (2, "expected_duration", &["10", "100", "500"]),
        (2, "inputs", &["[{at: n0, size: 1GB}]", "[{at: rack=r1, size: 5GB}, {at: n0, size: 1MB}]"]),
        (4, "image_size", &["1GB"]),
        (3, "sync_size", &["0", "100MB"]),
        (2, "within", &["rack", "rack", "node"]),
        (4, "patience", &["0", "1000"]),
        (2, "spread", &["true"]),
        (6, "exclude_nodes", &["n0", "[n1, n2]"]),
    ];
    options.into_iter().map(|(chances, key, choices)| dice.maybe(chances, key, choices)).collect()
}

/// `extra` decides the settings, so that adding one leaves a seed the rest of its scenario.
fn scenario(dice: &mut Dice, extra: &mut Dice, mut delays: Option<Dice>) -> Lab {
    let cluster = cluster(dice, extra);
    let mut lab = Lab::of(&delays.as_mut().map_or(cluster.text.clone(), |delays| with_delays(&cluster.text, delays)));
    let jobs = 20 + dice.below(40);
    for number in 0..jobs {
        lab = lab.job(
            &format!("j{number}"),
            number * 10 + 10 * dice.below(4),
            dice.pick(&[0, 10, 60, 200, 500]),
            &(job(dice, &cluster, number)
                + &extra.maybe(2, "user", &["x", "y"])
                + &extra.maybe(8, "borrow", &["true", "false"])
                + &delays.as_mut().map(delay_keys).unwrap_or_default()),
        );
    }
    for _ in 0..dice.below(12) {
        let (at, node, job) = (10 * dice.below(80), dice.below(cluster.nodes), dice.below(jobs));
        let mended = at + dice.pick(&[20, 90, 600]);
        lab = match dice.below(7) {
            0 => lab.event(at, &format!("node_down: n{node}")).event(mended, &format!("node_up: n{node}")),
            1 => lab.event(at, &format!("drain: n{node}")).event(mended, &format!("undrain: n{node}")),
            2 => lab.event(at, &format!("cancel: j{job}")),
            3 => lab.event(at, &format!("hold: j{job}")).event(mended, &format!("release: j{job}")),
            4 => {
                // A workspace loses its grants with its binding.
                let grant = if cluster.has_queues { ", queues: [{name: qb, workspaces: [b]}]" } else { "" };
                lab.edit(at, "workspaces: [a]").edit(mended, &format!("workspaces: [a, b]{grant}"))
            }
            _ => {
                let queue = format!(
                    "{{name: {}, size: {{gpus: {}}}}}",
                    dice.pick(&["qa", "qb"]),
                    dice.below(cluster.gpus / 2 + 1)
                );
                lab.event(
                    at,
                    &format!("force: {}, apply: {{allocations: [{{name: main, queues: [{queue}]}}]}}", dice.one_in(3)),
                )
            }
        };
    }
    if extra.one_in(3) {
        lab = lab.edit(
            10 * extra.below(80),
            extra.pick(&["order: fair", "order: fifo", "order: shortest", "borrow: false", "borrow: true"]),
        );
    }
    lab
}

/// Gives a node two models, and has hardware go bad and report faults.
fn with_bad_hardware(lab: Lab, dice: &mut Dice) -> Lab {
    let mut lab = lab.with_cluster(|text| {
        let mixed = "gpus: 8, gpu_models: [a, b, a, a, b, b, a, a]";
        ["a", "b"].iter().fold(text, |text, model| text.replacen(&format!("gpus: 8, gpu_model: {model}"), mixed, 1))
    });
    let nodes = (0..5).filter(|node| lab.text().contains(&format!("name: n{node},"))).count() as u64;
    for _ in 0..1 + dice.below(4) {
        let (at, node) = (10 * dice.below(60), dice.below(nodes));
        let gpu = dice.maybe(2, "gpu", &["0", "1"]);
        let kind = dice.pick(&["node_bad", "node_bad", "fault"]);
        let mended = at + dice.pick(&[90, 600, 2000]);
        lab = lab.event(at, &format!("{gpu}{kind}: n{node}")).event(mended, &format!("repair: n{node}"));
    }
    let sweep = format!("workspace: a, gpus: 1, array: 0-19, {}", dice.maybe(2, "retries", &["1"]));
    lab.job("sweep", 10 * dice.below(40), 30, &sweep)
}

/// Jobs that run exactly to their limits and stop at once, with no events.
pub fn punctual_scenario(seed: u64) -> Lab {
    let [dice, extra] = &mut [seed, !seed].map(|seed| Dice(ChaCha8Rng::seed_from_u64(seed)));
    let cluster = cluster(dice, extra);
    (0..20 + dice.below(40)).fold(Lab::of(&cluster.text), |lab, number| {
        let (keys, limit) = (job(dice, &cluster, number), dice.pick(&[20, 100, 400, 900, 5000]));
        let is_kept = |pair: &&str| {
            !["time_limit", "stops_in", "exit_code", "checkpoint_every"].iter().any(|key| pair.starts_with(key))
        };
        let keys = String::from_iter(keys.split_inclusive(", ").filter(is_kept)) + &extra.maybe(2, "user", &["x", "y"]);
        lab.job(&format!("j{number}"), number * 5, limit, &format!("{keys}time_limit: {limit}"))
    })
}

fn check(lab: &Lab, dice: &mut Dice) -> usize {
    let mut run = lab.run_to(0);
    for moment in (0..CALM).step_by(100) {
        run.to(moment + dice.below(100));
        if dice.one_in(4) {
            run.restart();
        }
        let (nth, priority) = (dice.below(30) as usize, dice.pick(&Priority::ALL));
        run.0.intervene(|scheduler, now| {
            let id = scheduler.cell().jobs().nth(nth).map(|job| job.id);
            id.map(|id| scheduler.prioritise(now, id, priority))
        });
    }
    check_ending(run.finish())
}

/// Returns how many evictions there were.
pub fn check_ending(run: &mut Run) -> usize {
    for job in run.all().into_iter().filter(|job| !job.facts.has_ended() && job.facts.state != "refused") {
        let reason = job.facts.reason.expect("only a waiting job can be left");
        // The last two can only be waiting behind one that a resize made impossible.
        assert!(
            ["never_fits", "dependency", "limit_reached"].contains(&&*reason.code),
            "{} is stuck: {reason:?}",
            job.facts.name
        );
    }
    run.victims().len()
}

pub fn for_each_seed(usual_seeds: &str, mut check: impl FnMut(u64, &mut Dice)) {
    let seeds = std::env::var("ALLOT_TEST_SEEDS").unwrap_or(usual_seeds.to_owned());
    let (first, end) = seeds.split_once("..").expect("ALLOT_TEST_SEEDS is FIRST..END");
    for seed in (first.parse().unwrap()..end.parse().unwrap()).chain(RARE_SEEDS) {
        check(seed, &mut Dice(ChaCha8Rng::seed_from_u64(seed)));
    }
}

pub fn for_each_scenario(usual_seeds: &str, check: impl Fn(&Lab, &mut Dice) -> usize) {
    let (mut runs, mut evictions) = (0, 0);
    for_each_seed(usual_seeds, |seed, dice| {
        let delays = (seed % 3 == 1).then(|| Dice(ChaCha8Rng::seed_from_u64(seed << 32)));
        let lab = scenario(dice, &mut Dice(ChaCha8Rng::seed_from_u64(!seed)), delays);
        let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| check(&lab, dice)));
        evictions += checked.unwrap_or_else(|_| panic!("seed {seed} failed on:\n{}", lab.text()));
        runs += 1;
    });
    assert!(runs < 20 || evictions > runs, "{evictions} evictions in {runs} scenarios test too little");
}

#[test]
fn invariants_hold_and_every_feasible_job_finishes() {
    for_each_scenario("0..300", check);
}

#[test]
fn they_hold_on_bad_and_mixed_hardware_too() {
    for_each_scenario("0..150", |lab, dice| {
        let lab = with_bad_hardware(lab.clone(), dice);
        let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| check(&lab, dice)));
        checked.unwrap_or_else(|_| panic!("it failed with this hardware:\n{}", lab.text()))
    });
}
