//! The changes that an operator may make to a record.

use super::answer::Answer;
use super::record::{Kept, Record, State};
use super::time::Time;

#[derive(Debug)]
pub enum Change {
    /// The unknown write did execute, with this result.
    Resolve(Answer),
    /// The write did not execute.
    Release { force: bool },
    /// Forget the result's content.
    Erase,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NotAllowed {
    #[error("the record is {0}, and only an unknown can be resolved")]
    NotUnknown(&'static str),
    #[error("the write can still execute until its deadline, {0}; try again after that")]
    BeforeDeadline(Time),
    #[error("the record holds a result with status {0}; add --force to free its key anyway")]
    NeedsForce(u16),
    #[error("the record holds a successful result, so freeing its key would repeat the write")]
    Succeeded,
    #[error("the record is {0} and holds no result to erase")]
    NothingToErase(&'static str),
    #[error(
        "the record cannot be opened, and its write may have executed. Put its secret back in ONCEWARD_SECRET, \
         or free its key unseen with `keys release --force`"
    )]
    Unreadable,
}

impl Change {
    /// As `apply`, for a record that cannot be opened. Left alone, an unknown would stay listed.
    pub fn apply_unseen(self) -> Result<Option<Record>, NotAllowed> {
        match self {
            Change::Release { force: true } => Ok(None),
            _ => Err(NotAllowed::Unreadable),
        }
    }

    /// The record after the change; `None` frees the key.
    pub fn apply(self, record: Record, now: Time) -> Result<Option<Record>, NotAllowed> {
        let name = record.state_name(now);
        match self {
            // An empty result may be one that was resolved with its body forgotten.
            Change::Resolve(answer) if record.is_unknown(now) || has_empty_result(&record) => {
                Ok(Some(record.completed(Kept::Whole(answer), now)))
            }
            Change::Resolve(_) => Err(NotAllowed::NotUnknown(name)),
            Change::Release { .. } if record.is_overdue(now) => Ok(None),
            Change::Release { force } => match (record.deadline(), record.status()) {
                (Some(deadline), _) => Err(NotAllowed::BeforeDeadline(deadline)),
                (_, Some(status)) if status.is_success() => Err(NotAllowed::Succeeded),
                (_, Some(status)) if !force => Err(NotAllowed::NeedsForce(status.as_u16())),
                _ => Ok(None),
            },
            Change::Erase => match (&record.state, record.status()) {
                (&(State::Completed { at, .. } | State::Challenged { at, .. }), Some(status)) => {
                    Ok(Some(record.completed(Kept::StatusOnly(status), at)))
                }
                (&State::Unknown { deadline, .. }, Some(_)) => {
                    Ok(Some(Record { state: State::Unknown { deadline, answer: None }, ..record }))
                }
                _ => Err(NotAllowed::NothingToErase(name)),
            },
        }
    }
}

fn has_empty_result(record: &Record) -> bool {
    matches!(&record.state, State::Completed { result: Kept::Whole(answer), .. } if answer.body.is_empty())
}
