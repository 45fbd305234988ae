"""Moves KV between GPUs through pinned host memory, on links with neither RDMA nor CUDA IPC.

Left to itself, UCX would copy GPU memory over such a link 8 KB at a time. Instead, each rank has a
staging buffer of a few equal slots, which all of its links share. A write is cut into fragments
that fit a slot, and each fragment goes this way, on all ranks at once:

1. The sender takes one of its own slots, and asks to `Borrow` one of the receiver's.
2. It gathers the pages from its GPU into its slot. Meanwhile the receiver answers with a `Loan`.
3. NIXL writes from slot to slot, and reshards on the way. The sender's slot is then free.
4. The sender says `Filled`. The receiver scatters its slot into the granted pages on its GPU.
5. The receiver says `Stored`, and its slot is free.

Several fragments are under way at once, so both copies overlap with the network. A write ends only
when all its fragments are stored, so a commit still means that every page is in the pool.

A lent slot is protected as a granted page is. If it is never filled, it stays lent until its
handoff closes: on the sender's word, after a fence, or after the sender's exit. The buffer is host
memory, so it can be fenced like a host pool, and no sender ever learns an address on the GPU.
"""
