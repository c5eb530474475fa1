"""Creates a customer with Stripe's Python SDK, and prints what came of it.

Arguments: the proxy's port, an idempotency key and the customer's name.
"""

import sys

import stripe

port, key, name = sys.argv[1:]
client = stripe.StripeClient(
    "sk_test_1",
    base_addresses={"api": f"http://127.0.0.1:{port}"},
    max_network_retries=5,
    http_client=stripe.RequestsClient(timeout=1),
)
try:
    print(client.v1.customers.create({"name": name}, {"idempotency_key": key}).id)
except stripe.StripeError as error:
    print(type(error).__name__)
