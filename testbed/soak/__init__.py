"""Many requests through `headway serve`, while clients leave, backends die and the configuration changes."""
