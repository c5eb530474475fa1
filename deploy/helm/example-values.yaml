# helm install payments deploy/helm/onceward --values deploy/helm/example-values.yaml
config:
  store:
    url: redis://redis:6379
    min_replicas: 1
  merchant:
    from: api-key
  upstream:
    api:
      url: http://api:3000
  route:
    - name: payouts
      path: /v1/payouts
      release_on: [307, 308, 401, 429]
