"""`make bench`: pmd beside pi-subagents and a bare pi, then pmd's other commands at scale.

Each benchmark is a function. The defaults of its parameters `rounds` and `sizes` are what the flags replace.
"""
