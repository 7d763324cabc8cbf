"""The one generator of feature combinations, and the checks that each combination must pass.

A *draw* gives a value to every feature in `features.py`. `covering.py` makes draws in which every pair of values
occurs. `cases.py` writes a draw as a recipe, for a tiny model that is trained or for a real-sized one that is traced.
`checks.py` runs such a recipe, and shrinks a draw that fails. `exact_pairs.py` gives a draw a second layout, at which
an exact run must have the same bits.

To add a feature, give it values in `features.py`, say there which other values it is refused with, write it into the
recipe in `cases.py`, and teach `plain_run.py` what it computes.
"""
