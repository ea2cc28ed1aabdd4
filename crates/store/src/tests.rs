use std::collections::BTreeMap;
use std::process::Command;

use allot_api::job::{Environment, JobFile};
use allot_core::cell::Cell;
use allot_core::directive::Report;
use allot_core::edit::Edit;
use allot_core::job::{JobEvent, State, WorkerEnd};
use allot_core::layout::Layout;
use allot_core::machine::Machine;
use allot_core::rules::Rules;
use allot_core::scheduler::{ArraySpec, Request};
use allot_core::usage::{Journal, Ownership};
use allot_core::{JobId, NodeId, Priority, QueueId, Scheduler, Span, Time, WorkerId};
use allot_executor::{LogEnd, LogStore};

use crate::sql::sql;
use crate::*;

const SECRET: &str = "correct-horse-battery-staple";

/// Makes each function a test on SQLite and another on PostgreSQL.
macro_rules! on_both {
    ($($story:ident,)*) => {
        $(mod $story {
            #[tokio::test]
            async fn sqlite() {
                super::$story(super::Bench::on(false).await).await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL"]
            async fn postgres_too() {
                super::$story(super::Bench::on(true).await).await;
            }
        })*
    };
}

on_both! {
    commits_are_synced,
    what_is_loaded_is_what_was_committed_and_so_are_the_events,
    an_edit_writes_only_the_rows_that_it_changes,
    the_whole_layouts_of_format_1_become_the_same_rows_as_edits_do,
    a_deposed_server_commits_nothing,
    an_inherited_environment_is_erased_with_the_last_member,
    a_database_from_a_newer_release_is_refused,
    the_mix_of_shapes_and_past_use_outlive_their_jobs_and_the_server,
    a_commit_that_fails_halfway_leaves_nothing,
    a_large_array_gets_its_rows_over_several_commits,
    a_large_array_is_whole_after_a_crash_between_its_commits,
    jobs_are_found_by_filters_and_keys,
    an_ended_job_enters_the_ledger_once,
    a_scope_is_paged_through_in_order_whichever_of_its_names_a_job_has,
    live_jobs_are_found_alike_among_few_and_among_many,
    a_job_expires_once_it_is_settled_and_its_array_has_ended,
    a_log_is_read_from_any_offset_and_takes_each_piece_once,
    means_replace_their_forerunners_and_old_ones_of_their_step_go,
}

struct Bench {
    store: Box<Store>,
    location: Location,
    folder: tempfile::TempDir,
    scheduler: Scheduler,
    pending: PendingRecords,
    /// All the events that have been committed.
    events: Vec<JobEvent>,
}

fn postgres(verb: &str, folder: &tempfile::TempDir) -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/test-postgres");
    let output = Command::new(script).arg(verb).arg(folder.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

/// Waits for the lease of an earlier leader to run out.
async fn lead(location: &Location) -> Box<Store> {
    let mut candidate = Candidate::open(location).await.unwrap();
    loop {
        if let Election::Won(store) = candidate.try_to_lead("here").await.unwrap() {
            return store;
        }
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        postgres("stop", &self.folder);
    }
}

impl Bench {
    /// Sets up a new database, and a cluster of one node with one CPU.
    async fn on(is_postgres: bool) -> Bench {
        let folder = tempfile::tempdir().unwrap();
        let url = if is_postgres { postgres("up", &folder) } else { folder.path().join("db").display().to_string() };
        let location = Location::parse(&url).unwrap();
        let store = lead(&location).await;
        let mut scheduler = Scheduler::default();
        let machine = Machine { name: "n1".into(), cpu: 1000, ..Machine::default() };
        let layout = Edit::refresh().perform(scheduler.cell(), &[machine], "admin", Time(0)).unwrap();
        scheduler.reconfigure(Time(0), layout, false).unwrap();
        Bench { folder, location, store, scheduler, pending: PendingRecords::default(), events: Vec::new() }
    }

    fn submit(&mut self, request: Request) -> JobId {
        let id = self.scheduler.submit(Time(1), request, |_| Vec::new()).unwrap();
        let environment =
            Environment { stated: BTreeMap::new(), inherited: Some([("KEY".into(), SECRET.into())].into()) };
        let request = StoredRequest::new(&JobFile::default(), &Default::default());
        self.pending
            .submitted
            .insert(id, Submitted::new(request, &Default::default(), environment, Some(format!("key-{id}"))));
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
        self.events.extend(outbox.events.iter().cloned());
        let batch = Batch { at: Time(2), cell: self.scheduler.cell(), outbox: &outbox, pending: &self.pending };
        self.store.commit(batch).await
    }

    async fn unsettled(&self) -> Vec<JobId> {
        self.store.reader().ids(&Filter { only_unsettled: true, ..Filter::default() }).await.unwrap()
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

const LARGE: u32 = 7 * unwritten::ROWS_AT_ONCE as u32;

/// Commits a large array, and then changes to members that have no row yet.
async fn begin_large_array(bench: &mut Bench) -> JobId {
    let array = Some(ArraySpec { indices: (0..LARGE).map(|index| 2 * index).collect(), limit: Some(LARGE / 2) });
    let id = bench.submit(Request { array, ..Request::default() });
    bench.commit().await.unwrap();
    bench.scheduler.cancel(Time(2), id.member(2 * LARGE - 2), "it is not needed");
    bench.scheduler.hold(Time(2), id.member(2 * LARGE - 4), true).unwrap();
    bench.scheduler.set_time_limit(Time(2), id, Span::secs(60)).unwrap();
    bench.commit().await.unwrap();
    assert!(bench.store.lacks_rows_of(id));
    assert!(bench.store.reader().states(id).await.unwrap()[&State::Pending] < u64::from(LARGE / 2));
    id
}

async fn check_large_array(bench: &mut Bench, id: JobId) {
    let states = [(State::Pending, u64::from(LARGE) - 2), (State::Starting, 1), (State::Cancelled, 1)];
    assert_eq!(bench.store.reader().states(id).await.unwrap(), states.into());
    assert_eq!(bench.store.rows::<(String,)>(sql("SELECT name FROM records")).await.unwrap(), []);
    assert!(Cell::restore(bench.store.load().await.unwrap()).jobs().eq(bench.scheduler.cell().jobs()));
}

async fn a_large_array_gets_its_rows_over_several_commits(mut bench: Bench) {
    let id = begin_large_array(&mut bench).await;
    while bench.store.has_unwritten_rows() {
        bench.commit().await.unwrap();
    }
    check_large_array(&mut bench, id).await;
}

async fn a_large_array_is_whole_after_a_crash_between_its_commits(mut bench: Bench) {
    let id = begin_large_array(&mut bench).await;
    bench.store.close().await.unwrap();
    bench.store = lead(&bench.location).await;
    bench.store.load().await.unwrap();
    check_large_array(&mut bench, id).await;
}

/// `kill -9` cannot show this: only a loss of power tells FULL from NORMAL.
async fn commits_are_synced(mut bench: Bench) {
    let (question, answer) = if bench.store.is_shared() {
        ("SELECT current_setting('fsync') || current_setting('synchronous_commit')", "onon")
    } else {
        ("SELECT journal_mode || synchronous FROM pragma_journal_mode, pragma_synchronous", "wal2")
    };
    assert_eq!(bench.store.rows::<(String,)>(sql(question)).await.unwrap()[0].0, answer);
}

async fn what_is_loaded_is_what_was_committed_and_so_are_the_events(mut bench: Bench) {
    let first = bench.submit(Request::default());
    let array = bench.submit(Request { priority: Some(Priority::Low), ..array_of(200) });
    bench.commit().await.unwrap();
    bench.exit(first);
    bench.submit(Request { priority: Some(Priority::High), ..Request::default() });
    bench.scheduler.set_rules(Time(3), array, vec![Rules::default().into()]);
    bench.scheduler.update_node(Time(3), NodeId(0), |status| status.ignore_foreign = true);
    bench.commit().await.unwrap();

    let expected = bench.scheduler.cell();
    let cell = Cell::restore(bench.store.load().await.unwrap());
    assert!(expected.jobs().any(|job| job.claim.is_some()));
    assert!(cell.jobs().eq(expected.jobs()));
    assert_eq!((cell.layout(), cell.next_id()), (expected.layout(), expected.next_id()));
    assert!(cell.status(NodeId(0)).ignore_foreign);

    let events: Vec<_> = bench
        .store
        .reader()
        .events(&EventFilter::default(), (0, 999), 999)
        .await
        .unwrap()
        .into_iter()
        .map(|stored| stored.event)
        .collect();
    assert_eq!(events, bench.events);
    let states: Vec<State> = events.iter().filter(|event| event.job == first).map(|event| event.state).collect();
    assert_eq!((&states[..2], states.last()), (&[State::Pending, State::Starting][..], Some(&State::Succeeded)));
    let ended = Filter { states: vec![State::Succeeded], ..Filter::default() };
    assert_eq!(bench.store.reader().ids(&ended).await.unwrap(), [first]);
}

async fn an_edit_writes_only_the_rows_that_it_changes(mut bench: Bench) {
    // There are more than ten of each, since their keys are numbers as text.
    for count in (2..=12).chain([11]) {
        let machine = |number| Machine { name: format!("n{number}"), cpu: 1000, ..Machine::default() };
        let machines: Vec<Machine> = (1..=count).map(machine).collect();
        let now = Time(bench.scheduler.cell().layout().allocations[0].terms.len() as u64);
        let layout = Edit::refresh().perform(bench.scheduler.cell(), &machines, "admin", now).unwrap();
        bench.scheduler.reconfigure(now, layout, false).unwrap();
        bench.commit().await.unwrap();
        assert_eq!(&bench.store.load().await.unwrap().layout, bench.scheduler.cell().layout());
    }
    let changes = bench.store.reader().ownership_after(0).await.unwrap();
    let changes: Vec<(u32, usize)> = changes.iter().map(|change| (change.node.0, change.slices.len())).collect();
    assert_eq!(changes, Vec::from_iter((0..12).map(|node| (node, 1)).chain([(11, 0)])));

    bench.store.rows::<()>(sql("UPDATE layout SET record = record || ' '")).await.unwrap();
    let mut layout = Layout::clone(bench.scheduler.cell().layout());
    layout[QueueId(0)].policies.backfill = Some(false);
    bench.scheduler.reconfigure(Time(99), layout, false).unwrap();
    bench.commit().await.unwrap();
    let rewritten = bench.store.rows::<(String,)>(sql("SELECT kind FROM layout WHERE record NOT LIKE '% '")).await;
    assert_eq!(rewritten.unwrap(), [("queue".to_owned(),)]);

    bench.store.rows::<()>(sql("DELETE FROM layout WHERE kind = 'node' AND name = '3'")).await.unwrap();
    let complaint = bench.store.load().await.err().unwrap().to_string();
    assert!(complaint.contains("node 4 of its configuration") && complaint.contains("missing"), "{complaint}");
}

async fn the_whole_layouts_of_format_1_become_the_same_rows_as_edits_do(mut bench: Bench) {
    let mut history = vec![(0, records::encode(bench.scheduler.cell().layout()))];
    for (at, count) in [(10, 3), (20, 2), (30, 2), (40, 4)] {
        let machine = |number| Machine { name: format!("n{number}"), cpu: 1000 * at, ..Machine::default() };
        let machines: Vec<Machine> = (1..=count).map(machine).collect();
        let layout = Edit::refresh().perform(bench.scheduler.cell(), &machines, "admin", Time(at)).unwrap();
        history.push((at, records::encode(&layout)));
        bench.scheduler.reconfigure(Time(at), layout, false).unwrap();
    }
    bench.commit().await.unwrap();
    let ownership = || sql("SELECT node, since, slices FROM ownership ORDER BY sequence");
    let expected = bench.store.rows::<(i64, i64, String)>(ownership()).await.unwrap();
    assert_eq!(expected.len(), 13);

    let create = "CREATE TABLE history (sequence BIGINT, at BIGINT, change TEXT)";
    for statement in ["DELETE FROM layout", "DELETE FROM ownership", create] {
        bench.store.rows::<()>(sql(statement)).await.unwrap();
    }
    let setting = sql("UPDATE settings SET value = $1 WHERE name = 'layout'").bind(history[4].1.clone());
    bench.store.rows::<()>(setting).await.unwrap();
    let layouts = history.iter().map(|(at, layout)| (*at, format!(r#"{{"layout":{layout}}}"#)));
    let others = [(45, r#"{"layout":"damaged"}"#.to_owned()), (50, r#"{"job":[16777216,"admit"]}"#.to_owned())];
    for (sequence, (at, change)) in (1u64..).zip(layouts.chain(others)) {
        let insert = sql("INSERT INTO history VALUES ($1, $2, $3)").bind(sequence).bind(at).bind(change);
        bench.store.rows::<()>(insert).await.unwrap();
    }
    bench.store.close().await.unwrap();

    bench.store = lead(&bench.location).await;
    assert_eq!(bench.store.rows::<(i64, i64, String)>(ownership()).await.unwrap(), expected);
    assert_eq!(&bench.store.load().await.unwrap().layout, bench.scheduler.cell().layout());
    assert_eq!(bench.store.last_commit().await.unwrap(), Time(50));
    assert!(bench.store.rows::<()>(sql("SELECT * FROM history")).await.is_err());
}

async fn a_deposed_server_commits_nothing(mut bench: Bench) {
    // Nothing renews the leader's lease any more, as if it were paused.
    bench.store.term().end();
    let mut successor = lead(&bench.location).await;
    bench.submit(Request::default());
    assert!(matches!(bench.commit().await, Err(Error::Deposed)));
    assert_eq!(successor.load().await.unwrap().last_serial, 0);
}

async fn an_inherited_environment_is_erased_with_the_last_member(mut bench: Bench) {
    let array = bench.submit(array_of(2));
    for (member, is_kept) in [(0, true), (1, false)] {
        bench.exit(array.member(member));
        bench.commit().await.unwrap();
        assert_eq!(bench.store.reader().submission(array).await.unwrap().1.inherited.is_some(), is_kept);
    }
}

async fn a_commit_that_fails_halfway_leaves_nothing(mut bench: Bench) {
    bench.commit().await.unwrap();
    bench.store.rows::<()>(sql("ALTER TABLE jobs RENAME TO aside")).await.unwrap();
    let id = bench.submit(Request::default());
    assert!(matches!(bench.commit().await, Err(Error::Database(_))));
    bench.store.rows::<()>(sql("ALTER TABLE aside RENAME TO jobs")).await.unwrap();

    bench.scheduler = Scheduler::restore(bench.store.load().await.unwrap());
    assert_eq!(bench.submit(Request::default()), id);
    bench.commit().await.unwrap();
}

async fn jobs_are_found_by_filters_and_keys(mut bench: Bench) {
    let name = "it's $1; \u{1f680}";
    let plain = bench.submit(Request { name: name.to_owned(), user: "x".to_owned(), ..Request::default() });
    let array = bench.submit(array_of(3));
    bench.exit(plain);
    bench.commit().await.unwrap();

    let reader = bench.store.reader();
    let named = |name: &str| Filter { name: Some(name.to_owned()), ..Filter::default() };
    assert_eq!(reader.jobs(&named(name), 9).await.unwrap()[0].job.spec.name, name);
    assert_eq!(reader.ids(&named("a\0b")).await.unwrap(), []);
    let earlier = Filter { only_live: true, newest_first: true, after: Some(array.member(2)), ..Filter::default() };
    assert_eq!(reader.ids(&earlier).await.unwrap(), [array.member(1), array.member(0)]);
    assert_eq!(reader.states(array).await.unwrap(), [(State::Pending, 2), (State::Starting, 1)].into());
    assert_eq!(
        [reader.last_ending(plain).await.unwrap(), reader.last_ending(array).await.unwrap()],
        [Some(Time(2)), None]
    );
    assert_eq!(reader.submitted_with_key("x", "key-1").await.unwrap(), Some(plain));
    assert_eq!(reader.submitted_with_key("y", "key-1").await.unwrap(), None);
}

async fn a_scope_is_paged_through_in_order_whichever_of_its_names_a_job_has(mut bench: Bench) {
    let of = |user: &str| Request { user: user.to_owned(), ..array_of(2) };
    let [first, second, third] = ["x", "y", "x"].map(|user| bench.submit(of(user)));
    bench.commit().await.unwrap();
    let many = || (0..20).map(|number| format!("w{number}")).collect();
    for (workspaces, roots) in [
        (vec![], vec![first, third]),
        (many(), vec![first, third]),
        (vec!["default".into()], vec![first, second, third]),
    ] {
        for newest_first in [false, true] {
            let within = Some(Scope { user: "x".into(), workspaces: workspaces.clone(), allocations: vec![] });
            let mut filter = Filter { within, newest_first, ..Filter::default() };
            let mut found = Vec::new();
            while let page @ [.., last] = &bench.store.reader().jobs(&filter, 3).await.unwrap()[..] {
                found.extend(page.iter().map(|stored| stored.job.id));
                filter.after = Some(last.job.id);
            }
            if newest_first {
                found.reverse();
            }
            assert_eq!(found, Vec::from_iter(roots.iter().flat_map(|root| [root.member(0), root.member(1)])));
        }
    }
}

async fn live_jobs_are_found_alike_among_few_and_among_many(mut bench: Bench) {
    let [ended, first, second] =
        ["x", "x", "x"].map(|user| bench.submit(Request { user: user.into(), ..Request::default() }));
    bench.exit(ended);
    for others in [1, 1200] {
        bench.submit(array_of(others));
        bench.commit().await.unwrap();
        let theirs = Filter { within: Some(Scope { user: "x".into(), ..Scope::default() }), ..Filter::default() };
        let found = async |filter| bench.store.reader().ids(&filter).await.unwrap();
        assert_eq!(found(Filter { only_live: true, ..theirs.clone() }).await, [first, second]);
        assert_eq!(found(Filter { states: vec![State::Pending], user: Some("x".into()), ..theirs }).await, [second]);
        let states = vec![State::Starting, State::Succeeded];
        assert_eq!(found(Filter { states, newest_first: true, ..Filter::default() }).await, [first, ended]);
    }
}

async fn a_job_expires_once_it_is_settled_and_its_array_has_ended(mut bench: Bench) {
    let plain = bench.submit(Request::default());
    let array = bench.submit(array_of(2));
    bench.exit(plain);
    bench.exit(array.member(0));
    bench.commit().await.unwrap();
    let expiry = bench.store.expiry();
    let reader = bench.store.reader();
    let worker = WorkerId { job: plain, attempt: 1, worker: 0 };
    bench.store.logs().append(worker, 0, b"old".into(), vec![], "").await.unwrap();
    assert_eq!(expiry.ended((Time(0), JobId(0)), Time(2)).await.unwrap(), []);
    assert_eq!(expiry.ended((Time(2), plain), Time(3)).await.unwrap(), [(Time(2), array.member(0))]);

    let due = async |kind| expiry.due(kind, &[plain, array].into(), Time(2)).await.unwrap();
    assert_eq!([due(RetentionKind::Logs).await, due(RetentionKind::Jobs).await], [vec![plain], vec![]]);
    bench.store.ledger().settle(&[plain, array.member(0)], &Journal::by_day()).await.unwrap();
    assert_eq!(due(RetentionKind::Jobs).await, [plain]);

    bench.store.logs().remove_some(plain).await.unwrap();
    for until in [10, 9] {
        expiry.remove_some_jobs(&[plain], Time(until)).await.unwrap();
    }
    expiry.remove_some_events(Time(3)).await.unwrap();
    assert_eq!(reader.ids(&Filter::default()).await.unwrap(), [array.member(0), array.member(1)]);
    assert_eq!(bench.store.logs().end(worker).await.unwrap().length, 0);
    assert_eq!(reader.expired_until(RetentionKind::Jobs).await.unwrap(), Some(Time(10)));
    assert_eq!(reader.ownership_after(0).await.unwrap().len(), 1);
    assert_eq!(reader.events(&EventFilter::default(), (0, 99), 99).await.unwrap().len(), 1, "the newest stays");
}

async fn an_ended_job_enters_the_ledger_once(mut bench: Bench) {
    // One ends before its first commit, and one after.
    let early = bench.submit(Request::default());
    bench.exit(early);
    let late = bench.submit(Request::default());
    bench.commit().await.unwrap();
    assert_eq!(bench.unsettled().await, [early]);
    bench.exit(late);
    bench.commit().await.unwrap();
    assert_eq!(bench.unsettled().await, [early, late]);

    let reader = bench.store.reader();
    let ledger = bench.store.ledger();
    let mut journal = Journal::by_day();
    let job = &reader.jobs(&Filter::default(), 1).await.unwrap()[0].job;
    journal.see_job(bench.scheduler.cell().layout(), &Ownership::default(), job, (Time(0), Time::NEVER));
    let once = Vec::from_iter(journal.accounts.clone());
    assert!(ledger.settle(&[early], &journal).await.unwrap());
    assert!(!ledger.settle(&[early, late], &journal).await.unwrap());
    assert_eq!((reader.ledger(0..1).await.unwrap(), bench.unsettled().await), (once, vec![late]));
    assert!(ledger.settle(&[late], &journal).await.unwrap());
    // A CPU for a millisecond, twice.
    assert_eq!(reader.ledger(0..1).await.unwrap()[0].1.cpu, 2000);
    assert_eq!(reader.ledger(1..9).await.unwrap(), []);
}

async fn a_log_is_read_from_any_offset_and_takes_each_piece_once(bench: Bench) {
    let logs = bench.store.logs();
    let worker = WorkerId { job: JobId::from_serial(1), attempt: 1, worker: 0 };
    assert_eq!(logs.end(worker).await.unwrap(), LogEnd::default());
    logs.append(worker, 0, b"a\0c".into(), vec![], "first").await.unwrap();
    logs.append(worker, 3, b"\xffe".into(), vec![], "second").await.unwrap();
    assert!(logs.append(worker, 3, b"again".into(), vec![], "third").await.is_err());

    assert_eq!(logs.end(worker).await.unwrap(), LogEnd { length: 5, bookmark: "second".to_owned() });
    for offset in 0..7 {
        assert_eq!(logs.read(worker, offset as u64).await.unwrap(), b"a\0c\xffe"[offset.min(5)..]);
    }
    assert_eq!(logs.read(WorkerId { attempt: 2, ..worker }, 0).await.unwrap(), b"");
}

async fn means_replace_their_forerunners_and_old_ones_of_their_step_go(bench: Bench) {
    let series = bench.store.series();
    let [short, long] = [10, 100].map(Span);
    let means = |subject: &str, start, covered| Means {
        subject: subject.to_owned(),
        start: Time(start),
        covered: Span(covered),
        figures: "{}".to_owned(),
    };
    series.store(long, vec![means("a", 0, 15)], Time(0)).await.unwrap();
    series.store(short, vec![means("a", 0, 10), means("a", 10, 5)], Time(0)).await.unwrap();
    series.store(short, vec![means("a", 10, 10), means("b", 20, 1)], Time(10)).await.unwrap();

    assert_eq!(series.since(short, Time(0), None).await.unwrap(), [means("a", 10, 10), means("b", 20, 1)]);
    assert_eq!(series.since(short, Time(0), Some("b")).await.unwrap(), [means("b", 20, 1)]);
    assert_eq!(series.since(long, Time(0), None).await.unwrap(), [means("a", 0, 15)]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_leader_paused_inside_a_commit_blocks_nobody_and_cannot_finish_it() {
    let mut bench = Bench::on(true).await;
    let mut standby = Candidate::open(&bench.location).await.unwrap();
    assert!(matches!(standby.try_to_lead("there").await.unwrap(), Election::Lost(leader) if leader == "here"));

    let mut half_done = bench.store.begin().await.unwrap();
    bench.store.pass_fence(&mut half_done, sql("UPDATE leader SET last_serial = 7")).await.unwrap();
    bench.store.term().end();
    let mut successor = lead(&bench.location).await;
    assert!(half_done.execute(sql("COMMIT")).await.is_err());
    assert_eq!(successor.load().await.unwrap().last_serial, 0);

    successor.close().await.unwrap();
    assert!(
        matches!(standby.try_to_lead("there").await.unwrap(), Election::Won(_)),
        "a leader that stops gives up its lease"
    );
}

#[tokio::test]
async fn an_inherited_environment_leaves_the_disk_with_the_last_member() {
    let mut bench = Bench::on(false).await;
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

async fn a_database_from_a_newer_release_is_refused(mut bench: Bench) {
    let future = "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time) VALUES (999, '', true, $1, 0)";
    bench.store.rows::<()>(sql(future).bind(Vec::new())).await.unwrap();
    assert!(matches!(Candidate::open(&bench.location).await, Err(Error::Migration(_))));
}

async fn the_mix_of_shapes_and_past_use_outlive_their_jobs_and_the_server(mut bench: Bench) {
    let mut layout = Layout::clone(bench.scheduler.cell().layout());
    let queue = QueueId(0);
    layout[queue].policies.order = Some("fair".to_owned());
    bench.scheduler.reconfigure(Time(0), layout, false).unwrap();
    let job = bench.submit(Request { user: "x".to_owned(), ..Request::default() });
    bench.exit(job);
    bench.commit().await.unwrap();

    let before = bench.scheduler.cell();
    let after = Cell::restore(bench.store.load().await.unwrap());
    assert_eq!((after.mix(queue), after.mix(queue).edition().len()), (before.mix(queue), 1));
    for user in [None, Some("x")] {
        let [was, is] = [before, &after].map(|cell| cell.past_use(queue, "default", user)[1]);
        assert!(was > 0.0 && (is / was - 1.0).abs() < 1e-12, "{was} became {is}");
    }
}
