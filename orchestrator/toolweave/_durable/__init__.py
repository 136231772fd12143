"""What a workflow engine needs to run a batch across processes.

The engine keeps the batch's state and drives a `Scheduler`. This package is its two ends:

- `client` stands in the application's process. It hands the calls to a `Backend`, and turns what
  comes back into events and results.
- `worker` stands where the tools are. It plans, checks, asks about, executes and reports single
  calls, by the same code as a local batch.

`messages` holds what travels between them.
"""
