"""`--estimate`: how long each stage would take, and what limits it.

`prepare.py` and `train.py` time the stages' own code on a sample, on the cluster's workers.
`stages.py` scales those times to the work that the run has left.
"""
