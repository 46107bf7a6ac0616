# Scrapes Headway's admin port, and loads the alert rules. Paths are relative to this file.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: headway
    # Holds `admin_token`. Without it the totals are the same, but no series names a tenant.
    authorization: {credentials_file: admin-token}
    static_configs:
      - targets: ["127.0.0.1:11436"]
