//! The checks of `allot doctor` on a running server, and backups of its database.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use allot_api::admin::Check;
use allot_api::limits;
use allot_core::cell::{Cell, Hardware};
use allot_core::layout::Layout;
use allot_core::machine::Machine;
use allot_core::refuse;
use allot_core::units::bytes;
use allot_executor::host;
use allot_store::{Filter, Location, upkeep};
use tempfile::NamedTempFile;

use crate::engine::{Failure, Handle, stepped};

/// Free space is low under this many bytes, or under a twentieth of the disk if that is more.
const LOW_DISK_BYTES: u64 = 1 << 30;
const PAGES_EXAMINED: usize = 20;
const MAX_ROWS_REPORTED: usize = 20;

/// Where a server keeps its state.
#[derive(Clone)]
pub struct Storage {
    home: PathBuf,
    database: Location,
    /// The inode that the SQLite file had when this value was made.
    inode: Option<u64>,
}

fn inode(file: &Path) -> Option<u64> {
    file.metadata().ok().map(|metadata| metadata.ino())
}

pub fn scratch_file_beside(database: &Path) -> std::io::Result<NamedTempFile> {
    tempfile::Builder::new().prefix("backup-").suffix(".part").tempfile_in(database.parent().unwrap_or(database))
}

fn check_disk(path: &Path) -> Check {
    let existing = path.ancestors().find(|folder| folder.is_dir()).unwrap_or(path);
    let shown = path.display();
    let remedy = "free some room, and set `retention` in the cluster file";
    let written = tempfile::tempfile_in(existing).and_then(|mut file| std::io::Write::write_all(&mut file, b"?"));
    match written.and_then(|()| host::disk_room(existing)) {
        Err(error) if error.kind() == std::io::ErrorKind::StorageFull => {
            Check::failed("disk", format!("the disk of {shown} is full"), remedy)
        }
        Err(error) => {
            let remedy = "set ALLOT_HOME to a folder on a local disk that this account may write";
            Check::failed("disk", format!("{shown} cannot be written: {error}"), remedy)
        }
        Ok((free, size)) => match format!("{} of {} is free for {shown}", bytes(free), bytes(size)) {
            finding if free < LOW_DISK_BYTES.max(size / 20) => {
                Check::warning("disk", format!("only {finding}"), remedy)
            }
            finding => Check::ok("disk", finding),
        },
    }
}

impl Storage {
    pub fn new(home: &Path, database: &Location) -> Storage {
        Storage { home: home.to_owned(), database: database.clone(), inode: database.sqlite_file().and_then(inode) }
    }

    pub async fn check_database(&self) -> Check {
        if let Some(file) = self.database.sqlite_file().filter(|file| inode(file) != self.inode) {
            let finding = format!(
                "{} has been deleted or replaced, so what the server stores is lost when it stops",
                file.display()
            );
            let remedy =
                "save `allot export`, let running jobs end, stop the server, and `allot server restore` a backup";
            return Check::failed("database", finding, remedy);
        }
        match self.database.examine().await {
            Ok(kind) => Check::ok("database", format!("{} is in order ({kind})", self.database)),
            Err(error) => Check::failed("database", format!("{}: {error}", self.database), error.remedy()),
        }
    }

    pub fn check_disks(&self) -> Vec<Check> {
        let elsewhere = self.database.sqlite_file().and_then(Path::parent).filter(|&folder| folder != self.home);
        [&*self.home].into_iter().chain(elsewhere).map(check_disk).collect()
    }

    /// Returns a copy of the database, in a file that has no name.
    pub async fn back_up(&self) -> Result<File, Failure> {
        let Some(database) = self.database.sqlite_file() else {
            refuse!(
                Conflict,
                "this server's database is PostgreSQL; back it up with `pg_dump`, which may run beside it"
            );
        };
        let copy = scratch_file_beside(database)?;
        upkeep::copy(database, copy.path()).await?;
        Ok(copy.into_file())
    }
}

/// Describes the stored jobs that cannot be read. Only the newest jobs are examined.
async fn unreadable_jobs(engine: &Handle) -> Result<Vec<String>, Failure> {
    let mut filter = Filter { newest_first: true, ..Filter::default() };
    let mut found = Vec::new();
    for _ in 0..PAGES_EXAMINED {
        let mut page = engine.reader.jobs(&filter, limits::PAGE).await?;
        let Some(last) = page.last() else { break };
        filter.after = Some(last.job.id);
        page.dedup_by(|next, last| next.job.id.root() == last.job.id.root() && next.read_error.is_none());
        for stored in page {
            if let Some(read_error) =
                stored.read_error.or_else(|| stored.request.details().err().map(|error| error.to_string()))
            {
                found.push(format!("job {}: {read_error}", stored.job.id));
            }
        }
    }
    Ok(found)
}

fn check_quarantines(cell: &Cell) -> Vec<Check> {
    let layout = cell.layout();
    let nodes = cell.nodes_in_quarantine().iter().filter(|&&node| !layout[node].retired);
    let closures = nodes.flat_map(|&node| cell.status(node).closures().map(move |closure| (node, closure)));
    let checks = closures.take(MAX_ROWS_REPORTED).map(|(node, closure)| {
        let finding = format!("{} is quarantined: {}", Hardware { node, gpu: closure.gpu }.name(layout), closure.cause);
        let option = closure.gpu.map(|gpu| format!(" --gpu {gpu}")).unwrap_or_default();
        let remedy = format!("once it is sound, run `allot node release {}{option}`", layout[node].machine.name);
        Check::warning("quarantine", finding, &remedy)
    });
    checks.collect()
}

/// Where nodes come on demand, a queue is meant to be short while it has no work.
fn check_sizes(layout: &Layout) -> Vec<Check> {
    let queues = layout.queues().filter(|&(id, _)| layout.allocation_of(id).node_pools.is_empty());
    let checks = queues.filter_map(|(id, _)| {
        let finding = format!("{} lacks {} of its size", layout.title(id), layout.shortfall(id)?);
        Some(Check::warning("capacity", finding, "add nodes, which it then takes by itself, or give it a smaller size"))
    });
    let pools = layout.allocations().flat_map(|(_, allocation)| &allocation.node_pools);
    let overstated = pools.filter_map(|pool| {
        let is_smaller = |machine: &&Machine| pool.has(machine) && !machine.size().covers(pool.machine.size());
        let node = layout
            .nodes()
            .filter(|(_, node)| !node.slices.is_empty())
            .map(|(_, node)| &node.machine)
            .find(is_smaller)?;
        let finding =
            format!("node `{}` has {}, which is less than pool `{}` states", node.name, node.size(), pool.machine.name);
        Some(Check::warning(
            "capacity",
            finding,
            "correct `node_pools`, or jobs may ask for nodes that they do not fit",
        ))
    });
    checks.chain(overstated).take(MAX_ROWS_REPORTED).collect()
}

/// Runs every check of the executor, the database, the disks, the cluster file and the clock.
pub async fn examine(engine: &Handle, storage: &Storage) -> Vec<Check> {
    // This read fails if the database does. The checks must still run then, since they report that failure.
    let known = engine.read(|state| Ok((state.config_error.clone(), state.last_clock_step, state.unreadable.clone())));
    let (config_error, clock_step, mut unreadable) = known.await.unwrap_or_default();
    let mut checks = engine.executor.clone().diagnose().await;
    checks.extend(engine.read(|state| Ok(check_quarantines(state.scheduler.cell()))).await.unwrap_or_default());
    checks.extend(check_sizes(&engine.view().layout));
    checks.push(storage.check_database().await);
    checks.extend(storage.check_disks());
    if let Some(trouble) = config_error {
        checks.push(Check::warning("server", trouble, "correct the cluster file"));
    }
    if let Some(step) = clock_step {
        let finding =
            format!("the clock has been {}, so jobs that ended meanwhile may have wrong dates", stepped(step));
        checks.push(Check::warning(
            "clock",
            finding,
            "check `date`, and keep it right with NTP; a restart clears this",
        ));
    }
    unreadable.extend(unreadable_jobs(engine).await.unwrap_or_default());
    let remedy = "the rest is unharmed; submit or make that afresh, or restore a backup";
    checks.extend(unreadable.iter().take(MAX_ROWS_REPORTED).map(|row| Check::warning("database", row, remedy)));
    checks
}
