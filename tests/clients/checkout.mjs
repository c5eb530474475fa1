// A client that tries again only after a 5xx or a network error, and prints the order that it got.
const [url] = process.argv.slice(2);
const headers = { "idempotency-key": crypto.randomUUID(), "x-firmly-authorization": "token" };

for (const pause of [100, 200, 400, 800]) {
  const signal = AbortSignal.timeout(1000);
  const response = await fetch(url, { method: "POST", headers, body: "{}", signal }).catch(() => null);
  if (response && response.status < 500) {
    console.log(response.status, await response.text());
    break;
  }
  await new Promise((resume) => setTimeout(resume, pause));
}
