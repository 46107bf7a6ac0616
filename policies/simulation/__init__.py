"""The scheduler and a model of an LLM engine on a virtual clock: workloads, reports and checks."""
