"""Draw images with any model: ``open_model``, ``place``, ``load`` and ``draw``, each in the module of its name.

``generate``, ``bench`` and the service all call these four.
"""
