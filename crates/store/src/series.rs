//! The history of figures, as means over steps of a few lengths.

use allot_core::{Span, Time};

use crate::Result;
use crate::sql::{Pool, Statement, Value, inserts, sql};

/// The mean values of one subject's figures over one step of time.
#[derive(Clone, Debug, PartialEq)]
pub struct Means {
    pub subject: String,
    pub start: Time,
    /// How much of the step the means cover.
    pub covered: Span,
    pub figures: String,
}

#[derive(Clone)]
pub struct Series(pub(crate) Pool);

impl Series {
    /// Stores means, replacing any with the same subject, step and start. It also deletes the means of this step that
    /// began before `since`.
    pub async fn store(&self, step: Span, all: Vec<Means>, since: Time) -> Result<()> {
        let replace =
            "ON CONFLICT (subject, step, start) DO UPDATE SET covered = excluded.covered, figures = excluded.figures";
        let row = |means: Means| -> [Value; 5] {
            [means.subject.into(), step.0.into(), means.start.0.into(), means.covered.0.into(), means.figures.into()]
        };
        let forget = sql("DELETE FROM series WHERE step = $1 AND start < $2").bind(step.0).bind(since.0);
        let statements = inserts(("INSERT INTO series VALUES", replace), all.into_iter().map(row)).chain([forget]);
        self.0.together(statements.collect(), None).await.map(drop)
    }

    /// Returns the means of one subject, or of all subjects, oldest first.
    pub async fn since(&self, step: Span, since: Time, subject: Option<&str>) -> Result<Vec<Means>> {
        let mut select: Statement =
            sql("SELECT subject, start, covered, figures FROM series WHERE step = $1 AND start >= $2")
                .bind(step.0)
                .bind(since.0);
        if let Some(subject) = subject {
            select.push(" AND subject = ").push_bind(subject);
        }
        select.push(" ORDER BY start");
        let means = |(subject, start, covered, figures): (String, i64, i64, String)| Means {
            subject,
            start: Time(start as u64),
            covered: Span(covered as u64),
            figures,
        };
        Ok(self.0.rows(select).await?.into_iter().map(means).collect())
    }
}
