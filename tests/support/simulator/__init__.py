"""The real scheduler and handoff machines in a seeded, hostile world.

A page's memory holds, for each slot, the tokens that its KV was computed from. Every read checks
them, so a stray write or a reused page shows at once. Steps run late and overlap. Writes land one
page at a time, in any order, perhaps after they were reported failed, perhaps never, and read
their source only as they land. Links break, windows are fenced, and workers of both roles die.
Windowed pools are often smaller than a prompt, and every step checks which of their pages are held.
In some worlds the back end is a GPU's: a prompt's KV then differs from a reply's.
The router's part is played here too: a request whose attempt fails goes on in another.
"""
