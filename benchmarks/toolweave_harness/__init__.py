"""The `toolweave` command: workloads, evaluation and reports."""
