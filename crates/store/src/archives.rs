//! Snapshots, and the outputs of pods. They are in the database so that a standby and a backup have them too.

use std::io;

use allot_core::{JobId, Time};
use allot_executor::{ArchiveStore, Chunks, host, now, produce};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;

use crate::Result;
use crate::sql::{Pool, sql};

const PIECE_BYTES: usize = 1 << 20;
const PIECES_PER_REMOVAL: u64 = 16;

#[derive(Clone)]
pub struct Archives(pub(crate) Pool);

impl Archives {
    /// Keeps an archive for a while longer, whether or not a job uses it. Returns whether it exists.
    pub async fn touch(&self, name: &str) -> Result<bool> {
        let touch = sql("UPDATE archives SET touched = $1 WHERE name = $2").bind(now().0).bind(name);
        Ok(self.0.execute(touch).await? == 1)
    }

    /// Removes part of an archive that no job uses and that was last touched before `before`. Returns whether there was
    /// one.
    pub async fn remove_some(&self, before: Time) -> Result<bool> {
        // It loses its name first, so that nobody finds a part of it.
        let unname = "UPDATE archives SET name = NULL WHERE name IS NOT NULL AND touched < $1 \
            AND NOT EXISTS (SELECT 1 FROM submissions WHERE snapshot = archives.name) \
            AND NOT EXISTS (SELECT 1 FROM submissions s WHERE s.serial = archives.serial)";
        let unused = || sql("SELECT id FROM archives WHERE name IS NULL AND touched < $1 LIMIT 1").bind(before.0);
        let Some((id,)) = self.0.rows::<(i64,)>(unused()).await?.pop() else {
            return Ok(self.0.execute(sql(unname).bind(before.0)).await? > 0);
        };
        self.remove_part(id).await?;
        Ok(true)
    }

    /// Returns whether the archive has gone.
    async fn remove_part(&self, id: i64) -> Result<bool> {
        let pieces = "DELETE FROM archive_pieces WHERE archive = $1 AND number IN \
            (SELECT number FROM archive_pieces WHERE archive = $1 LIMIT $2)";
        let is_empty = self.0.execute(sql(pieces).bind(id).bind(PIECES_PER_REMOVAL)).await? < PIECES_PER_REMOVAL;
        if is_empty {
            self.0.execute(sql("DELETE FROM archives WHERE id = $1").bind(id)).await?;
        }
        Ok(is_empty)
    }

    /// Fails if more pieces would leave too little of the disk for scheduling to go on. PostgreSQL's cannot be seen.
    async fn check_room(&self) -> anyhow::Result<()> {
        let Pool::Sqlite(pool) = &self.0 else { return Ok(()) };
        let (free, size) = host::disk_room(pool.connect_options().get_filename())?;
        if free < host::disk_reserve(size) {
            let unused = sql("SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size");
            let (unused,): (i64,) = self.0.row(unused).await?;
            anyhow::ensure!(free + unused as u64 >= host::disk_reserve(size), "the server's disk is nearly full");
        }
        Ok(())
    }

    async fn write_pieces(&self, id: i64, mut data: Chunks) -> anyhow::Result<u64> {
        let (mut piece, mut count) = (Vec::new(), 0_u64);
        loop {
            let chunk = data.next().await.transpose()?;
            piece.extend_from_slice(chunk.as_deref().unwrap_or_default());
            if piece.len() >= PIECE_BYTES || chunk.is_none() {
                // A small archive is no threat to the disk.
                if count > 0 {
                    self.check_room().await?;
                }
                let insert = sql("INSERT INTO archive_pieces VALUES ($1, $2, $3)").bind(id).bind(count);
                let touch = sql("UPDATE archives SET touched = $1 WHERE id = $2").bind(now().0).bind(id);
                let is_stored = self.0.together(vec![touch, insert.bind(std::mem::take(&mut piece))], Some(1)).await?;
                anyhow::ensure!(is_stored, "it came so slowly that it has expired");
                count += 1;
            }
            if chunk.is_none() {
                return Ok(count);
            }
        }
    }
}

impl ArchiveStore for Archives {
    fn read<'a>(&'a self, name: &'a str) -> BoxFuture<'a, anyhow::Result<Option<Chunks>>> {
        Box::pin(async move {
            let found = self.0.rows::<(i64, i64)>(sql("SELECT id, pieces FROM archives WHERE name = $1").bind(name));
            let Some((id, pieces)) = found.await?.pop() else { return Ok(None) };
            let pool = self.0.clone();
            Ok(Some(produce(async move |output| {
                for number in 0..pieces {
                    let select = sql("SELECT data FROM archive_pieces WHERE archive = $1 AND number = $2");
                    let (data,) = pool.row(select.bind(id).bind(number)).await.map_err(io::Error::other)?;
                    _ = output.send(Ok(data)).await;
                }
                Ok(())
            })))
        })
    }

    fn write<'a>(&'a self, name: &'a str, job: Option<JobId>, data: Chunks) -> BoxFuture<'a, anyhow::Result<()>> {
        Box::pin(async move {
            let id = (getrandom::u64()? >> 1) as i64;
            let insert = sql("INSERT INTO archives VALUES ($1, NULL, $2, 0, $3)");
            self.0.execute(insert.bind(id).bind(job.map(JobId::serial)).bind(now().0)).await?;
            let pieces = self.write_pieces(id, data).await;
            // The next try needs its room. What cannot be removed now expires.
            while pieces.is_err() && matches!(self.remove_part(id).await, Ok(false)) {}
            let pieces = pieces?;
            // The old one stays for a while, for those who are reading it.
            let replace = sql("UPDATE archives SET name = NULL, touched = $1 WHERE name = $2").bind(now().0).bind(name);
            let publish = sql("UPDATE archives SET name = $1, pieces = $2, touched = $3 WHERE id = $4");
            let touched = if job.is_some() { 0 } else { now().0 };
            self.0.together(vec![replace, publish.bind(name).bind(pieces).bind(touched).bind(id)], None).await?;
            Ok(())
        })
    }
}
