//! Taking over the workers that an earlier server left.

use std::collections::BTreeMap;
use std::io;

use allot_core::WorkerId;
use allot_executor::Executor;

use super::LocalExecutor;
use crate::discovery::{self, Supervisor};
use crate::protocol::{Entry, Header, VERSION};
use crate::variables::GPUS_VARIABLE;

impl LocalExecutor {
    pub(super) fn adopt_all(&self) -> io::Result<()> {
        let own = std::fs::canonicalize(&self.records)?;
        let mut found = BTreeMap::new();
        for supervisor in discovery::supervisors() {
            let id = supervisor.record.file_name().and_then(|name| WorkerId::parse(name.to_str()?));
            let (Some(id), Some(folder)) = (id, supervisor.record.parent()) else { continue };
            if folder == own {
                found.insert(id, supervisor);
            } else if folder.parent() == own.parent() {
                // This server could not see those workers, and would give their resources away.
                return Err(io::Error::other(
                    "some still run for another database; start with that --database, or let them end",
                ));
            } else if self.files(id).read().is_ok_and(|record| record.supervisor == Some(supervisor.process)) {
                return Err(io::Error::other(format!(
                    "this is a copy, and job {} is still running for the original in {}, whose jobs would run twice; \
                     start the copy on another machine, or once those jobs have ended",
                    id.job,
                    folder.ancestors().nth(2).unwrap_or(folder).display()
                )));
            }
        }
        for (&id, supervisor) in &found {
            self.restore_record(id, supervisor)?;
        }
        for entry in std::fs::read_dir(&self.records)? {
            if let Some(id) = entry?.file_name().to_str().and_then(WorkerId::parse) {
                self.adopt(id, found.get(&id))?;
            }
        }
        Ok(())
    }

    /// Writes what can be known of a running worker whose record has been deleted.
    fn restore_record(&self, id: WorkerId, supervisor: &Supervisor) -> io::Result<()> {
        if self.files(id).0.exists() {
            return Ok(());
        }
        let main = crate::processes::family(|stat| stat.parent == supervisor.process.pid).into_iter().min();
        let variable = |name| main.and_then(|main| main.variable(name)).unwrap_or_default();
        let header = Header {
            version: VERSION,
            boot_id: self.boot_id.clone(),
            tag: format!("allot-{}-{id}", self.instance),
            master_port: variable("MASTER_PORT").parse().unwrap_or_default(),
            gpus: main
                .and_then(|main| main.variable(GPUS_VARIABLE))
                .unwrap_or_else(|| variable("CUDA_VISIBLE_DEVICES"))
                .split(',')
                .filter_map(|gpu| gpu.parse().ok())
                .collect(),
            ..Header::default()
        };
        let entries = [Entry::Header(header), Entry::Launching(Some(supervisor.process)), Entry::Started(main)];
        for entry in &entries {
            self.files(id).append(entry)?;
        }
        Ok(())
    }

    fn adopt(&self, id: WorkerId, supervisor: Option<&Supervisor>) -> io::Result<()> {
        let header = self.files(id).read()?.header;
        if header.version > VERSION {
            return Err(io::Error::other(format!("worker {id} was started by a newer allot; run that version")));
        }
        if !self.track(id, header).adopt(supervisor) {
            self.forget(id);
        }
        Ok(())
    }

    /// Returns the running workers whose records have been deleted.
    pub(crate) fn unrecorded_workers(&self) -> Vec<WorkerId> {
        let own = std::fs::canonicalize(self.records.ancestors().nth(2).unwrap_or(&self.records)).unwrap_or_default();
        let gone = discovery::supervisors()
            .into_iter()
            .filter(|supervisor| supervisor.record.starts_with(&own) && !supervisor.record.exists());
        gone.filter_map(|supervisor| WorkerId::parse(supervisor.record.file_name()?.to_str()?)).collect()
    }
}
