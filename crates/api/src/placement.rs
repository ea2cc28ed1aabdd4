//! The `placement` setting: `pack`, `dacs:0.25`, or `{policy: dacs, alpha: 0.25}`.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use allot_core::policy::placement::{self, Alpha, Budget};
use allot_core::{Refusal, refuse};
use serde::de::{self, Deserializer, Visitor};
use serde::{Deserialize, Serialize, Serializer};
use utoipa::openapi::schema::{ObjectBuilder, OneOfBuilder, SchemaType, Type};
use utoipa::openapi::{RefOr, Schema};

use crate::value::{Parsed, schema};

/// A placement policy in its normalised short form, such as `dacs:0.25`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PolicyName(pub String);

impl FromStr for PolicyName {
    type Err = Refusal;
    fn from_str(text: &str) -> Result<Self, Refusal> {
        placement::by_name(text)?;
        let (name, given) = placement::parts(text);
        let parameter = match (placement::parameter_of(name), given) {
            (_, None) => String::new(),
            (Some("alpha"), Some(alpha)) => format!(":{}", alpha.parse::<Alpha>()?),
            (_, Some(budget)) => format!(":{}", budget.parse::<Budget>()?),
        };
        Ok(PolicyName(name.trim().to_lowercase() + &parameter))
    }
}

/// The map form of the setting, such as `{policy: dacs, alpha: 0.25}`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Long {
    policy: PolicyName,
    alpha: Option<GivenAlpha>,
    budget: Option<String>,
}

struct GivenAlpha(Alpha);

impl<'de> Deserialize<'de> for GivenAlpha {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Parsed("a number from 0 to 1, or auto", PhantomData)).map(GivenAlpha)
    }
}

impl Long {
    fn short(self) -> Result<PolicyName, Refusal> {
        let given = [("alpha", self.alpha.map(|alpha| alpha.0.to_string())), ("budget", self.budget)];
        let mut given = given.into_iter().filter_map(|(key, value)| Some((key, value?)));
        given.try_fold(self.policy, |PolicyName(setting), (key, value)| match placement::parts(&setting) {
            (policy, _) if placement::parameter_of(policy) != Some(key) => Err(placement::not_taken(policy, key)),
            (_, Some(_)) => refuse!(Invalid, "`placement` has two {key}s; keep one"),
            (policy, None) => format!("{policy}:{value}").parse(),
        })
    }
}

impl Serialize for PolicyName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match placement::parts(&self.0) {
            (policy, None) => serializer.serialize_str(policy),
            (policy, Some(value)) => {
                let value = value.parse::<f64>().map_or(value.into(), serde_json::Value::from);
                let key = placement::parameter_of(policy).unwrap_or_default();
                serializer.collect_map([("policy", policy.into()), (key, value)])
            }
        }
    }
}

impl<'de> Deserialize<'de> for PolicyName {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct ShortOrLong;
        impl<'de> Visitor<'de> for ShortOrLong {
            type Value = PolicyName;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a policy's name, or {policy: NAME}")
            }

            fn visit_str<E: de::Error>(self, name: &str) -> Result<PolicyName, E> {
                name.parse().map_err(E::custom)
            }

            fn visit_map<A: de::MapAccess<'de>>(self, keys: A) -> Result<PolicyName, A::Error> {
                Long::deserialize(de::value::MapAccessDeserializer::new(keys))?.short().map_err(de::Error::custom)
            }
        }
        deserializer.deserialize_any(ShortOrLong)
    }
}

schema!(PolicyName, {
    let name = || ObjectBuilder::new().schema_type(Type::String);
    let alpha = ObjectBuilder::new().schema_type(SchemaType::from_iter([Type::String, Type::Number]));
    let long = ObjectBuilder::new().property("policy", name()).property("alpha", alpha);
    let long = long.property("budget", name()).required("policy");
    OneOfBuilder::new().item(name()).item(long)
});
