//! Several planners, each on its own copy of the cell, in whatever order they come back.

use std::cell::RefCell;
use std::rc::Rc;

use allot_core::Scheduler;
use allot_core::planner::{PlannerPool, PlannerUpdate, Replica, Shard};

use crate::invariants;
use crate::lab::{LONG, Lab, Run};
use crate::property::{CALM, Dice, check_ending, for_each_scenario};

struct PoolState {
    pool: PlannerPool,
    updates: Vec<Option<PlannerUpdate>>,
}

struct Team {
    run: Run,
    state: Rc<RefCell<PoolState>>,
    replicas: Vec<Replica>,
}

impl Team {
    fn new(lab: &Lab, planners: usize) -> Team {
        let state = PoolState { pool: PlannerPool::new(planners), updates: (0..planners).map(|_| None).collect() };
        let (state, mut simulation, mut check) =
            (Rc::new(RefCell::new(state)), lab.load().unwrap(), invariants::observer_of_a_pool());
        let own = state.clone();
        simulation.observe(Box::new(move |simulation, outbox, at_rest| {
            check(simulation, outbox, at_rest);
            let PoolState { pool, updates } = &mut *own.borrow_mut();
            for (planner, update) in pool.follow(simulation.scheduler().cell(), outbox, simulation.now()) {
                updates[planner] = Some(update);
            }
        }));
        simulation.intervene(|scheduler, _| scheduler.leave_planning_to(planners));
        let replicas = (0..planners).map(|planner| Replica::new(Shard { planner, planners })).collect();
        Team { run: Run(simulation), state, replicas }
    }

    /// Lets a planner work through its pending update, if it has one.
    fn hear(&mut self, planner: usize) -> bool {
        let Some(update) = self.state.borrow_mut().updates[planner].take() else { return false };
        let proposals = self.replicas[planner].work(update);
        self.run.0.intervene(|scheduler, now| self.state.borrow_mut().pool.take(scheduler, now, planner, proposals));
        true
    }

    fn rest(&mut self) {
        let rounds =
            (0..10_000).position(|_| (0..self.replicas.len()).filter(|&planner| self.hear(planner)).count() == 0);
        assert!(rounds.is_some() && self.state.borrow().pool.is_idle(), "the planners never rest");
    }

    /// As a server does after a failed commit.
    fn reload(&mut self) {
        self.state.borrow_mut().pool.start_over();
        self.run.0.intervene(|scheduler, _| {
            *scheduler = Scheduler::restore(scheduler.cell().save());
            scheduler.leave_planning_to(self.replicas.len());
        });
    }
}

#[test]
fn a_search_for_a_gang_holds_up_no_notebook_and_is_judged_by_whether_it_still_fits() {
    let lab = Lab::new("n1:8 n2:8 n3:8").job("gang", 1, LONG, "workers: 2, gpus: 8").job(
        "lab",
        2,
        LONG,
        "kind: notebook, gpus: 1",
    );
    let mut team = Team::new(&lab, 2);
    team.rest();
    team.run.to(2);
    while team.hear(0) {}
    assert_eq!([team.run.state("lab"), team.run.code("gang")], ["running", "planning"]);

    team.rest();
    assert_eq!((&*team.run.node("lab"), &*team.run.node("gang"), team.run.0.scheduler().conflicts()), ("n1", "n2", 1));
}

#[test]
fn a_planner_that_keeps_meeting_conflicts_has_its_jobs_planned_on_the_cell_itself() {
    let lab = Lab::of("nodes: [{name: n, count: 20, gpus: 8}]").job("gang", 1, LONG, "workers: 2, gpus: 8");
    let mut team = Team::new(&lab.jobs("lone", 10, (2, 1), LONG, "gpus: 8"), 2);
    team.rest();
    for second in 2..12 {
        team.run.to(second);
        while team.hear(0) {}
        team.hear(1);
    }
    assert!(team.run.start("gang") < 11 && team.run.0.scheduler().conflicts() == 4, "{}", team.run.story("gang"));
}

fn check(lab: &Lab, dice: &mut Dice) -> usize {
    let planners = 2 + dice.below(3);
    let mut team = Team::new(lab, planners as usize);
    for moment in (0..CALM).step_by(10) {
        team.run.to(moment);
        for _ in 0..dice.below(8) {
            team.hear(dice.below(planners) as usize);
        }
        if dice.one_in(60) {
            team.reload();
        }
    }
    // From here on they keep up, and must leave nothing that one planner would do.
    team.rest();
    while let Some(next) = team.run.0.next_moment() {
        team.run.0.run_to(next);
        team.rest();
        invariants::check_rest(team.run.0.scheduler(), team.run.0.now());
    }
    check_ending(&mut team.run)
}

#[test]
fn invariants_hold_and_every_feasible_job_finishes_however_the_planners_lag() {
    for_each_scenario("0..100", check);
}
