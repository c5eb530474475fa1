global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [rules.yml]

scrape_configs:
  - job_name: onceward
    static_configs:
      - targets: ["proxy-1:8081", "proxy-2:8081"]
