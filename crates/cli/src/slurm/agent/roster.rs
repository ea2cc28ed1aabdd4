//! How a job's agents find each other, and give each other names that resolve.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use allot_executor::agent::{self, Assignment};
use allot_executor::host;
use anyhow::{Context, Result};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustix::mount::MountPropagationFlags;
use rustix::thread::UnshareFlags;
use tokio::net::{TcpListener, TcpStream};

use super::variable;
use crate::slurm::allocation::Node;
use crate::slurm::wire::{Connection, Request};

const HOSTS: &str = "/etc/hosts";
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub struct Met {
    pub nodes: Vec<Node>,
    pub listener: TcpListener,
    /// The connections between the first agent and each other, which close when the job is over.
    pub lifelines: Vec<Connection>,
}

/// Makes the nodes' names resolve for this process and its children. A pod has a file of hosts to itself, and on a
/// machine only root can get one.
fn publish(nodes: &[Node], folder: &Path) -> io::Result<()> {
    let own = host::name();
    let line = |node: &Node| {
        format!("{} {} {}\n", node.address.ip(), node.name, if node.hostname == own { "" } else { &node.hostname })
    };
    let text = nodes.iter().map(line).collect::<String>() + &std::fs::read_to_string(HOSTS)?;
    if std::env::var_os(agent::OWN_HOSTS).is_some() {
        return std::fs::File::options().write(true).open(HOSTS)?.write_all(text.as_bytes());
    }
    let copy = folder.join("hosts");
    std::fs::write(&copy, text)?;
    std::fs::set_permissions(&copy, std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
    // SAFETY: no table of descriptors is unshared.
    #[allow(unsafe_code)]
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
    rustix::mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    Ok(rustix::mount::mount_bind(copy, HOSTS)?)
}

/// Gives each worker its node's name, with a suffix if it shares the node. Where that cannot be made to resolve, the
/// worker goes by an address.
async fn name(nodes: &mut [Node], folder: &Path) {
    let mut seen = BTreeMap::new();
    for node in nodes.iter_mut() {
        let count: &mut u32 = seen.entry(node.name.clone()).or_default();
        *count += 1;
        if *count > 1 {
            node.name += &format!("-worker{count}");
        }
    }
    let first = &nodes[0];
    let resolves = first.name == first.hostname && tokio::net::lookup_host((&*first.name, 0)).await.is_ok();
    if resolves && nodes.len() == 1 || publish(nodes, folder).is_ok() {
        return;
    }
    for (index, node) in nodes.iter_mut().enumerate().skip(resolves.into()) {
        // Every address of this range leads to this machine.
        let own = Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() + index as u32);
        node.name = if node.address.ip().is_loopback() { own.into() } else { node.address.ip() }.to_string();
    }
}

/// Returns the next signed request. One connection that says nothing does not hold up the others.
async fn requests(
    listener: &TcpListener,
    token: &str,
    mut take: impl FnMut(Request, Connection) -> bool,
) -> io::Result<()> {
    let mut pending = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => pending.push(Connection::accept(accepted?.0, token)),
            Some(read) = pending.next() => if read.is_ok_and(|(request, connection)| take(request, connection)) {
                return Ok(());
            },
        }
    }
}

/// Returns once every worker is up. They meet at torchrun's port, which is then left free for that.
pub async fn meet(assignment: &Assignment, index: usize, folder: &Path) -> Result<Met> {
    let token = &assignment.token;
    let meeting = SocketAddr::new(variable::<IpAddr>("PET_MASTER_ADDR")?, variable("PET_MASTER_PORT")?);
    let listen = async |ip| {
        let listener = TcpListener::bind((ip, 0)).await?;
        let own =
            Node { name: assignment.nodes[index].clone(), hostname: host::name(), address: listener.local_addr()? };
        io::Result::Ok((listener, own))
    };
    if index > 0 {
        let mut pause = Duration::from_millis(2);
        let stream = loop {
            match TcpStream::connect(meeting).await {
                Ok(stream) => break stream,
                Err(_) => tokio::time::sleep(pause).await,
            }
            pause = LONGEST_PAUSE.min(pause * 2);
        };
        let (listener, own) = listen(stream.local_addr()?.ip()).await?;
        Connection::ask(stream, token, &Request::Hello(index, own)).await?;
        let mut roster = None;
        let take = |request, connection| {
            let Request::Roster(nodes) = request else { return false };
            roster = Some((nodes, connection));
            true
        };
        requests(&listener, token, take).await?;
        let (nodes, mut lifeline) = roster.context("no list of them came")?;
        if nodes[index].name.parse::<IpAddr>().is_err() {
            publish(&nodes, folder)?;
        }
        lifeline.answer(&()).await?;
        return Ok(Met { nodes, listener, lifelines: vec![lifeline] });
    }

    let (listener, own) = listen(meeting.ip()).await?;
    let mut nodes = BTreeMap::from([(0, own)]);
    if assignment.nodes.len() > 1 {
        super::tasks::raise_file_limit();
        let take = |request, _| {
            if let Request::Hello(index, node) = request {
                nodes.insert(index, node);
            }
            nodes.len() == assignment.nodes.len()
        };
        requests(&TcpListener::bind(meeting).await?, token, take).await?;
    }
    let mut nodes: Vec<Node> = nodes.into_values().collect();
    name(&mut nodes, folder).await;
    let roster = Request::Roster(nodes.clone());
    let enrol = async |node: &Node| {
        let mut lifeline = Connection::open(node.address, token, &roster).await?;
        lifeline.read_answer::<()>().await.map(|()| lifeline)
    };
    let lifelines = futures_util::future::try_join_all(nodes[1..].iter().map(enrol)).await?;
    Ok(Met { nodes, listener, lifelines })
}
