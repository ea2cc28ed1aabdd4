//! `sinfo`.

use crate::slurm::site::Partition;
use allot_api::node::NodeStatus;
use anyhow::Result;

use super::table::{Field, Format, field};
use crate::output;
use crate::slurm::getopt::Parsed;
use crate::slurm::site::{self, Partitions};
use crate::slurm::{hostlist, values};

pub const OPTIONS: &str = "all/a exact/e format/o= Format/O= long/l noconvert Node/N nodes/n= noheader/h partition/p= \
    responding/r states/t= summarize/s";
pub const UNSUPPORTED: &str = "dead/d iterate/i= json list-reasons/R reservation/T sort/S= yaml";

/// Nodes of one partition that are shown as one.
#[derive(Clone)]
struct Row {
    queue: std::rc::Rc<Partition>,
    is_default: bool,
    nodes: Vec<NodeStatus>,
}

/// Returns a node's state in short and in full.
pub fn state(node: &NodeStatus) -> (&'static str, &'static str) {
    match &*node.state {
        "ready" if node.used.cpus == 0.0 && node.used.gpus == 0.0 => ("idle", "idle"),
        "ready" if node.used.cpus >= node.size.cpus => ("alloc", "allocated"),
        "ready" => ("mix", "mixed"),
        "draining" => ("drng", "draining"),
        "down" => ("down", "down"),
        _ => ("drain", "drained"),
    }
}

pub fn gres(node: &NodeStatus, gpus: f64) -> String {
    let model = node.gpu_model.as_ref().map(|model| format!("{model}:")).unwrap_or_default();
    if node.size.gpus == 0.0 { "(null)".to_owned() } else { format!("gpu:{model}{}", gpus.ceil()) }
}

pub fn features(node: &NodeStatus) -> String {
    let list = site::features(node).collect::<Vec<_>>().join(",");
    if list.is_empty() { "(null)".to_owned() } else { list }
}

impl Row {
    fn first(&self) -> &NodeStatus {
        &self.nodes[0]
    }

    /// Sums what is allocated, idle and otherwise, given each node's whole and its used part.
    fn tally(&self, of: fn(&NodeStatus) -> (f64, f64)) -> String {
        let mut sums = [0; 4];
        for node in &self.nodes {
            let (whole, used) = of(node);
            let (whole, used) = (whole as u64, (used.ceil() as u64).min(whole as u64));
            sums[0] += used;
            sums[if node.state == "ready" { 1 } else { 2 }] += whole - used;
            sums[3] += whole;
        }
        sums.map(|sum| sum.to_string()).join("/")
    }

    fn node_tally(&self) -> String {
        self.tally(|node| (1.0, node.used.cpus.min(1.0)))
    }
}

fn limit(seconds: Option<f64>, otherwise: &str) -> String {
    seconds.map_or(otherwise.to_owned(), |seconds| values::show_short_time(seconds as u64))
}

/// The fields that are about all of a row's nodes together, and so keep no two nodes apart.
const SUMS: [&str; 5] = ["NODES", "NODELIST", "NODES(A/I)", "NODES(A/I/O/T)", "CPUS(A/I/O/T)"];

const FIELDS: &[Field<Row>] = &[
    field("a available", "AVAIL", |_| "up".to_owned()),
    field("A nodeai", "NODES(A/I)", |row| row.node_tally().split('/').take(2).collect::<Vec<_>>().join("/")),
    field("b features_act", "ACTIVE_FEATURES", |row| features(row.first())),
    field("c cpus", "CPUS", |row| (row.first().size.cpus as u64).to_string()),
    field("C cpusstate", "CPUS(A/I/O/T)", |row| row.tally(|node| (node.size.cpus, node.used.cpus))),
    field("D nodes", "NODES", |row| row.nodes.len().to_string()),
    field("e freemem", "FREE_MEM", |row| {
        (row.first().size.memory.saturating_sub(row.first().used.memory) >> 20).to_string()
    }),
    field("E reason", "REASON", |row| {
        if row.first().state == "ready" { "none".to_owned() } else { row.first().state.clone() }
    }),
    field("f features", "AVAIL_FEATURES", |row| features(row.first())),
    field("F nodeaiot", "NODES(A/I/O/T)", Row::node_tally),
    field("G gres", "GRES", |row| gres(row.first(), row.first().size.gpus)),
    field("l time", "TIMELIMIT", |row| limit(row.queue.max_time_limit, "infinite")),
    field("L defaulttime", "DEFAULTTIME", |row| limit(row.queue.default_time_limit, "n/a")),
    field("m memory", "MEMORY", |row| (row.first().size.memory >> 20).to_string()),
    field("n nodehost", "HOSTNAMES", |row| row.first().name.clone()),
    field("N nodelist", "NODELIST", |row| {
        hostlist::compress(&row.nodes.iter().map(|node| &node.name).collect::<Vec<_>>())
    }),
    field("P partition", "PARTITION", |row| row.queue.name.clone() + if row.is_default { "*" } else { "" }),
    field("R partitionname", "PARTITION", |row| row.queue.name.clone()),
    field("t statecompact", "STATE", |row| state(row.first()).0.to_owned()),
    field("T statelong", "STATE", |row| state(row.first()).1.to_owned()),
    field("allocmem", "ALLOCMEM", |row| (row.first().used.memory >> 20).to_string()),
    field("gresused", "GRES_USED", |row| gres(row.first(), row.first().used.gpus)),
];

pub async fn run(line: Parsed) -> Result<()> {
    let default = match (line.has("Node"), line.has("long")) {
        _ if line.has("summarize") => "%#P %.5a %.10l %.16F %N",
        (true, true) => "%#N %.6D %#P %.11T %4c %.6m %.8f %20E",
        (true, false) => "%#N %.6D %#P %6t",
        (false, true) => "%#P %.5a %.10l %.6D %.11T %N",
        (false, false) => "%#P %.5a %.10l %.6D %.6t %N",
    };
    let default = if line.has("Node") {
        default.replacen("%#N %.6D", "%#N  %.6D", 1).replacen("%#P", "%.#P", 1)
    } else {
        default.to_owned()
    };
    let format = match line.get("Format") {
        Some(format) => Format::long(FIELDS, format)?,
        None => Format::short(FIELDS, line.get("format").unwrap_or(&default))?,
    };
    let client = crate::slurm::connect().await?;
    let (partitions, mut nodes): (_, Vec<NodeStatus>) =
        tokio::try_join!(Partitions::load(&client, None), client.get(&["nodes"]))?;
    let (names, states, wanted) = (
        crate::slurm::allocation::real_names(hostlist::expand(&line.list("nodes").join(","))?),
        line.list("states"),
        line.list("partition"),
    );
    nodes.retain(|node| {
        let is_in = |word: &&str| state(node).0.eq_ignore_ascii_case(word) || state(node).1.eq_ignore_ascii_case(word);
        (names.is_empty() || names.contains(&node.name)) && (states.is_empty() || states.iter().any(is_in))
    });
    let is_wanted = |queue: &&Partition| {
        wanted.is_empty() || wanted.iter().any(|name| partitions.named(name).is_some_and(|it| std::ptr::eq(it, *queue)))
    };
    let mut rows: Vec<Row> = Vec::new();
    let mut places = std::collections::BTreeMap::new();
    for queue in partitions.all.iter().filter(is_wanted) {
        let shared = std::rc::Rc::new(queue.clone());
        for node in nodes.iter().filter(|node| site::share(node, queue).is_some()) {
            let row =
                Row { queue: shared.clone(), is_default: partitions.is_default(queue), nodes: vec![node.clone()] };
            let telling = format.columns.iter().filter(|column| !SUMS.contains(&column.field.title));
            let key: Vec<_> = telling.map(|column| (column.field.value)(&row)).collect();
            let place = if line.has("Node") { rows.len() } else { *places.entry(key).or_insert(rows.len()) };
            match rows.get_mut(place) {
                Some(alike) if alike.nodes.iter().all(|other| other.name != node.name) => alike.nodes.extend(row.nodes),
                Some(_) => {}
                None => rows.push(row),
            }
        }
    }
    if line.has("long") && !line.has("noheader") {
        output::line(&jiff::Zoned::now().strftime("%a %b %d %H:%M:%S %Y").to_string())?;
    }
    format.print(&rows, !line.has("noheader"))
}
