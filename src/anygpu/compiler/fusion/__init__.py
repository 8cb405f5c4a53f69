"""From a graph to groups of nodes, each of which is the work of one kernel."""
