"""The models of Skeleton Key (Wang et al. 2017), trained from scratch.

To check them against the paper, read `equations.py` (Eqs. 1 to 6), then `generator.py` (the two
passes and Eq. 7). `decoder.py` has the loss. What the paper lacks is in `variants.py`,
`paragraphs.py`, `ensemble.py`, `word_rules.py` and `constrained.py`.

This file imports nothing, so that the config and the collator load without torch.
"""
