"""Audit by replay: has a share of the replies computed again with no cache, and compares the bits.

auditor    Picks the attempts to audit, and has workers replay them.
evidence   What a run leaves behind, and where two runs first differ.
verdicts   Which worker runs an attempt next, and which side of a mismatch was wrong.
purges     Rids the workers of wrong pages.
"""
