//! Taking up a changed config on SIGHUP, and a renewed certificate by itself.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use rustls::ServerConfig;

use crate::config::{Config, Fixed, Sources};
use crate::net::tls::Identity;
use crate::proxy::Proxy;
use crate::runtime::compute;
use crate::telemetry::metrics::Metrics;

pub struct Reloader {
    sources: Sources,
    fixed: Fixed,
    metrics: Arc<Metrics>,
    /// The listener's certificate files, and what the certificate's held when it was loaded.
    certificate: Option<(Identity, Option<Vec<u8>>)>,
    pub tls: Arc<ArcSwapOption<ServerConfig>>,
    /// The longest under any config so far, since its claims may still be running.
    pub give_up: Duration,
}

impl Reloader {
    pub const LOOK_EVERY: Duration = Duration::from_secs(5);

    pub fn new(
        sources: Sources,
        config: &Config,
        metrics: Arc<Metrics>,
    ) -> Result<Reloader, String> {
        let (fixed, give_up) = (config.fixed.clone(), config.give_up());
        let mut reloader =
            Reloader { sources, fixed, metrics, certificate: None, tls: Arc::default(), give_up };
        reloader.load_certificate(config.tls.clone())?;
        Ok(reloader)
    }

    pub async fn reload(&mut self, proxy: &Proxy) {
        match self.apply(proxy).await {
            Ok(()) => {
                self.metrics.reloads_applied.inc();
                tracing::info!("reloaded");
            }
            Err(cause) => {
                self.metrics.reloads_rejected.inc();
                tracing::error!(cause, "not reloaded; the old configuration stays in force");
            }
        }
    }

    async fn apply(&mut self, proxy: &Proxy) -> Result<(), String> {
        let sources = self.sources.clone();
        let config = compute(usize::MAX, move || Config::load(&sources)).await?;
        let mut changed = self.fixed.differences(&config.fixed);
        changed.extend(
            (config.tls.is_some() != self.certificate.is_some())
                .then_some("whether there is a [tls]"),
        );
        if !changed.is_empty() {
            return Err(format!("only a restart can change {}", changed.join(", ")));
        }
        self.load_certificate(config.tls.clone())?;
        self.give_up = self.give_up.max(config.give_up());
        proxy.reload(config);
        Ok(())
    }

    /// Certificate managers replace the files, and have no way to signal a container.
    pub fn renew_certificate(&mut self) {
        let Some((identity, loaded)) = &self.certificate else { return };
        if fs::read(&identity.cert_file).ok() == *loaded {
            return;
        }
        match self.load_certificate(Some(identity.clone())) {
            Ok(()) => tracing::info!("certificate reloaded"),
            Err(cause) => tracing::warn!(cause, "the changed certificate cannot be used yet"),
        }
    }

    fn load_certificate(&mut self, identity: Option<Identity>) -> Result<(), String> {
        let Some(identity) = identity else { return Ok(()) };
        let content = fs::read(&identity.cert_file).ok();
        self.tls.store(Some(identity.server()?));
        self.certificate = Some((identity, content));
        Ok(())
    }
}
