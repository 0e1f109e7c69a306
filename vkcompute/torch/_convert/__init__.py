"""Running a torch module's own Python on our operations.

Within a `call`, every `tensor` holds an array. Whole layers are `fused`, as are the formulas that
`fusions` recognizes. All other operations, forward and backward, reach `dispatch` below torch's
autograd, and run through the `table`. `module` is `convert`, and `on_device` builds on `call` too.
"""
