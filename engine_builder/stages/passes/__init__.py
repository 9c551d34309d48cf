"""Small graphsurgeon passes. Each changes a graph in place and returns how many nodes it changed."""
