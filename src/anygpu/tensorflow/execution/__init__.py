"""From a subgraph and its arguments to a plan, or to the fallback."""
