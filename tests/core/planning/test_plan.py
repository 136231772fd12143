"""Plans of batches whose calls would have an edge for every pair."""

import networkx as nx

from support.batches import calls, sleeper
from support.serial_cases import World, make_case
from toolweave import Orchestrator


def test_the_critical_path_is_a_longest_path_of_the_graph():
    orchestrator = Orchestrator(World().tools())
    for seed in range(150):
        plan = orchestrator.plan(make_case(seed, size=16))
        path = plan.critical_path()
        assert nx.is_path(plan.graph, path) and len(path) == len(nx.dag_longest_path(plan.graph))


def test_only_the_graph_has_an_edge_for_each_pair():
    tools = [sleeper("put", writes="row:{key}", confirm=False), sleeper("look", read_only=True)]
    plan = Orchestrator(tools).plan(calls(*[("put", {"key": f"k{n}"}) for n in range(99)], "look"))
    lines = plan.explain().splitlines()[99:]
    assert len(lines) == 21 and lines[-1] == "100 look waits for earlier calls too"
    assert plan.to_mermaid().count("-.->") == 20 and len(plan.graph.edges) == 99
