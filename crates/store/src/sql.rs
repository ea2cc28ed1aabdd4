//! One way to run a statement on either database. Both read the same SQL, with `$1` for a parameter.

use std::fmt::Write;
use std::time::Duration;

use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, FromRow, PgConnection, PgPool, SqliteConnection, SqlitePool};

use crate::{Error, Result};

/// A statement over the network that takes longer is taken to be lost.
const TIMEOUT: Duration = Duration::from_secs(15);
/// Keeps a statement within the databases' limits on parameters.
const ROWS_PER_STATEMENT: usize = 64;

pub enum Value {
    Number(Option<i64>),
    Text(Option<String>),
    Bytes(Vec<u8>),
}

macro_rules! values {
    ($($from:ty: $convert:expr,)*) => {
        $(impl From<$from> for Value {
            fn from(value: $from) -> Value {
                $convert(value)
            }
        })*
    };
}

values! {
    i64: |number| Value::Number(Some(number)),
    u64: |number| Value::Number(Some(number as i64)),
    u32: |number| Value::Number(Some(i64::from(number))),
    Option<u64>: |number: Option<u64>| Value::Number(number.map(|number| number as i64)),
    String: |text| Value::Text(Some(text)),
    Option<String>: Value::Text,
    // PostgreSQL has no NUL in text, and nothing that we store does.
    &str: |text: &str| Value::Text(Some(text.replace('\0', "\u{fffd}"))),
    Vec<u8>: Value::Bytes,
}

/// An SQL statement with its parameters. The text comes only from our code, and outside input goes in as a parameter.
pub struct Statement {
    text: String,
    values: Vec<Value>,
    /// Whether the placeholders that are pushed are `?`. SQLite searches through numbered ones for each that it binds.
    is_positional: bool,
}

pub fn sql(text: &'static str) -> Statement {
    Statement { text: text.to_owned(), values: Vec::new(), is_positional: false }
}

impl Statement {
    /// Binds a value to the next placeholder that is already in the text.
    pub fn bind(mut self, value: impl Into<Value>) -> Statement {
        self.values.push(value.into());
        self
    }

    pub fn push(&mut self, text: &'static str) -> &mut Statement {
        self.text += text;
        self
    }

    /// Adds a placeholder to the text, and binds a value to it.
    pub fn push_bind(&mut self, value: impl Into<Value>) -> &mut Statement {
        self.values.push(value.into());
        if self.is_positional {
            self.text.push('?');
        } else {
            _ = write!(self.text, "${}", self.values.len());
        }
        self
    }

    /// The sum keeps SQLite from compiling the statement again for each value that is bound.
    pub fn push_limit(&mut self, limit: impl Into<Value>) -> &mut Statement {
        self.push(" LIMIT 0 + ").push_bind(limit)
    }

    pub fn push_list(&mut self, values: impl IntoIterator<Item = impl Into<Value>>) -> &mut Statement {
        for (index, value) in values.into_iter().enumerate() {
            self.push(if index == 0 { "(" } else { ", " }).push_bind(value);
        }
        self.push(")")
    }
}

pub trait Row: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin {}
impl<T: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin> Row for T {}

pub async fn within<T>(timeout: Duration, work: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    Ok(tokio::time::timeout(timeout, work).await.map_err(|_| Error::Timeout)??)
}

macro_rules! bound {
    ($query:path, $statement:expr) => {
        $statement.values.into_iter().fold($query(AssertSqlSafe($statement.text)), |query, value| match value {
            Value::Number(number) => query.bind(number),
            Value::Text(text) => query.bind(text),
            Value::Bytes(bytes) => query.bind(bytes),
        })
    };
}

macro_rules! runner {
    ($name:ident, $($this:tt)*) => {
        impl $name {
            /// Returns how many rows it changed.
            pub async fn execute(self: $($this)* Self, statement: Statement) -> Result<u64> {
                Ok(match self {
                    $name::Sqlite(on) => bound!(sqlx::query, statement).execute(on).await?.rows_affected(),
                    $name::Postgres(on) => within(TIMEOUT, bound!(sqlx::query, statement).execute(on)).await?.rows_affected(),
                })
            }

            pub async fn rows<T: Row>(self: $($this)* Self, statement: Statement) -> Result<Vec<T>> {
                match self {
                    $name::Sqlite(on) => Ok(bound!(sqlx::query_as, statement).fetch_all(on).await?),
                    $name::Postgres(on) => within(TIMEOUT, bound!(sqlx::query_as, statement).fetch_all(on)).await,
                }
            }

            pub async fn row<T: Row>(self: $($this)* Self, statement: Statement) -> Result<T> {
                Ok(self.rows(statement).await?.pop().ok_or(sqlx::Error::RowNotFound)?)
            }
        }
    };
}

pub enum Connection {
    Sqlite(SqliteConnection),
    Postgres(PgConnection),
}

#[derive(Clone)]
pub enum Pool {
    Sqlite(SqlitePool),
    Postgres(PgPool),
}

runner!(Connection, &mut);
runner!(Pool, &);

/// Returns statements that insert the rows, several in each. The rows go between `before`, which ends in `VALUES`, and
/// `after`.
pub fn inserts<const N: usize>(
    around: (&'static str, &'static str),
    rows: impl Iterator<Item = [Value; N]>,
) -> impl Iterator<Item = Statement> {
    inserts_with(false, around, rows)
}

fn inserts_with<const N: usize>(
    is_positional: bool,
    (before, after): (&'static str, &'static str),
    rows: impl Iterator<Item = [Value; N]>,
) -> impl Iterator<Item = Statement> {
    let mut rows = rows.peekable();
    std::iter::from_fn(move || {
        rows.peek()?;
        let mut insert = Statement { is_positional, ..sql(before) };
        for (index, row) in rows.by_ref().take(ROWS_PER_STATEMENT).enumerate() {
            insert.push(if index == 0 { " " } else { ", " }).push_list(row);
        }
        insert.push(" ").push(after);
        Some(insert)
    })
}

impl Connection {
    pub async fn insert<const N: usize>(
        &mut self,
        around: (&'static str, &'static str),
        rows: impl Iterator<Item = [Value; N]> + Send,
    ) -> Result<()> {
        for insert in inserts_with(matches!(self, Connection::Sqlite(_)), around, rows) {
            self.execute(insert).await?;
        }
        Ok(())
    }
}

impl Pool {
    /// Runs statements in one transaction, and returns whether it committed. It rolls back if `expected` is set and the
    /// first statement changes another number of rows.
    pub async fn together(&self, statements: Vec<Statement>, expected: Option<u64>) -> Result<bool> {
        macro_rules! on {
            ($pool:expr) => {
                within(TIMEOUT, async {
                    let mut transaction = $pool.begin().await?;
                    let mut expected = expected;
                    for statement in statements {
                        let changed = bound!(sqlx::query, statement).execute(&mut *transaction).await?.rows_affected();
                        if expected.take().is_some_and(|rows| rows != changed) {
                            return Ok(false);
                        }
                    }
                    transaction.commit().await.map(|()| true)
                })
                .await
            };
        }
        match self {
            Pool::Sqlite(pool) => on!(pool),
            Pool::Postgres(pool) => on!(pool),
        }
    }

    /// SQLite tidies its files when the last connection closes. PostgreSQL may be away, and needs nothing.
    pub async fn close(&self) {
        if let Pool::Sqlite(pool) = self {
            pool.close().await;
        }
    }
}
