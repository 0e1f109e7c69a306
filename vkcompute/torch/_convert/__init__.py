"""Running a torch module on our operations.

`module` mirrors its weights. For each kind of call, `tracing` has torch.export turn its forward
pass into a graph, while `hazards` looks for what a graph would lose. `program` runs that graph,
with `fusions` applied, through the `table` of operations.
"""
