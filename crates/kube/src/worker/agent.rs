//! Getting allot's own binary into the pod of a batch job.

use std::fs::File;
use std::io::{self, Read, Write};

use allot_executor::{agent, drain, produce_blocking};
use anyhow::Result;

use super::Worker;
use crate::setup::{CONTROL_FOLDER, UNPACKER};

fn pack(to: &mut dyn Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(io::BufWriter::with_capacity(256 << 10, to));
    for (name, file) in agent::files()? {
        // The path may have a later release by now.
        let is_own = name == "allot";
        let source = File::open(if is_own { "/proc/self/exe".as_ref() } else { &*file.path })?;
        let length = source.metadata()?.len().min(if is_own { file.loaded_bytes } else { u64::MAX });
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o755);
        header.set_size(length);
        archive.append_data(&mut header, name, source.take(length))?;
    }
    archive.into_inner()?.flush()
}

impl Worker {
    pub(super) async fn install_agent(&self) -> Result<()> {
        let [loader, program] = agent::PROGRAM;
        // Running it shows that it came whole, and that the node has the server's kind of CPU.
        let script = format!(
            "cat /etc/hosts >{CONTROL_FOLDER}/hosts && tar -xof - -C {} && cat >/dev/null && {loader} {program} --version",
            agent::FOLDER
        );
        Ok(drain(self.shared.run_script(&self.key, UNPACKER, &script, produce_blocking(pack)).await?).await?)
    }
}
