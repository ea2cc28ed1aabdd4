//! The stored forms of the core's types, which are JSON.
//!
//! Each key and each variant is spelled out here, so renaming a field elsewhere cannot change what is on disk, and a
//! new field does not compile until it has been given a key. A released key is never changed, and a new one must be
//! `optional`, since older rows lack it. Reading checks no limits, so tightening one leaves old rows readable.

mod job;
mod layout;
mod node;
mod request;
mod resources;
mod spec;
mod stats;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allot_core::{AllocationId, JobId, NodeId, QueueId, Span, Time};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

pub use self::request::StoredRequest;

/// A type that has a stored form.
pub trait Stored: Sized {
    type Record: Serialize + DeserializeOwned + PartialEq;

    fn to_record(&self) -> Self::Record;

    fn from_record(record: Self::Record) -> Self;
}

pub(crate) fn encode(value: &impl Stored) -> String {
    serde_json::to_string(&value.to_record()).expect("records have only text for keys")
}

pub(crate) fn decode<T: Stored>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text).map(T::from_record)
}

/// With [`deserialize`], this lets a record elsewhere hold a core type, by `#[serde(with = "allot_store::records")]`.
pub fn serialize<S: Serializer>(value: &impl Stored, serializer: S) -> Result<S::Ok, S::Error> {
    value.to_record().serialize(serializer)
}

pub fn deserialize<'de, T: Stored, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    T::Record::deserialize(deserializer).map(T::from_record)
}

/// Returns the stored name of a variant that has no fields, for a column of its own.
pub(crate) fn encode_name(value: &impl Stored) -> String {
    encode(value).trim_matches('"').to_owned()
}

pub(crate) fn decode_name<T: Stored>(name: String) -> serde_json::Result<T> {
    serde_json::from_value(name.into()).map(T::from_record)
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Declares a struct's record. An `optional` key is left out when it is empty, and an `unstored` field is given its
/// default when it is read.
macro_rules! record {
    (
        $type:ident as $record:ident { $($key:literal => $field:ident: $field_type:ty,)* }
        $(optional { $($optional_key:literal => $optional:ident: $optional_type:ty,)* })?
        $(unstored { $($unstored:ident),* })?
    ) => {
        #[derive(PartialEq, serde::Serialize, serde::Deserialize)]
        pub struct $record {
            $(#[serde(rename = $key)]
            $field: <$field_type as super::Stored>::Record,)*
            $($(#[serde(rename = $optional_key, default, skip_serializing_if = "super::is_default")]
            $optional: <$optional_type as super::Stored>::Record,)*)?
        }

        impl super::Stored for $type {
            type Record = $record;

            fn to_record(&self) -> $record {
                $record { $($field: self.$field.to_record(),)* $($($optional: self.$optional.to_record(),)*)? }
            }

            fn from_record(record: $record) -> $type {
                $type {
                    $($field: super::Stored::from_record(record.$field),)*
                    $($($optional: super::Stored::from_record(record.$optional),)*)?
                    $($($unstored: Default::default(),)*)?
                }
            }
        }
    };
}

/// Declares an enum's record.
macro_rules! variants {
    ($type:ident as $record:ident {
        $($key:literal => $variant:ident
            $(($($item:ident: $item_type:ty),*))?
            $({ $($field_key:literal => $field:ident: $field_type:ty),* })?,)*
    }) => {
        #[derive(PartialEq, serde::Serialize, serde::Deserialize)]
        pub enum $record {
            $(#[serde(rename = $key)]
            $variant
                $(($(<$item_type as super::Stored>::Record),*))?
                $({ $(#[serde(rename = $field_key)] $field: <$field_type as super::Stored>::Record),* })?,)*
        }

        impl super::Stored for $type {
            type Record = $record;

            fn to_record(&self) -> $record {
                match self {
                    $($type::$variant $(($($item),*))? $({ $($field),* })? =>
                        $record::$variant $(($($item.to_record()),*))? $({ $($field: $field.to_record()),* })?,)*
                }
            }

            fn from_record(record: $record) -> $type {
                match record {
                    $($record::$variant $(($($item),*))? $({ $($field),* })? =>
                        $type::$variant
                            $(($(super::Stored::from_record($item)),*))?
                            $({ $($field: super::Stored::from_record($field)),* })?,)*
                }
            }
        }
    };
}

use {record, variants};

/// Each line gives a type, its record, and the conversions both ways.
macro_rules! convert {
    ($([$($generics:tt)*] $type:ty as $record:ty: |$value:ident| $to:expr, |$stored:ident| $from:expr;)*) => {
        $(impl<$($generics)*> Stored for $type {
            type Record = $record;

            fn to_record(&self) -> $record {
                let $value = self;
                $to
            }

            fn from_record($stored: $record) -> $type {
                $from
            }
        })*
    };
}

macro_rules! unchanged {
    ($($type:ty),*) => {
        convert!($([] $type as $type: |value| Clone::clone(value), |record| record;)*);
    };
}

unchanged!(bool, u16, u32, u64, i32, i64, f64, [u32; 3], [f64; 3], String, BTreeSet<String>);

convert! {
    [] Time as u64: |time| time.0, |record| Time(record);
    [] Span as u64: |span| span.0, |record| Span(record);
    [] JobId as u64: |id| id.0, |record| JobId(record);
    [] NodeId as u32: |id| id.0, |record| NodeId(record);
    [] QueueId as u32: |id| id.0, |record| QueueId(record);
    [] AllocationId as u32: |id| id.0, |record| AllocationId(record);
    [] Box<str> as String: |text| text.to_string(), |record| record.into();
    [] Arc<str> as String: |text| text.to_string(), |record| record.into();
    [T: Stored] Box<T> as T::Record: |value| T::to_record(value), |record| Box::new(T::from_record(record));
    [T: Stored] Arc<T> as T::Record: |value| T::to_record(value), |record| Arc::new(T::from_record(record));
    [T: Stored] Option<T> as Option<T::Record>: |value| value.as_ref().map(T::to_record), |record| record.map(T::from_record);
    [T: Stored] Vec<T> as Vec<T::Record>: |items| to_records(items), |record| from_records(record);
    [T: Stored] Arc<[T]> as Vec<T::Record>: |items| to_records(items), |record| from_records(record);
    [T: Stored, const N: usize] SmallVec<[T; N]> as Vec<T::Record>: |items| to_records(items), |record| from_records(record);
    [A: Stored, B: Stored] (A, B) as (A::Record, B::Record):
        |pair| (pair.0.to_record(), pair.1.to_record()),
        |record| (A::from_record(record.0), B::from_record(record.1));
    [T: Stored] BTreeMap<String, T> as BTreeMap<String, T::Record>:
        |map| map.iter().map(|(key, value)| (key.clone(), value.to_record())).collect(),
        |record| record.into_iter().map(|(key, value)| (key, T::from_record(value))).collect();
}

fn to_records<T: Stored>(items: &[T]) -> Vec<T::Record> {
    items.iter().map(T::to_record).collect()
}

/// A list is given no spare room, since a hundred thousand waiting jobs may each have one.
fn from_records<T: Stored, List: From<Vec<T>>>(records: Vec<T::Record>) -> List {
    let mut items = Vec::with_capacity(records.len());
    items.extend(records.into_iter().map(T::from_record));
    items.into()
}
