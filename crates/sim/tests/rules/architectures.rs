//! The comparison of designs.

use allot_api::parse;
use allot_core::Refusal;
use allot_sim::architectures::{Design, Finding, Study};

use crate::lab::assert_says;

fn findings(text: &str) -> Result<Vec<Finding>, Refusal> {
    let study: Study = parse::yaml(text, "the study")?;
    study.settings()?.iter().map(|setting| study.run(setting)).collect()
}

#[test]
fn a_slow_service_scheduler_holds_batch_up_only_where_it_holds_the_cell() {
    let all = findings("{machines: 200, until: 10m, service: {duration: 60}, sweeps: {t_job: [15], t_task: [], load: [], schedulers: []}}").unwrap();
    let of = |design| all.iter().find(|it| it.setting.design == design).unwrap();
    assert!(all.iter().all(|it| (it.batch.jobs, it.service.jobs) == (all[0].batch.jobs, all[0].service.jobs)));
    // A job of 10 tasks every 2 s takes 0.15 s, so by queueing theory it waits 7 ms.
    let alone = of(Design::Partitioned).batch;
    assert!((0.06..0.09).contains(&alone.busyness) && alone.wait < 0.03, "{} {}", alone.busyness, alone.wait);
    assert!(of(Design::Shared).batch.wait < 0.03 && of(Design::SinglePath).batch.busyness > 0.98);
    assert!(of(Design::Monolithic).batch.wait > 5.0 && of(Design::Offers).batch.placed_in > 1.0);

    let conflicts = |design| of(design).service.conflict_fraction;
    assert_eq!([Design::Monolithic, Design::Partitioned, Design::Offers].map(conflicts), [0.0; 3]);
    assert!(0.0 < conflicts(Design::Shared) && conflicts(Design::Shared) < conflicts(Design::SharedCoarse));
    assert!(conflicts(Design::Shared) < conflicts(Design::SharedAllOrNothing));
}

#[test]
fn a_study_that_cannot_be_run_is_refused() {
    for (text, words) in [
        ("machines: 10", "some partition would have no machine"),
        ("batch: {every: 0s}", "raise `every`"),
        ("service: {cpus: 5}", "suits no machine"),
        ("sweeps: {t_job: [], t_task: [], load: [], schedulers: []}", "every sweep is empty"),
        ("sweps: {}", "did you mean `sweeps`"),
    ] {
        assert_says(&findings(text).err().unwrap().message, &[words]);
    }
}
