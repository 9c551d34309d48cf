"""Measure how fast engines are, and check that their results are right."""
