"""Turn a spec into jobs, and pull or build the plans that the cache lacks."""
