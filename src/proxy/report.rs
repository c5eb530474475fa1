//! Answering a request, and accounting for it exactly once in the metrics and the log.

use std::sync::Arc;

use http::{HeaderValue, Method, Response, StatusCode, Uri, header, request};
use tokio::sync::oneshot;
use tokio::time::Instant;
use uuid::Uuid;

use super::table::Route;
use crate::net::body::{self, Body};
use crate::rules::claim::Claim;
use crate::rules::jsonrpc::RequestId;
use crate::rules::record::Origin;
use crate::rules::refusal::Refusal;
use crate::telemetry::metrics::Outcome;

/// What has been learnt about a request so far.
pub struct Report {
    route: Arc<Route>,
    started: Instant,
    method: Method,
    uri: Uri,
    browser_origin: Option<HeaderValue>,
    traceparent: Option<HeaderValue>,
    /// Whether this is about what enforcing would have done.
    observed: bool,
    concluded: bool,
    pub request_id: Option<RequestId>,
    pub origin: Option<Arc<Origin>>,
    pub operation: Option<Uuid>,
    pub differs: Option<String>,
    pub cause: Option<String>,
}

/// A log line about the request. The query is left out: it can hold a signature or a token.
macro_rules! log_line {
    ($level:ident, $report:expr, $message:expr, $($fields:tt)*) => {
        tracing::$level!(
            message = $message,
            route = $report.route.name,
            method = $report.method.as_str(),
            path = $report.uri.path(),
            merchant = $report.origin.as_ref().map(|origin| origin.merchant.as_str()),
            key = $report.origin.as_ref().map(|origin| origin.key.as_str()),
            operation_id = $report.operation.map(display),
            trace_id = $report.trace_id(),
            $($fields)*
        )
    };
}

impl Report {
    /// Boxed, since it moves through several futures, each of which would keep room for it.
    pub fn new(route: Arc<Route>, head: &request::Parts) -> Box<Report> {
        let header_if =
            |wanted: bool, name| wanted.then(|| head.headers.get(name).cloned()).flatten();
        Box::new(Report {
            started: Instant::now(),
            method: head.method.clone(),
            uri: head.uri.clone(),
            browser_origin: header_if(
                !route.policy.cors_origins.is_empty(),
                header::ORIGIN.as_str(),
            ),
            traceparent: header_if(route.log_requests, "traceparent"),
            route,
            observed: false,
            concluded: false,
            request_id: None,
            origin: None,
            operation: None,
            differs: None,
            cause: None,
        })
    }

    pub fn observed(route: Arc<Route>, head: &request::Parts) -> Box<Report> {
        let mut report = Report::new(route, head);
        report.observed = true;
        report
    }

    /// Notes why, for the log alone: a cause can name internal addresses.
    pub fn blame(&mut self, refusal: Refusal, cause: String) -> Refusal {
        self.cause = Some(cause);
        refusal
    }

    pub fn claimed(&mut self, claim: &Claim, protected: bool) {
        self.operation = claim.record().operation;
        if claim.answers_challenge() {
            self.route.metrics.resubmissions.inc();
        }
        if !protected {
            log_line!(warn, self, "forwarded unprotected", cause = self.cause);
        } else if self.route.log_requests {
            log_line!(info, self, "claim",);
        }
    }

    /// The upstream has answered after its client was told to retry.
    pub fn late(&self, status: StatusCode) {
        if self.route.log_requests {
            log_line!(info, self, "late answer", status = status.as_u16());
        }
    }

    pub fn gave_up(&self) {
        log_line!(warn, self, "outcome unknown", cause = "no answer within give_up");
    }

    pub fn refuse(&mut self, refusal: Refusal) -> Response<Body> {
        let answer = refusal.answer(
            &self.route.policy,
            self.browser_origin.as_ref(),
            self.request_id.as_ref(),
        );
        self.finish(Outcome::Refused(refusal), body::response(answer))
    }

    pub fn finish(&mut self, outcome: Outcome, response: Response<Body>) -> Response<Body> {
        self.conclude(outcome, Some(response.status()));
        response
    }

    /// Only the first call counts.
    pub fn conclude(&mut self, outcome: Outcome, status: Option<StatusCode>) {
        if std::mem::replace(&mut self.concluded, true) {
            return;
        }
        let (metrics, took) = (&self.route.metrics, self.started.elapsed());
        if self.observed {
            metrics.count_observed(outcome);
        } else {
            metrics.count(outcome);
            metrics.request_seconds.observe(took.as_secs_f64());
        }
        if self.route.log_requests {
            log_line!(
                info,
                self,
                if self.observed { "observed" } else { "request" },
                outcome = outcome.name(),
                status = status.map(|status| status.as_u16()),
                differs = self.differs,
                cause = self.cause,
                ms = took.as_micros() as f64 / 1000.0,
            );
        }
    }

    /// From a W3C `traceparent`.
    fn trace_id(&self) -> Option<&str> {
        let id = self.traceparent.as_ref()?.to_str().ok()?.split('-').nth(1)?;
        (id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(id)
    }
}

impl Drop for Report {
    /// An unguarded request is dropped when its client leaves; a guarded one only by a panic.
    fn drop(&mut self) {
        let lost = self.origin.is_some() || std::thread::panicking();
        self.conclude(
            if lost { Outcome::Refused(Refusal::OutcomeUnknown) } else { Outcome::Passed },
            None,
        );
    }
}

/// The way back to a client from the task that serves it. Only the first answer is sent.
pub struct Reply {
    pub report: Box<Report>,
    client: Option<oneshot::Sender<Response<Body>>>,
}

impl Reply {
    pub fn new(report: Box<Report>, client: oneshot::Sender<Response<Body>>) -> Reply {
        Reply { report, client: Some(client) }
    }

    pub fn send(&mut self, outcome: Outcome, response: Response<Body>) {
        if let Some(client) = self.client.take() {
            let _ = client.send(self.report.finish(outcome, response));
        }
    }

    pub fn refuse(&mut self, refusal: Refusal) {
        if let Some(client) = self.client.take() {
            let _ = client.send(self.report.refuse(refusal));
        }
    }
}
