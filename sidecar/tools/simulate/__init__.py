"""The files, tables and plots of `headway simulate`. The simulator itself is in `policies.simulation`."""
