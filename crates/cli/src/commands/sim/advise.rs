//! `allot advise`.

use allot_api::value::Duration;
use allot_core::units::count;
use allot_sim::advice::{Advice, Adviser, Effect};
use allot_sim::{Scenario, trace};
use anyhow::{Context, Result};

use super::parallel::in_parallel;
use super::past::Past;
use crate::output::{self, duration};

#[derive(clap::Args)]
pub struct Args {
    /// How much of the server's past to go by
    #[arg(long, value_name = "TIME", default_value = "30d")]
    history: Duration,
    /// How many simulations to run at once [default: one for each CPU]
    #[arg(long, value_name = "N")]
    parallel: Option<std::num::NonZeroUsize>,
}

pub async fn run(args: Args, json: bool) -> Result<()> {
    let past = Past::fetch(&args.history).await?;
    let mut scenario = Scenario::from(past.cluster.clone());
    super::note_traces(&trace::add_to(&mut scenario, &[past.source()], &trace::Options::default())?);
    let listed = scenario.workload.jobs.len();
    let adviser = Adviser::new(scenario)?;
    output::note(&format!("trying {}, of which some may not fit the cluster", count(adviser.changes.len(), "change")));
    let unchanged = adviser.simulate(None)?.context("the present configuration cannot be simulated")?;
    let effects = in_parallel(&adviser.changes, args.parallel, |change| Ok(adviser.simulate(Some(change))?))?;
    let advice = adviser.conclude(unchanged, effects);
    if let orphaned @ 1.. = listed - advice.demand.iter().map(|queue| queue.jobs).sum::<usize>() {
        output::note(&format!("demand is understated by {} of queues that no longer exist", count(orphaned, "job")));
    }
    if json { output::json(&advice) } else { print(&advice) }
}

fn print(Advice { demand, unchanged, tried, changes }: &Advice) -> Result<()> {
    let rows = demand.iter().map(|queue| {
        let [past, projected] = [queue.past, queue.projected].map(|mean| format!("{mean:.1}"));
        [
            format!("{}/{}", queue.allocation, queue.queue),
            format!("{} {}", queue.size, queue.unit),
            queue.jobs.to_string(),
            past,
            projected,
        ]
    });
    output::table(["QUEUE", "SIZE", "JOBS", "MEAN DEMAND", "PROJECTED"], rows)?;
    let row = |name: String, effect: &Effect| {
        let bill: Vec<_> = effect.bill.iter().map(|(currency, amount)| format!("{amount:.0} {currency}")).collect();
        let losses =
            effect.mean_waits.iter().filter_map(|(team, wait)| Some((team, wait - unchanged.mean_waits.get(team)?)));
        let worst = losses.filter(|&(_, more)| more >= 1.0).max_by(|a, b| a.1.total_cmp(&b.1));
        let loser = output::text(&worst.map(|(team, more)| format!("{team}, by {}", duration(more))));
        [
            name,
            duration(effect.mean_wait),
            duration(effect.p99_wait),
            effect.preemptions.to_string(),
            bill.join(", "),
            loser,
        ]
    };
    let rows =
        (1..).zip(changes).map(|(number, proposal)| row(format!("{number}. {}", proposal.change), &proposal.effect));
    output::line("")?;
    output::table(
        ["CHANGE", "MEAN WAIT", "P99 WAIT", "EVICTIONS", "BILL FOR 30 DAYS", "WAITS LONGER"],
        [row("none".to_owned(), unchanged)].into_iter().chain(rows),
    )?;
    output::line("")?;
    if changes.is_empty() {
        return output::line(&format!("none of the {} tried cuts the mean wait or the bill", count(*tried, "change")));
    }
    for (number, proposal) in (1..).zip(changes) {
        output::line(&format!("{number}. echo {} | allot apply -f -", shlex::try_quote(&proposal.file)?))?;
    }
    Ok(())
}
