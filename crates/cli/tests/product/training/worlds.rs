//! Each library finds the world that the job has, or says that it cannot.

use super::site;
use crate::site::assert_says;

const PAIR: [&str; 2] = ["rank 0 of 2 met 2", "rank 1 of 2 met 2"];

#[test]
#[ignore = "needs PyTorch"]
fn pytorch_alone_is_not_taken_for_a_rank() {
    let mut site = site();
    site.env.push(("RANK", "3".into()));
    for command in ["python world.py torch", "torchrun world.py torch"] {
        assert_says(&site.allot(&format!("run -- {command}")), &["rank 0 of 1 met 1"]);
    }
    let log = site.allot("run -- python world.py lightning 1 2");
    assert_says(&log, &PAIR);
    assert_eq!(log.matches("only once").count(), 1, "{log}");
}

#[test]
#[ignore = "needs PyTorch"]
fn pytorch_in_a_gang_forms_one_world_or_fails() {
    let site = site();
    for library in ["torch", "accelerate", "lightning 2 1"] {
        assert_says(&site.allot(&format!("run --workers 2 -- python world.py {library}")), &PAIR);
    }
    let mismatched = site.try_allot("run --workers 2 --time-limit 5m -- python world.py lightning 1 1");
    assert_eq!(mismatched.code, 1, "{}", mismatched.out);
    assert_says(&mismatched.err, &["num_nodes"]);
}
