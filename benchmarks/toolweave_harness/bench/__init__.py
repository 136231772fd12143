"""`toolweave bench`: one workload under each way of ordering its calls.

A workload sets a fresh `Stage` for every trial. All but the user's own tools are a `Script`: calls
with their keys, sources and latencies, which stand-in tools act out on the real orchestrator.
"""
