// Creates a customer with Stripe's Node SDK, and prints what came of it.
// Arguments: the proxy's port, an idempotency key and the customer's name.
const Stripe = require("stripe");

const [port, idempotencyKey, name] = process.argv.slice(2);
const stripe = Stripe("sk_test_1", { host: "127.0.0.1", port, protocol: "http", maxNetworkRetries: 5, timeout: 1000 });
stripe.customers
  .create({ name }, { idempotencyKey })
  .then((customer) => customer.id, (error) => error.type.replace(/^Stripe/, ""))
  .then((outcome) => process.stdout.write(outcome, () => process.exit()));
