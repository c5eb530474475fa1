//! Metrics and log lines.

pub mod log;
pub mod metrics;

mod sink;

use std::error::Error;

/// An error with its causes, which libraries such as hyper leave out of their own message.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
