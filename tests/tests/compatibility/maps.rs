//! Each pinned map's type and sizes, and the layout of its key and value.
//!
//! The layout is read from the BTF of the object in the agent's binary. A field is a range of bytes,
//! so it may be renamed, and the bytes of a field named `reserved` may be given a meaning.

use std::fs;
use std::process::Command;

use podlane_tests::{Context, Family, Result, Run, Spec, TestLab, shipped_object, tools};
use serde_json::Value;

use crate::PINS;
use crate::facts::{Facts, require_none};

/// The types of an object, as `bpftool btf dump` prints them. The first has the id 1.
struct Btf(Vec<Value>);

impl Btf {
    fn of_agent() -> Result<Self> {
        let object = tempfile::NamedTempFile::new()?;
        fs::write(&object, shipped_object(Family::V4)?)?;
        let mut bpftool = Command::new(tools::find("bpftool")?);
        let dump = bpftool.args(["--json", "btf", "dump", "file"]).arg(object.path()).run()?;
        Ok(Self(serde_json::from_value(serde_json::from_str::<Value>(&dump)?["types"].take())?))
    }

    /// Returns the type that `holder` refers to, looking through qualifiers and pointers.
    fn type_of(&self, holder: &Value) -> Result<&Value> {
        let found = self.0.iter().find(|found| found["id"] == holder["type_id"]);
        let found = found.with_context(|| format!("{holder} has no type"))?;
        match found["kind"].as_str() {
            Some("PTR" | "TYPEDEF" | "CONST" | "VOLATILE") => self.type_of(found),
            _ => Ok(found),
        }
    }

    fn size(&self, of: &Value) -> Result<u64> {
        match of["nr_elems"].as_u64() {
            Some(length) => Ok(length * self.size(self.type_of(of)?)?),
            None => of["size"].as_u64().with_context(|| format!("{of} has no size")),
        }
    }

    /// Lists the integers and arrays in a type, each with its path and its range of bytes.
    fn fields(&self, of: &Value, path: &str, start: u64) -> Result<Vec<(String, String)>> {
        let Some(members) = of["members"].as_array() else {
            return Ok(vec![(path.into(), format!("bytes {start}..{}", start + self.size(of)?))]);
        };
        let mut fields = Vec::new();
        for member in members {
            let name = member["name"].as_str().context("a member has no name")?;
            let offset = member["bits_offset"].as_u64().context("a member has no offset")? / 8;
            if name != "reserved" {
                // A wrapper of one field, such as an address or a code, does not lengthen the path.
                let path = if members.len() == 1 { path.into() } else { format!("{path}.{name}") };
                fields.extend(self.fields(self.type_of(member)?, &path, start + offset)?);
            }
        }
        Ok(fields)
    }

    /// Lists the fields of a map's key and value. A map that has no BTF has none.
    fn fields_of_map(&self, map: &str) -> Result<Vec<(String, String)>> {
        let is_map = |found: &&Value| found["kind"] == "VAR" && found["name"] == map.to_uppercase();
        let Some(variable) = self.0.iter().find(is_map) else { return Ok(Vec::new()) };
        let mut fields = Vec::new();
        for member in self.type_of(variable)?["members"].as_array().into_iter().flatten() {
            let part = match member["name"].as_str() {
                Some("key") => "key",
                Some("value" | "value_type") => "value",
                _ => continue,
            };
            fields.extend(self.fields(self.type_of(member)?, &format!("{map} {part}"), 0)?);
        }
        // A ring buffer has a key of no bytes.
        fields.retain(|(_, bytes)| bytes != "bytes 0..0");
        Ok(fields)
    }
}

/// Returns the released fields, without those that have only been renamed. A field that keeps its
/// name must keep its bytes, so that two fields of one size cannot change places unnoticed.
fn without_renamed(mut released: Facts, now: &Facts) -> Facts {
    let part = |field: &str| field.split('.').next().map(str::to_owned);
    released.0.retain(|field, bytes| {
        let is_at_same_bytes =
            |(other, at)| part(String::as_str(other)) == part(field) && at == bytes;
        now.0.contains_key(field) || !now.0.iter().any(is_at_same_bytes)
    });
    released
}

#[test]
fn every_pinned_map_keeps_its_type_and_the_bytes_of_its_key_and_value() -> Result<()> {
    let (lab, btf) = (TestLab::up(Spec::workers(1))?, Btf::of_agent()?);
    let mut facts = Facts::default();
    for pin in fs::read_dir(lab.path("node1", PINS)?)? {
        let pin = pin?;
        if pin.file_type()?.is_dir() {
            continue;
        }
        let name = pin.file_name().to_string_lossy().into_owned();
        let mut bpftool = lab.command("node1", tools::find("bpftool")?)?;
        let map =
            bpftool.args(["--json", "map", "show", "pinned", &format!("{PINS}/{name}")]).run()?;
        let map: Value = serde_json::from_str(&map)?;
        facts.add(&name, map["type"].as_str().context("a map has no type")?);
        for (label, field) in
            [("key size", "bytes_key"), ("value size", "bytes_value"), ("flags", "flags")]
        {
            facts.add(&name, format!("{label} {}", map[field]));
        }
        for (field, bytes) in btf.fields_of_map(&name)? {
            facts.add(&field, bytes);
        }
    }
    facts.save("maps.txt")?;
    let released = without_renamed(Facts::released("maps.txt")?, &facts);
    require_none("maps.txt", &facts.missing_from(&released))
}

#[test]
fn a_field_may_be_renamed_but_not_moved_or_resized() {
    let layout = |fields: [(&str, &str); 2]| {
        let mut facts = Facts::default();
        for (name, bytes) in fields {
            facts.add(&format!("flows key.{name}"), bytes);
        }
        facts
    };
    let differences = |fields| {
        let (released, now) = (layout([("src", "0..4"), ("dst", "4..8")]), layout(fields));
        now.missing_from(&without_renamed(released, &now)).len()
    };
    assert_eq!(differences([("source", "0..4"), ("dst", "4..8")]), 0);
    assert_eq!(differences([("dst", "0..4"), ("src", "4..8")]), 2);
    assert_eq!(differences([("src", "0..4"), ("target", "4..6")]), 1);
}
