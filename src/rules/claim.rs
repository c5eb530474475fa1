//! A claim, and what its record becomes once the upstream has had its turn.

use http::{HeaderMap, StatusCode};
use uuid::Uuid;

use super::answer::Answer;
use super::decide::Attempt;
use super::dialect::StepUpSignal;
use super::headers::Verdict;
use super::policy::{Mode, Policy};
use super::record::{Kept, Record, State};
use super::time::Time;

/// The right to send one write upstream.
#[derive(Debug)]
#[must_use = "a claim that is never settled turns unknown"]
pub struct Claim {
    record: Record,
    deadline: Time,
    /// The challenged or unknown record that this claim took over.
    previous: Option<Box<Record>>,
}

/// What is known of a claimed write.
#[derive(Clone, Copy, Debug)]
pub enum Evidence<'a> {
    Answered(&'a Answer),
    /// An answer whose body is not to be stored.
    Oversized(StatusCode, &'a HeaderMap),
    /// An answer whose body broke off.
    CutShort(StatusCode, &'a HeaderMap),
    NeverSent,
    MaybeSent,
}

impl<'a> Evidence<'a> {
    /// The answer's status and headers, if they arrived.
    pub fn head(self) -> Option<(StatusCode, &'a HeaderMap)> {
        match self {
            Evidence::Answered(answer) => Some((answer.status, &answer.headers)),
            Evidence::Oversized(status, headers) | Evidence::CutShort(status, headers) => {
                Some((status, headers))
            }
            Evidence::NeverSent | Evidence::MaybeSent => None,
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Settlement {
    /// The attempt may have had an effect, and this is its record.
    Spent(Record),
    /// The attempt had no effect. The key goes to this record, or is free.
    Unspent(Option<Record>),
}

impl Claim {
    /// `fresh` becomes the operation id, unless a record that has one is taken over.
    pub fn new(
        attempt: &Attempt,
        previous: Option<Record>,
        fresh: Uuid,
        policy: &Policy,
        now: Time,
    ) -> Claim {
        let deadline = now + policy.give_up;
        let record = Record {
            origin: attempt.origin.clone(),
            fingerprint: previous.as_ref().map_or(attempt.fingerprint, |first| first.fingerprint),
            credentials: attempt.credentials,
            operation: (policy.mode != Mode::Observe)
                .then(|| previous.as_ref().and_then(|first| first.operation).unwrap_or(fresh)),
            claimed_at: now,
            ttl: policy.ttl,
            state: State::InProgress { deadline },
        };
        Claim { record, deadline, previous: previous.map(Box::new) }
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    pub fn answers_challenge(&self) -> bool {
        matches!(self.previous.as_deref(), Some(Record { state: State::Challenged { .. }, .. }))
    }

    /// The first arm that matches wins.
    pub fn settle(self, evidence: Evidence<'_>, policy: &Policy, now: Time) -> Settlement {
        use Evidence::{Answered, CutShort, MaybeSent, NeverSent, Oversized};

        let signal = match evidence {
            Answered(answer) => policy.dialect.step_up_signal(answer),
            _ => None,
        };
        let not_executed = evidence.head().is_some_and(|(status, headers)| {
            policy.release_on.contains(&status)
                || Verdict::of(headers) == Some(Verdict::NotExecuted)
        });
        match evidence {
            Answered(answer) if signal == Some(StepUpSignal::Required) => {
                self.challenged(answer.clone(), now)
            }
            _ if signal == Some(StepUpSignal::Failed) && self.answers_challenge() => self.release(),
            _ if not_executed => self.release(),
            Answered(answer) if gateway_gave_up(answer.status) => {
                self.unknown(Some(answer.clone()))
            }
            Oversized(status, _) if gateway_gave_up(status) => self.unknown(None),
            Oversized(status, _) => self.completed(Kept::StatusOnly(status), now),
            Answered(answer) => self.completed(Kept::Whole(answer.clone()), now),
            NeverSent => self.release(),
            MaybeSent | CutShort(..) => self.unknown(None),
        }
    }

    /// Undoes this attempt only: whatever it took over comes back.
    fn release(self) -> Settlement {
        Settlement::Unspent(self.previous.map(|previous| *previous))
    }

    fn completed(self, result: Kept, now: Time) -> Settlement {
        Settlement::Spent(self.record.completed(result, now))
    }

    fn unknown(self, answer: Option<Answer>) -> Settlement {
        let state = State::Unknown { deadline: self.deadline, answer };
        Settlement::Spent(Record { state, ..self.record })
    }

    /// Credentials take the first request's place only by passing a challenge, not by drawing one.
    fn challenged(self, mut challenge: Answer, now: Time) -> Settlement {
        let credentials = self.previous.map_or(self.record.credentials, |first| first.credentials);
        if credentials != self.record.credentials {
            challenge.drop_cookies();
        }
        let state = State::Challenged { at: now, challenge };
        Settlement::Unspent(Some(Record { credentials, state, ..self.record }))
    }
}

/// A gateway behind the proxy stopped waiting, which says nothing about what its own upstream did.
fn gateway_gave_up(status: StatusCode) -> bool {
    matches!(status, StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT)
}
