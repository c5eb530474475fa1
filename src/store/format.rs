//! The stored form of a record, before sealing. Records outlive the binary that wrote them, so
//! the types here change only together with `VERSION`.
//!
//! A released key is empty. Any other record is a `Head` in postcard's encoding, and then its
//! answer if it has one: an `AnswerHead` and the body, compressed together where that pays.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use zstd::bulk::{Compressor, Decompressor};

use crate::rules::answer::Answer;
use crate::rules::credentials::Credentials;
use crate::rules::fingerprint::Fingerprint;
use crate::rules::record::{Kept, Origin, Record, State};
use crate::rules::time::{Time, millis};

pub const VERSION: u8 = 1;

/// Below this, compression costs more CPU than the rest of the record's handling, to save little.
const COMPRESS_FROM: usize = 1024;
const LEVEL: i32 = 3;

/// Header and field names that payment APIs have in common, which one small result cannot learn
/// from itself. It is part of the format: records do not open with any other bytes.
const VOCABULARY: &[u8] = include_bytes!("vocabulary.txt");

/// Above the largest `max_stored_response`, with its headers.
const MAX_ANSWER: u64 = 257 << 20;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "the record cannot be opened: it was sealed with another secret, written by a later version, or damaged"
)]
pub struct Unreadable;

#[derive(Serialize, Deserialize)]
struct Head<'a> {
    merchant: &'a str,
    key: &'a str,
    method: &'a str,
    path: &'a str,
    exact: [u8; 16],
    content: [u8; 16],
    hints: [[u8; 2]; 5],
    credentials: [u8; 16],
    /// All zeros for none.
    operation: [u8; 16],
    claimed_at: u64,
    ttl: u64,
    state: StoredState,
    packing: Packing,
}

#[derive(Serialize, Deserialize)]
enum StoredState {
    InProgress { deadline: u64 },
    Completed { at: u64 },
    StatusOnly { at: u64, status: u16 },
    Challenged { at: u64 },
    Unknown { deadline: u64 },
}

#[derive(Serialize, Deserialize)]
enum Packing {
    NoAnswer,
    Plain,
    Zstd { length: u64 },
}

#[derive(Serialize, Deserialize)]
struct AnswerHead<'a> {
    status: u16,
    #[serde(borrow)]
    headers: Vec<(&'a str, &'a [u8])>,
}

/// Appends the record to `out`.
pub fn encode(record: &Record, mut out: Vec<u8>) -> Vec<u8> {
    let (packing, answer) = record.answer().map_or((Packing::NoAnswer, Vec::new()), pack);
    let Origin { merchant, key, method, path } = &*record.origin;
    let head = Head {
        merchant,
        key,
        method,
        path,
        exact: record.fingerprint.exact,
        content: record.fingerprint.content,
        hints: record.fingerprint.hints,
        credentials: record.credentials.0,
        operation: record.operation.unwrap_or_default().into_bytes(),
        claimed_at: record.claimed_at.0,
        ttl: millis(record.ttl),
        state: match record.state {
            State::InProgress { deadline } => StoredState::InProgress { deadline: deadline.0 },
            State::Completed { at, result: Kept::Whole(_) } => StoredState::Completed { at: at.0 },
            State::Completed { at, result: Kept::StatusOnly(status) } => {
                StoredState::StatusOnly { at: at.0, status: status.as_u16() }
            }
            State::Challenged { at, .. } => StoredState::Challenged { at: at.0 },
            State::Unknown { deadline, .. } => StoredState::Unknown { deadline: deadline.0 },
        },
        packing,
    };
    // With room for the head's fixed fields and the seal's tag, so that nothing is moved again.
    out.reserve(160 + merchant.len() + key.len() + method.len() + path.len() + answer.len());
    let mut out = append(&head, out);
    out.extend_from_slice(&answer);
    out
}

pub fn decode(bytes: &Bytes) -> Result<Record, Unreadable> {
    let (head, rest) = postcard::take_from_bytes::<Head<'_>>(bytes).map_err(|_| Unreadable)?;
    let answer = match head.packing {
        Packing::NoAnswer => None,
        Packing::Plain => Some(unpack(&bytes.slice_ref(rest)).ok_or(Unreadable)?),
        Packing::Zstd { length } => {
            Some(decompress(rest, length).as_ref().and_then(unpack).ok_or(Unreadable)?)
        }
    };
    let state = match (head.state, answer) {
        (StoredState::InProgress { deadline }, None) => {
            State::InProgress { deadline: Time(deadline) }
        }
        (StoredState::Completed { at }, Some(answer)) => {
            State::Completed { at: Time(at), result: Kept::Whole(answer) }
        }
        (StoredState::StatusOnly { at, status }, None) => {
            let status = StatusCode::from_u16(status).map_err(|_| Unreadable)?;
            State::Completed { at: Time(at), result: Kept::StatusOnly(status) }
        }
        (StoredState::Challenged { at }, Some(challenge)) => {
            State::Challenged { at: Time(at), challenge }
        }
        (StoredState::Unknown { deadline }, answer) => {
            State::Unknown { deadline: Time(deadline), answer }
        }
        _ => return Err(Unreadable),
    };
    Ok(Record {
        origin: Arc::new(Origin {
            merchant: head.merchant.into(),
            key: head.key.into(),
            method: head.method.into(),
            path: head.path.into(),
        }),
        fingerprint: Fingerprint { exact: head.exact, content: head.content, hints: head.hints },
        credentials: Credentials(head.credentials),
        operation: Some(Uuid::from_bytes(head.operation)).filter(|id| !id.is_nil()),
        claimed_at: Time(head.claimed_at),
        ttl: Duration::from_millis(head.ttl),
        state,
    })
}

fn append(value: &impl Serialize, out: Vec<u8>) -> Vec<u8> {
    postcard::to_extend(value, out).expect("plain data always encodes into a Vec")
}

fn pack(answer: &Answer) -> (Packing, Vec<u8>) {
    thread_local!(static COMPRESSOR: RefCell<Option<Compressor<'static>>> = RefCell::new(Compressor::with_dictionary(LEVEL, VOCABULARY).ok()));

    let headers =
        answer.headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes())).collect();
    let head = AnswerHead { status: answer.status.as_u16(), headers };
    let mut plain = append(&head, Vec::with_capacity(512 + answer.body.len()));
    plain.extend_from_slice(&answer.body);
    let compressed = (plain.len() >= COMPRESS_FROM).then(|| {
        COMPRESSOR.with_borrow_mut(|compressor| compressor.as_mut()?.compress(&plain).ok())
    });
    match compressed.flatten() {
        Some(smaller) if smaller.len() < plain.len() => {
            (Packing::Zstd { length: plain.len() as u64 }, smaller)
        }
        _ => (Packing::Plain, plain),
    }
}

fn decompress(packed: &[u8], length: u64) -> Option<Bytes> {
    thread_local!(static DECOMPRESSOR: RefCell<Option<Decompressor<'static>>> = RefCell::new(Decompressor::with_dictionary(VOCABULARY).ok()));

    let length = usize::try_from(length).ok().filter(|_| length <= MAX_ANSWER)?;
    DECOMPRESSOR
        .with_borrow_mut(|decompressor| decompressor.as_mut()?.decompress(packed, length).ok())
        .map(Bytes::from)
}

/// The headers and the body are slices of `bytes`, not copies.
fn unpack(bytes: &Bytes) -> Option<Answer> {
    let (head, body) = postcard::take_from_bytes::<AnswerHead<'_>>(bytes).ok()?;
    // One more for `Idempotent-Replayed`.
    let mut headers = HeaderMap::try_with_capacity(head.headers.len() + 1).ok()?;
    for (name, value) in head.headers {
        let value = HeaderValue::from_maybe_shared(bytes.slice_ref(value)).ok()?;
        headers.try_append(name.parse::<HeaderName>().ok()?, value).ok()?;
    }
    Some(Answer {
        status: StatusCode::from_u16(head.status).ok()?,
        headers,
        body: bytes.slice_ref(body),
    })
}
