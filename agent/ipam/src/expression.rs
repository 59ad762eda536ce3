//! Pod limits, as numbers or as CEL expressions with nodeadm's and Karpenter's variables.

use std::{borrow::Cow, fmt, num::NonZeroU32, str::FromStr};

use cel::{Context, Env, ExecutionError, Program, Value};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, de};

use crate::{Limits, capacity::standard_max_pods};

const MAX_LENGTH: usize = 1024;
/// The parser takes much stack for each level.
const MAX_DEPTH: u16 = 32;
/// Each loop within another multiplies the work.
const MAX_LOOPS: usize = 2;
const VARIABLES: [&str; 6] =
    ["default_enis", "ips_per_eni", "max_pods", "instance_type", "vcpus", "memory_mib"];

/// CEL's macros that bind a variable of their own.
const MACROS: [&str; 6] = ["all", "exists", "exists_one", "existsOne", "filter", "map"];

/// Why an expression gives no pod limit.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ExpressionError {
    #[error("the expression is longer than {MAX_LENGTH} bytes, or has more than {MAX_LOOPS} loops")]
    TooLong,
    #[error("at character {column} of line {line} of the expression {text:?}: {message}")]
    Syntax { text: String, line: isize, column: isize, message: String },
    #[error(
        "at character {column} of the expression {text:?}: unknown variable {name}; use {}",
        VARIABLES.join(", ")
    )]
    UnknownVariable { text: String, column: usize, name: String },
    #[error("the expression {text:?} fails: {message}")]
    Evaluation { text: String, message: String },
    #[error("the expression {text:?} gives {value}, but a pod limit is a positive integer")]
    NotPositive { text: String, value: String },
}

/// What an expression can refer to.
#[derive(Debug, Clone, Copy)]
pub struct Variables<'a> {
    pub instance_type: &'a str,
    pub limits: &'a Limits,
}

/// A CEL expression that parses and names only known variables.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Expression(String);

impl Expression {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether the expression refers to `variable`.
    pub fn uses(&self, variable: &str) -> bool {
        compile(&self.0).is_ok_and(|program| program.references().has_variable(variable))
    }

    /// Whether it gives the same result on every instance type.
    pub fn is_constant(&self) -> bool {
        !VARIABLES.iter().any(|variable| self.uses(variable))
    }

    pub fn evaluate(&self, variables: Variables<'_>) -> Result<u32, ExpressionError> {
        let text = || self.0.clone();
        let failed = |message: String| ExpressionError::Evaluation { text: text(), message };
        let limits = variables.limits;
        let mut context = Context::default();
        context.add_function("min", cel::functions::min).map_err(|e| failed(e.to_string()))?;
        context.add_function("max", cel::functions::max).map_err(|e| failed(e.to_string()))?;
        context.add_variable_from_value("instance_type", variables.instance_type);
        for (name, value) in [
            ("default_enis", i64::from(limits.enis)),
            ("ips_per_eni", limits.ips_per_eni.into()),
            ("max_pods", standard_max_pods(limits).into()),
            ("vcpus", limits.vcpus.into()),
            ("memory_mib", limits.memory_mib.try_into().unwrap_or(i64::MAX)),
        ] {
            context.add_variable_from_value(name, value);
        }
        let value = compile(&self.0)?.execute(&context).map_err(|error| match error {
            ExecutionError::UndeclaredReference(name) => failed(format!(
                "unknown function {name} at character {}",
                column_of(&name, &self.0)
            )),
            other => failed(other.to_string()),
        })?;
        let (pods, shown) = match value {
            Value::Int(n) => (u32::try_from(n).ok(), n.to_string()),
            Value::UInt(n) => (u32::try_from(n).ok(), n.to_string()),
            other => return Err(failed(format!("it gives a {}, not an integer", other.type_of()))),
        };
        pods.filter(|&pods| pods > 0)
            .ok_or_else(|| ExpressionError::NotPositive { text: text(), value: shown })
    }
}

fn compile(text: &str) -> Result<Program, ExpressionError> {
    let env = Env::stdlib();
    let shallow = env.parser().max_recursion_depth(MAX_DEPTH).parse(text);
    shallow.and_then(|_| env.compile(text)).map_err(|errors| {
        let first = errors.errors.first();
        let (line, column) = first.map_or((1, 1), |error| error.pos);
        let message = first.map_or_else(|| errors.to_string(), |error| error.msg.clone());
        let too_deep = message.contains("Recursion limit");
        let message =
            if too_deep { format!("it nests more than {MAX_DEPTH} levels") } else { message };
        ExpressionError::Syntax { text: text.to_owned(), line, column, message }
    })
}

impl FromStr for Expression {
    type Err = ExpressionError;

    fn from_str(text: &str) -> Result<Self, ExpressionError> {
        let text = text.trim();
        let loops = words(text).filter(|word| MACROS.contains(word)).count();
        if text.len() > MAX_LENGTH || loops > MAX_LOOPS {
            return Err(ExpressionError::TooLong);
        }
        let program = compile(text)?;
        let references = program.references();
        let dense = text.replace(char::is_whitespace, "");
        let is_local = |name: &str| MACROS.iter().any(|m| dense.contains(&format!(".{m}({name},")));
        let unknown = references
            .variables()
            .into_iter()
            .filter(|name| !VARIABLES.contains(name) && !name.starts_with('@') && !is_local(name));
        match unknown.map(|name| (column_of(name, text), name)).min() {
            Some((column, name)) => Err(ExpressionError::UnknownVariable {
                text: text.to_owned(),
                column,
                name: name.to_owned(),
            }),
            None => Ok(Self(text.to_owned())),
        }
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_')
}

/// Where `name` first stands in `text` as a whole word, counted from 1.
fn column_of(name: &str, text: &str) -> usize {
    1 + words(text)
        .take_while(|&word| word != name)
        .map(|word| word.chars().count() + 1)
        .sum::<usize>()
}

/// A limit on all of a node's pods, hostNetwork ones included, as kubelet counts them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum MaxPods {
    Number(NonZeroU32),
    Expression(Expression),
}

impl MaxPods {
    pub fn evaluate(&self, variables: Variables<'_>) -> Result<u32, ExpressionError> {
        match self {
            Self::Number(pods) => Ok(pods.get()),
            Self::Expression(expression) => expression.evaluate(variables),
        }
    }
}

impl<'de> Deserialize<'de> for MaxPods {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl de::Visitor<'_> for Visitor {
            type Value = MaxPods;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a positive integer or a CEL expression")
            }

            fn visit_u64<E: de::Error>(self, pods: u64) -> Result<MaxPods, E> {
                let number = u32::try_from(pods).ok().and_then(NonZeroU32::new);
                number
                    .map(MaxPods::Number)
                    .ok_or_else(|| E::invalid_value(de::Unexpected::Unsigned(pods), &self))
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<MaxPods, E> {
                match text.trim().parse() {
                    Ok(pods) => self.visit_u64(pods),
                    Err(_) => text.parse().map(MaxPods::Expression).map_err(E::custom),
                }
            }
        }

        deserializer.deserialize_any(Visitor)
    }
}

impl JsonSchema for MaxPods {
    fn schema_name() -> Cow<'static, str> {
        "MaxPods".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["integer", "string"], "minimum": 1, "maxLength": MAX_LENGTH })
    }
}
