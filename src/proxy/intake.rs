//! The checks that come before the record: key, merchant and size, then the fingerprint.

use std::sync::Arc;

use bytes::Bytes;
use http::request;

use super::Proxy;
use super::head::Arrival;
use super::report::Report;
use super::table::Route;
use crate::merchant::{Caller, Unidentified};
use crate::rules::decide::Attempt;
use crate::rules::fingerprint::Fingerprint;
use crate::rules::jsonrpc::RequestId;
use crate::rules::key::KeyPlace;
use crate::rules::record::{Origin, RecordId};
use crate::rules::refusal::Refusal;
use crate::runtime::compute;

/// A write whose body has not been read yet.
pub struct Inbound {
    pub route: Arc<Route>,
    pub arrival: Arrival,
    pub head: request::Parts,
}

pub struct Write {
    pub head: request::Parts,
    pub body: Bytes,
    /// `None` if the key is optional, and turned out not to be in the body.
    pub keyed: Option<(RecordId, Attempt)>,
}

impl Proxy {
    /// `body` is awaited only once the head has passed, so a refusal spares the upload.
    pub(super) async fn take_in(
        &self,
        route: &Arc<Route>,
        head: request::Parts,
        body: impl Future<Output = Result<Bytes, Refusal>>,
        report: &mut Report,
    ) -> Result<Write, Refusal> {
        let policy = &route.policy;
        let mut known = None;
        if let KeyPlace::Header(_) = policy.key.place {
            let key = policy
                .key
                .find(head.uri.path(), &head.headers, b"")?
                .ok_or(Refusal::KeyRequired)?;
            known = Some((key, self.identify(&head, report).await?));
        }

        let body = body.await?;
        let (own, bytes, find_key) = (route.clone(), body.clone(), known.is_none());
        let (head, fingerprint, id, key) = compute(body.len(), move || {
            let policy = &own.policy;
            let key = find_key.then(|| policy.key.find(head.uri.path(), &head.headers, &bytes));
            let id = policy.fingerprint.jsonrpc.then(|| RequestId::of(&bytes));
            let fingerprint = Fingerprint::of(&head, &bytes, &policy.fingerprint);
            (head, fingerprint, id.flatten(), key)
        })
        .await;
        report.request_id = id;

        let (key, Caller { merchant, credentials, verified }) =
            match (known, key.transpose()?.flatten()) {
                (Some(known), _) => known,
                (None, Some(key)) => (key, self.identify(&head, report).await?),
                (None, None) if policy.key_required => return Err(Refusal::KeyRequired),
                (None, None) => return Ok(Write { head, body, keyed: None }),
            };
        let id = RecordId::new(&merchant, &key);
        let origin = Arc::new(Origin {
            merchant,
            key,
            method: head.method.as_str().into(),
            path: head.uri.path().into(),
        });
        report.origin = Some(origin.clone());
        let attempt = Attempt {
            origin,
            fingerprint,
            credentials,
            verified,
            steps_up: policy.dialect.steps_up(&head.headers),
        };
        Ok(Write { head, body, keyed: Some((id, attempt)) })
    }

    async fn identify(
        &self,
        head: &request::Parts,
        report: &mut Report,
    ) -> Result<Caller, Refusal> {
        self.merchants.identify(&head.headers).await.map_err(|failure| match failure {
            Unidentified::NotVerified => Refusal::MerchantRequired,
            Unidentified::CannotCheck(cause) => report.blame(Refusal::Unavailable, cause),
        })
    }
}
