"""A model of an LLM engine on a virtual clock, seeded arrivals, and latency reports."""
