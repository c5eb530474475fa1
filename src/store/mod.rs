//! Records at rest.
//!
//! A backend is dumb: it sees an id, a token, two times and sealed bytes. It has one write, "put
//! this, unless a version other than the expected ones is there", which serves as the claim's
//! `SET NX` and as every later compare-and-set.

pub mod format;
pub(crate) mod secret_source;
pub(crate) mod secrets;

mod embedded;
mod entry;
mod redis;

use std::sync::Arc;
use std::time::Duration;

use prometheus::Histogram;
use tokio::time::Instant;

use self::embedded::Embedded;
pub(crate) use self::entry::{Entry, Listed, Page, Sealed, StoreError, Token};
use self::entry::{Intent, Write};
use self::format::Unreadable;
use self::redis::Redis;
use self::secrets::Secrets;
use crate::config::store::{StoreKind, StoreSettings};
use crate::rules::record::{LISTED_FOR, Record, RecordId};
use crate::runtime::{compute, now};
use crate::telemetry::metrics::StoreMetrics;

/// A release leaves a tombstone, so that a claim still on its way to the store cannot land on the
/// freed key and strand it. Linux retransmits for about this long.
const TOMBSTONE: Duration = Duration::from_mins(15);

pub(crate) struct Store {
    backend: Backend,
    secrets: Arc<Secrets>,
    timeout: Duration,
    metrics: StoreMetrics,
}

enum Backend {
    Embedded(Embedded),
    Redis(Arc<Redis>),
}

#[must_use]
pub(crate) enum Put {
    Written,
    /// Another version is there, and nothing was written.
    Held(Sealed),
}

impl Store {
    /// Returns after the first attempt to reach the store, whether or not it was there.
    pub async fn start(
        settings: &StoreSettings,
        secrets: Arc<Secrets>,
        metrics: StoreMetrics,
    ) -> Result<Store, String> {
        let backend = match &settings.kind {
            StoreKind::Embedded(folder) => {
                Backend::Embedded(Embedded::open(folder, &secrets, metrics.up.clone())?)
            }
            StoreKind::Redis(redis) => Backend::Redis(
                Redis::start(redis, settings.timeout, secrets.clone(), metrics.clone()).await,
            ),
        };
        Ok(Store { backend, secrets, timeout: settings.timeout, metrics })
    }

    /// Runs the start-up checks once, writes nothing, and says what it found.
    pub async fn inspect(
        settings: &StoreSettings,
        secrets: Option<&Secrets>,
    ) -> Result<String, String> {
        match (&settings.kind, secrets) {
            (StoreKind::Embedded(folder), _) => embedded::inspect(folder),
            (StoreKind::Redis(redis), Some(secrets)) => {
                redis::inspect(redis, settings.timeout, secrets).await
            }
            (StoreKind::Redis(_), None) => Err(secret_source::MISSING.into()),
        }
    }

    /// Waits until the store has passed its checks, or has failed them for good.
    pub async fn checked(&self) -> Result<(), String> {
        match &self.backend {
            Backend::Embedded(_) => Ok(()),
            Backend::Redis(redis) => redis.checked().await,
        }
    }

    /// Prepares a new version of a record. `None` frees the key.
    pub async fn seal(&self, id: RecordId, record: Option<Record>) -> Entry {
        let now = now();
        let record = record.filter(|record| record.expires_at() > now);
        let lifetime = record.as_ref().map_or(TOMBSTONE, |record| record.expires_at().since(now));
        let listed_from = record.as_ref().and_then(Record::listed_from);
        let size = record.as_ref().and_then(Record::answer).map_or(0, |answer| answer.body.len());
        let (secrets, token) = (self.secrets.clone(), Token::fresh());
        let bytes = compute(size, move || secrets.seal(id, token, record.as_ref())).await;
        Entry { id, token, bytes, lifetime, listed_from }
    }

    /// `None` for a key that was released.
    pub async fn open(&self, sealed: Sealed) -> Result<Option<Record>, Unreadable> {
        let secrets = self.secrets.clone();
        // Results are compressed, so the work can be several times what the size suggests.
        compute(4 * sealed.bytes.len(), move || secrets.open(&sealed)).await
    }

    /// Writes a claim, if the key is free or still holds the version `over`.
    pub async fn claim(&self, entry: &Entry, over: Option<Token>) -> Result<Put, StoreError> {
        let write = Write { entry: entry.clone(), over: [over, None], intent: Intent::Claim };
        self.put(write, &self.metrics.claim_seconds).await
    }

    /// Writes what follows a claim, if the key holds nothing or one of the versions `over`.
    pub async fn save(&self, entry: &Entry, over: [Option<Token>; 2]) -> Result<Put, StoreError> {
        self.put(
            Write { entry: entry.clone(), over, intent: Intent::Save },
            &self.metrics.save_seconds,
        )
        .await
    }

    async fn put(&self, write: Write, seconds: &Histogram) -> Result<Put, StoreError> {
        let (id, started) = (write.entry.id, Instant::now());
        let held = match &self.backend {
            Backend::Embedded(embedded) => embedded.put(write, started + self.timeout).await,
            Backend::Redis(redis) => redis.put(write, started + self.timeout).await,
        };
        let held = self.measured(held, started, seconds)?;
        Ok(held.map_or(Put::Written, |bytes| Put::Held(Sealed { id, bytes })))
    }

    pub async fn get(&self, id: RecordId) -> Result<Option<Sealed>, StoreError> {
        let started = Instant::now();
        let found = match &self.backend {
            Backend::Embedded(embedded) => embedded.get(id, started + self.timeout).await,
            Backend::Redis(redis) => redis.get(id, started + self.timeout).await,
        };
        let found = self.measured(found, started, &self.metrics.read_seconds)?;
        Ok(found.map(|bytes| Sealed { id, bytes }))
    }

    /// The unknowns that follow `after`, in the order in which they were listed.
    pub async fn unknowns(&self, after: Option<Listed>, limit: usize) -> Result<Page, StoreError> {
        let (now, deadline) = (now(), Instant::now() + self.timeout);
        let oldest = Listed::before(now - LISTED_FOR);
        let after = after.map_or(oldest, |after| after.max(oldest));
        match &self.backend {
            Backend::Embedded(embedded) => Ok(embedded.unknowns(after, now, limit)),
            Backend::Redis(redis) => redis.unknowns(after, now, limit, deadline).await,
        }
    }

    pub async fn count_unknowns(&self) -> Result<u64, StoreError> {
        let (now, deadline) = (now(), Instant::now() + self.timeout);
        match &self.backend {
            Backend::Embedded(embedded) => Ok(embedded.count_unknowns(now - LISTED_FOR, now)),
            Backend::Redis(redis) => redis.count_unknowns(now - LISTED_FOR, now, deadline).await,
        }
    }

    fn measured<T>(
        &self,
        result: Result<T, StoreError>,
        started: Instant,
        seconds: &Histogram,
    ) -> Result<T, StoreError> {
        seconds.observe(started.elapsed().as_secs_f64());
        result.inspect_err(|_| self.metrics.errors.inc())
    }
}
