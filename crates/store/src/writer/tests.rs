use allot_core::executor::Report;
use allot_core::job::{State, WorkerEnd};
use allot_core::layout::{Edit, Layout, Machine};
use allot_core::scheduler::{ArraySpec, Request};
use allot_core::{Priority, QueueId, Scheduler, Time, WorkerId};

use super::*;
use crate::Filter;

const SECRET: &str = "correct-horse-battery-staple";

struct Bench {
    folder: tempfile::TempDir,
    store: Store,
    scheduler: Scheduler,
    submitted: BTreeMap<JobId, Submitted>,
}

impl Bench {
    /// One node with one CPU.
    async fn new() -> Bench {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("db")).await.unwrap();
        let mut scheduler = Scheduler::default();
        let machine = Machine { name: "n1".into(), cpu: 1000, ..Machine::default() };
        let layout = Edit::refresh().perform(scheduler.cell(), &[machine], "admin", Time(0)).unwrap();
        scheduler.reconfigure(Time(0), layout, false).unwrap();
        Bench { folder, store, scheduler, submitted: BTreeMap::new() }
    }

    fn submit(&mut self, request: Request) -> JobId {
        let id = self.scheduler.submit(Time(1), request, |_| Vec::new()).unwrap();
        let environment =
            Environment { stated: BTreeMap::new(), inherited: Some([("KEY".into(), SECRET.into())].into()) };
        self.submitted.insert(id, Submitted { request: "{}".into(), environment, idempotency_key: None });
        self.scheduler.plan(Time(1));
        id
    }

    fn exit(&mut self, job: JobId) {
        let end = WorkerEnd::Exited { code: 0, signalled: false, note: None };
        self.scheduler
            .report(Time(2), Report::Ended { worker: WorkerId { job, attempt: 1, worker: 0 }, at: Time(2), end });
        self.scheduler.plan(Time(2));
    }

    async fn commit(&mut self) -> Result<()> {
        let outbox = self.scheduler.take_outbox();
        let batch = Batch {
            cell: self.scheduler.cell(),
            outbox: &outbox,
            submitted: &self.submitted,
            settings: &BTreeMap::new(),
        };
        self.store.commit(batch).await
    }

    fn files_hold(&self, text: &str) -> bool {
        let mut files =
            std::fs::read_dir(self.folder.path()).unwrap().map(|entry| std::fs::read(entry.unwrap().path()).unwrap());
        files.any(|bytes| bytes.windows(text.len()).any(|window| window == text.as_bytes()))
    }
}

fn array_of(members: u32) -> Request {
    Request { array: Some(ArraySpec { indices: (0..members).collect(), limit: None }), ..Request::default() }
}

/// `kill -9` cannot show this: only a loss of power tells FULL from NORMAL.
#[tokio::test]
async fn commits_are_synced_to_a_write_ahead_log() {
    let mut bench = Bench::new().await;
    let connection = &mut bench.store.connection;
    let journal: String = query_scalar("PRAGMA journal_mode").fetch_one(&mut *connection).await.unwrap();
    let synchronous: i64 = query_scalar("PRAGMA synchronous").fetch_one(connection).await.unwrap();
    assert_eq!((&*journal, synchronous), ("wal", 2));
}

#[tokio::test]
async fn what_is_loaded_is_what_was_committed_and_what_the_history_replays_to() {
    let mut bench = Bench::new().await;
    let first = bench.submit(Request::default());
    bench.submit(Request { priority: Some(Priority::Low), ..array_of(200) });
    bench.commit().await.unwrap();
    bench.exit(first);
    bench.submit(Request { priority: Some(Priority::High), ..Request::default() });
    bench.scheduler.update_node(Time(3), NodeId(0), |status| status.ignore_foreign = true);
    bench.commit().await.unwrap();

    let mut replayed = Cell::default();
    let history = query_as::<_, (i64, String)>("SELECT at, change FROM history ORDER BY sequence");
    for (at, change) in history.fetch_all(&mut bench.store.connection).await.unwrap() {
        replayed.apply(Time(at as u64), from_str(&change).unwrap());
    }
    let expected = bench.scheduler.cell();
    assert!(expected.jobs().any(|job| job.claim.is_some()));
    for cell in [Cell::restore(bench.store.load().await.unwrap()), replayed] {
        assert!(cell.jobs().eq(expected.jobs()));
        assert_eq!((cell.layout(), cell.next_id()), (expected.layout(), expected.next_id()));
        assert!(cell.status(NodeId(0)).ignore_foreign);
    }
    let ended = Filter { states: vec![State::Succeeded], ..Filter::default() };
    assert_eq!(bench.store.reader().ids(&ended).await.unwrap(), [first]);
}

#[tokio::test]
async fn a_deposed_server_commits_nothing() {
    let mut bench = Bench::new().await;
    let mut successor = Store::open(&bench.folder.path().join("db")).await.unwrap();
    bench.submit(Request::default());
    assert!(matches!(bench.commit().await, Err(Error::Deposed)));
    assert_eq!(successor.load().await.unwrap().last_serial, 0);
}

#[tokio::test]
async fn an_inherited_environment_leaves_the_disk_with_the_last_member() {
    let mut bench = Bench::new().await;
    let array = bench.submit(array_of(2));
    bench.exit(array.member(0));
    bench.commit().await.unwrap();
    bench.store.scrub().await.unwrap();
    assert!(bench.files_hold(SECRET));

    bench.exit(array.member(1));
    bench.commit().await.unwrap();
    assert!(bench.store.needs_scrub());
    bench.store.scrub().await.unwrap();
    assert!(!bench.files_hold(SECRET));
}

#[tokio::test]
async fn a_database_from_a_newer_release_is_refused() {
    let mut bench = Bench::new().await;
    let future = "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time) VALUES (999, '', 1, x'', 0)";
    query(future).execute(&mut bench.store.connection).await.unwrap();
    assert!(matches!(Store::open(&bench.folder.path().join("db")).await, Err(Error::Migration(_))));
}

#[tokio::test]
async fn the_mix_of_shapes_and_past_use_outlive_their_jobs_and_the_server() {
    let mut bench = Bench::new().await;
    let (mut layout, queue) = (Layout::clone(bench.scheduler.cell().layout()), QueueId(0));
    layout[queue].policies.order = Some("fair".to_owned());
    bench.scheduler.reconfigure(Time(0), layout, false).unwrap();
    let job = bench.submit(Request { user: "x".to_owned(), ..Request::default() });
    bench.exit(job);
    bench.commit().await.unwrap();

    let (before, after) = (bench.scheduler.cell(), Cell::restore(bench.store.load().await.unwrap()));
    assert_eq!((after.mix(queue), after.mix(queue).edition().len()), (before.mix(queue), 1));
    for user in [None, Some("x")] {
        let [was, is] = [before, &after].map(|cell| cell.past_use(queue, "default", user)[1]);
        assert!(was > 0.0 && (is / was - 1.0).abs() < 1e-12, "{was} became {is}");
    }
}

#[tokio::test]
async fn a_database_with_only_the_first_schema_opens_whole() {
    let mut bench = Bench::new().await;
    bench.submit(array_of(2));
    bench.commit().await.unwrap();
    let first_schema = "DROP TABLE lore; DELETE FROM _sqlx_migrations WHERE version > 1; \
        UPDATE submissions SET spec = json_remove(spec, '$.borrow')";
    sqlx::raw_sql(first_schema).execute(&mut bench.store.connection).await.unwrap();

    bench.store = Store::open(&bench.folder.path().join("db")).await.unwrap();
    assert!(Cell::restore(bench.store.load().await.unwrap()).jobs().eq(bench.scheduler.cell().jobs()));
    bench.submit(array_of(100));
    bench.commit().await.unwrap();
}
