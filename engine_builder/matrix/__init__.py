"""Build many models, ranges, precisions and targets from one recipe. See docs/building.md."""
