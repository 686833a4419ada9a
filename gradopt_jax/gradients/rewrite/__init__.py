"""A pure pass that splits a gradient's sums over the batch into one part for each replica.

It traces (`program`, `graph`), plans (`batch_axis`, `plan`) and replays (`replay`, `births`,
`parts`). All that it knows of each primitive is in `rules`. It has no codec, and sends nothing.
"""
