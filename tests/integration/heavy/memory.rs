//! Memory under floods, and over time.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;

use super::scale;
use crate::rig::{Stack, Store};

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_large_uploads_stay_within_the_budget() {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let stack = Stack::start(Store::Redis, "").await;
    let body = Bytes::from(vec![b'x'; 10 << 20]);
    let calls: Vec<_> = (0..1000).map(|_| stack.pay().body(body.clone())).collect();
    let answers: Vec<_> = join_all(calls.iter().map(|call| call.begin()))
        .await
        .into_iter()
        .map(|got| got.unwrap().unwrap())
        .collect();
    let refused: Vec<_> = calls.iter().zip(answers).filter(|(_, got)| got.status != 201).collect();
    let peak = stack.process.megabytes("VmHWM");
    println!("{} of 1000 refused, peak {peak:.0} MB", refused.len());

    assert!(peak < 268.0 + 100.0, "{peak} MB");
    assert!((1..1000).contains(&refused.len()));
    assert_eq!(stack.api.executions(), 1000 - refused.len());
    for (call, got) in refused {
        got.refused(503, "overloaded");
        call.body("{}").send().await.fresh(201);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_thousand_idle_connections_are_cheap() {
    assert!(
        rlimit::increase_nofile_limit(u64::MAX).unwrap() > 10_500,
        "raise the hard limit on open files"
    );
    let stack = Stack::start(Store::Redis, "log.requests = false").await;
    let (pay, mut idle) = (stack.pay(), Vec::new());
    for _ in 0..10_000 {
        let mut connection = pay.connect().await.unwrap();
        assert_eq!(connection.send(pay.request()).await.unwrap().status, 201);
        idle.push(connection);
    }
    let resident = stack.process.megabytes("VmRSS");
    println!("{resident:.0} MB");
    assert!(stack.metric("process_open_fds").await > 10_000.0);
    assert!(resident < 250.0, "{resident} MB");
}

#[tokio::test]
async fn memory_is_flat_over_a_soak() {
    let length = Duration::from_secs(scale("SOAK_SECONDS", 12));
    let stack = Stack::start(Store::Redis, "defaults.ttl = '10s'").await;
    let mut readings = Vec::new();
    for _ in 0..6 {
        let end = Instant::now() + length / 6;
        let client = async |_| {
            while Instant::now() < end {
                let (pay, mut connection) = (stack.pay(), stack.pay().connect().await.unwrap());
                let mix = [
                    pay.with("do-size", "20000"),
                    pay.clone(),
                    pay.body("{}"),
                    stack.pay().answered(401, "{}"),
                    stack.pay(),
                    pay.to("GET", "/"),
                ];
                for (call, status) in mix.iter().zip([201, 201, 409, 401, 201, 201]) {
                    assert_eq!(connection.send(call.request()).await.unwrap().status, status);
                }
                stack.api.forget();
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        join_all((0..16).map(client)).await;
        readings.push(stack.process.megabytes("VmRSS").round());
    }
    println!(
        "{} requests; MB after each sixth: {readings:?}",
        stack.metric("onceward_requests_total").await
    );
    assert!(readings[5] < readings[1] + 8.0, "{readings:?}");
    stack.reaches("onceward_buffered_bytes", 0.0).await;
}
