//! Archives of jobs' files: where they are kept, and the commands that pack and unpack them beside a worker.
//!
//! The commands need only `sh`, `tar` and the like, and run with the job's own rights.

use std::cell::Cell;
use std::io::{self, Read};
use std::rc::Rc;

use allot_core::JobId;
use futures_util::future::BoxFuture;

use crate::Chunks;

/// Storage for jobs' files, by name. Most are gzipped tar archives.
pub trait ArchiveStore: Send + Sync {
    fn read<'a>(&'a self, name: &'a str) -> BoxFuture<'a, anyhow::Result<Option<Chunks>>>;

    /// Replaces an archive once all of it has come. One that is a job's own expires with that job.
    fn write<'a>(&'a self, name: &'a str, job: Option<JobId>, data: Chunks) -> BoxFuture<'a, anyhow::Result<()>>;
}

/// Returns the name of a snapshot's archive. Each user has their own, so nobody can claim or replace another's.
pub fn snapshot_name(user: &str, id: &str) -> String {
    format!("snapshot/{user}/{id}")
}

/// A reader that fails once it has used up an allowance, which its owner renews.
pub struct Allowance<R>(R, Rc<Cell<u64>>);

impl<R: Read> Read for Allowance<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(length as u64).ok_or(io::Error::other("an entry's name is too long"))?;
        self.1.set(left);
        Ok(length)
    }
}

/// Visits the entries of a tar archive that a user has made, and returns its reader at the end. It fails for one that is
/// cut short, and for a huge name, which the library would read into memory.
pub fn for_each_entry<R: Read>(
    archive: R,
    visit: impl FnMut(&mut tar::Entry<Allowance<R>>) -> io::Result<()>,
) -> io::Result<R> {
    let mut rest = visit_entries(archive, false, visit)?;
    // An archive ends in two empty blocks, of which the first has been read. An error or a checksum may follow.
    rest.read_exact(&mut [0; 512]).map_err(|error| io::Error::other(format!("it was cut short ({error})")))?;
    io::copy(&mut rest, &mut io::sink())?;
    Ok(rest)
}

/// With `is_several`, archives follow one another, and the caller must tell whether all have come.
pub fn visit_entries<R: Read>(
    archive: R,
    is_several: bool,
    mut visit: impl FnMut(&mut tar::Entry<Allowance<R>>) -> io::Result<()>,
) -> io::Result<R> {
    const HEADER_BYTES: u64 = 32 << 10;
    let allowance = Rc::new(Cell::new(HEADER_BYTES));
    let mut archive = tar::Archive::new(Allowance(archive, allowance.clone()));
    archive.set_ignore_zeros(is_several);
    for entry in archive.entries()? {
        let mut entry = entry?;
        allowance.set(u64::MAX);
        visit(&mut entry)?;
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(HEADER_BYTES);
    }
    Ok(archive.into_inner().0)
}

fn shell(script: &str, arguments: &[&str]) -> Vec<String> {
    ["/bin/sh", "-c", script, "allot"].iter().chain(arguments).map(|&word| word.to_owned()).collect()
}

/// Returns the command that unpacks a snapshot into a new folder. The folder appears whole or not at all, and one that
/// exists is left alone, since it has the outputs of earlier attempts. The two folders above it get the mode of the
/// job's own, so that a group which shares that can share them.
pub fn unpack_snapshot(folder: &str) -> Vec<String> {
    let script = r#"
        runs=${1%/*} && mkdir -p "${runs%/*/*}/" && mode=$(stat -Lc %a "${runs%/*/*}/") || exit
        for d in "${runs%/*}" "$runs"; do [ -d "$d" ] || mkdir -m "$mode" "$d" || [ -d "$d" ] || exit; done
        cd "$runs" && { [ -e .gitignore ] || echo '*' >.gitignore; } && t=$(mktemp -d .unpacking.XXXXXX) || exit
        if [ -d "$1" ]; then
            owner=$(stat -c %u "$t") && rmdir "$t" && [ "$(stat -c %u "$1")" = "$owner" ] && exit
            echo "$1 is another account's" >&2; exit 1
        fi
        mkdir "$t/${1##*/}" && tar -xzof - -C "$t/${1##*/}" && { mv "$t/${1##*/}" . || [ -d "$1" ]; }
        code=$?
        rm -rf "$t"
        exit $code"#;
    shell(script, &[folder])
}

/// Returns the command that writes a tar archive of a path. A folder's first entry is `./`.
pub fn pack_path(path: &str) -> Vec<String> {
    let script = r#"
        case $1 in /*) ;; *) set -- "$PWD/$1" ;; esac
        if [ -d "$1" ]; then cd "$1" && exec tar -cf - .
        elif [ -f "$1" ] && [ -r "$1" ]; then cd "${1%/*}/" && exec tar -chf - "./${1##*/}"
        else echo "there is no file or folder $1 that the job may read" >&2; exit 1; fi"#;
    shell(script, &[path])
}

/// Returns the command that unpacks a gzipped tar archive of one file or folder, as `cp -R` would copy that to a path.
pub fn unpack_to_path(path: &str) -> Vec<String> {
    // It is unpacked apart first, so that an upload that breaks off replaces nothing. Only gzip's checksum shows that.
    let script = r#"
        case $1 in /*) ;; *) set -- "$PWD/$1" ;; esac
        if [ -d "$1" ]; then t=$1; else t=${1%/*}; fi
        mkdir -p "$t/" && t=$(mktemp -d "$t/.allot.XXXXXX") || exit
        trap '' HUP PIPE
        tar -xzof - -C "$t"
        code=$?
        for f in "$t"/* "$t"/.[!.]* "$t"/..?*; do
            [ $code = 0 ] && { [ -e "$f" ] || [ -L "$f" ]; } || continue
            if [ -d "$1/${f##*/}" ]; then cp -RPp "$f" "$1"; else mv -f "$f" "$1"; fi
            code=$?
        done
        rm -rf "$t"
        exit $code"#;
    shell(script, &[path])
}
