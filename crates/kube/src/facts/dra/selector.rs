//! The CEL expressions by which a class or a request selects devices.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use allot_api::quantity;
use allot_core::units::WHOLE;
use cel::extractors::This;
use cel::{Context, Env, ExecutionError, Program, RuntimeOptions, Value, extensions};
use k8s_openapi::api::resource::v1::DeviceAttribute;
use semver::Version;

use super::Device;

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    for extension in [extensions::bindings, extensions::strings, extensions::sets, extensions::lists] {
        extension(&mut env).expect("each is added once");
    }
    env.set_options(RuntimeOptions::default().with_max_iterations(10_000));
    env.into()
});

type Answer<T> = Result<T, ExecutionError>;

/// A quantity is a number here, and a version is its text.
fn amount(text: &str) -> Answer<f64> {
    let thousandths = quantity::kubernetes(text, WHOLE);
    thousandths.map(|it| it as f64 / WHOLE as f64).ok_or_else(|| ExecutionError::function_error("quantity", text))
}

fn version(text: &str) -> Answer<Version> {
    text.parse().map_err(|error| ExecutionError::function_error("semver", error))
}

fn compare(this: Value, other: Value) -> Answer<Ordering> {
    match (this, other) {
        (Value::Float(this), Value::Float(other)) => Ok(this.total_cmp(&other)),
        (Value::String(this), Value::String(other)) => Ok(version(&this)?.cmp_precedence(&version(&other)?)),
        _ => Err(ExecutionError::function_error("compareTo", "it takes two quantities or two versions")),
    }
}

fn context() -> Result<Context<'static, 'static>, cel::DeclarationError> {
    let mut context = Context::with_env(ENV.clone());
    context.add_function("quantity", |text: Arc<String>| amount(&text))?;
    context.add_function("semver", |text: Arc<String>| version(&text).map(|_| text))?;
    context
        .add_function("compareTo", |This(this): This<Value>, other: Value| compare(this, other).map(|it| it as i64))?;
    context.add_function("isLessThan", |This(this): This<Value>, other: Value| {
        compare(this, other).map(Ordering::is_lt)
    })?;
    context.add_function("isGreaterThan", |This(this): This<Value>, other: Value| {
        compare(this, other).map(Ordering::is_gt)
    })?;
    context.add_function("asInteger", |This(this): This<f64>| this as i64)?;
    context.add_function("major", |This(this): This<Arc<String>>| version(&this).map(|it| it.major as i64))?;
    context.add_function("minor", |This(this): This<Arc<String>>| version(&this).map(|it| it.minor as i64))?;
    Ok(context)
}

fn attribute(DeviceAttribute { bool, int, string, version }: &DeviceAttribute) -> Value {
    let text = string.clone().or(version.clone()).map(Value::from);
    bool.map(Value::Bool).or(int.map(Value::Int)).or(text).unwrap_or(Value::Null)
}

pub struct Selector {
    program: Program,
    /// The texts that it quotes. A device has an empty map for a domain that it knows nothing of.
    domains: Vec<String>,
}

impl Selector {
    pub fn compile(expression: &str) -> Result<Selector, String> {
        let program = ENV.compile(expression).map_err(|error| error.to_string())?;
        Ok(Selector { program, domains: expression.split(['"', '\'']).map(str::to_owned).collect() })
    }

    fn by_domain<'a>(&self, values: impl Iterator<Item = (&'a String, Value)>) -> Value {
        let mut domains: HashMap<String, HashMap<String, Value>> =
            self.domains.iter().map(|domain| (domain.clone(), HashMap::new())).collect();
        for (name, value) in values {
            let (domain, name) = name.split_once('/').unwrap_or_default();
            domains.entry(domain.to_owned()).or_default().insert(name.to_owned(), value);
        }
        domains.into()
    }

    pub fn selects(&self, device: &Device) -> Result<bool, String> {
        let capacity =
            device.capacity.iter().map(|(name, text)| (name, amount(text).map_or(Value::Null, Value::Float)));
        let fields = HashMap::from([
            ("driver", Value::from(&*device.id.driver)),
            ("attributes", self.by_domain(device.attributes.iter().map(|(name, value)| (name, attribute(value))))),
            ("capacity", self.by_domain(capacity)),
        ]);
        let mut context = context().expect("no function is declared twice");
        context.add_variable_from_value("device", fields);
        match self.program.execute(&context).map_err(|error| error.to_string())? {
            Value::Bool(is_selected) => Ok(is_selected),
            _ => Err("it gives neither true nor false".to_owned()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn kubernetes_own_functions_work_and_an_error_is_no_panic() {
        let attributes =
            json!({"name": {"string": "A100"}, "index": {"int": 2}, "driverVersion": {"version": "570.1.0"}});
        let given = json!({"name": "gpu-2", "attributes": attributes, "capacity": {"memory": {"value": "40Gi"}}});
        let device = Device::of("d.io", "pool", serde_json::from_value(given).unwrap()).unwrap();
        for (expression, expected) in [
            ("device.driver == 'd.io' && device.attributes['d.io'].index in [1, 2]", Some(true)),
            ("device.attributes['d.io'].name.lowerAscii().matches('^a1')", Some(true)),
            ("device.capacity['d.io'].memory.compareTo(quantity('40Gi')) >= 0", Some(true)),
            ("device.capacity['d.io'].memory.isGreaterThan(quantity('80G'))", Some(false)),
            ("cel.bind(own, device.attributes['d.io'], own.driverVersion.isLessThan(semver('1000.0.0')))", Some(true)),
            ("has(device.attributes['other.io'].name)", Some(false)),
            ("device.attributes['d.io'].?missing.orValue(true)", Some(true)),
            ("device.attributes['d.io'].missing", None),
            ("9223372036854775807 + device.attributes['d.io'].index > 1 / 0", None),
            ("url('x').getHost() == ''", None),
            ("device.", None),
        ] {
            assert_eq!(Selector::compile(expression).and_then(|it| it.selects(&device)).ok(), expected, "{expression}");
        }
    }
}
