//! Checked values. Each reads the same from a flag, from YAML and from JSON, whether written as a number or as text.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use allot_core::job::{Kind, OnPreempt};
use allot_core::layout::percent;
use allot_core::level::Level;
use allot_core::offers::OfferOrder;
use allot_core::refusal::{keyword, quoted};
use allot_core::scheduler::ArraySpec;
use allot_core::units::decimal;
use allot_core::usage::By;
use allot_core::{Priority, Refusal, Span, Time, refuse};
use serde::de::{self, Deserializer, Visitor};
use serde::{Deserialize, Serialize, Serializer};
use utoipa::openapi::schema::{ArrayBuilder, ObjectBuilder, OneOfBuilder, SchemaType, Type};
use utoipa::openapi::{RefOr, Schema};

use crate::job::{SignalTo, StopSignal};
pub use crate::placement::PolicyName;
use crate::schedule::Schedule;
use crate::status::timestamp;
use crate::{limits, quantity};

/// Implements the scalar methods of a `Visitor` by passing the value's text to `visit_str`.
macro_rules! scalars_as_text {
    () => {
        fn visit_bool<E: de::Error>(self, value: bool) -> Result<Self::Value, E> {
            self.visit_str(&value.to_string())
        }
        fn visit_i64<E: de::Error>(self, value: i64) -> Result<Self::Value, E> {
            self.visit_str(&value.to_string())
        }
        fn visit_u64<E: de::Error>(self, value: u64) -> Result<Self::Value, E> {
            self.visit_str(&value.to_string())
        }
        fn visit_f64<E: de::Error>(self, value: f64) -> Result<Self::Value, E> {
            self.visit_str(&format!("{value:?}"))
        }
    };
}

/// A visitor that parses any scalar with `FromStr`. The string describes the expected value in errors.
pub(crate) struct Parsed<T>(pub &'static str, pub PhantomData<T>);

impl<T: FromStr<Err = Refusal>> Visitor<'_> for Parsed<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    scalars_as_text!();
}

/// Formats an amount in the largest unit that keeps it whole. Each unit is a thousand times the one before.
fn in_largest(amount: u64, units: &[&str]) -> String {
    let power = (1..units.len() as u32).take_while(|&power| amount.is_multiple_of(1000u64.pow(power))).count();
    format!("{}{}", amount / 1000u64.pow(power as u32), units[power])
}

fn scalar_schema(description: &str) -> ObjectBuilder {
    ObjectBuilder::new().schema_type(SchemaType::from_iter([Type::String, Type::Number])).description(Some(description))
}

macro_rules! schema {
    ($name:ident, $schema:expr) => {
        impl utoipa::PartialSchema for $name {
            fn schema() -> RefOr<Schema> {
                $schema.into()
            }
        }

        impl utoipa::ToSchema for $name {}
    };
}

pub(crate) use schema;

macro_rules! value {
    ($name:ident($inner:ty), $about:literal, $parse:expr, $show:expr) => {
        #[doc = $about]
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        pub struct $name(pub $inner);

        impl FromStr for $name {
            type Err = Refusal;
            fn from_str(text: &str) -> Result<Self, Refusal> {
                let parse: fn(&str) -> Result<$inner, Refusal> = $parse;
                parse(text).map($name)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                let show: fn(&$inner) -> String = $show;
                f.write_str(&show(&self.0))
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any(Parsed($about, PhantomData))
            }
        }

        schema!($name, scalar_schema($about));
    };
}

macro_rules! whole {
    ($name:ident($inner:ty), $about:literal, $least:expr, $most:expr) => {
        value!(
            $name($inner),
            $about,
            |text| Ok(quantity::whole(text, $about, $least, $most)? as $inner),
            <$inner>::to_string
        );
    };
}

fn thousandths(amount: &u64) -> String {
    decimal((*amount).into(), 3)
}

fn span(text: &str) -> Result<Span, Refusal> {
    Ok(Span(quantity::micros(text)?.div_ceil(1000)))
}

/// Parses a retention time. `365` and `6m` are refused, since they are unlikely to mean seconds or minutes and removal
/// is permanent.
fn lifetime(text: &str) -> Result<Span, Refusal> {
    let text = text.trim();
    match if text.eq_ignore_ascii_case("forever") { Span::FOREVER } else { span(text)? } {
        short if short < Span::secs(1) => {
            refuse!(Invalid, "{short} would keep nothing; write a time such as 90d, or `forever`")
        }
        _ if text.trim_end_matches(['m', 'M', ' ']).parse::<f64>().is_ok() => {
            refuse!(Invalid, "{} could be days, months or less; write a time such as 90d, 12h or 30min", quoted(text))
        }
        life => Ok(life),
    }
}

/// Parses a date or a time. A value with no offset is in UTC.
fn moment(text: &str) -> Result<Time, Refusal> {
    let in_utc =
        || text.trim().parse::<jiff::civil::DateTime>().and_then(|civil| jiff::tz::Offset::UTC.to_timestamp(civil));
    match text.trim().parse::<jiff::Timestamp>().or_else(|_| in_utc()) {
        Ok(at) => Ok(Time(at.as_millisecond().try_into().unwrap_or(0))),
        Err(_) => refuse!(Invalid, "{} is not a moment; write 2026-03-01, or 2026-03-01T09:00:00+01:00", quoted(text)),
    }
}

/// Parses a signal such as `USR1`, `SIGUSR1` or `10`.
fn stop_signal(text: &str) -> Result<StopSignal, Refusal> {
    let name = text.trim().to_uppercase();
    match StopSignal::NAMED.into_iter().find(|&(_, signal)| name.parse() == Ok(signal as u8)) {
        Some((_, numbered)) => Ok(numbered),
        None => keyword("stop signal", name.strip_prefix("SIG").unwrap_or(&name), &StopSignal::NAMED),
    }
}

fn unless_none(text: &str, parse: fn(&str) -> Result<u64, Refusal>) -> Result<Option<u64>, Refusal> {
    (!text.trim().eq_ignore_ascii_case("none")).then(|| parse(text)).transpose()
}

fn or_none(cap: &Option<u64>, show: fn(&u64) -> String) -> String {
    cap.as_ref().map_or("none".to_owned(), show)
}

fn array_text(array: &ArraySpec) -> String {
    let runs = array.indices.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",") + &array.limit.map(|limit| format!("%{limit}")).unwrap_or_default()
}

value!(Gpus(u64), "whole GPUs, or a fraction of one such as 0.25", quantity::gpus, thousandths);
value!(Cpus(u64), "CPUs, such as 4, 0.5 or 500m", quantity::cpus, thousandths);
value!(Memory(u64), "memory, such as 512Mi, 64Gi or 64GB", quantity::memory, u64::to_string);
value!(Bytes(u64), "a size, such as 10Gi", quantity::bytes, u64::to_string);
value!(Duration(Span), "a length of time, such as 90s or 1h30m; a bare number is seconds", span, Span::to_string);
value!(Latency(u64), "a round-trip time, such as 2ms", quantity::round_trip, |micros| in_largest(
    *micros,
    &["us", "ms", "s"]
));
value!(Bandwidth(u64), "a bandwidth, such as 10Gbit", quantity::bits_per_second, |bits| in_largest(
    *bits,
    &["bit", "kbit", "Mbit", "Gbit", "Tbit"]
));
value!(Speed(u64), "a speed relative to 1", |text| quantity::factor(text, "a speed"), thousandths);
value!(Contention(u64), "a slowdown, such as 0.3", quantity::contention, thousandths);
value!(Within(Level), "node, rack, switch, zone or region", str::parse, Level::to_string);
value!(Weight(u64), "a weight relative to 1", |text| quantity::factor(text, "a weight"), thousandths);
value!(Percent(u64), "a part of a queue, such as 25% or 0.25", quantity::percent, |part| percent(*part));
value!(
    TimeLimit(Span),
    "a length of time such as 12h, or none",
    |text| match if text.trim().eq_ignore_ascii_case("none") { Span::FOREVER } else { span(text)? } {
        Span::ZERO => refuse!(Invalid, "a time limit of 0s would end jobs as they start; write `none` for no limit"),
        limit => Ok(limit),
    },
    |limit| if *limit == Span::FOREVER { "none".to_owned() } else { limit.to_string() }
);
value!(Lifetime(Span), "a length of time such as 90d, or forever", lifetime, |life| match life.to_string() {
    _ if *life == Span::FOREVER => "forever".to_owned(),
    text if text.ends_with('m') => text + "in",
    text => text,
});
value!(Money(u64), "a price, such as 2.5", quantity::money, |millionths| decimal((*millionths).into(), 6));
value!(GpuHours(u64), "GPU hours, such as 500", quantity::gpu_hours, |millionths| decimal((*millionths).into(), 6));
value!(Array(ArraySpec), "array indices, such as 0-99 or 0-99%8", quantity::array, array_text);
value!(PriorityName(Priority), "high, medium, low, shared-medium or shared-low", str::parse, Priority::to_string);
value!(
    OnPreemptName(OnPreempt),
    "requeue or end",
    |word| keyword("choice", word, &[("requeue", OnPreempt::Requeue), ("end", OnPreempt::End)]),
    |choice| if *choice == OnPreempt::End { "end" } else { "requeue" }.to_owned()
);
value!(SignalName(StopSignal), "a signal, such as TERM, INT or USR1", stop_signal, |signal| signal.name().to_owned());
value!(SignalToName(SignalTo), "auto, main or all", |word| keyword("signal_to", word, &SignalTo::NAMED), |to| to
    .name()
    .to_owned());
value!(
    Restart(bool),
    "always or never",
    |word| keyword("restart", word, &[("always", true), ("never", false)]),
    |always| if *always { "always" } else { "never" }.to_owned()
);
value!(
    KindName(Kind),
    "job or notebook",
    |word| keyword("kind", word, &[("job", Kind::Job), ("notebook", Kind::Notebook)]),
    |kind| if *kind == Kind::Job { "job" } else { "notebook" }.to_owned()
);
value!(
    Runtime(Option<String>),
    "podman, docker or none",
    |word| {
        let known = [("podman", Some("podman")), ("docker", Some("docker")), ("none", None)];
        Ok(keyword("container runtime", word, &known)?.map(str::to_owned))
    },
    |runtime| runtime.as_deref().unwrap_or("none").to_owned()
);
value!(
    Order(String),
    "a queue order, such as fifo or fair",
    |name| allot_core::policy::order::by_name(name).map(|_| name.trim().to_lowercase()),
    String::clone
);
value!(
    Cron(Schedule),
    "a cron schedule, such as `0 19 * * 1-5` in UTC or `0 19 * * 1-5 Europe/Berlin`",
    str::parse,
    Schedule::to_string
);
value!(
    Grouping(By),
    "project, allocation, queue, workspace or user",
    |word| keyword("grouping", word, &By::NAMED),
    |by| By::NAMED[*by as usize].0.to_owned()
);
value!(Moment(Time), "a date such as 2026-03-01, or a time in RFC 3339", moment, |at| timestamp(*at).to_string());
value!(
    OfferOrderName(OfferOrder),
    "fair or priority",
    |word| keyword("order of offers", word, &[("fair", OfferOrder::Fair), ("priority", OfferOrder::Priority)]),
    |order| if *order == OfferOrder::Fair { "fair" } else { "priority" }.to_owned()
);
value!(GpuCap(Option<u64>), "a number of GPUs, or none", |text| unless_none(text, quantity::gpus), |cap| or_none(
    cap,
    thousandths
));
value!(CpuCap(Option<u64>), "a number of CPUs, or none", |text| unless_none(text, quantity::cpus), |cap| or_none(
    cap,
    thousandths
));
value!(MemoryCap(Option<u64>), "memory such as 64Gi, or none", |text| unless_none(text, quantity::memory), |cap| {
    or_none(cap, u64::to_string)
});
whole!(Planners(usize), "a number of planners", 1, limits::PLANNERS);
whole!(Load(u32), "a load in percent", 1, 100);
whole!(JobCount(u64), "a number of jobs", 1, 1 << 40);
whole!(Workers(u32), "a number of workers", 1, limits::WORKERS);
whole!(Retries(u32), "a number of retries", 0, limits::RETRIES);
whole!(Requeues(u32), "a number of requeues", 0, limits::RETRIES);
whole!(ExitCode(i32), "an exit code", 0, 255);
whole!(NodeCount(u32), "a number of nodes", 1, limits::NODES);
whole!(NodeGpus(u16), "a node's number of GPUs", 0, limits::GPUS_PER_NODE);
whole!(WholeGpus(u64), "a size in GPUs", 0, limits::GPUS);
whole!(Amount(u64), "an amount of a resource", 0, 1 << 40);

/// One word, or a list of them. A lone word that looks like a number is still a word.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(untagged)]
pub enum Words {
    One(String),
    Many(Vec<String>),
}

impl Words {
    /// Returns `None` for an empty list.
    pub fn many(words: Vec<String>) -> Option<Words> {
        (!words.is_empty()).then_some(Words::Many(words))
    }

    pub fn as_slice(&self) -> &[String] {
        match self {
            Words::One(word) => std::slice::from_ref(word),
            Words::Many(words) => words,
        }
    }

    pub fn of(words: &Option<Words>) -> &[String] {
        words.as_ref().map_or(&[], Words::as_slice)
    }
}

impl<'de> Deserialize<'de> for Words {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct OneOrMany;
        impl<'de> Visitor<'de> for OneOrMany {
            type Value = Words;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string, or a list of strings")
            }

            fn visit_str<E: de::Error>(self, word: &str) -> Result<Words, E> {
                Ok(Words::One(word.to_owned()))
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Words, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(items)).map(Words::Many)
            }

            scalars_as_text!();
        }
        deserializer.deserialize_any(OneOrMany)
    }
}

schema!(Words, {
    let word = || ObjectBuilder::new().schema_type(Type::String);
    OneOfBuilder::new().item(word()).item(ArrayBuilder::new().items(word()))
});

/// Refuses a list or map that is past the limit.
pub fn check_entries(key: &str, entries: usize, most: usize) -> Result<(), Refusal> {
    if entries > most {
        refuse!(Invalid, "`{key}` has {entries} entries, and the limit is {most}; give fewer");
    }
    Ok(())
}
