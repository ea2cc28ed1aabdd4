//! The part of the upgrade from format 1 that SQL cannot do.
//!
//! Format 1 kept the layout whole in a setting, and every past layout in `history`. Only a leader upgrades, in one
//! transaction, so a server of the old release can go on leading while new ones stand by.

use std::sync::Arc;

use allot_core::Time;
use allot_core::layout::Layout;

use crate::layout::{write_layout, write_ownership};
use crate::records::decode;
use crate::sql::{Connection, sql};
use crate::{Result, Store};

/// A server of the old release cannot read this as a layout, so it never takes the database for an empty one.
const UPGRADED: &str = "in the table `layout`";
/// A row of `history` is a layout between this and a closing brace.
const LAYOUT_CHANGE: &str = r#"{"layout":"#;

impl Store {
    pub(crate) async fn upgrade(&mut self) -> Result<()> {
        let setting = self.setting("layout").await?;
        if setting.as_deref() == Some(UPGRADED) {
            return Ok(());
        }
        let layout: Layout = setting.as_deref().map(decode).transpose()?.unwrap_or_default();
        let mut connection = self.begin().await?;
        self.pass_fence(
            &mut connection,
            sql("UPDATE leader SET last_commit = \
            coalesce((SELECT at FROM history ORDER BY sequence DESC LIMIT 1), 0)"),
        )
        .await?;
        let (last_commit,): (i64,) = connection.row(sql("SELECT last_commit FROM leader")).await?;
        let last_in_history = move_past_layouts(&mut connection).await?;
        write_ownership(&mut connection, &last_in_history, &layout, Time(last_commit as u64)).await?;
        write_layout(&mut connection, &Layout::default(), &layout).await?;
        let mark = "INSERT INTO settings VALUES ('layout', $1) ON CONFLICT (name) DO UPDATE SET value = $1";
        connection.execute(sql(mark).bind(UPGRADED)).await?;
        connection.execute(sql("DROP TABLE history")).await?;
        self.finish(connection).await?;
        self.layout = Arc::new(layout);
        Ok(())
    }
}

/// Turns the layouts in `history` into ownership rows, and returns the last layout.
async fn move_past_layouts(connection: &mut Connection) -> Result<Layout> {
    let all = r#"SELECT sequence, at FROM history WHERE substr(change, 1, 10) = '{"layout":' ORDER BY sequence"#;
    let mut last = Layout::default();
    // Layouts are read one at a time, since a large cluster's is megabytes long.
    for (sequence, at) in connection.rows::<(i64, i64)>(sql(all)).await? {
        let (change,): (String,) =
            connection.row(sql("SELECT change FROM history WHERE sequence = $1").bind(sequence)).await?;
        let text = change.strip_prefix(LAYOUT_CHANGE).and_then(|rest| rest.strip_suffix('}')).unwrap_or_default();
        match decode(text) {
            Ok(layout) => {
                write_ownership(connection, &last, &layout, Time(at as u64)).await?;
                last = layout;
            }
            Err(error) => tracing::error!("a past configuration cannot be read, and is left out of bills ({error})"),
        }
    }
    Ok(last)
}
