"""The real scheduler, tiers and handoff machines in a seeded, hostile world.

A page's memory holds, for each slot, the tokens that its KV was computed from. Every read checks
them, so a stray write or a reused page shows at once. Steps run late and overlap. Writes land one
page at a time, in any order, perhaps after they were reported failed, perhaps never, and read
their source only as they land. Links break, windows are fenced, and workers freeze and die.
Windowed pools are often smaller than a prompt, and every step checks which of their pages are held.
In some worlds the back end is a GPU's: a prompt's KV then differs from a reply's.

model    The model, and the errors that the checks raise.
memory   What a page holds, and the checks as it enters a cache or gets a new use.
engine   A scheduler and its steps.
reach    The check of which windowed pages are held.
storage  The host memory and the disk behind the tiers.
workers  An engine with its tiers, sender, receiver and fetcher.
network  Links and transfers.
router   The requests, their attempts, and the streams that a draining worker gives away.
faults   What goes wrong.
world    The seeded loop, and the checks at its end.
"""
