//! Records in Redis or Valkey: one server, a primary behind Sentinel, or a cluster.
//!
//! The redis crate's own Sentinel and Cluster clients are not used. `WAIT` has to go down the
//! very connection that carried the claim, and no write may be resent without our knowing.

mod checks;
mod index;
mod link;
mod names;
mod nodes;
mod supervisor;
mod topology;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use bytes::Bytes;
use futures_util::future::try_join_all;
use redis::{Cmd, Script, Value};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};

use self::link::{Failure, Link};
use self::names::{SHARDS, Shard};
use self::nodes::Nodes;
use self::supervisor::Supervisor;
use super::entry::{Intent, StoreError, Write};
use super::secrets::Secrets;
use crate::config::store::RedisSettings;
use crate::rules::record::RecordId;
use crate::rules::time::millis;
use crate::telemetry::metrics::StoreMetrics;

const RETRY_PAUSE: Duration = Duration::from_millis(10);

const CLAIM: &str = include_str!("put.lua");
/// A full Redis must still take the result of a write that has happened.
const SAVE: &str = concat!("#!lua flags=allow-oom\n", include_str!("put.lua"));
static SCRIPTS: LazyLock<[Script; 2]> = LazyLock::new(|| [CLAIM, SAVE].map(Script::new));

/// Errors that Redis gives before it writes anything.
const WROTE_NOTHING: [&str; 14] = [
    "ASK",
    "BUSY",
    "CLUSTERDOWN",
    "LOADING",
    "MASTERDOWN",
    "MISCONF",
    "MOVED",
    "NOAUTH",
    "NOPERM",
    "NOREPLICAS",
    "NOSCRIPT",
    "OOM",
    "READONLY",
    "TRYAGAIN",
];

pub struct Redis {
    nodes: Nodes,
    timeout: Duration,
    /// Each shard's primary, where the supervisor last reached it.
    links: ArcSwap<Vec<Option<Arc<Link>>>>,
    /// For each shard. Set once, when the start-up checks pass.
    min_replicas: OnceLock<Vec<u32>>,
    /// Calls the supervisor ahead of its next round.
    alarm: Notify,
    start: watch::Sender<Start>,
}

#[derive(Clone, PartialEq)]
enum Start {
    Waiting,
    Passed,
    Refused(String),
}

pub async fn inspect(
    settings: &RedisSettings,
    timeout: Duration,
    secrets: &Secrets,
) -> Result<String, String> {
    let (nodes, deadline) = (Nodes::new(settings), Instant::now() + 2 * timeout);
    let primaries = topology::discover(&nodes, &[], deadline).await;
    let primaries = primaries.map_err(|failure| checks::Trouble::from(failure).to_string())?;
    let reports =
        try_join_all(primaries.iter().map(|primary| checks::examine(&nodes, primary, deadline)))
            .await;
    let reports = reports.map_err(|trouble| trouble.to_string())?;
    let unfit = reports.iter().find_map(|report| report.unfit.clone());
    if let Some(why) = unfit.or_else(|| checks::foreign(primaries.iter().zip(&reports), secrets)) {
        return Err(why);
    }
    let lines = reports.iter().map(|report| {
        format!(
            "Redis {} at {} passes its checks (replicas: {})",
            report.version, report.link.address, report.replicas
        )
    });
    Ok(lines.collect::<Vec<_>>().join("; "))
}

impl Redis {
    pub async fn start(
        settings: &RedisSettings,
        timeout: Duration,
        secrets: Arc<Secrets>,
        metrics: StoreMetrics,
    ) -> Arc<Redis> {
        let redis = Arc::new(Redis {
            nodes: Nodes::new(settings),
            timeout,
            links: ArcSwap::from_pointee(vec![None; SHARDS]),
            min_replicas: OnceLock::new(),
            alarm: Notify::new(),
            start: watch::Sender::new(Start::Waiting),
        });
        let mut supervisor = Supervisor::new(redis.clone(), secrets, metrics);
        supervisor.round().await;
        tokio::spawn(supervisor.run());
        redis
    }

    pub async fn checked(&self) -> Result<(), String> {
        match self.start.subscribe().wait_for(|start| *start != Start::Waiting).await.as_deref() {
            Ok(Start::Refused(why)) => Err(why.clone()),
            _ => Ok(()),
        }
    }

    /// Before the start-up checks have passed, no number of replicas is enough.
    fn replicas_for(&self, shard: Shard) -> u32 {
        self.min_replicas.get().map_or(u32::MAX, |wanted| wanted[shard.0])
    }

    pub async fn get(&self, id: RecordId, deadline: Instant) -> Result<Option<Bytes>, StoreError> {
        bytes(self.read(Shard::of(id), redis::cmd("GET").arg(names::record(id)), deadline).await?)
    }

    /// Returns the value that is in the way, if one is.
    pub async fn put(
        &self,
        write: Write<'_>,
        deadline: Instant,
    ) -> Result<Option<Bytes>, StoreError> {
        let (shard, mut in_doubt, mut loaded) = (Shard::of(write.entry.id), false, true);
        let cause = loop {
            let failure = match self.link(shard) {
                Ok(link) if write.intent == Intent::Claim && !link.takes_claims() => {
                    match Box::pin(self.in_the_way(write, deadline)).await {
                        Some(held) => return Ok(Some(held)),
                        None => break format!("Redis at {} takes no new claims", link.address),
                    }
                }
                Ok(link) => {
                    match self.nodes.call(link, &script_call(write, shard, loaded), deadline).await
                    {
                        Ok((Value::Nil, link)) => {
                            return self.confirm(&link, shard, deadline).await.map(|()| None);
                        }
                        Ok((held, _)) => return bytes(held),
                        Err(failure) => failure,
                    }
                }
                Err(failure) => failure,
            };
            in_doubt |= !matches!(failure, Failure::Unreachable(_))
                && !WROTE_NOTHING.contains(&failure.code());
            if failure.code() == "NOSCRIPT" && std::mem::take(&mut loaded) {
                continue;
            }
            // A migrating slot refuses scripts on two keys, but still serves a plain read.
            if failure.code() == "TRYAGAIN"
                && let Some(held) = Box::pin(self.in_the_way(write, deadline)).await
            {
                return Ok(Some(held));
            }
            // Sending it again is safe: a write that finds its own token has won.
            if !Box::pin(self.pause_to_retry(shard, &failure, deadline)).await {
                break failure.to_string();
            }
        };
        Err(StoreError { cause, in_doubt })
    }

    /// What a write would have found in its way, for when it cannot be sent.
    async fn in_the_way(&self, write: Write<'_>, deadline: Instant) -> Option<Bytes> {
        self.get(write.entry.id, deadline).await.ok()?.filter(|held| !write.may_replace(held))
    }

    /// A write that too few replicas have could vanish in a failover.
    async fn confirm(
        &self,
        link: &Link,
        shard: Shard,
        deadline: Instant,
    ) -> Result<(), StoreError> {
        let wanted = self.replicas_for(shard);
        if wanted == 0
            || (!link.lagging.load(SeqCst)
                && Box::pin(link.replicated(wanted, deadline))
                    .await
                    .map_err(StoreError::doubtful)?)
        {
            return Ok(());
        }
        if !link.lagging.swap(true, SeqCst) {
            self.alarm.notify_one();
        }
        Err(StoreError::doubtful(format!(
            "fewer than {wanted} replicas of {} acknowledged the write",
            link.address
        )))
    }

    async fn read(
        &self,
        shard: Shard,
        command: &Cmd,
        deadline: Instant,
    ) -> Result<Value, StoreError> {
        loop {
            let sent = async { self.nodes.call(self.link(shard)?, command, deadline).await };
            match sent.await {
                Ok((value, _)) => return Ok(value),
                Err(failure) if Box::pin(self.pause_to_retry(shard, &failure, deadline)).await => {}
                Err(failure) => return Err(StoreError::refused(failure)),
            }
        }
    }

    fn link(&self, shard: Shard) -> Result<Arc<Link>, Failure> {
        let link = self.links.load()[shard.0].clone().filter(|link| !link.is_broken());
        link.ok_or_else(|| Failure::Unreachable("Redis is not connected".into()))
    }

    /// A call rides out a reconnection. Once the supervisor has found the primary down, or if
    /// Redis has plainly said no, it fails at once.
    async fn pause_to_retry(&self, shard: Shard, failure: &Failure, deadline: Instant) -> bool {
        let passing =
            matches!(failure.code(), "" | "ASK" | "MOVED" | "NOAUTH" | "READONLY" | "TRYAGAIN");
        if !passing || self.links.load()[shard.0].is_none() {
            return false;
        }
        self.alarm.notify_one();
        // With less time than that, a healthy connection would time out and be given up.
        let worthwhile = Instant::now() + RETRY_PAUSE + self.timeout / 4 < deadline;
        if worthwhile {
            sleep(RETRY_PAUSE).await;
        }
        worthwhile
    }
}

fn script_call(write: Write<'_>, shard: Shard, loaded: bool) -> Cmd {
    let Write { entry, over, intent } = write;
    let which = usize::from(intent == Intent::Save);
    let mut call = Cmd::with_capacity(10, entry.bytes.len() + 192);
    match loaded {
        true => call.arg("EVALSHA").arg(SCRIPTS[which].get_hash()),
        false => call.arg("EVAL").arg([CLAIM, SAVE][which]),
    };
    call.arg(2)
        .arg(names::record(entry.id))
        .arg(shard.index())
        .arg(&entry.bytes[..])
        .arg(millis(entry.lifetime));
    match entry.listed_from {
        Some(from) => call.arg(from.0),
        None => call.arg(""),
    };
    for token in over.iter().flatten() {
        call.arg(&token.0[..]);
    }
    call
}

fn bytes(value: Value) -> Result<Option<Bytes>, StoreError> {
    match value {
        Value::Nil => Ok(None),
        Value::BulkString(bytes) => Ok(Some(bytes.into())),
        _ => Err(StoreError::doubtful("Redis sent something other than a record")),
    }
}
