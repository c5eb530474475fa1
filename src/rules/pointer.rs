//! JSON pointers (RFC 6901), followed without building the document in memory.

use std::fmt;
use std::str::FromStr;

use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pointer(Vec<String>);

impl FromStr for Pointer {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Pointer, Self::Err> {
        let steps = text.strip_prefix('/').ok_or("a JSON pointer starts with /")?.split('/');
        Ok(Pointer(steps.map(|step| step.replace("~1", "/").replace("~0", "~")).collect()))
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .iter()
            .try_for_each(|step| write!(f, "/{}", step.replace('~', "~0").replace('/', "~1")))
    }
}

impl Pointer {
    pub fn member(name: &str) -> Pointer {
        Pointer(vec![name.to_owned()])
    }

    pub fn steps(&self) -> &[String] {
        &self.0
    }

    /// Every value at the pointer: several where members are duplicated, none in malformed JSON.
    pub fn find<'a>(&self, json: &'a [u8]) -> Vec<&'a RawValue> {
        let mut found = children(without_bom(json), &self.0[0]);
        for step in &self.0[1..] {
            found = found.iter().flat_map(|raw| children(raw.get().as_bytes(), step)).collect();
        }
        found
    }
}

/// Whether `find` can be trusted to have seen all of the document.
pub fn is_well_formed(json: &[u8]) -> bool {
    match without_bom(json).trim_ascii_start() {
        // Read as `find` reads it, which is stricter about members' names.
        object @ [b'{', ..] => {
            serde_json::Deserializer::from_slice(object).deserialize_any(Step("")).is_ok()
        }
        other => serde_json::from_slice::<&RawValue>(other).is_ok(),
    }
}

fn without_bom(json: &[u8]) -> &[u8] {
    json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json)
}

/// A string's text, or an integer's digits: the two forms that ids come in.
pub fn id_text(raw: &RawValue) -> Option<String> {
    let is_integer = raw.get().bytes().all(|byte| byte.is_ascii_digit());
    if is_integer { Some(raw.get().to_owned()) } else { serde_json::from_str(raw.get()).ok() }
}

fn children<'a>(json: &'a [u8], step: &str) -> Vec<&'a RawValue> {
    let mut reader = serde_json::Deserializer::from_slice(json);
    reader.deserialize_any(Step(step)).unwrap_or_default()
}

struct Step<'s>(&'s str);

impl<'a> Visitor<'a> for Step<'_> {
    type Value = Vec<&'a RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut found = Vec::new();
        while let Some((name, value)) = map.next_entry::<String, _>()? {
            if name == self.0 {
                found.push(value);
            }
        }
        Ok(found)
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let wanted = self.0.parse::<usize>().ok();
        let (mut found, mut index) = (Vec::new(), 0);
        while let Some(value) = items.next_element()? {
            if Some(index) == wanted {
                found.push(value);
            }
            index += 1;
        }
        Ok(found)
    }
}
