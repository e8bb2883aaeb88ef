"""convtune.optimize: a whole model, frozen for inference.

`module` keeps `variants`: frozen functions, each for a `domain` of inputs. `compiled` hands one to
torch.compile. `freeze` makes one, and is the place to start reading. Its steps are:

    flat, original, guards  its writes to arguments; that it keeps no state; what it reads
    symbolic, capture       the model as a graph, with symbols for sizes and numbers
    constants               what does not depend on the inputs, computed once
    graph.rewrite           each convolution and its neighbours as one layer
    layout, function        a function in the stored layout, or else in the faster one
"""
