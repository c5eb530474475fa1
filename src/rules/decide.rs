//! What to do with a request, given the record that holds its key.

use std::sync::Arc;

use http::HeaderValue;

use super::answer::Answer;
use super::credentials::Credentials;
use super::fingerprint::Fingerprint;
use super::headers::REPLAYED;
use super::policy::{OnUnknown, Policy};
use super::record::{Kept, Origin, Record, State};
use super::refusal::Refusal;
use super::time::Time;

/// A guarded request, reduced to what the rules look at.
#[derive(Debug)]
pub struct Attempt {
    pub origin: Arc<Origin>,
    pub fingerprint: Fingerprint,
    pub credentials: Credentials,
    /// Whether the merchant was verified. If not, only the first credentials may see a result.
    pub verified: bool,
    /// Whether it carries the dialect's step-up header.
    pub steps_up: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decision {
    /// Claim the key as if it had never been used.
    Claim,
    /// Claim the key for another attempt at the record's operation.
    TakeOver,
    Replay,
    Refuse(Refusal),
}

pub fn decide(record: &Record, attempt: &Attempt, policy: &Policy, now: Time) -> Decision {
    if record.has_lapsed(now) {
        return Decision::Claim;
    }
    if !record.fingerprint.matches(&attempt.fingerprint) {
        return Decision::Refuse(Refusal::Conflict);
    }
    let if_entitled = |decision| match attempt.may_see(record) {
        true => decision,
        false => Decision::Refuse(Refusal::CredentialsChanged),
    };
    match &record.state {
        State::InProgress { .. } if !record.is_overdue(now) => {
            Decision::Refuse(Refusal::InProgress)
        }
        State::Completed { result: Kept::Whole(_), .. } => if_entitled(Decision::Replay),
        State::Completed { .. } => if_entitled(Decision::Refuse(Refusal::ResultUnavailable)),
        // Whatever its credentials: only the upstream can judge the challenge.
        State::Challenged { .. } if attempt.steps_up => Decision::TakeOver,
        State::Challenged { .. } => if_entitled(Decision::Replay),
        // What is left is unknown. The upstream can only deduplicate an operation that it can recognise.
        _ if policy.on_unknown == OnUnknown::Forward && record.operation.is_some() => {
            if_entitled(Decision::TakeOver)
        }
        State::Unknown { answer: Some(_), .. } => if_entitled(Decision::Replay),
        State::Unknown { .. } | State::InProgress { .. } => {
            Decision::Refuse(Refusal::OutcomeUnknown)
        }
    }
}

/// Whether the upstream may be asked what became of the record's write. Before the deadline the
/// write could still arrive, so "not executed" would prove nothing.
pub fn may_reconcile(record: &Record, attempt: &Attempt, now: Time) -> bool {
    record.is_overdue(now)
        && record.operation.is_some()
        && !record.has_lapsed(now)
        && record.fingerprint.matches(&attempt.fingerprint)
        && attempt.may_see(record)
}

/// The record's answer as this caller gets it, and when it was stored.
pub fn replay(record: Record, attempt: &Attempt, policy: &Policy) -> Option<(Answer, Time)> {
    let (mut answer, at) = match record.state {
        State::Completed { at, result: Kept::Whole(answer) } => (answer, at),
        State::Challenged { at, challenge } => (challenge, at),
        State::Unknown { answer: Some(answer), .. } => (answer, record.claimed_at),
        _ => return None,
    };
    if record.credentials != attempt.credentials {
        answer.drop_cookies();
    }
    if answer.status.as_u16() >= 400 {
        answer.headers.extend(policy.dialect.replayed_error_headers.clone());
    }
    answer.headers.insert(REPLAYED, HeaderValue::from_static("true"));
    Some((answer, at))
}

impl Attempt {
    fn may_see(&self, record: &Record) -> bool {
        self.verified || self.credentials == record.credentials
    }
}
