//! Keeping the files that a worker makes in its snapshot's folder, which goes with its pod.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};

use allot_api::job::POD_FOLDER;
use allot_core::WorkerId;
use allot_core::refusal::quoted;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use tar::{Archive, Builder, Entry, EntryType, Header};

/// Returns the name of a worker's archive. Each attempt replaces the last one's.
pub fn archive_name(worker: WorkerId) -> String {
    format!("outputs/{}/{}", worker.job, worker.worker)
}

fn plain(path: &Path) -> PathBuf {
    path.components().filter(|part| *part != Component::CurDir).collect()
}

fn copy_entry(mut entry: Entry<impl Read>, path: &Path, to: &mut Builder<impl Write>) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_entry_type(entry.header().entry_type());
    header.set_mode(entry.header().mode()? & 0o777);
    header.set_mtime(entry.header().mtime()?);
    header.set_size(entry.size());
    match entry.link_name()?.map(|target| target.into_owned()) {
        Some(target) => to.append_link(&mut header, path, target),
        None => to.append_data(&mut header, path, &mut entry),
    }
}

/// Writes what is new or changed in a folder's archive, compared with its snapshot. Returns the files that were left
/// out to stay within `limit`.
pub fn keep_changes(snapshot: impl Read, folder: impl Read, limit: u64, to: &mut dyn Write) -> io::Result<Vec<String>> {
    let mut originals = BTreeMap::new();
    for entry in Archive::new(GzDecoder::new(snapshot)).entries()? {
        let entry = entry?;
        originals.insert(plain(&entry.path()?), (entry.size(), entry.header().mtime()?));
    }
    // Checkpoints hardly shrink, and the pod holds its GPUs meanwhile.
    let mut kept = Builder::new(GzEncoder::new(to, Compression::none()));
    let (mut room, mut left_out) = (limit, Vec::new());
    let mut folder = Archive::new(folder);
    for entry in folder.entries()? {
        let entry = entry?;
        let path = plain(&entry.path()?);
        let is_wanted = match entry.header().entry_type() {
            EntryType::Regular => originals.get(&path) != Some(&(entry.size(), entry.header().mtime()?)),
            EntryType::Directory => !originals.contains_key(&path) && path != Path::new(""),
            kind => kind.is_symlink() || kind.is_hard_link(),
        };
        // Its header takes room too.
        match room.checked_sub(entry.size().saturating_add(512)) {
            _ if !is_wanted => {}
            Some(rest) => {
                room = rest;
                copy_entry(entry, &path, &mut kept)?;
            }
            None => left_out.push(path.to_string_lossy().into_owned()),
        }
    }
    let mut rest = folder.into_inner();
    // An archive ends in two empty blocks, of which the first has been read.
    rest.read_exact(&mut [0; 512])?;
    io::copy(&mut rest, &mut io::sink())?;
    kept.into_inner()?.finish()?;
    Ok(left_out)
}

/// Writes one path of the kept outputs, as a running worker would pack it.
pub fn pack_path(outputs: impl Read, given: &str, to: &mut dyn Write) -> io::Result<()> {
    let wanted = plain(Path::new(given).strip_prefix(POD_FOLDER).unwrap_or(Path::new(given)));
    let mut packed = None;
    let mut to = Some(to);
    for entry in Archive::new(GzDecoder::new(outputs)).entries()? {
        let entry = entry?;
        let path = plain(&entry.path()?);
        let Ok(below) = path.strip_prefix(&wanted) else { continue };
        let is_alone = below == Path::new("") && !entry.header().entry_type().is_dir();
        if let Some(to) = to.take() {
            let packed = packed.insert(Builder::new(to));
            if !is_alone {
                let mut folder = Header::new_gnu();
                folder.set_entry_type(EntryType::Directory);
                folder.set_mode(0o755);
                folder.set_size(0);
                packed.append_data(&mut folder, "./", io::empty())?;
            }
        }
        let name = if is_alone { path.file_name().map(Path::new) } else { Some(below) };
        if let Some((name, packed)) = name.filter(|name| *name != Path::new("")).zip(packed.as_mut()) {
            copy_entry(entry, name, packed)?;
        }
    }
    let missing = || io::Error::other(format!("{} is not among the files that it made or changed", quoted(given)));
    packed.ok_or_else(missing)?.finish()
}
