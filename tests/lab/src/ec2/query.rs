//! EC2's Query protocol: flat parameters in, XML out.

use std::collections::BTreeMap;
use std::str::FromStr;

use quick_xml::escape::escape;
use serde_json::{Value, json};

use crate::Tags;
use crate::cloud::{Refusal, refuse};
use crate::http::Response;

#[derive(Clone, Copy)]
pub struct Query<'a>(pub &'a BTreeMap<String, String>);

fn parse<T: FromStr>(name: &str, value: &str) -> Result<T, Refusal> {
    value
        .parse()
        .or_else(|_| refuse("InvalidParameterValue", format!("Invalid value '{value}' for {name}")))
}

impl Query<'_> {
    pub fn optional<T: FromStr>(self, name: &str) -> Result<Option<T>, Refusal> {
        self.0.get(name).map(|value| parse(name, value)).transpose()
    }

    pub fn required<T: FromStr>(self, name: &str) -> Result<T, Refusal> {
        match self.optional(name)? {
            Some(value) => Ok(value),
            None => {
                refuse("MissingParameter", format!("The request must contain the parameter {name}"))
            }
        }
    }

    /// The values of `name.1`, `name.2` and so on.
    pub fn list<T: FromStr>(self, name: &str) -> Result<Vec<T>, Refusal> {
        self.column(name, "")
    }

    /// The values of `name.1<field>`, `name.2<field>` and so on.
    pub fn column<T: FromStr>(self, name: &str, field: &str) -> Result<Vec<T>, Refusal> {
        (1..=self.0.len())
            .map_while(|n| self.optional(&format!("{name}.{n}{field}")).transpose())
            .collect()
    }

    /// The fields of the structure `name`.
    pub fn fields(self, name: &str) -> Tags {
        let prefix = format!("{name}.");
        self.0
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?.to_owned(), value.clone())))
            .collect()
    }

    pub fn tags(self, name: &str) -> Result<Tags, Refusal> {
        let mut tags = Tags::new();
        for (index, key) in self.column::<String>(name, ".Key")?.into_iter().enumerate() {
            let value: String =
                self.optional(&format!("{name}.{}.Value", index + 1))?.unwrap_or_default();
            if !(1..=128).contains(&key.chars().count())
                || key.starts_with("aws:")
                || value.chars().count() > 256
            {
                return refuse(
                    "InvalidParameterValue",
                    format!("Tag '{key}' is reserved, empty or too long"),
                );
            }
            if tags.insert(key, value).is_some() {
                return refuse("InvalidParameterValue", "Duplicate tag keys are not allowed");
            }
        }
        if tags.len() > 50 {
            refuse("TagLimitExceeded", "A resource has at most 50 tags")
        } else {
            Ok(tags)
        }
    }
}

/// Objects become elements, arrays become `item`s, and nulls are left out.
fn element(name: &str, value: &Value) -> String {
    let content = match value {
        Value::Null => return String::new(),
        Value::Object(fields) => fields.iter().map(|(name, value)| element(name, value)).collect(),
        Value::Array(items) => items.iter().map(|item| element("item", item)).collect(),
        Value::String(text) => escape(text).into_owned(),
        other => other.to_string(),
    };
    format!("<{name}>{content}</{name}>")
}

pub fn render(action: &str, request_number: usize, outcome: Result<Value, Refusal>) -> Response {
    let request_id = format!("00000000-0000-4000-8000-{request_number:012}");
    let (status, document) = match outcome {
        Ok(mut body) => {
            body["requestId"] = request_id.into();
            let namespace = r#" xmlns="http://ec2.amazonaws.com/doc/2016-11-15/">"#;
            (200, element(&format!("{action}Response"), &body).replacen('>', namespace, 1))
        }
        Err(Refusal { code, message }) => {
            let status = match code.as_str() {
                "AuthFailure" => 401,
                "UnauthorizedOperation" => 403,
                "DryRunOperation" => 412,
                "InternalError" => 500,
                "RequestLimitExceeded" | "ServiceUnavailable" | "Unavailable" => 503,
                _ => 400,
            };
            let body = json!({"Errors": {"Error": {"Code": code, "Message": message}}, "RequestID": request_id});
            (status, element("Response", &body))
        }
    };
    Response::new(
        status,
        "text/xml;charset=UTF-8",
        format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n{document}"),
    )
}
