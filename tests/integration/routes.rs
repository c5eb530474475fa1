//! Which route a request takes, and what it takes to be exempt.

use crate::rig::{Call, Stack, Upstream};

fn route(name: &str, path: &str, more: &str) -> String {
    format!("[[route]]\nname = '{name}'\npath = '{path}'\n{more}\n")
}

async fn assert_route(stack: &Stack, call: Call, route: &str) {
    let counter = format!("onceward_requests_total{{{route}}}");
    let before = stack.metric(&counter).await;
    call.send().await;
    assert_eq!(
        stack.metric(&counter).await,
        before + 1.0,
        "{:?} did not take the route {route}",
        call.request()
    );
}

#[tokio::test]
async fn host_beats_literal_beats_name_beats_rest() {
    let routes = [
        route("rest", "/v1/{*rest}", ""),
        route("name", "/v1/orders/{id}/cancel", ""),
        route("literal", "/v1/orders/all/cancel", "methods = ['post']"),
        route("put", "/v1/orders/all/cancel", "methods = ['PUT']"),
        route("host", "/{*rest}", "host = 'Other.test'"),
    ];
    let stack = Stack::embedded(&routes.concat()).await;
    let cases = [
        ("POST", "/v1/orders/all/cancel", "literal"),
        ("PUT", "/v1/orders/all/cancel", "put"),
        ("DELETE", "/v1/orders/all/cancel", "name"),
        ("POST", "/v1/orders/a%2Fb/cancel", "rest"),
        ("POST", "/v1/orders/7/cancel?x=1", "name"),
        ("POST", "/v1/orders/all/refund", "rest"),
        ("GET", "/v1/orders", "rest"),
        ("POST", "/v2", "default"),
    ];
    for (method, path, route) in cases {
        assert_route(&stack, stack.call(method, path), route).await;
        assert_route(&stack, stack.call(method, path).with("host", "other.TEST:8080"), "host")
            .await;
    }
}

#[tokio::test]
async fn a_write_is_exempt_only_if_every_reading_of_its_path_is() {
    let stack = Stack::embedded(
        &(route("hooks", "/hooks/{*rest}", "mode = 'off'")
            + &route("search", "/search", "key_required = false")),
    )
    .await;
    let tricks = [
        "/hooks/../v1/payouts",
        "/hooks/%2e%2E/v1/payouts",
        "/hooks/..;x/v1/payouts",
        "/hooks/a%2f..%2f..%2fv1/payouts",
        "/hooks/..\\v1\\payouts",
        "/v1/payouts/../../hooks/a",
        "/HOOKS/a",
        "//hooks/a",
        "/orders/..%2Fsearch",
    ];
    for path in tricks {
        stack.call("POST", path).send().await.refused(400, "idempotency_key_required");
    }
    // Folded, these stay under /hooks. A WHATWG parser takes the first to /v1/payouts, and Go's the second.
    for path in ["/hooks/a%2Fb/../../v1/payouts", "/hooks/a\\b/../../v1/payouts"] {
        stack.call("POST", path).send().await.refused(400, "request_invalid");
        stack.call("GET", path).send().await.fresh(201);
    }
    assert_eq!(stack.api.executions(), 0);
    for path in ["/hooks/bank", "/hooks/Bank/a%20b../", "/hooks/a/../b", "/search"] {
        stack.call("POST", path).send().await.fresh(201);
    }
    assert_route(&stack, stack.pay().to("POST", "/SEARCH"), "search").await;
}

#[tokio::test]
async fn a_guarded_route_catches_the_spellings_that_fold_onto_it() {
    let routes =
        [route("payouts", "/v1/payOuts", "mode = 'enforce'"), route("open", "/v1/{*rest}", "")];
    let stack = Stack::embedded(&format!("defaults.mode = 'off'\n{}", routes.concat())).await;
    for path in [
        "/v1/payOuts",
        "/V1/PAYOUTS",
        "/v1/%70ayouts",
        "/v1/payouts;v=1",
        "/v1//payouts/",
        "/v1/./x/../payouts",
    ] {
        stack.call("POST", path).send().await.refused(400, "idempotency_key_required");
    }
    assert_eq!(stack.api.executions(), 0);
}

#[tokio::test]
async fn a_method_override_makes_a_read_a_write() {
    let stack =
        Stack::embedded(&route("reads", "/v1/{*rest}", "methods = ['GET']\nmode = 'off'")).await;
    for name in
        ["X-HTTP-Method-Override", "x-http-method", "x-method-override", "x_http_method_override"]
    {
        stack
            .call("GET", "/v1/payouts")
            .with(name, "post")
            .send()
            .await
            .refused(400, "idempotency_key_required");
    }
    let disguised = stack.pay().to("GET", "/v1/payouts").with("x-http-method", "POST");
    let first = disguised.send().await.fresh(201);
    disguised.send().await.replays(&first);
    assert_eq!(stack.api.seen().len(), 1);
}

#[tokio::test]
async fn each_route_has_its_upstream_and_all_share_the_keys() {
    let ledger = Upstream::start().await;
    let upstreams = format!(
        "defaults.upstream = 'api'\nupstream.ledger = {{ url = '{}', host = 'ledger.test' }}\n",
        ledger.url()
    );
    let stack =
        Stack::embedded(&(upstreams + &route("ledger", "/ledger/{*rest}", "upstream = 'ledger'")))
            .await;
    let entry = stack.pay().to("POST", "/ledger/entries");
    entry.send().await.fresh(201);
    entry.to("POST", "/v1/payouts").send().await.refused(409, "idempotency_key_reused");
    stack.pay().send().await.fresh(201);
    assert_eq!((ledger.executions(), stack.api.executions()), (1, 1));
    assert_eq!(
        (ledger.last().header("host"), ledger.last().header("x-forwarded-host")),
        (Some("ledger.test"), Some("api.test"))
    );
}
