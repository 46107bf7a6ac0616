"""The admin port: probes, metrics and the JSON API."""
