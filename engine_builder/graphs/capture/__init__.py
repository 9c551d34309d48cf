"""Turn one call of any torch module into a graph that takes the weights as inputs. No code here knows a model."""
