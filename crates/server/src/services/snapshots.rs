//! Taking in snapshots. Each is written afresh, so that whichever `tar` unpacks it reads just what was checked here.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::{Component, PathBuf};

use allot_api::limits::{SNAPSHOT_BYTES, SNAPSHOT_FILES};
use allot_core::Refusal;
use allot_core::refusal::quoted;
use allot_core::units::bytes;
use allot_executor::{ArchiveStore, Chunks, archives, blocking_reader, produce_blocking};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use tar::{Builder, EntryType, Header};

use crate::engine::{Failure, Handle};

const LONGEST_PATH: usize = 1000;
/// Bounds the names and headers too, which the limits on files do not.
const ARCHIVE_BYTES: u64 = SNAPSHOT_BYTES + SNAPSHOT_FILES * 4096;

fn rewrite(upload: impl Read, to: &mut dyn Write) -> io::Result<()> {
    let mut clean = Builder::new(GzEncoder::new(to, Compression::fast()));
    let mut is_folder = BTreeMap::<PathBuf, bool>::new();
    let mut size = 0_u64;
    let mut count = 0;
    let rest = archives::for_each_entry(GzDecoder::new(upload).take(ARCHIVE_BYTES), |entry| {
        count += 1;
        let path: PathBuf = entry.path()?.components().filter(|part| *part != Component::CurDir).collect();
        let fault = |what: &str| Err(io::Error::other(format!("{} {what}", quoted(&path.to_string_lossy()))));
        let kind = entry.header().entry_type();
        size = size.saturating_add(entry.size());
        if size > SNAPSHOT_BYTES || count.max(is_folder.len() as u64) > SNAPSHOT_FILES {
            return fault(&format!("takes it past the limit of {} or {SNAPSHOT_FILES} files", bytes(SNAPSHOT_BYTES)));
        } else if !matches!(kind, EntryType::Regular | EntryType::Directory | EntryType::Symlink) {
            return fault("is no file, folder or symbolic link");
        } else if path.components().any(|part| !matches!(part, Component::Normal(_))) {
            return fault("is outside its folder");
        } else if path.as_os_str().len() > LONGEST_PATH {
            return fault("has too long a path");
        } else if path.as_os_str().is_empty() {
            return Ok(());
        } else if path.ancestors().skip(1).any(|above| !*is_folder.entry(above.to_owned()).or_insert(true)) {
            return fault("is below a link or a file");
        } else if is_folder.insert(path.clone(), kind.is_dir()).is_some_and(|was_folder| !was_folder || !kind.is_dir())
        {
            return fault("is in it twice");
        }
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(entry.header().mode()? & 0o777 | if kind.is_dir() { 0o700 } else { 0o400 });
        header.set_mtime(entry.header().mtime()?);
        header.set_size(if kind.is_file() { entry.size() } else { 0 });
        match entry.link_name()?.filter(|_| kind.is_symlink()).map(|target| target.into_owned()) {
            Some(target) => clean.append_link(&mut header, path, target)?,
            None if kind.is_file() => clean.append_data(&mut header, path, entry)?,
            None => clean.append_data(&mut header, path, io::empty())?,
        }
        Ok(())
    })?;
    if rest.limit() == 0 || is_folder.is_empty() {
        return Err(io::Error::other("it is empty, or far too large"));
    }
    clean.into_inner()?.finish().map(drop)
}

pub async fn store(engine: &Handle, user: &str, id: &str, upload: Chunks) -> Result<(), Failure> {
    let clean = produce_blocking(|to| rewrite(blocking_reader(upload), to));
    let name = archives::snapshot_name(user, id);
    engine.archives.write(&name, None, clean).await.map_err(|error| match error.downcast::<io::Error>() {
        Ok(error) => {
            Refusal::invalid(format!("the snapshot is not usable: {error}; send a gzipped tar archive of one folder"))
                .into()
        }
        Err(error) => error.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn upload(entries: &[(&str, EntryType)]) -> Vec<u8> {
        let mut builder = Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
        for (name, kind) in entries {
            let mut header = Header::new_gnu();
            // The library's own setter refuses such names.
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name("/etc").unwrap();
            header.set_entry_type(*kind);
            header.set_mode(0o4755);
            header.set_size(0);
            header.set_cksum();
            builder.append(&header, io::empty()).unwrap();
        }
        builder.into_inner().unwrap().finish().unwrap()
    }

    #[test]
    fn nothing_that_could_be_unpacked_outside_its_folder_is_stored() {
        use EntryType::*;
        let outcome =
            |upload: &[u8]| rewrite(upload, &mut Vec::new()).map_or_else(|error| error.to_string(), |()| "ok".into());
        for (entries, expected) in [
            (&[("./", Directory), ("a/b", Regular), ("a", Directory), ("link", Symlink)][..], "ok"),
            (&[("../a", Regular)], "outside"),
            (&[("/a", Regular)], "outside"),
            (&[("a", Symlink), ("a/b", Regular)], "below a link"),
            (&[("a/b", Regular), ("a", Symlink)], "twice"),
            (&[("a", Symlink), ("./a", Regular)], "twice"),
            (&[("a", Link)], "is no file"),
            (&[], "empty"),
        ] {
            assert!(outcome(&upload(entries)).contains(expected), "{entries:?}: {}", outcome(&upload(entries)));
        }
        let mut deep = Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
        deep.append_dir("a/".repeat(500_000), ".").unwrap();
        assert!(outcome(&deep.into_inner().unwrap().finish().unwrap()).contains("too long"));
        let whole = upload(&[("a", Regular)]);
        assert_ne!(outcome(&whole[..whole.len() - 3]), "ok");
    }
}
