//! The `[dialect.NAME]` tables. The built-in dialects are read by the same code.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::section::{Problems, Section};
use super::sources;
use super::tree::Value;
use super::values::Statuses;
use crate::rules::dialect::{Dialect, StepUp, Wording};
use crate::rules::fingerprint::Compare;
use crate::rules::key::{KeyFormat, KeyPlace, KeyRules};
use crate::rules::refusal::Refusal;

pub const STANDARD: &str = "standard";

const BUILT_IN: &str = concat!(
    include_str!("../../config/dialects/standard.toml"),
    include_str!("../../config/dialects/ucp.toml"),
    include_str!("../../config/dialects/ucp-spec.toml"),
    include_str!("../../config/dialects/stripe.toml"),
    include_str!("../../config/dialects/ietf.toml"),
    include_str!("../../config/dialects/acp.toml"),
);

/// The settings that a dialect, `[defaults]` and a route can each give, the last of them winning.
#[derive(Clone, Default)]
pub struct Conventions {
    place: Option<KeyPlace>,
    format: Option<KeyFormat>,
    includes_path: Option<bool>,
    pub key_required: Option<bool>,
    pub forward_key: Option<bool>,
    pub compare: Option<Compare>,
    pub release_on: Option<Vec<StatusCode>>,
    pub wait: Option<Duration>,
    pub jsonrpc: Option<bool>,
}

impl Conventions {
    pub fn read(section: &mut Section<'_>) -> Conventions {
        if section.has("key_header") && section.has("key_pointer") {
            section.complain("key_pointer", "and key_header both say where the key is; keep one");
        }
        let in_header = section.get("key_header").map(KeyPlace::Header);
        Conventions {
            place: section.get("key_pointer").map(KeyPlace::Body).or(in_header),
            format: section.get("key_format"),
            includes_path: section.get("key_includes_path"),
            key_required: section.get("key_required"),
            forward_key: section.get("forward_key"),
            compare: section.get("compare"),
            release_on: section
                .get::<Vec<Statuses>>("release_on")
                .map(|listed| listed.into_iter().flat_map(|Statuses(each)| each).collect()),
            wait: section.get("wait"),
            jsonrpc: section.get("jsonrpc"),
        }
    }

    pub fn over(self, base: &Conventions) -> Conventions {
        Conventions {
            place: self.place.or_else(|| base.place.clone()),
            format: self.format.or(base.format),
            includes_path: self.includes_path.or(base.includes_path),
            key_required: self.key_required.or(base.key_required),
            forward_key: self.forward_key.or(base.forward_key),
            compare: self.compare.or(base.compare),
            release_on: self.release_on.or_else(|| base.release_on.clone()),
            wait: self.wait.or(base.wait),
            jsonrpc: self.jsonrpc.or(base.jsonrpc),
        }
    }

    pub fn key(&self) -> Option<KeyRules> {
        Some(KeyRules {
            place: self.place.clone()?,
            format: self.format?,
            includes_path: self.includes_path?,
        })
    }
}

pub type Dialects = BTreeMap<String, (Conventions, Arc<Dialect>)>;

pub(super) fn read_all(root: &mut Section<'_>, problems: &Problems) -> Dialects {
    let mut dialects = Dialects::new();
    if let Some(built_in) = sources::parse("built-in dialects", BUILT_IN, problems) {
        add(&mut Section::root(&built_in, problems), &mut dialects);
    }
    add(root, &mut dialects);
    dialects
}

fn add(root: &mut Section<'_>, dialects: &mut Dialects) {
    let mut waiting: Vec<_> = root
        .named_tables("dialect")
        .into_iter()
        .map(|(name, mut table)| {
            (name, table.get("extends").unwrap_or_else(|| STANDARD.to_owned()), table)
        })
        .collect();
    while !waiting.is_empty() {
        // Parents first, wherever they stand in the file.
        let ready = waiting.iter().position(|(_, parent, _)| find(dialects, parent).is_some());
        let (name, parent, mut table) = waiting.remove(ready.unwrap_or(0));
        if find(dialects, name).is_some() {
            table.object(format!("the dialect {name:?} exists already; choose another name, and set extends = {name:?}"));
        } else if ready.is_none() && !dialects.is_empty() {
            table.complain("extends", unknown(&parent, dialects));
        }
        let parent = find(dialects, &parent).or(dialects.get(STANDARD));
        let (base, mut dialect) =
            parent.map_or_else(blank, |(base, dialect)| (base.clone(), Dialect::clone(dialect)));
        let conventions = Conventions::read(&mut table).over(&base);
        dialect.name = name.to_owned();
        update(&mut dialect, &mut table);
        dialects.insert(name.to_lowercase(), (conventions, Arc::new(dialect)));
    }
}

pub fn find<'d>(dialects: &'d Dialects, name: &str) -> Option<&'d (Conventions, Arc<Dialect>)> {
    dialects.get(&name.to_lowercase())
}

pub fn unknown(name: &str, dialects: &Dialects) -> String {
    let names: Vec<_> = dialects.keys().map(String::as_str).collect();
    format!("is {name:?}, but must be one of {}", names.join(", "))
}

fn update(dialect: &mut Dialect, table: &mut Section<'_>) {
    table.update("content_type", &mut dialect.content_type);
    table.update("body", &mut dialect.body);
    table.update("client_error_type", &mut dialect.client_error_type);
    table.update("server_error_type", &mut dialect.server_error_type);
    table.update("retry_headers", &mut dialect.retry_headers);
    table.update("final_headers", &mut dialect.final_headers);
    table.update("replayed_error_headers", &mut dialect.replayed_error_headers);

    let mut refusals = table.table("refusal");
    for ((_, name), wording) in Refusal::ALL.into_iter().zip(&mut dialect.refusals) {
        let mut refusal = refusals.table(name);
        refusal.update("status", &mut wording.status);
        refusal.update("code", &mut wording.code);
        refusal.update("message", &mut wording.message);
        refusal.update("retry_after", &mut wording.retry_after);
        refusal.update("headers", &mut wording.headers);
        wording.kind = refusal.get("type").or(wording.kind.take());
        wording.body = refusal.get("body").or(wording.body.take());
    }

    match table.raw("step_up").map(|node| &node.value) {
        None => {}
        Some(Value::Flag(false)) => dialect.step_up = None,
        Some(_) => dialect.step_up = step_up(table.table("step_up"), dialect.step_up.take()),
    }
}

fn step_up(mut table: Section<'_>, base: Option<StepUp>) -> Option<StepUp> {
    let mut step_up = base.unwrap_or_else(|| StepUp {
        header: table
            .require("header", r#""x-step-up""#)
            .unwrap_or(HeaderName::from_static("x-step-up")),
        code_pointers: table.require("code_pointers", r#"["/code"]"#).unwrap_or_default(),
        required_codes: table
            .require("required_codes", r#"["step_up_required"]"#)
            .unwrap_or_default(),
        failed_codes: Vec::new(),
    });
    table.update("header", &mut step_up.header);
    table.update("code_pointers", &mut step_up.code_pointers);
    table.update("required_codes", &mut step_up.required_codes);
    table.update("failed_codes", &mut step_up.failed_codes);
    Some(step_up)
}

/// What `standard` fills in.
fn blank() -> (Conventions, Dialect) {
    let wording = Wording {
        status: StatusCode::INTERNAL_SERVER_ERROR,
        code: HeaderValue::from_static(""),
        kind: None,
        message: String::new(),
        retry_after: Duration::ZERO,
        headers: HeaderMap::new(),
        body: None,
    };
    let dialect = Dialect {
        name: String::new(),
        content_type: HeaderValue::from_static(""),
        body: serde_json::Value::Null,
        client_error_type: String::new(),
        server_error_type: String::new(),
        refusals: vec![wording; Refusal::ALL.len()],
        retry_headers: HeaderMap::new(),
        final_headers: HeaderMap::new(),
        replayed_error_headers: HeaderMap::new(),
        step_up: None,
    };
    (Conventions::default(), dialect)
}
