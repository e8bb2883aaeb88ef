"""The graph pass, which torch.compile and `optimize` share. `rewrite` lists its steps.

`lowering` then gives the layers a layout. What lies between them is left to Inductor, by
`inductor`, or under `optimize` becomes convtune's own kernels, by `regions`.
"""
