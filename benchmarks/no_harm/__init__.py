"""The same workloads, directly and through Headway, side by side."""
