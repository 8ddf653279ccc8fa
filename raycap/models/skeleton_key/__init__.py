"""The models of Skeleton Key and Sketchy Scene Captioning, trained from scratch.

This file imports nothing, so that the config and the collator load without torch.
"""
